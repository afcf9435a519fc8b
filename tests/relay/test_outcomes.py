"""Results, retries and errors."""

import asyncio
import logging
from datetime import timedelta

import pytest

from jobledger import (
    Backoff,
    Fail,
    JobFailed,
    JobNotFound,
    Ledger,
    ResultTimeout,
    Retry,
    current_run,
)
from jobledger.errors import DeliveryError
from tests.waiting import wait_until


@pytest.fixture
def runs(sql):
    return lambda: sql("select * from runs order by job_id, generation")


def test_a_job_from_pending_to_done(ledger, task, sql):
    job = task(lambda: {"paid": True}).using(key="k", event_id="e").submit()
    before = job.snapshot()
    assert (before.state, before.result, before.settled_at) == ("pending", None, None)
    with pytest.raises(ResultTimeout):
        job.result(0)
    ledger.relay().run(until_idle=True)
    after = asyncio.run(job.asnapshot())
    assert job.result(0) == asyncio.run(job.aresult(0)) == after.result == {"paid": True}
    assert (after.task, after.key, after.event_id, after.state) == ("t", "k", "e", "done")
    assert after.revision > before.revision and after.settled_at > after.accepted_at
    assert sql("select lifecycle from sessions") == [("exited",)]
    assert sql("select * from outbox") == []
    with pytest.raises(JobNotFound):
        ledger.job(job.id + 1).result(0)


def test_retries_back_off_and_every_error_is_kept(ledger, task, runs, caplog):
    def flaky():
        if (attempt := current_run().attempt) < 3:
            raise ValueError(f"try {attempt}")
        return attempt

    job = task(flaky, backoff=Backoff(0.05, factor=4, jitter=0)).submit()
    ledger.relay().run(until_idle=True)
    assert (job.result(0), job.snapshot().failures, job.snapshot().error) == (3, 2, None)
    first, second, third = runs()
    assert [run.outcome for run in runs()] == ["failed", "failed", "done"]
    assert first.error.startswith("ValueError: try 1") and "in flaky" in first.error
    assert second.error.startswith("ValueError: try 2")
    assert third.started_at - second.started_at >= timedelta(seconds=0.2)
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert any(f"job {job.id} (t)" in line and "try 1" in line for line in warnings)


@pytest.mark.usefixtures("keep_claimed_jobs")
def test_jobs_that_fail_together_do_not_return_together(ledger, sql):
    broken = ledger.task(name="t", backoff=1000)(lambda: 1 / 0)
    ledger.submit_many(broken.request() for _ in range(50))
    ledger.relay().run(until_idle=True)
    waits = [
        wait.total_seconds()
        for (wait,) in sql("select due_at - ended_at from outbox join runs using (job_id)")
    ]
    assert len(waits) == 50 and 749 < min(waits) < max(waits) - 100 and max(waits) < 1001


@pytest.mark.parametrize("error", [KeyError, SystemExit, asyncio.CancelledError])
def test_the_last_attempt_fails_the_job(ledger, task, runs, error):
    def broken():
        raise error("why")

    job = task(broken, max_attempts=3, backoff=0).submit()
    ledger.relay().run(until_idle=True)
    with pytest.raises(JobFailed, match=error.__name__) as failure:
        job.result(0)
    assert (failure.value.job_id, len(runs())) == (job.id, 3)


def test_retry_waits_and_costs_no_attempt(ledger, task, runs):
    def snoozing():
        if current_run().generation < 4:
            raise Retry(after=timedelta(seconds=0.05))
        return current_run().attempt

    job = task(snoozing, max_attempts=1).submit()
    ledger.relay().run(until_idle=True)
    assert job.result(0) == 1
    assert [run.outcome for run in runs()] == ["snoozed"] * 3 + ["done"]
    assert runs()[3].started_at - runs()[0].started_at >= timedelta(seconds=0.15)


