"""Schedules that are put at run time."""

import asyncio
import json
from contextlib import closing
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from sqlalchemy import NullPool, make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from jobledger import Busy, Fail, InvalidRequest, JobNotFound, Ledger, LedgerError, testing
from jobledger.features.schedules import operations
from jobledger.features.schedules.scheduler import Scheduler
from tests.features.schedules.conftest import YEARLY, YEARS
from tests.waiting import wait_until

SECRET = "hunter2"


@pytest.fixture
def put(ledger):
    def put(name, version=1, cron=YEARLY, tx=None, **options):
        request = ledger.ref("t").using(**options).request(version=version)
        return ledger.schedules.put(name, request, cron=cron, tx=tx)

    return put


@pytest.fixture
def fire(ledger, run):
    """Fires all that is due, as a relay that declares nothing does."""

    def fire():
        while run(Scheduler(ledger._store).fire_put()).count:
            pass

    return fire


def test_two_relays_that_know_nothing_of_it_fire_each_slot_once(ledger, sql):
    with ledger.relay(), ledger.relay():
        for n in range(20):
            ledger.schedules.put(f"s{n}", ledger.ref("t").request(), every=1)
        wait_until(lambda: sql("select count(*) >= 40 from jobs") == [(True,)])
    jobs = sql("select event_id, accepted_at from jobs")
    assert len({job.event_id for job in jobs}) == len(jobs)
    assert all(datetime.fromisoformat(j.event_id.split(":", 2)[2]) <= j.accepted_at for j in jobs)


def test_a_job_has_the_request_s_options_and_exact_arguments(ledger, sql, skip, drain):
    options = {"queue": "q", "key": "k", "priority": 7, "group": "acme"}
    args, context = {"z": 2**70, "a": 1e22, "text": "%s '\x1e"}, {"tenant": "acme"}
    request = ledger.ref("t").using(**options, context=context).request(**args)
    ledger.schedules.put('a "b"', request, cron="@yearly", tz="Asia/Tokyo")
    skip(YEARS)
    drain()
    (job,) = sql("select *, args::text as text from jobs")
    assert (job.queue, job.key, job.priority, job.group_name) == tuple(options.values())
    assert (job.context, job.wake, job.text) == (context, 'a "b"', request.arguments)
    stored = ledger.schedules.get('a "b"')
    assert (stored.cron, stored.args, stored.context) == ("@yearly", args, context)
    assert stored.options == options | {"wake": 'a "b"'}
    assert (stored.last_job_id, stored.last_slot.hour) == (job.id, 15)
    assert [slot.year - stored.last_slot.year for slot in stored.next_slots(2)] == [1, 2]


def test_a_handler_s_put_commits_with_it_and_inherits_as_a_submit_does(ledger, sql, put, drain):
    tenant = ContextVar("tenant")
    ledger.carry(tenant)

    @ledger.task
    def subscribe(name: str):
        tenant.set("acme")
        ledger.schedules.put(name, ledger.ref("t").request(), cron=YEARLY)
        if name == "dropped":
            raise Fail("no")

    for name in ("kept", "dropped"):
        subscribe.using(group="g", context={"plan": 1}).submit(name)
    drain()
    (kept,) = ledger.schedules.list()
    assert (kept.name, kept.options) == ("kept", {"wake": "kept", "group": "g"})
    assert kept.context == {"plan": 1, "tenant": "acme"}


def test_an_equal_put_changes_and_locks_nothing(put, sql, connect):
    assert put("s") == "created"
    before = sql("select xmin::text, xmax::text, * from _schedule")
    assert put("s", tx=connect()) == "unchanged"
    assert sql("select xmin::text, xmax::text, * from _schedule") == before
    changes = [{"version": 2}, {"key": "k"}, {"context": {"a": 1}}, {"cron": "@daily"}]
    assert [put("s", **change) for change in changes] == ["changed"] * 4
    assert sql("select distinct action, subject from audit") == [("put_schedule", "s")]


def test_a_change_keeps_a_slot_that_is_due_and_adds_no_earlier_one(put, skip, fire, fired):
    put("due", 1, "@hourly")
    put("not due", 2, "0 0 29 2 *")
    skip(7200)
    put("due", 3, "0 0 29 2 *")
    put("not due", 4, "@hourly")
    fire()
    assert fired() == [3]


def test_a_change_after_its_slot_was_worked_out_wins(ledger, put, run, skip, sql, fired):
    put("s")
    skip(YEARS)
    firing = Scheduler(ledger._store).fire_put()
    find = next(firing)
    write = firing.send(sql(find.sql.replace("{schema}.", ""), *find.params))
    put("s", 2, "@monthly")
    assert sql(write.sql.replace("{schema}.", ""), *write.params) == [(0, {})]
    assert fired() == []


