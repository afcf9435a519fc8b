"""Upgrading the ledger that 0.1.0 left. `from_0_1_0/build.py` says what is in it."""

import io
import os
from contextlib import closing

import pytest
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from sqlalchemy import text

import jobledger.alembic
from jobledger import Busy, EventConflict, InvalidRequest, QueueFull, SchemaError
from jobledger.admin.retention import sum_counts
from jobledger.db.migrate import load_revisions
from tests.fixtures.hosts import engine_at
from tests.recounting import miscounts
from tests.upgrades import app, catalog
from tests.upgrades.access import check_roles
from tests.upgrades.database import Database
from tests.upgrades.from_0_1_0 import resuming, saved
from tests.upgrades.from_0_1_0.resuming import job_id, lines, squares
from tests.waiting import wait_until

OLD_VIEWS = """jobs runs sessions steps progress diagnostics owners outbox incarnations queues
    batches schedules totals history faults audit retention""".split()  # noqa: SIM905
# The columns whose meaning the changelog changes, and what is compared in their place.
CHANGED = {
    ("jobs", "error"): "case when state <> 'pending' then error end",
    ("faults", "remedy"): "null",
    # The advice about a silent agent is new.
    ("faults", "detail"): "regexp_replace(detail, 'Start a (server|relay).*', '')",
    **{("queues", name): "null" for name in ("scheduled", "done", "failed", "cancelled")},
}
DESCRIBE = "select * from jobledger.describe_ledger()"


def read_views(database, columns):
    return {
        view: sorted(database.column(f"select row({names})::text from jobledger.{view}"))
        for view, names in columns.items()
    }


def columns_of(database, view):
    return database.sql(
        """select quote_ident(attname), format_type(atttypid, atttypmod) from pg_attribute
        where attrelid = %s::regclass and attnum > 0 order by attnum""",
        f"jobledger.{view}",
    )


def column_lists(database):
    return {
        view: ", ".join(CHANGED.get((view, name), name) for name, _ in columns_of(database, view))
        for view in OLD_VIEWS
    }


@pytest.fixture
def upgraded(old):
    old.ledger.migrate()
    return old


@pytest.fixture(scope="module")
def compared(server, saved_template):
    """Each view's columns and its rows in the old columns, before the upgrade and after."""
    with server.database(saved_template) as database:
        names = column_lists(database)

        def read():
            rows = read_views(database, names)
            return {view: (columns_of(database, view), rows[view]) for view in OLD_VIEWS}

        before = read()
        database.ledger.migrate()
        return before, read()


@pytest.fixture(scope="module")
def finished(server, saved_template):
    """The upgraded ledger once its pending work is done. Tests that share it change nothing."""
    with server.database(saved_template) as database:
        database.ledger.migrate()
        database.schedules = database.sql("select * from jobledger.schedules order by name")
        with closing(app.ledger):
            database.described = resuming.resume(database)
        yield database


@pytest.mark.parametrize("view", OLD_VIEWS)
def test_a_view_shows_the_same_rows(compared, view):
    (old_columns, old_rows), (columns, rows) = (side[view] for side in compared)
    assert columns[: len(old_columns)] == old_columns
    assert old_rows
    assert rows == old_rows


def test_old_jobs_are_counted_searched_and_given_their_causes(upgraded):
    admin = upgraded.ledger.admin
    upgraded.ledger._database.run(sum_counts())
    for state in ("done", "failed", "cancelled"):
        ids = upgraded.column("select id from jobledger.jobs where state = %s order by id", state)
        assert admin.job_ids(state=state) == ids and admin.count(state=state) == len(ids) > 0
    counts = admin.error_counts()
    assert counts["failed"] == admin.count(state="failed") and counts["retrying"] > 0


def test_the_schema_is_that_of_a_new_ledger(upgraded, fresh):
    assert catalog.definitions(upgraded) == catalog.definitions(fresh)


def test_an_interrupted_backfill_keeps_processes_out_and_goes_on(old, monkeypatch):
    names = column_lists(old)
    rows, revision = read_views(old, names), load_revisions().get_revision("0002").module
    backfill = revision.backfill
    monkeypatch.setattr(revision, "BACKFILL_CHUNK", 100)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(revision, "backfill", lambda tx, after: 1 / 0 if after else backfill(tx, 0))
        old.ledger.migrate()
    assert old.sql(DESCRIBE)[0].revision > "0001"
    with pytest.raises(SchemaError, match="jobledger migrate"):
        old.ledger.ref("t").submit()
    old.ledger.migrate()
    assert read_views(old, names) == rows
    assert old.ledger.ref("t").submit().snapshot().state == "pending"


def test_a_leftover_process_learns_that_it_is_too_old(old):
    (before,) = old.sql(DESCRIBE)
    old.ledger.migrate()
    # 0.1.0 unpacks these three, and says "upgrade jobledger" for a later revision.
    ((revision, ledger_id, encoding),) = old.sql(DESCRIBE)
    assert revision > before.revision == "0001"
    assert (ledger_id, encoding) == (before.ledger_id, "UTF8")


