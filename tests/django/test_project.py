"""The Django app, in real processes. What one process can show is in project/suite."""

import json
import re
import signal
from contextlib import closing

import pytest

from jobledger import Ledger
from jobledger.cli import main
from tests.db.test_pgbouncer import PgBouncer
from tests.django import crash_run
from tests.django.running import ROOT, Project
from tests.waiting import wait_until

NOTES = "select text from notes_note order by text"


@pytest.fixture
def project(new_database):
    with closing(Project(new_database())) as project:
        yield project


def submit(project, *jobs, schema="jobledger"):
    with closing(Ledger(project.url, schema)) as ledger:
        return ledger.submit_many(ledger.ref(task).request(**args) for task, args in jobs)


def test_the_suite_under_pytest_django(project):
    output = project.run(
        "-q", "--tb=short", "suite", module="pytest", cwd=ROOT / "tests/django/project"
    )
    assert re.search(r"\d+ passed", output)
    assert "Error when trying to teardown" not in output


def test_the_example_under_django_s_runner(project):
    del project.environment["DJANGO_SETTINGS_MODULE"]
    shop = {"module": "manage", "cwd": ROOT / "examples/django_shop"}
    assert "Ran 0 tests" not in project.run("test", "--parallel=2", "--noinput", **shop)
    assert project.sql("select from pg_namespace where nspname = 'jobledger'") == []


def test_a_kill_doubles_no_write_and_django_s_pool_fails_no_job(project):
    project.environment["MORE_SETTINGS"] = (
        "DATABASES['default']['OPTIONS']['pool'] = {'max_size': 4}"
    )
    project.run("migrate", "--run-syncdb")
    words = [*(f"{n:02}" for n in range(60)), "fatal"]
    submit(project, *(("once", {"text": word}) for word in words))
    project.run("relay", "--lease", 1, exits=-signal.SIGKILL)
    submit(project, ("isolated", {"text": "child"}), ("on_a_bare_thread", {}))
    relay = project.start("relay", "--settings=tests.django.project.settings", "--lease=1")
    wait_until(lambda: not project.sql("select from jobledger.jobs where state = 'pending'"), 60)
    wait_until(lambda: ("after child",) in project.sql(NOTES))
    relay.terminate()
    assert relay.wait(30) == 0
    assert [text for (text,) in project.sql(NOTES)] == sorted([*words, "child", "after child"])
    ((task, error),) = project.sql("select task, error from jobledger.jobs where failures > 0")
    assert task == "on_a_bare_thread" and "this thread or process is in no run" in error


def test_behind_pgbouncer(new_database, tmp_path):
    with PgBouncer(tmp_path, new_database()) as bouncer, closing(Project(bouncer.url)) as project:
        project.run("migrate", "--run-syncdb")
        project.sql("insert into notes_note (text, made_at) values ('first', now())")
        program = """
from django.core.management import call_command
from django.db import transaction
from tests.django.project.notes import tasks
reads = [tasks.time_zone_and_rows.submit() for _ in range(3)]
call_command("relay", "--until-idle", "--log-level", "error", "--concurrency", "1")
for n in range(0, 40, 4):
    with transaction.atomic():
        tasks.plain.submit(n), tasks.in_a_step.submit(n + 1), tasks.awaiting.submit(n + 2)
        tasks.enqueued.enqueue(n + 3)
        transaction.set_rollback(n == 36)
tasks.isolated.submit("child")
forked = tasks.forking.submit()
call_command("relay", "--until-idle", "--log-level", "error")
print([job.result(0) for job in [*reads, forked]])"""
        output = project.run("shell", "--no-imports", "-c", program)
        assert str([["Asia/Tokyo", "first"]] * 3 + [0]) in output
        written = [text for (text,) in project.sql(NOTES) if text.isdigit()]
        assert sorted(map(int, written)) == list(range(36))
        # A busy relay may hand back a job that it has not started.
        troubled = "select error from jobledger.runs where outcome not in ('done', 'released')"
        assert project.sql(troubled) == []


def test_assume_role_owns_the_ledger_behind_pgbouncer(new_database, tmp_path):
    with PgBouncer(tmp_path, new_database()) as bouncer, closing(Project(bouncer.url)) as project:
        settings = "DATABASES['default']['OPTIONS']['assume_role'] = 'pg_monitor'"
        project.environment["MORE_SETTINGS"] = settings
        project.sql(f"grant create on database {project.environment['PGDATABASE']} to pg_monitor")
        project.run("migrate")
        owner = "select tableowner from pg_tables where tablename = 'jobledger_version'"
        assert project.sql(owner) == [("pg_monitor",)]


def test_the_ledger_follows_the_settings(project, tmp_path):
    project.environment["ROWS"] = str(rows := tmp_path / "rows.jsonl")
    rows.write_text('{"text": "from a file"}\n')
    project.environment["JOBLEDGER_SCHEMA"] = "of_another_ledger"
    project.environment["MORE_SETTINGS"] = (
        "JOBLEDGER = {'schema': 'work'}\n"
        "DATABASES['default']['OPTIONS'].update(assume_role='pg_monitor', isolation_level=3)"
    )
    project.sql(f"grant create on database {project.environment['PGDATABASE']} to pg_monitor")
    project.run("migrate")
    owner = "select nspowner::regrole::text from pg_namespace where nspname = 'work'"
    assert project.sql(owner) == [("pg_monitor",)]
    program = """
import os
from django.core.management import CommandError, call_command
from jobledger.cli import main
from tests.django.project.notes.tasks import settings_in_force
settings_in_force.submit()
call_command("relay", "--until-idle", "--log-level", "error")
call_command("jobledger", "show", "1", "--json")
call_command("jobledger", "status")
call_command("jobledger", "submit", "once", "--from", os.environ["ROWS"])
for name in main.commands:
    call_command("jobledger", name, "--help")
try:
    call_command("jobledger", "status", "--url=elsewhere")
except CommandError as error:
    print(error)"""
    output = project.run("shell", "--no-imports", "-c", program)
    shown, _ = json.JSONDecoder().raw_decode(output[output.index("{") :])
    assert shown["job"]["result"] == ["pg_monitor", "repeatable read"]
    assert output.count("Usage: manage.py jobledger") == len(main.commands)
    assert project.sql("select task from work.jobs where state = 'pending'") == [("once",)]
    assert "leave out --url" in output
    assert not re.search(r"MODULE:LEDGER|--url URL|--schema NAME", output)
    assert "there is no job 9" in project.run("jobledger", "show", 9, exits=1)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            "DATABASES['default'] = {'ENGINE': 'django.db.backends.sqlite3', 'NAME': ':memory:'}\n"
            "TASKS['spare'] = TASKS['default'] | {'OPTIONS': {'retries': 3}}\n"
            "DATABASE_ROUTERS = [type('Router', (), {'db_for_write': lambda *_, **__: 'other'})()]",
            ["E001) the default database is sqlite", "E003", "'retries'", "W001", "models.Note"],
        ),
        ("INSTALLED_APPS.remove('jobledger.django')", ["E002"]),
        ("JOBLEDGER = {'shema': 'work'}", ["JOBLEDGER has no option 'shema'"]),
    ],
)
def test_a_wrong_set_up_is_named(postgres_url, settings, expected):
    project = Project(postgres_url)
    project.environment["MORE_SETTINGS"] = settings
    output = project.run("check", exits=1)
    assert [part for part in expected if part not in output] == []


def test_a_small_crash_run():
    crash_run.run(jobs=200, faults=3, seed=1)
