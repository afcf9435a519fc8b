"""One application on several databases."""

import asyncio
import json
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import NullPool, create_engine, event, make_url, text
from sqlalchemy.orm import Session, sessionmaker

from jobledger import InvalidRequest, JobNotFound, Ledger, current_run
from jobledger.testing import advance, drain, submitted, temporary_ledger
from tests.commands import invoke
from tests.waiting import wait_until


@pytest.fixture
def eu_url(new_database):
    return new_database()


@pytest.fixture
def eu(ledger, eu_url):
    eu = ledger.on(eu_url)
    eu.migrate()
    return eu


def tasks_in(ledger):
    return [job.task for job in submitted(ledger)]


def test_each_database_has_its_own_jobs_handles_and_event_ids(ledger, eu, eu_url, add):
    here = add.using(event_id="e", key="k").submit(1)
    with psycopg.connect(eu_url) as tx:
        there = add.using(ledger=eu).using(tx=tx, event_id="e", key="k").submit(2)
    assert (there.id, there.duplicate) == (here.id, False)
    assert here != there == ledger.on(eu_url).job(there.id)
    drain(eu)
    assert (there.result(0), here.snapshot().state) == (2, "pending")
    assert (here.cancel(), there.snapshot().state) == ("cancelled", "done")


def test_a_handle_does_not_follow_configure(ledger, eu, eu_url, postgres_url, add):
    namesake, job = add.using(ledger=eu).submit(1), add.submit(2)
    ledger.configure(eu_url)
    for look in (lambda: job.result(0), job.snapshot, job.cancel):
        with pytest.raises(JobNotFound, match="before configure"):
            look()
    ledger.configure(postgres_url)
    assert (job.cancel(), namesake.snapshot().state) == ("cancelled", "pending")


@pytest.mark.parametrize("by_url", [False, True], ids=["on", "--url"])
def test_in_a_handler_the_first_ledger_means_the_run_s(ledger, eu, eu_url, postgres_url, by_url):
    us = ledger.on(postgres_url)

    @ledger.task(backoff=0)
    def parent() -> str:
        run = current_run()
        ledger.ref("bare").submit()
        ledger.ref("named").using(ledger=eu).submit()
        ledger.ref("in run.db").using(tx=run.db).submit()
        ledger.publish("topic", {})
        ledger.batch("b").add([ledger.ref("member").request()])
        with pytest.raises(InvalidRequest, match="cannot commit with"):
            ledger.ref("elsewhere").using(ledger=us).submit()
        with pytest.raises(InvalidRequest, match="tx is on database"):
            ledger.ref("elsewhere").using(ledger=us, tx=run.db).submit()
        ledger.ref("elsewhere").using(ledger=us, tx=None, event_id=run.idempotency_key).submit()
        if run.attempt == 1:
            raise ValueError
        return ledger.job(run.job_id).snapshot().task

    job = parent.using(ledger=eu).submit()
    if by_url:
        ledger.configure(eu_url)
    with (ledger if by_url else eu).relay():
        assert job.result(20) == "parent"
    assert tasks_in(eu) == ["parent", "bare", "named", "in run.db", "topic:topic", "member"]
    assert tasks_in(us) == ["elsewhere"]
    assert us.job(1).snapshot().parent_id is None


def test_one_process_serves_both(ledger, eu):
    @ledger.task
    async def where() -> str:
        await ledger.ref("home").using(ledger=ledger, tx=None).asubmit()
        return await current_run().async_db.scalar(text("select current_database()"))

    async def main():
        async with ledger.relay(), eu.relay():
            jobs = [await where.using(ledger=each).asubmit() for each in (ledger, eu)]
            return [await job.aresult(20) for job in jobs]

    assert asyncio.run(main()) == [each.url.query["dbname"] for each in (ledger, eu)]
    assert (tasks_in(ledger).count("home"), tasks_in(eu)) == (2, ["where"])


def test_run_db_follows_what_on_was_given_or_else_the_first_ledger(engine_for, eu, eu_url):
    def marked(engine, name):
        event.listen(engine, "begin", lambda db: db.exec_driver_sql(f"set local app.by = {name}"))
        return engine

    class Ours(Session):
        pass

    url = make_url(eu_url).set(drivername="postgresql+psycopg")
    second = marked(create_engine(url, poolclass=NullPool), "second")
    first = sessionmaker(marked(engine_for(), "first"), class_=Ours)
    with closing(Ledger(schema=eu.schema, sessionmaker=first)) as ledger:

        @ledger.task
        def look() -> tuple[str, bool]:
            db = current_run().db
            return db.scalar(text("show app.by")), isinstance(db, Ours)

        for other, expected in (
            (ledger.on(eu_url), ("first", True)),
            (ledger.on(second), ("second", True)),
            (ledger.on(second, sessionmaker=sessionmaker(second)), ("second", False)),
        ):
            with other.relay():
                assert look.using(ledger=other).submit().result(20) == expected


