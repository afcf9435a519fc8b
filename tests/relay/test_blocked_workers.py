"""Handlers that wait for other jobs on a worker, until none is left to run those."""

from contextlib import suppress

import pytest

from jobledger import ResultTimeout, current_run
from jobledger.relay.blocked_workers import BlockedWorkers
from tests.waiting import wait_until


@pytest.fixture(autouse=True)
def quick_reports(tune):
    tune(lasting_failure_after=0.1, stalled_after=0.3)


def stalls(ledger):
    return [fault.detail for fault in ledger.admin.faults(kind="stalled")]


@pytest.mark.parametrize("how", ["result", "poll", "stream", "batch", "coroutine", "process"])
def test_waits_that_fill_a_pool_are_a_fault(ledger, how):
    def parent(is_child: bool = False):
        if is_child:
            return
        if how == "batch":
            batch = ledger.batch(f"of {current_run().job_id}")
            batch.add([task.request(True)], tx=None)
            batch.seal(tx=None)
            batch.wait(30)
            return
        job = task.using(tx=None).submit(True)
        while how == "poll":
            with suppress(ResultTimeout):
                return job.result(0.01)
        list(job.stream(timeout=30)) if how == "stream" else job.result(30)

    async def aparent(is_child: bool = False):
        if not is_child:
            await (await task.using(tx=None).asubmit(True)).aresult(30)

    options = {"isolation": "process"} if how == "process" else {}
    task = ledger.task(name="parent", **options)(aparent if how == "coroutine" else parent)
    parents = ledger.submit_many([task.request()] * 2)
    with ledger.relay(concurrency=2, grace=0) as relay:
        (detail,) = wait_until(lambda: stalls(ledger))
        assert "parent" in detail and "run.call or run.gather" in detail and not relay.healthy
        with ledger.relay():
            assert [job.result(30) for job in parents] == [None, None]
        wait_until(lambda: relay.healthy and not stalls(ledger))


def test_a_full_pool_that_holds_up_nothing_is_no_fault(ledger, monkeypatch):
    seen, look = [], BlockedWorkers.oldest_items
    monkeypatch.setattr(BlockedWorkers, "oldest_items", lambda it: seen.append(look(it)) or {})
    elsewhere = ledger.ref("elsewhere").submit()

    @ledger.task
    def follow():
        current_run().emit("waiting")
        elsewhere.result(30)

    job = follow.submit()
    with ledger.relay(concurrency=1, grace=0):
        next(job.stream(timeout=30))
        # The first looks may go by a survey from before the claim.
        enough = len(seen) + 10
        wait_until(lambda: len(seen) > enough and not any(seen[-5:]))
        follow.submit()
        wait_until(lambda: seen[-1])
        ledger.admin.cancel(state="pending")