def test_a_pause_survives_a_put_and_resume_skips_missed_slots(ledger, put, skip, fire, fired, sql):
    schedules = ledger.schedules
    put("s")
    assert [schedules.pause("s", why="unpaid"), schedules.pause("s")] == [
        "paused",
        "already_paused",
    ]
    put("s", 2, "@monthly")
    skip(YEARS)
    fire()
    assert (schedules.get("s").paused, schedules.get("s").next_slots()) == (True, [])
    assert [schedules.resume("s"), schedules.resume("s")] == ["resumed", "not_paused"]
    coming = schedules.get("s").next_slot
    assert timedelta(0) < coming - ledger.admin.now() <= timedelta(31)
    fire()
    assert (fired(), sql("select next_slot from schedules")) == ([], [(coming,)])
    skip(YEARS)
    fire()
    assert [schedules.delete("s"), schedules.delete("s")] == ["deleted", "not_found"]
    skip(YEARS)
    fire()
    assert (fired(), schedules.get("s")) == ([2], None)
    assert [(a.action.split("_")[0], a.why) for a in sql("select * from audit order by id")] == [
        *(("pause", "unpaid"), ("put", None), ("resume", None), ("delete", None))
    ]


def test_a_trigger_leaves_the_slots_alone(ledger, put, sql):
    put("s", key="k", on_busy="reject")
    before = ledger.schedules.get("s")
    job = ledger.schedules.trigger("s", who="ann")
    assert (job.snapshot().args, ledger.schedules.get("s")) == ({"version": 1}, before)
    with pytest.raises(Busy):
        ledger.schedules.trigger("s")
    assert sql("select trigger_schedule('s') a, trigger_schedule('x')") == [
        ("key_busy", "not_found")
    ]
    assert sql("select job_id, subject, who from audit") == [(job.id, "s", "ann")]


def test_a_trigger_from_one_page_counts_once(ledger, put, fired):
    put("s")
    shown_at = ledger.admin.now()
    answers = [ledger.admin.repair("trigger_schedule", "s", shown_at=shown_at) for _ in range(2)]
    assert (answers, fired()) == (["triggered", "stale"], [1])


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_every_async_call_joins_a_transaction(ledger, postgres_url, sql, driver):
    schedules, request = ledger.schedules, ledger.ref("t").request()
    url = make_url(postgres_url).set(drivername=f"postgresql+{driver}")

    async def main():
        async with AsyncSession(create_async_engine(url, poolclass=NullPool)) as tx:
            for refused in (schedules.apause, schedules.aresume, schedules.atrigger):
                with pytest.raises(JobNotFound, match="no schedule 's'"):
                    await refused("s", tx=tx)
            assert await schedules.aput("s", request, every=timedelta(hours=1), tx=tx) == "created"
            assert await schedules.aget("s") is None
            assert await schedules.apause("s", tx=tx) == "paused"
            assert await schedules.aresume("s", tx=tx) == "resumed"
            assert (await schedules.atrigger("s", tx=tx)).id
            assert (await schedules.aget("s", tx=tx)).every == 3600
            assert [s.name for s in await schedules.alist("s", tx=tx)] == ["s"]
            assert await schedules.adelete("s", tx=tx) == "deleted"
            await schedules.aput("s", request, every=60, tx=tx)

    asyncio.run(main())
    assert sql("table schedules") == sql("table jobs") == sql("table audit") == []


def test_listing_by_prefix_and_in_pages(ledger, put, monkeypatch):
    monkeypatch.setattr(operations, "PAGE", 2)
    names = ["a", "a%", "a%:1", "a%:é", "a%:\U0010ffff!", "ab", "b"]
    for name in names:
        put(name)

    def listed(*args, **options):
        return [schedule.name for schedule in ledger.schedules.list(*args, **options)]

    assert (listed(), listed("a%:"), listed(after="a%", limit=3)) == (names, *[names[2:5]] * 2)


def test_why_one_cannot_fire_is_hidden_from_readers(ledger, put, sql, skip, fire, role):
    put("s", 1)
    sql("alter table _job add constraint hushhush check (false)")
    skip(YEARS)
    fire()

    def shown(admin):
        (fault,) = admin.faults(kind="late_schedule")
        return "hushhush" in fault.detail

    with ledger.admin.acting_as(None, payloads=False):
        assert not shown(ledger.admin)
    with closing(Ledger(role("read"), ledger.schema)) as other:
        assert not shown(other.admin)
        role("repair")
        assert shown(other.admin) and shown(ledger.admin)


def test_one_that_cannot_fire_delays_no_other(ledger, put, sql, connect, skip, fire, fired, caplog):
    ledger.queue("small", max_pending=2)
    for n in range(30):
        put(
            f"s{n}",
            n,
            **({"queue": "small"} if n % 6 == 0 else {"key": f"k{n}", "on_busy": "reject"}),
        )
    sql("alter table _event_id add constraint refuses check (event_id !~ ':s10:')")
    ledger.ref("t").using(key="k7").submit(version=-1)
    ledger.ref("t").using(key="k8", on_busy="reject", tx=(racer := connect())).submit(version=-2)
    sql("update _schedule set tz = 'Mars/Olympus' where name = 's9'")
    put("s11", 99, tx=(changer := connect()))
    skip(YEARS)
    fire()
    assert {n for n in fired() if n % 6} == {-1, *(n for n in range(30) if n % 6)} - {*range(7, 12)}
    assert sum(n % 6 == 0 for n in fired()) == 2
    faults = " ".join(row.detail for row in sql("table faults") if row.kind == "late_schedule")
    assert "and 2 more cannot fire" in faults
    for cause in ("max_pending", "lock", "Mars/Olympus", "refuses"):
        assert cause in faults and cause in caplog.text

    racer.rollback()
    changer.commit()
    sql("update _schedule set tz = 'UTC'; alter table _event_id drop constraint refuses")
    sql("select bound_queue('small', null)")
    skip(10)
    fire()
    assert sorted(fired()) == sorted({-1, 99, *range(30)} - {7, 11})
    assert sql("select name from schedules where last_job_id is null") == [("s7",)]
    assert sql("select kind from faults where kind = 'late_schedule'") == []