@pytest.mark.parametrize("part", ["jobs", "starts", "writes", "batches", "totals"])
def test_pending_work_finishes_once_as_under_0_1_0(finished, part):
    assert finished.described[part] == saved.read_finished()[part]


@pytest.mark.parametrize("part", ["idempotency_keys", "message_ids"])
def test_other_systems_see_the_same_ids(finished, part):
    assert finished.described[part] == saved.read_finished()[part]


def test_the_kept_counts_stay_exact(finished):
    with finished.connect(options="-c search_path=jobledger") as connection:
        assert miscounts(connection.execute) == []


def test_keys_keep_their_order(finished):
    overtaken = """
        select earlier.id from jobledger.jobs earlier
            join jobledger.jobs later on later.key = earlier.key and later.id > earlier.id
            join jobledger.runs first on first.job_id = earlier.id
            join jobledger.runs second on second.job_id = later.id
        where second.started_at < first.ended_at"""
    assert finished.sql(overtaken) == []


def test_only_the_job_that_crashed_twice_runs_in_a_child(finished):
    query = "select name from starts where pid = %s"
    in_this_process = finished.column(query, os.getpid())
    assert "running" in in_this_process and "isolated" not in in_this_process


def test_a_stream_goes_on_where_it_was(finished):
    job = finished.ledger.job(job_id(finished, "between steps"))
    assert [chunk[:3] for chunk in job.stream()] == [
        (1, 1, {"generation": 1}),
        (2, 2, {"generation": 2}),
        (3, 2, "end"),
    ]
    assert tuple(job.snapshot().progress) == (2, 2, 2)


def test_schedules_go_on_under_the_same_definition(finished):
    schedules = finished.sql("select * from jobledger.schedules order by name")
    assert [s.since for s in schedules] == [s.since for s in finished.schedules]
    assert schedules[0].name == "each second"
    assert schedules[0].last_slot > finished.schedules[0].last_slot


def test_event_ids_are_still_known(upgraded):
    known = dict(upgraded.sql("select event_id, id from jobledger.jobs"))
    work, publish = app.work, app.ledger.publish
    repeats = {
        "ready": lambda name="ready": work.using(event_id="ready").submit(name),
        "done": lambda name="done": work.using(event_id="done", key="done").submit(name),
        "pruned": lambda name="pruned": work.using(event_id="pruned").submit(name),
        "order:1": lambda name="order 1": work.using(event_id="order:1").submit(name),
        "routed": lambda name="routed": publish(
            "order.sent", {"name": name}, key="order:1", event_id="routed"
        ),
    }
    assert "pruned" not in known
    known["pruned"] = 1
    for event_id, repeat in repeats.items():
        job = repeat()
        assert (job.id, job.duplicate) == (known[event_id], True), event_id
        with pytest.raises(EventConflict):
            repeat("other arguments")


def test_new_rows_get_new_ids(upgraded):
    newest = "select max(id) from jobledger."
    before = {view: upgraded.value(newest + view) for view in ("jobs", "batches", "audit")}
    app.ledger.batch("new").add(squares(1))
    app.ledger.queue("new").pause()
    assert all(upgraded.value(newest + view) > id_ for view, id_ in before.items())


def test_bounds_and_busy_keys_still_refuse(upgraded):
    with pytest.raises(QueueFull):
        app.work.using(queue="bounded").submit("one too many")
    for key in ("free", "running", "held key", "held job"):
        with pytest.raises(Busy):
            app.work.using(key=key, on_busy="reject").submit("refused")


def test_unfinished_batches_resume(upgraded, tmp_path):
    moved = (app.square.using(queue="moved").request(n) for n in range(1050))
    assert app.ledger.batch("half added").add(moved) == 50
    assert app.ledger.batch("half added").add(reversed([*squares(1050)])) == 0

    file = tmp_path / "numbers.jsonl"
    command = ("submit", "cube", "--from", file, "--batch", "half imported")
    file.write_text(lines(2))
    upgraded.cli(*command, code=1)
    file.write_text(lines(12))
    upgraded.cli(*command)

    command = ("submit", "cube", "--from", "-", "--batch", "half piped", "--json")
    assert upgraded.cli(*command, input=lines(2050))["added"] == 50

    for name, count in {"half added": 1050, "half imported": 12, "half piped": 2050}.items():
        members = app.ledger.batch(name).outcomes()
        assert [member.args["n"] for member in members] == list(range(count)), name


def test_a_role_that_only_submits_resumes_an_unchanged_add(upgraded, server):
    with closing(Database(upgraded.url_with(username=server.role_prefix + "submit"))) as role:
        batch = role.ledger.batch("half added")
        with pytest.raises(InvalidRequest, match="access 'follow'"):
            batch.add(app.square.using(queue="moved").request(n) for n in range(1050))
        assert [batch.add(squares(1050)) for _ in range(2)] == [50, 0]
    assert app.ledger.batch("half added").add(squares(1060)) == 10


