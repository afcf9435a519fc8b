"""Suspending, resuming and completing jobs, as a feature does it."""

import pytest

from jobledger import testing

REASON = "approval"
keyed_or_not = pytest.mark.parametrize("key", [None, "k"])


class Waits:
    def __init__(self, sql):
        self._sql = sql

    def suspend(self, *jobs):
        self._call("_suspend_jobs", jobs, REASON)

    def resume(self, *jobs, reason=REASON):
        return sorted(self._call("_resume_jobs", jobs, reason))

    def complete(self, *jobs, reason=REASON):
        self._call("_complete_jobs", jobs, reason)

    def stage(self, job):
        query = "select stage from outbox where kind = 'start' and job_id = %s"
        return self._sql(query, job.id)[0].stage

    def _call(self, function, jobs, reason):
        ids = [job.id for job in jobs]
        return self._sql(f"select {function}(%s::bigint[], %s)", ids, reason)[0][0]


@pytest.fixture
def waits(sql):
    return Waits(sql)


@pytest.fixture
def admit(ledger):
    """Gives each key to its first job, and runs none."""
    return lambda: testing.drain(ledger, tasks=[])


@keyed_or_not
def test_a_suspended_job_runs_only_once_it_is_resumed(work, waits, drain, leftovers, key):
    job, _ = work("a", key=key), work("other", key=None)
    waits.suspend(job)
    drain()
    assert work.started == ["other"]
    assert (job.snapshot().state, job.snapshot().waiting_on) == ("pending", REASON)
    assert job.retry() == "already_pending"

    assert waits.resume(job, reason="something else") == []
    assert waits.resume(job) == [job.id]
    assert waits.resume(job) == []
    assert waits.stage(job) == ("waiting" if key else "ready")
    drain()
    assert (job.result(0), job.snapshot().generation) == ("a", 1)
    assert not leftovers()


def test_a_job_whose_turn_it_is_keeps_its_key(work, waits, admit, drain, leftovers):
    first, second = work("a"), work("b")
    admit()
    waits.suspend(first)
    drain()
    assert work.started == []
    assert second.snapshot().waiting_on == f"behind job {first.id}"
    waits.resume(first)
    assert waits.stage(first) == "ready"
    drain()
    assert work.started == ["a", "b"]
    assert not leftovers()


def test_a_job_that_resumes_without_its_key_joins_the_end_of_the_line(
    work, waits, admit, drain, leftovers
):
    _, second, third, _ = (work(name) for name in "abcd")
    admit()
    waits.suspend(second, third)
    waits.resume(third), waits.resume(second)
    assert [waits.stage(second), waits.stage(third)] == ["waiting", "waiting"]
    drain()
    assert work.started == ["a", "d", "c", "b"]
    assert not leftovers()


def test_a_job_that_had_no_turn_holds_up_no_other(work, waits, admit, drain):
    _, second, _ = (work(name) for name in "abc")
    admit()
    waits.suspend(second)
    drain()
    assert work.started == ["a", "c"]
    waits.resume(second)
    drain()
    assert work.started == ["a", "c", "b"]


@keyed_or_not
def test_a_resumed_job_waits_for_its_time(ledger, work, waits, drain, key):
    job = work("a", key=key, delay=3600)
    waits.suspend(job)
    waits.resume(job)
    assert waits.stage(job) == "timer"
    waits.suspend(job)
    testing.advance(ledger, 3600)
    drain()
    assert work.started == []
    waits.resume(job)
    drain()
    assert work.started == ["a"]


def test_a_locked_job_is_not_resumed_and_holds_up_no_other(work, waits, connect):
    locked, free = work("a", key=None), work("b", key=None)
    waits.suspend(locked, free)
    operator = connect()
    operator.execute("select cancel(%s)", [locked.id])
    assert waits.resume(locked, free) == [free.id]
    operator.rollback()
    assert waits.resume(locked, free) == [locked.id]


@keyed_or_not
def test_a_suspended_job_can_be_cancelled(work, waits, admit, drain, leftovers, key):
    job, _ = work("a", key=key), work("b", key=key)
    admit()
    waits.suspend(job)
    assert job.cancel() == "cancelled"
    assert waits.resume(job) == []
    waits.complete(job)
    drain()
    assert (job.snapshot().state, work.started) == ("cancelled", ["b"])
    assert not leftovers()


@keyed_or_not
def test_a_suspended_job_can_be_completed(work, waits, admit, drain, leftovers, key):
    job, behind = work("a", key=key), work("b", key=key)
    admit()
    waits.suspend(job)
    waits.complete(job, reason="something else")
    assert job.snapshot().state == "pending"
    waits.complete(job, behind)
    drain()
    assert (job.snapshot().state, job.snapshot().generation) == ("done", 0)
    assert work.started == ["b"]
    assert not leftovers()


def test_jobs_with_different_pasts_are_completed_together(ledger, waits, outcomes, leftovers):
    @ledger.task(backoff=3600)
    def flaky():
        raise ValueError

    tried = flaky.submit()
    testing.drain(ledger, raise_errors=False)
    fresh = flaky.submit()
    waits.suspend(tried, fresh)
    waits.complete(tried, fresh)
    ends = [(job.snapshot().state, job.snapshot().failures) for job in (tried, fresh)]
    assert ends == [("done", 1), ("done", 0)]
    assert (outcomes(tried), outcomes(fresh)) == (["failed"], [])
    assert not leftovers()
