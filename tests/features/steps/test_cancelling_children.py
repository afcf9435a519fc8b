"""What cancelling a parent does to its children."""

import threading

import pytest

from jobledger import JobCancelled, current_run
from tests.features.agents.clients import Server
from tests.waiting import wait_until


@pytest.fixture
def server(postgres_url, ledger):
    with Server(postgres_url, ledger.schema) as server:
        yield server


def test_a_cancel_reaches_every_descendant_with_no_relay(ledger, total, run_all, states):
    @ledger.task
    def top() -> int:
        return current_run().call("total", total.request([1, 2]))

    job = top.submit()
    run_all(tasks=[top, total])
    assert job.cancel("not wanted") == "cancelled"
    assert states() == ["cancelled"] * 4
    assert job.snapshot().error == "not wanted"
    assert ledger.job(job.id + 3).snapshot().error == "its parent was cancelled"
    job.retry()
    run_all()
    assert job.result(0) == 6


def test_children_that_are_retried_without_their_cancelled_parent_run(
    ledger, total, run_all, states
):
    job = total.submit([1, 2, 3])
    run_all(tasks=[total])
    job.cancel()
    ledger.job(job.id + 1).retry(), ledger.job(job.id + 2).retry()
    run_all()
    assert states() == ["cancelled", "done", "done", "cancelled"]


def test_children_do_not_outlive_a_parent_that_had_to_keep_its_key(
    ledger, double, run_all, states, sql
):
    @ledger.task(on_crash="hold")
    def parent() -> None:
        current_run().gather("both", [double.request(1), double.request(2)])

    job = parent.using(key="k").submit()
    run_all(tasks=[parent])
    # What the core decides for a cancelled run whose relay is only presumed dead.
    decision = """select (_core_decision(_situation('cancel', 'suspended', true, false, false))
        || jsonb_build_object('revision', revision, 'hold_key', true))::json from _outbox
        where job_id = %s"""
    sql(f"select _write_decision(({decision}), array[%s]::bigint[])", job.id, job.id)
    assert states() == ["cancelled", "pending", "pending"]
    assert run_all() == [] and states() == ["cancelled"] * 3


def test_outside_agents_run_children_and_hear_of_their_parent_s_cancel(ledger, run_all, server):
    work = ledger.ref("work")

    @ledger.task
    def parent() -> list[str]:
        return current_run().gather("work", [work.request(n=1)])

    done, cancelled, agent = parent.submit(), parent.submit(), server.agent()
    run_all()
    first, second = agent.claim(limit=2, wait=20)
    assert cancelled.cancel() == "stopping" and agent.beat(first, second)
    first.finish(result="worked"), second.finish(result="late")
    wait_until(lambda: cancelled.snapshot().state == "cancelled")
    wait_until(lambda: run_all())
    assert done.result(0) == ["worked"]


@pytest.mark.parametrize("by", ["cancel", "replace"])
def test_a_cancelled_parent_keeps_its_key_until_its_running_child_ends(ledger, double, states, by):
    started, release = threading.Event(), threading.Event()

    @ledger.task
    def slow() -> None:
        started.set()
        release.wait(20)

    @ledger.task
    def parent() -> None:
        current_run().gather("both", [slow.request(), slow.using(delay=3600).request()])

    with ledger.relay():
        job = parent.using(key="k").submit()
        started.wait(20)
        wait_until(lambda: job.snapshot().waiting_on.startswith("children"))
        if by == "cancel":
            assert job.cancel("not wanted") == "stopping"
        behind = double.using(key="k", on_busy="queue" if by == "cancel" else by).submit(1)
        wait_until(lambda: ledger.job(job.id + 1).snapshot().waiting_on == "stopping: cancel")
        assert job.snapshot().waiting_on == "stopping: its children have yet to end"
        assert (job.cancel(), job.retry(), double.calls) == ("stopping", "stopping", [])
        release.set()
        assert behind.result(20) == 2
    assert states() == ["cancelled"] * 3 + ["done"]
    assert job.snapshot().error == (
        "not wanted" if by == "cancel" else f"replaced by job {behind.id}"
    )


def test_a_run_that_is_cancelled_as_it_suspends_takes_its_children_along(
    ledger, double, run_all, states
):
    @ledger.task
    def parent() -> None:
        try:
            current_run().call("one", double.request(1))
        finally:
            ledger.job(current_run().job_id).cancel()

    job = parent.submit()
    run_all()
    assert (states(), double.calls) == (["cancelled"] * 2, [])
    with pytest.raises(JobCancelled):
        job.result(0)