def test_a_child_process_works_on_its_relay_s_database(python, postgres_url, eu_url):
    program = """
        import os
        from jobledger.testing import submitted
        from tests.fixtures.two_databases_app import ledger, second, where

        second.migrate()
        for other in (second, ledger.on(os.environ["SECOND_URL"])):
            with other.relay():
                print(*where.using(ledger=other).submit().result(60))
        print(*[job.task for job in submitted(second)])
        ledger.close()
    """
    name = make_url(eu_url).database
    assert python(program, FIRST_URL=postgres_url, SECOND_URL=eu_url).splitlines() == [
        f"{name} the second engine",
        f"{name} None",
        "where next where next",
    ]


def test_a_schedule_fires_on_each_database_unless_it_names_one(ledger, eu, eu_url, postgres_url):
    def declare(on, name, task):
        on.schedule(name, ledger.ref(task).request(), every=10**9)

    us = ledger.on(postgres_url)
    declare(ledger, "each", "each")
    for _ in range(2):
        declare(eu, "own", "in eu")
    declare(us, "own", "in us")
    for on, name in (ledger, "own"), (eu, "each"), (eu, "own"):
        with pytest.raises(InvalidRequest, match="declared twice"):
            declare(on, name, "another")
    for served in (eu, ledger):
        served.relay().run(until_idle=True)
        advance(served, 10**9)
        served.relay().run(until_idle=True)
    assert [sorted(tasks_in(each)) for each in (eu, us)] == [["each", "in eu"], ["each", "in us"]]


def test_a_schedule_s_database_is_known_under_another_address(ledger, eu, eu_url):
    eu.schedule("own", ledger.ref("in eu").request(), every=10**9)
    ledger.relay().run(until_idle=True)
    assert ledger.schedules.list() == []
    ledger.configure(f"{eu_url}{'&' if '?' in eu_url else '?'}hostaddr=127.0.0.1")
    ledger.relay().run(until_idle=True)
    advance(ledger, 10**9)
    assert tasks_in(eu) == ["in eu"]


def test_a_named_database_that_is_away_is_reported_and_asked_again(
    ledger, add, postgres_url, new_database, caplog, tune
):
    tune(ask_named_database_every=0.05)
    url = new_database()
    ledger.on(url).schedule("own", add.request(1), every=10**9)
    allow = f"alter database {make_url(url).database} allow_connections %s"
    caplog.set_level("INFO")
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute(allow % "false")
        with ledger.relay():
            assert add.submit(1).result(20) == 1
            admin.execute(allow % "true")
            wait_until(lambda: "schedule 'own' names another database" in caplog.text)
    assert caplog.text.count("schedule 'own' does not fire here until") == 1


def test_a_test_can_move_each_of_them(ledger, add, eu_url, postgres_url):
    with temporary_ledger(ledger.on(eu_url), postgres_url):
        job = add.using(ledger=ledger.on(eu_url)).submit(1)
        drain(ledger.on(eu_url))
        assert (job.result(0), submitted(ledger)) == (1, [])


def test_bad_input(ledger, add, eu_url):
    for bad in (None, "", {"host": "x"}):
        with pytest.raises(InvalidRequest, match="URL"):
            ledger.on(bad)
    for bad in (None, eu_url, Ledger(eu_url)):
        with pytest.raises(InvalidRequest, match=r"ledger.on\(url\)") as caught:
            add.using(ledger=bad)
        assert eu_url not in str(caught.value)
    with pytest.raises(InvalidRequest, match="carries no ledger"):
        add.using(ledger=ledger.on(eu_url)).using(key="k").request(1)


def test_commands_with_several_urls(ledger, postgres_url, eu_url):
    both = ["--schema", ledger.schema, "--url", postgres_url, "--url", eu_url]
    url = make_url(eu_url)
    name = f"{url.host}:{url.port}/{url.database}"
    done = invoke(["status", *both])
    assert (done.exit_code, done.stdout.count("Queues")) == (1, 1)
    assert f"== {name} ==\nthe database has no usable ledger" in done.stdout
    assert f"1 of 2 databases failed: {name}" in done.stderr
    assert url.password not in done.output

    assert invoke(["migrate", *both]).stdout.count("up to date") == 2
    with ledger.relay():
        done = invoke(["doctor", "--json", *both])
        problems = [
            [finding["check"] for finding in each["findings"] if finding["level"] == "problem"]
            for each in json.loads(done.stdout)
        ]
        assert (done.exit_code, problems) == (1, [[], ["relays"]])
    done = invoke(["pause", "default", *both])
    assert (done.exit_code, "takes one database" in done.stderr) == (2, True)
