"""Declared schedules."""

from datetime import UTC, datetime

import pytest

from jobledger import InvalidRequest, Ledger, ScheduledWake, current_run
from jobledger.features.schedules.scheduler import Scheduler
from tests.features.schedules.conftest import HOURLY, YEARLY, YEARS
from tests.waiting import wait_until


@pytest.fixture
def deploy(ledger, postgres_url, sql, tune, fired):
    """Starts the scheduler of one version of an application, and returns its turn."""
    tune(declare_schedules_every=0)
    # Far from any slot, and a year before a leap day, whenever the test runs.
    sql("select _shift_clock(extract(epoch from '2031-03-10 10:20Z' - _read_clock()))")

    def deploy(version, cron=YEARLY, **options):
        app = Ledger(postgres_url, ledger.schema)
        app.schedule("s", app.ref("t").using(**options).request(version=version), cron=cron)
        scheduler = Scheduler(app._store)

        def turn():
            before = len(fired())
            ledger._database.run(scheduler.fire_declared())
            return len(fired()) - before

        turn()
        return turn

    return deploy


def test_a_schedule_that_is_refused_stops_no_other_and_no_relay(ledger, sql, skip, drain, tune):
    tune(lasting_failure_after=0)
    for name in ("bad", "good"):
        ledger.schedule(name, ledger.ref(name).request(), cron=YEARLY)
    sql("alter table _job add check (task <> 'bad')")
    drain()
    skip(YEARS)
    with ledger.relay() as relay:
        wait_until(lambda: "schedule 'bad' cannot fire" in "".join(relay.failures.values()))
    assert sql("select task from jobs") == [("good",)]


def test_two_relays_fire_each_slot_once(ledger, sql):
    reasons = []

    @ledger.task
    async def tick():
        reasons.append(current_run().reason)

    ledger.schedule("ticks", tick.request(), cron="* * * * * *")
    with ledger.relay(), ledger.relay():
        wait_until(lambda: len(reasons) >= 2)
    assert set(reasons) == {ScheduledWake("ticks")}
    jobs = sql("select event_id, accepted_at from jobs order by id")
    slots = [datetime.fromisoformat(job.event_id.removeprefix("schedule:ticks:")) for job in jobs]
    assert slots == sorted(set(slots))
    assert all(slot <= job.accepted_at for slot, job in zip(slots, jobs, strict=True))


def test_one_catch_up_and_only_by_a_relay_that_declares_it(ledger, sql, deploy, skip, fired):
    deploy(1)
    skip(YEARS)
    ledger.relay().run(until_idle=True)
    assert fired() == []
    ledger.schedule("s", ledger.ref("t").request(version=1), cron=YEARLY)
    for _ in range(2):
        ledger.relay().run(until_idle=True)
        assert fired() == [1]
    new_year = datetime(ledger.admin.now().year, 1, 1, tzinfo=UTC)
    assert sql("select last_slot from schedules") == [(new_year,)]


@pytest.mark.parametrize("cron", [YEARLY, "0 0 29 2 *"])
def test_a_slot_that_falls_due_in_a_deploy_fires_once(deploy, skip, fired, cron):
    old = deploy(1)
    skip(YEARS)
    new = deploy(2, cron)
    assert (fired(), old(), new()) == ([2], 0, 0)


def test_so_does_one_in_the_deploy_that_upgrades_from_0_1_0(deploy, sql, skip, fired):
    deploy(1)
    sql("update _schedule set next_slot = null, options = null, arguments = null")
    skip(YEARS)
    deploy(2)
    assert fired() == [2]


def test_a_new_timing_fires_no_earlier_slot(deploy, skip, fired):
    deploy(1, "0 0 29 2 *")
    skip(7200)
    deploy(2, HOURLY)()
    assert fired() == []


def test_a_replaced_definition_fires_nothing(deploy, skip, fired):
    old, new = deploy(1, "* * * * * *"), deploy(2, "* * * * * *")
    before = len(fired())
    skip(1)
    assert (old(), new()) == (0, 1)
    assert fired()[before:] == [2]


def test_an_old_definition_returns_only_when_the_new_has_no_relay(deploy, sql, skip):
    deploy(1)
    deploy(1, HOURLY)
    restarted = deploy(1)
    assert sql("select cron from schedules") == [(HOURLY,)]
    skip(16)
    assert restarted() == 0
    assert sql("select cron from schedules") == [(YEARLY,)]


def test_a_slot_that_falls_due_in_a_rollback_fires_once(deploy, sql, skip, fired):
    deploy(1)
    deploy(2)
    skip(YEARS)
    deploy(1)()
    assert fired() == [1]


