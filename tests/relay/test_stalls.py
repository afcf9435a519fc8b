"""Work that does not move is reported, and holds up no other."""

import asyncio
import logging
import re
import threading

import pytest

from jobledger import Fail
from jobledger.relay.failure_log import LOGGED_IN_FULL
from tests.waiting import wait_until

REFUSE = """
create function refuse() returns trigger language plpgsql as $$
begin
    raise 'not this one';
end $$;
create trigger refusing before insert on _outcome for each row when (new.job_id = {})
execute function refuse()"""


@pytest.fixture(autouse=True)
def quick_reports(tune):
    tune(lasting_failure_after=0.1, stalled_after=0.5, loop_blocked_after=0.3, lock_timeout=0.2)


@pytest.fixture
def faults(sql):
    return lambda kind: [row.detail for row in sql("select * from faults where kind = %s", kind)]


def problems(ledger):
    return " ".join(each.detail for each in ledger.admin.doctor() if each.level == "problem")


@pytest.mark.parametrize(
    ("options", "stage"),
    [
        ({"key": None}, "claiming work from queue default"),
        ({"key": "k"}, "admission (admit)"),
        ({"key": None, "delay": 0.01}, "admission (timer)"),
    ],
    ids=["ready", "keyed", "timer"],
)
def test_a_stall_with_no_error_names_its_stage(
    ledger, work, connect, faults, caplog, options, stage
):
    stuck = work("stuck", queue="default", **options)
    with connect() as operator:
        operator.execute("select from _outbox for update")
        with ledger.relay() as relay:
            (detail,) = wait_until(lambda: faults("stalled"))
            said = f"{stage} has not got past job {stuck.id}"
            assert said in detail and said in caplog.text and said in problems(ledger)
            assert not relay.healthy
            assert work("other", key="another", delay=0.01).result(20) == "other"

            operator.rollback()
            assert stuck.result(20) == "stuck"
            wait_until(lambda: relay.healthy and not faults("stalled"))
    assert "stall detector works again" in caplog.text


def test_jobs_that_rightly_wait_are_no_stall(ledger, work, sql, faults, caplog, tune):
    tune(stalled_after=2, loop_blocked_after=60)  # A busy machine can hold a job up for less.

    @ledger.task(global_rate=(1, 3600))
    def limited(): ...

    ledger.queue("paused").pause()
    with ledger.relay(concurrency=1) as relay:
        work.running("holds its key and the only slot?")
        work("behind the key")
        work("waits for the slot", key=None)
        work("paused", key=None, queue="paused")
        ledger.submit_many([limited.request(), limited.request(), ledger.ref("unserved").request()])
        ((since,),) = sql("select now()")
        renewed = "select id from incarnations where renewed_at > %s + interval '3 s'"
        wait_until(lambda: sql(renewed, since))
        assert relay.healthy and not faults("stalled")
        work.finish("holds its key and the only slot?")
    assert "stall detector" not in caplog.text


def test_a_locked_table_is_reported_in_the_servers_words(ledger, work, connect, caplog):
    with ledger.relay() as relay, connect() as operator:
        operator.execute("lock table _outbox")
        wait_until(lambda: not relay.healthy and "claimer" in relay.failures)
        assert "lock timeout" in relay.failures["claimer"] and "lock timeout" in caplog.text
        wait_until(
            lambda: any("lock timeout" in (row.error or "") for row in ledger.admin.health())
        )
        assert f"backend {operator.info.backend_pid}" in problems(ledger)
        assert "_outbox" in problems(ledger)

        operator.rollback()
        assert work("after").result(20)
        wait_until(lambda: relay.healthy and not problems(ledger))
    assert "claimer works again" in caplog.text


def test_an_end_that_the_database_refuses_is_set_aside(ledger, work, sql, faults):
    jobs = ledger.submit_many(work.task.request(str(n)) for n in range(50))
    refused = jobs.pop(17)
    sql(REFUSE.format(refused.id))
    with ledger.relay() as relay:
        assert all(job.result(20) for job in jobs)
        (detail,) = wait_until(lambda: faults("failing_service"))
        assert f"job {refused.id}" in detail and "not this one" in detail
        assert work("later").result(20)

        sql("drop trigger refusing on _outcome")
        assert refused.result(20) == "17"
        wait_until(lambda: relay.healthy)
    assert work.started.count("17") == 1


def test_a_blocked_loop_stops_nothing_but_its_own_handlers(ledger, sql, faults, outcomes, caplog):
    unblock = threading.Event()

    @ledger.task(timeout=0.2, max_attempts=1)
    async def blocking():
        unblock.wait(60)

    @ledger.task
    async def behind():
        await asyncio.sleep(0)

    @ledger.task
    def threaded() -> int:
        return 1

    try:
        with ledger.relay(grace=0.1) as relay:
            blocker = blocking.submit()
            wait_until(lambda: blocker.snapshot().waiting_on == "stopping: timeout")
            waiting = behind.submit()
            assert threaded.submit().result(20) == 1
            assert "event loop" in wait_until(lambda: faults("blocked_loop"))[0]
            assert "unblock.wait(60)" in caplog.text
            assert not relay.healthy
            wait_until(lambda: set(outcomes(waiting)) <= {"released"})
        assert outcomes(blocker) == ["timed_out"]
        assert (waiting.snapshot().state, waiting.snapshot().failures) == ("pending", 0)
    finally:
        unblock.set()


def test_repeats_of_one_failure_are_summed_up(ledger, drain, caplog, tune, sql):
    tune(summarise_failures_every=3600, stalled_after=60, loop_blocked_after=60)

    @ledger.task
    async def declined():
        raise Fail("declined")

    @ledger.task(max_attempts=1)
    async def broken():
        raise KeyError("rare")

    ledger.submit_many([*(declined.request() for _ in range(500)), broken.request()])
    drain()
    lines = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert sum("Fail: declined" in line for line in lines) == LOGGED_IN_FULL
    assert sum("KeyError: 'rare'" in line for line in lines) == 1
    assert lines[-1].startswith("declined: fatal: Fail, on a last attempt, in 480 more runs")
    assert len(lines) == LOGGED_IN_FULL + 2
    views = re.findall(r"`(\w+)`", lines[-1])
    assert views and all("declined" in str(sql(f"table {view}")) for view in views)
