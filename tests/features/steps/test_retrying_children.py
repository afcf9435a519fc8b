"""A child's error, and what a retry or a prune then does to its parent."""

import pytest

from jobledger import JobFailed, current_run, testing


def test_a_childs_error_comes_once_all_have_settled_and_a_retry_mends_it(
    double, total, run_all, sql
):
    double.broken = {1, 3}
    job = total.submit([1, 2, 3])
    assert run_all()[-2:] == [("double", "fatal"), ("total", "fatal")]
    with pytest.raises(JobFailed, match="cannot double 1"):
        job.result(0)
    double.broken, double.calls = set(), []
    assert job.retry() == "retried"
    run_all()
    assert (job.result(0), double.calls) == (12, [1, 3])
    assert sql("select job_id from audit") == [(job.id,)]


def test_a_retry_goes_down_to_the_grandchild_that_failed(ledger, double, total, run_all):
    @ledger.task
    def top() -> list[int]:
        return current_run().gather("totals", [total.request([1, 2]), total.request([3])])

    double.broken = {2}
    job = top.submit()
    run_all()
    double.broken, double.calls = set(), []
    job.retry()
    run_all()
    assert (job.result(0), double.calls) == ([6, 6], [2])


def test_an_error_that_was_compensated_is_not_reopened(ledger, double, run_all):
    refunds = []

    @ledger.task
    def saga() -> int:
        try:
            return current_run().call("ship", double.request(1))
        except JobFailed:
            current_run().step("refund", refunds.append, 1)
            raise

    double.broken = {1}
    job = saga.submit()
    run_all()
    double.broken = set()
    job.retry()
    assert run_all() == [("saga", "fatal")]
    assert (refunds, double.calls) == ([1], [1])


def test_a_retry_from_a_step_forgets_the_later_waits_and_their_children(
    ledger, double, run_all, sql
):
    numbers = [1, 2]

    @ledger.task
    def flow() -> int:
        run = current_run()
        return run.call("double", double.request(run.step("choose", numbers.pop, 0)))

    double.broken = {1}
    job = flow.submit()
    run_all()
    assert sql("select retry(%s, from_step => 'choose')", job.id) == [("retried",)]
    run_all()
    assert (job.result(0), double.calls) == (4, [1, 2])


def test_errors_in_place_are_replayed_though_the_child_is_retried(ledger, double, run_all):
    @ledger.task
    def tolerant() -> list[str]:
        run, requests = current_run(), [double.request(n) for n in (1, 2, 3)]
        ends = run.gather("all", requests, return_exceptions=True)
        run.sleep("later", 60)
        return [type(end).__name__ for end in ends]

    double.broken = {1}
    job = tolerant.submit()
    run_all(tasks=[tolerant])
    ledger.job(job.id + 2).cancel()
    run_all()
    double.broken = set()
    ledger.job(job.id + 1).retry(), ledger.job(job.id + 2).retry()
    testing.advance(ledger, 60)
    run_all()
    assert job.result(0) == ["JobFailed", "JobCancelled", "int"]


def test_a_child_that_is_retried_in_time_is_waited_for_again(ledger, double, run_all):
    @ledger.task
    def parent() -> list[int]:
        return current_run().gather("both", [double.request(1), double.using(delay=60).request(2)])

    double.broken = {1}
    job = parent.submit()
    run_all()
    ledger.queue("default").pause()
    ledger.job(job.id + 1).retry()
    ledger.job(job.id + 2).cancel()
    assert run_all() == [] and job.snapshot().waiting_on.endswith(f"next job {job.id + 1}")


def test_children_outlive_a_prune_until_their_parent_is_done(
    ledger, double, total, run_all, states
):
    double.broken = {2}
    job = total.submit([1, 2])
    run_all()
    ledger.admin.prune(0, states=["done", "cancelled"])
    assert states() == ["failed", "done", "failed"]
    double.broken = set()
    job.retry()
    run_all()
    assert job.result(0) == 6
    ledger.admin.prune(0, states=["done"])
    assert states() == []