def test_a_pause_survives_a_deploy(ledger, deploy, skip, fired):
    deploy(1)
    assert ledger.schedules.pause("s") == "paused"
    turn = deploy(2, "@monthly")
    skip(YEARS)
    turn()
    ledger.schedules.resume("s")
    turn()
    assert fired() == []
    skip(YEARS)
    turn()
    assert fired() == [2]


def test_an_open_pause_delays_no_other_schedule(ledger, connect, skip, sql, drain):
    for name in "ab":
        ledger.schedule(name, ledger.ref(name).request(), cron=YEARLY)
    drain()
    ledger.schedules.pause("a", tx=connect())
    skip(YEARS)
    drain()
    assert sql("select task from jobs") == [("b",)]


def test_anyone_can_trigger_one_but_not_put_or_delete_it(ledger, deploy, skip, fired):
    deploy(1)
    schedules, request = ledger.schedules, ledger.ref("t").request(version=2)
    assert schedules.trigger("s").snapshot().args == {"version": 1}
    for refused in (lambda: schedules.put("s", request, every=5), lambda: schedules.delete("s")):
        with pytest.raises(InvalidRequest, match="is declared in code"):
            refused()
    skip(61)
    assert (schedules.delete("s"), schedules.put("s", request, every=5)) == ("deleted", "created")


def test_its_own_application_needs_no_relay_to_list_pause_and_trigger_it(ledger, fired):
    for name in "ace":
        ledger.schedule(name, ledger.ref("t").request(version=name), every=3600)
    schedules = ledger.schedules
    schedules.put("b", ledger.ref("t").request(), every=60)
    assert [(s.name, s.declared) for s in schedules.list(limit=2)] == [("a", True), ("b", False)]
    unstored = schedules.get("c")
    schedules.trigger("c")
    assert (schedules.pause("a"), fired()) == ("paused", ["c"])
    assert schedules.get("c")._replace(next_slot=None) == unstored._replace(next_slot=None)
    for refused in (
        schedules.delete,
        lambda n: schedules.put(n, ledger.ref("t").request(), every=5),
    ):
        with pytest.raises(InvalidRequest, match="is declared in code"):
            refused("e")


def test_a_declaration_does_not_take_a_name_that_was_put(ledger, deploy, sql, skip, fired, caplog):
    ledger.schedules.put("s", ledger.ref("t").request(version=0), cron=YEARLY)
    turn = deploy(1)
    assert "one of that name was put" in caplog.text
    assert ledger.schedules.get("s").args == {"version": 0}
    ((remedy,),) = sql("select remedy from faults where kind = 'schedule_clash'")
    sql(remedy)
    turn()
    assert (ledger.schedules.get("s").args, sql("table faults")) == ({"version": 1}, [])


def test_a_busy_key_skips_the_slot(ledger, sql, connect, deploy, skip, fired):
    turn, caller = deploy(1, key="k", on_busy="reject"), connect()
    ledger.ref("t").using(key="k", on_busy="reject", tx=caller).submit(version=0)
    skip(YEARS)
    turn()
    assert sql("select last_slot, error ~ 'lock' from schedules") == [(None, True)]
    caller.commit()
    skip(10)
    turn()
    assert sql("select last_slot is not null, last_job_id from schedules") == [(True, None)]
    assert fired() == [0]


def test_a_full_queue_puts_the_slot_off(ledger, deploy, skip, fired):
    ledger.queue("q", max_pending=1)
    filler = ledger.ref("t").using(queue="q").submit(version=0)
    turn = deploy(1, queue="q")
    skip(YEARS)
    turn()
    assert fired() == [0]
    filler.cancel()
    skip(10)
    turn()
    assert fired() == [0, 1]


@pytest.mark.parametrize(
    ("cron", "tz", "options", "cause"),
    [
        ("61 * * * *", "UTC", {}, "bad minute"),
        ("daily", "UTC", {}, "number of fields"),
        ("0 0 31 2 *", "UTC", {}, "day-of-month"),
        (5, "UTC", {}, "cron must be a str"),
        (YEARLY, "Mars/Olympus", {}, "no time zone"),
        (YEARLY, "Europe", {}, "no time zone"),
        (YEARLY, "../x", {}, "no time zone"),
        (YEARLY, "UTC", {"event_id": "e"}, "its own event_id"),
        (YEARLY, "UTC", {"depends_on": [1]}, "leave depends_on out"),
        ("0 * * * *", "UTC", {}, "declared twice"),
    ],
)
def test_bad_schedules_are_refused(cron, tz, options, cause):
    ledger = Ledger()
    ledger.schedule("s", ledger.ref("t").request(), cron=YEARLY)
    with pytest.raises(InvalidRequest, match=cause):
        ledger.schedule("s", ledger.ref("t").using(**options).request(), cron=cron, tz=tz)