def test_a_role_that_only_submits_resumes_an_unchanged_import(upgraded, server):
    with closing(Database(upgraded.url_with(username=server.role_prefix + "submit"))) as role:

        def resume(batch, text):
            return role.ledger.batch(batch).add_file("cube", io.BytesIO(text.encode())).added

        for other in (lines(2), lines(2) + lines(8)):
            with pytest.raises(InvalidRequest, match="access 'follow'"):
                resume("half imported", other)
        assert [resume("half imported", lines(12)) for _ in range(2)] == [9, 0]
        assert resume("half piped", lines(2050)) == 50


def test_an_add_can_be_repeated_after_its_members_were_pruned(upgraded):
    batch = app.ledger.batch("cancelled")
    app.ledger.admin.prune(0, states=["cancelled"])
    assert (
        upgraded.value(
            "select count(*) from jobledger.jobs where batch_id = %s", batch.snapshot().id
        )
        == 0
    )
    assert batch.add(squares(2)) == 0
    with pytest.raises(InvalidRequest, match="cancelled"):
        batch.add(squares(3))


def test_a_seal_can_be_repeated(upgraded):
    batch = app.ledger.batch("sealed")
    batch.seal(then=app.work.request("final, after a sealed batch"))
    with pytest.raises(EventConflict):
        batch.seal(then=app.work.request("another final job"))


def test_an_agent_keeps_its_run(upgraded):
    done, running = (
        upgraded.value(
            "select format('/incarnations/%%s/runs/%%s', incarnation, sequence) "
            "from jobledger.runs where job_id = %s",
            job_id(upgraded, name),
        )
        for name in ("agent done", "agent running")
    )
    with resuming.agent_api() as post:
        assert post(f"{done}/finish", result="from outside")["state"] == "done"
        replayed = {"id": "ready", "kind": "turn_ended", "generation": 1, "seq": 9}
        assert post(f"{running}/events", events=[replayed])["verdicts"][0]["kind"] == "ignored"
        post(f"{running}/chunks", chunks=["one", "two"], offset=0)
        post(f"{running}/finish", result="after the upgrade")
    job = app.ledger.job(job_id(upgraded, "agent running"))
    assert job.result(0) == "after the upgrade"
    assert [(c.generation, c.value) for c in job.stream()] == [(1, "one"), (1, "two")]


def test_a_job_that_0_1_0_held_keeps_its_key_when_it_is_failed(upgraded):
    held = job_id(upgraded, "held")
    upgraded.cli("recover", "--apply", "--held", "--fail", "--task", "holds")
    assert app.ledger.job(held).snapshot().state == "failed"
    behind = app.ledger.job(job_id(upgraded, "behind a held job")).snapshot()
    assert behind.waiting_on == f"behind job {held}, which holds the key"


def test_a_retention_prunes_what_0_1_0_left(upgraded):
    gone = job_id(upgraded, "done in steps")
    upgraded.sql("select jobledger.set_retention('done', interval '0')")
    with app.ledger.relay(queues=["none"]):
        wait_until(lambda: not upgraded.sql("select from jobledger.jobs where id = %s", gone))
    for view in ("runs", "steps", "progress"):
        assert upgraded.sql(f"select from jobledger.{view} where job_id = %s", gone) == []
    for name, key in (("done", "done"), ("pruned", None)):
        assert app.work.using(event_id=name, key=key).submit(name).duplicate


def test_grants_need_no_repeating(upgraded, server):
    check_roles(upgraded, server.role_prefix)


@pytest.mark.parametrize("view", ["runs", "sessions", "steps", "outbox", "incarnations"])
def test_a_view_that_was_granted_by_hand_stays_readable(old, server, view):
    role, count = (
        server.role("submit"),
        f"select count(*) from jobledger.{view} v where v::text > ''",
    )
    old.sql(f"grant select on jobledger.{view} to {role}")
    with server.connect_as("submit", old) as reader:
        before = reader.value(count)
        old.ledger.migrate()
        assert reader.value(count) == before > 0


def test_the_users_view_and_trigger_go_on(upgraded):
    upgraded.sql("insert into orders values (2)")
    submitted = job_id(upgraded, "order 2")
    assert upgraded.column("select task from pending_jobs where id = %s", submitted) == ["work"]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_the_upgrade_is_part_of_the_hosts_transaction(old, driver):
    names = column_lists(old)
    rows, definitions = read_views(old, names), catalog.definitions(old)
    settings = text("""select name, setting from pg_settings
        where name in ('search_path', 'lock_timeout', 'statement_timeout') order by name""")
    with engine_at(old.url, driver).connect() as host:

        def upgrade():
            before = host.execute(settings).all()
            with Operations.context(MigrationContext.configure(host)) as op:
                jobledger.alembic.upgrade()
                op.execute("create table invoices ()")
            assert host.execute(settings).all() == before

        upgrade()
        host.rollback()
        assert catalog.definitions(old) == definitions
        upgrade()
        host.commit()
    assert old.sql("table public.invoices") == []
    assert old.sql(DESCRIBE)[0].revision > "0001"
    assert read_views(old, names) == rows
    assert app.work.using(event_id="ready").submit("ready").duplicate