def test_a_due_schedule_with_no_relay_is_a_fault(put, sql, skip):
    put("s")
    skip(YEARS)
    (fault,) = sql("table faults")
    assert (fault.kind, fault.subject, sql(fault.remedy)[0].name) == ("late_schedule", "s", "s")


def test_relays_read_only_what_is_due_and_so_many_bytes(put, sql, connect, skip):
    put("s")
    sql("""insert into _schedule (name, definition, task, every, tz, since, declared, options,
            arguments, next_slot)
        select n, '', 't', 60, 'UTC', now(), false, '{"task":"t"}', '{}', now() + interval '1 h'
        from generate_series(1, 5000) n""")

    def rows_read(statement):
        counted = """select seq_tup_read + coalesce(idx_tup_fetch, 0) from pg_stat_xact_user_tables
            where relid = '_schedule'::regclass"""
        sql("begin")
        ((before,),), _, ((after,),) = sql(counted), sql(statement), sql(counted)
        sql("rollback")
        return after - before

    assert rows_read("select _survey_outbox(gen_random_uuid()), count(*) from faults") < 10
    skip(7200)
    assert rows_read("select _find_due_schedules(null, 10, 1000000)") < 50
    ((found,),) = sql("select _find_due_schedules(null, 10, 30)")
    assert len(json.loads(found)[1]) == 3


def test_advance_fires_each_slot_in_a_test_s_transaction(ledger, connect, echo):
    tx = connect()
    for name, every in ("often", 1), ("seldom", 5), ("paused", 1):
        ledger.schedules.put(name, echo.request(name), every=every, tx=tx)
    ledger.schedules.pause("paused", tx=tx)
    testing.advance(ledger, 10, tx=tx)
    results = [ran.result for ran in testing.drain(ledger, tx=tx)]
    assert sorted(results) == ["often"] * 10 + ["seldom"] * 2
    with testing.inside(ledger, tx):
        assert ledger.schedules.get("seldom").next_slot > datetime.now(UTC) + timedelta(seconds=5)
        ledger.schedules.trigger("paused")
        assert [ran.result for ran in testing.drain(ledger)] == ["paused"]


def test_no_one_else_can_take_a_slot_s_event_id(ledger, sql):
    taken = "schedule:s:2030-01-01T00:00:00Z"
    with pytest.raises(InvalidRequest, match="reserved"):
        ledger.ref("t").using(event_id=taken)
    for statement in (
        "select submit('t', event_id => %s)",
        "select publish('a', '1', event_id => %s)",
        "select _accept_jobs(json_object(array['task', 't', 'event_id', %s])::text, '{}', 'own')",
    ):
        with pytest.raises(psycopg.errors.InvalidParameterValue, match="reserved"):
            sql(statement, taken)
    assert ledger.ref("t").using(event_id="schedules:1").submit()


@pytest.mark.parametrize(("has", "lacks"), [("submit", "repair"), ("repair", "submit")])
def test_a_put_needs_both_accesses(role, schema, connect, ledger, has, lacks):
    with closing(Ledger(role(has), schema)) as theirs:
        request, tx = theirs.ref("t").request(), connect()
        with pytest.raises(LedgerError, match=f"permission denied.*'{lacks}'"):
            theirs.schedules.put("s", request, every=5)
        tx.execute(f'set role "{role.name}"')
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            ledger.schedules.put("s", request, every=5, tx=tx)
        tx.rollback()
        role(lacks)
        assert theirs.schedules.put("s", request, every=5) == "created"
        assert theirs.schedules.trigger("s").id


def test_a_reader_sees_no_arguments_and_changes_nothing(role, schema, put):
    put("s", SECRET, context={"token": SECRET}, key="k")
    with psycopg.connect(role("read")) as connection:
        assert SECRET not in str(connection.execute(f"table {schema}.schedules").fetchall())
    with closing(Ledger(role("read"), schema)) as theirs:
        schedules = theirs.schedules
        assert [(s.args, s.context, s.options["key"]) for s in schedules.list()] == [
            (None, None, "k")
        ]
        for refused in (schedules.pause, schedules.resume, schedules.trigger, schedules.delete):
            with pytest.raises(LedgerError, match="permission denied"):
                refused("s")
        role("repair")
        assert schedules.get("s").args == {"version": SECRET}
