"""Handlers that wait for other jobs on a worker, and so keep those from starting."""

from contextlib import suppress

import pytest

from jobledger import LedgerError, ResultTimeout, current_run, testing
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
        # A slow claim can show as a stall too, for a moment.
        (detail,) = wait_until(lambda: [each for each in stalls(ledger) if "run.call" in each])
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


def test_a_wait_for_a_job_that_the_run_holds_up_is_a_fault(ledger, monkeypatch):
    def wait_for_child(task: str, options: dict, in_batch: bool = False):
        child = ledger.ref(task).using(**options)
        if in_batch:
            batch = ledger.batch(f"of {current_run().job_id}")
            batch.add([child.request(task="none", options={})], tx=None)
            batch.seal(tx=None)
            batch.wait(60)
        elif task != "none":
            child.using(tx=None).submit(task="none", options={}).result(60)

    plain = ledger.task(name="plain")(wait_for_child)
    isolated = ledger.task(name="isolated", isolation="process")(wait_for_child)
    fleet = ledger.task(name="fleet", global_concurrency=2)(wait_for_child)
    grouped = ledger.task(name="grouped", group_concurrency=1)(wait_for_child)

    @ledger.task
    async def own_result():
        await ledger.job(current_run().job_id).aresult(60)

    causes = {
        plain.using(key="a").submit("plain", {"key": "a"}): "needs the key",
        plain.using(key="b").submit("plain", {"key": "b"}, True): "needs the key",
        isolated.using(key="c").submit("plain", {"key": "c"}): "needs the key",
        fleet.submit("fleet", {}): "global_concurrency",
        fleet.submit("fleet", {}, True): "global_concurrency",
        grouped.using(group="g").submit("grouped", {}): "group_concurrency",
        own_result.submit(): "cannot end before",
    }
    # These two wait for jobs that no relay serves, and do not hold them up.
    plain.using(key="d").submit("elsewhere", {"key": "e"})
    grouped.using(group="h").submit("elsewhere", {})
    # A fault names only the first five, so read them all at their source.
    seen, look = [{}], BlockedWorkers.oldest_items
    monkeypatch.setattr(
        BlockedWorkers, "oldest_items", lambda it: seen.append(look(it)) or seen[-1]
    )
    with ledger.relay(grace=0) as relay:
        wait_until(lambda: len(seen[-1]) >= len(causes))
        found = {int(run.split()[1]): item for run, item in seen[-1].items()}
        assert found.keys() == {job.id for job in causes}
        assert all(cause in found[job.id] for job, cause in causes.items())
        wait_until(lambda: "has not got past its wait for" in "".join(stalls(ledger)))
        ledger.admin.cancel(state="pending")
        wait_until(lambda: relay.healthy and not stalls(ledger))


def test_a_drain_does_not_hang_on_a_handler_that_waits(ledger):
    done = ledger.task(name="child")(lambda: 7).submit()
    testing.drain(ledger)

    @ledger.task
    def parent():
        assert done.result() == 7
        ledger.ref("child").using(tx=None).submit().result()

    parent.submit()
    with pytest.raises(LedgerError, match=r"waits for job \d+, but drain\(\) runs one job at a"):
        testing.drain(ledger)