@pytest.mark.usefixtures("keep_claimed_jobs")
def test_different_waits_share_a_statement_and_each_job_gets_its_own(ledger, sql):
    count, started, all_started = 3000, [], asyncio.Event()

    @ledger.task
    async def snooze(seconds: int):
        started.append(seconds)
        if len(started) == count:
            all_started.set()
        await all_started.wait()
        raise Retry(after=seconds)

    ledger.submit_many(snooze.request(3600 + n) for n in range(count))
    ledger.relay(concurrency=count).run(until_idle=True)
    runs = sql("select args, due_at, ended_at from jobs join runs on id = job_id order by id")
    waits = [(run.due_at - run.ended_at).total_seconds() for run in runs]
    assert waits == [run.args["seconds"] for run in runs] == list(range(3600, 3600 + count))
    # A statement reads the clock once.
    assert len({run.ended_at for run in runs}) <= 5


@pytest.mark.parametrize(("asked", "wait"), [(None, 1000), (100, 1000), (5000, 5000)])
def test_a_failure_waits_for_its_backoff_or_as_long_as_it_asks(ledger, task, sql, asked, wait):
    def refused():
        raise DeliveryError("busy", retry_after=asked)

    task(refused, backoff=Backoff(1000, jitter=0)).submit()
    ledger.relay().run(until_idle=True)
    waits = sql("select failures, due_at - ended_at from jobs join runs on id = job_id")
    assert waits == [(1, timedelta(seconds=wait))]


def test_fail_skips_the_attempts_that_are_left(ledger, task, runs):
    def hopeless():
        raise Fail("no such card")

    job = task(hopeless).submit()
    ledger.relay().run(until_idle=True)
    with pytest.raises(JobFailed, match="no such card"):
        job.result(0)
    assert len(runs()) == 1


def test_one_bad_job_does_not_strand_its_batch(ledger, sql):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    errors = {3: ValueError("\0\x1e\x1b[2J\ud800" + "x" * 1_000_000), 4: Unprintable()}

    @ledger.task(max_attempts=2, backoff=0)
    async def work(n: int) -> int:
        if n in errors:
            raise errors[n]
        return n

    ledger.submit_many(ledger.ref("work").request(n=n) for n in [1, "two", 3, 4, 5])
    ledger.relay().run(until_idle=True)
    jobs = sql("select state, result, error, failures from jobs order by id")
    assert [job.state for job in jobs] == ["done", "failed", "failed", "failed", "done"]
    assert (jobs[0].result, jobs[4].result, jobs[1].failures) == (1, 5, 1)
    assert "n: Input should be a valid integer" in jobs[1].error
    assert jobs[2].error.startswith(r"ValueError: \x00\x1e\x1b[2J\ud800x")
    assert len(jobs[2].error) < 10_000
    assert "Unprintable" in jobs[3].error


def test_the_largest_values_pass_through(ledger):
    echo = ledger.task(name="echo")(lambda text: text)
    texts = [letter * (4 * 1024 * 1024 - 20) for letter in "abc"]
    jobs = ledger.submit_many(map(echo.request, texts))
    with ledger.relay():
        wait_until(lambda: jobs[-1].snapshot().state == "done")
        assert all(job.result(20) == text for job, text in zip(jobs, texts, strict=True))


def test_an_argument_that_only_newer_code_knows_waits_for_a_newer_relay(ledger, postgres_url):
    newer = Ledger(postgres_url, ledger.schema)

    @ledger.task(name="greet", backoff=3600)
    def old_greet(name: str) -> str:
        return name

    @newer.task(name="greet")
    def new_greet(name: str, title: str = "") -> str:
        return title + name

    job = new_greet.submit("who", title="Dr ")
    ledger.relay().run(until_idle=True)
    assert job.snapshot().waiting_on.startswith("backoff")
    job.retry()
    newer.relay().run(until_idle=True)
    assert job.result(0) == "Dr who"
    newer.close()
