import asyncio
import os
from contextlib import suppress
from threading import Event

import psycopg
import pytest
from sqlalchemy import text

from jobledger import JobCancelled, JobFailed, current_run
from tests.waiting import wait_until


@pytest.fixture(params=["python", "sql"])
def cancel(request, sql):
    if request.param == "python":
        return lambda job: job.cancel()
    return lambda job: sql("select cancel(%s)", job.id)[0][0]


@pytest.fixture
def outcomes(sql):
    query = "select outcome from runs where job_id = %s order by generation"
    return lambda job: [outcome for (outcome,) in sql(query, job.id)]


def test_a_waiting_job_is_cancelled_at_once(work, cancel, drain, leftovers):
    jobs = [work("a"), work("b", key=None), work("c", delay=3600)]
    done = work("d")
    assert [cancel(job) for job in jobs] == ["cancelled"] * 3
    drain()
    assert work.started == ["d"]
    assert cancel(jobs[0]) == cancel(done) == "already_settled"
    assert done.result(0) == "d"
    assert not leftovers()


def test_an_unknown_job_is_an_error(sql):
    with pytest.raises(psycopg.errors.NoDataFound, match="no job 9"):
        sql("select cancel(9)")


def test_a_coroutine_is_cancelled(ledger, work, cancel, outcomes, leftovers):
    with ledger.relay():
        job, following = work.running("a?"), work("b")
        assert cancel(job) == "stopping"
        following.result(20)
    with pytest.raises(JobCancelled):
        job.result(0)
    assert outcomes(job) == ["abandoned"]
    assert not leftovers()


def test_a_thread_keeps_its_key_until_it_ends_and_its_work_is_dropped(
    ledger, work, cancel, sql, outcomes
):
    sql("create table written (n int)")
    started, noticed, may_end = Event(), Event(), Event()

    @ledger.task
    def slow():
        run = current_run()
        run.db.execute(text(f"insert into {ledger.schema}.written values (1)"))
        started.set()
        wait_until(lambda: run.stopping)
        noticed.set()
        may_end.wait(20)
        return "late"

    with ledger.relay():
        job, following = slow.using(key="k").submit(), work("next")
        assert started.wait(20)
        assert cancel(job) == cancel(job) == "stopping"
        assert noticed.wait(20)
        work("other", key="j").result(20)
        assert (job.snapshot().state, work.started) == ("pending", ["other"])
        assert len(sql("select * from outbox where kind = 'stop'")) == 1
        may_end.set()
        following.result(20)
    assert (job.snapshot().state, job.snapshot().result) == ("cancelled", None)
    assert outcomes(job) == ["abandoned"]
    assert sql("select * from written") == []


@pytest.mark.parametrize("uses_db", [False, True])
def test_a_result_that_races_the_cancel_is_abandoned(ledger, sql, outcomes, drain, uses_db):
    sql("create table written (n int)")

    @ledger.task
    async def quick():
        run = current_run()
        if uses_db:
            await run.async_db.execute(text(f"insert into {ledger.schema}.written values (1)"))
        # This blocks the loop, so the relay has not heard of it when the handler returns.
        sql("select cancel(%s)", run.job_id)
        return "unused"

    job = quick.submit()
    drain()
    assert (job.snapshot().state, outcomes(job)) == ("cancelled", ["abandoned"])
    assert sql("select * from written") == []


@pytest.mark.parametrize("obeys", [True, False])
def test_a_child_process_is_asked_and_then_killed(ledger, work, tmp_path, outcomes, obeys):
    @ledger.task(isolation="process", stop_grace=20 if obeys else 0.1)
    def child():
        (tmp_path / f"{os.getpid()}.pid").touch()
        wait_until(lambda: obeys and current_run().stopping, 60)
        (tmp_path / "noticed").touch()

    with ledger.relay():
        job, following = child.using(key="k").submit(), work("next")
        (started,) = wait_until(lambda: list(tmp_path.glob("*.pid")))
        assert job.cancel() == "stopping"
        following.result(20)
        if not obeys:
            with pytest.raises(ProcessLookupError):
                os.kill(int(started.stem), 0)
    assert (tmp_path / "noticed").exists() == obeys
    assert outcomes(job) == ["abandoned"]


@pytest.mark.parametrize("worker", ["coroutine", "thread", "process"])
def test_a_timeout_is_a_failed_attempt(ledger, outcomes, drain, leftovers, worker):
    async def coroutine():
        await asyncio.Event().wait()

    def thread():
        wait_until(lambda: current_run().stopping)
        return "late"

    def process():
        Event().wait(60)

    isolation = "process" if worker == "process" else None
    declare = ledger.task(
        timeout=0.05, stop_grace=0, max_attempts=2, backoff=0, isolation=isolation
    )
    handler = {"coroutine": coroutine, "thread": thread, "process": process}[worker]
    job = declare(handler).using(key="k").submit()
    drain()
    with pytest.raises(JobFailed, match="timed out"):
        job.result(0)
    # A run whose timeout passes before its handler has begun is only handed back.
    assert [each for each in outcomes(job) if each != "released"] == ["timed_out"] * 2
    assert not leftovers()


def test_a_coroutine_that_swallows_its_cancellation_is_cancelled_again(ledger, sql):
    @ledger.task(timeout=0.05, stop_grace=0, max_attempts=1)
    async def careless():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    careless.submit()
    with ledger.relay():
        wait_until(lambda: ("timed_out",) in sql("select outcome from runs"))
