"""Whatever a handler raises, and however it overruns."""

import asyncio
import gc
import logging
import threading
import time
import weakref
from datetime import timedelta

import pytest

from jobledger import Backoff, DeliveryError, Fail, InvalidRequest, Retry, current_run, testing
from tests.waiting import wait_until


def test_each_kind_of_retry_has_its_wait_and_its_cost(ledger, task, sql, drain, caplog):
    plans = {
        "bare": [Retry()],
        "third run": [Retry(after=0), Retry(after=0), Retry()],
        "counted": [Retry(after=0), Retry(counts=True)],
        "counted, sooner": [Retry(after=50, counts=True)],
        "used up": [Retry(after=0, counts=True)] * 2,
        "listed": [KeyError()],
        "unlisted": [ValueError()],
    }

    def handler():
        raise plans[current_run().key][current_run().generation - 1]

    options = {"backoff": Backoff(100, jitter=0), "retry_on": LookupError, "max_attempts": 2}
    retrying = task(handler, **options)
    ledger.submit_many(retrying.using(key=key).request() for key in plans)
    drain()
    jobs = sql("""
        select failures, case when state = 'pending' then extract(epoch from due_at - (
            select max(ended_at) from runs where job_id = id)) end
        from jobs order by id""")
    assert jobs == [(0, 100), (0, 900), (1, 100), (1, 50), (2, None), (1, 100), (1, None)]
    snoozed = [each for each in caplog.records if "snoozed" in each.message]
    assert [each.levelname for each in snoozed] == ["WARNING"] * 2


def test_a_bare_retry_starts_its_backoff_again_after_a_sleep_or_a_repair(ledger, sql):
    @ledger.task(backoff=Backoff(100, jitter=0))
    def handler():
        run = current_run()
        if run.generation == 1:
            raise Retry(after=0)
        run.sleep("first", 60)
        run.sleep("second", 60)
        raise Retry

    def next_wait():
        testing.drain(ledger)
        return sql("select extract(epoch from due_at - (select max(ended_at) from runs)) from jobs")

    job = handler.submit()
    for _ in range(2):
        testing.drain(ledger)
        testing.advance(ledger, 60)
    assert next_wait() == [(100,)]
    testing.advance(ledger, 100)
    assert next_wait() == [(300,)]
    job.retry()
    assert next_wait() == [(100,)]


def test_bad_options_name_the_fix(ledger):
    with pytest.raises(InvalidRequest, match="exception class"):
        ledger.task(retry_on=ValueError())
    with pytest.raises(InvalidRequest, match="leave out retry_on"):
        ledger.external_task("outside", retry_on=ValueError)
    with pytest.raises(InvalidRequest, match="seconds or a timedelta"):
        Retry(after="soon")


def test_fail_and_retry_keep_their_meaning_in_a_task_group(ledger, drain, outcomes):
    async def throw(error):
        if isinstance(error, list):
            async with asyncio.TaskGroup() as group:
                for each in error:
                    group.create_task(throw(each))
        raise error

    plans = [[[Fail("no such card")]], [Retry(60)], [Retry(60), KeyError()], [KeyError(), Fail()]]

    @ledger.task(backoff=60)
    async def grouped(n: int):
        await throw(plans[n])

    jobs = [grouped.submit(n) for n in range(4)]
    drain()
    assert list(map(outcomes, jobs)) == [["fatal"], ["snoozed"], ["failed"], ["fatal"]]
    assert jobs[0].snapshot().error.startswith("Fail: no such card\n\n")


def test_a_failed_runs_locals_are_freed_without_a_collection(ledger, task, drain, monkeypatch):
    class Large:
        pass

    alive = weakref.WeakSet()

    def handler():
        alive.add(large := Large())
        try:
            raise KeyError(id(large))
        except KeyError as error:
            kept = ExceptionGroup("it is in its own frame", [error])
        raise kept

    @ledger.middleware
    def passing(run):
        yield

    # pytest's own handlers would keep each record, with its traceback.
    monkeypatch.setattr(logging.root, "handlers", [logging.NullHandler()])
    failing = task(handler, max_attempts=2, backoff=0)
    ledger.submit_many(failing.request() for _ in range(20))
    gc.disable()
    try:
        drain()
        assert (len(alive), ledger.job(1).snapshot().failures) == (0, 2)
    finally:
        gc.enable()


class BadText(Exception):
    def __str__(self):
        raise SystemExit


class BadAttributes(Exception):
    def __getattr__(self, name):
        raise KeyboardInterrupt


class Falsy(Exception):
    def __bool__(self):
        return False


class BadRetry(Retry):
    def __init__(self):
        self.after = "soon"


class BrokenHandler(logging.Handler):
    def emit(self, record):
        raise SystemExit("the log is broken")


def test_nothing_that_is_raised_ends_a_worker(ledger, task, sql, monkeypatch, capsys):
    def recurse():
        recurse()

    deep = ValueError()
    for _ in range(3000):
        deep = ExceptionGroup("deep", [deep])
    errors = [
        *(SystemExit(3), KeyboardInterrupt(), GeneratorExit(), StopIteration(), deep),
        *(BadText(), BadAttributes(), Falsy(), BadRetry(), SyntaxError("bad", (1, "a", [], 2))),
        *(DeliveryError("busy", "soon"), DeliveryError("busy", timedelta(0))),
    ]

    def handler():
        if (n := current_run().job_id - 1) < len(errors):
            raise errors[n]
        return recurse() if n == len(errors) else "survived"

    @ledger.middleware
    def passing(run):
        yield

    monkeypatch.setattr(logging.getLogger("jobledger.run"), "handlers", [BrokenHandler()])
    odd = task(handler, max_attempts=2, backoff=0)
    *_, last = ledger.submit_many(odd.request() for _ in range(len(errors) + 2))
    ledger.relay(concurrency=1).run(until_idle=True)
    assert last.result(0) == "survived"
    failed = sql("select error from jobs where state = 'failed' and failures = 2 order by id")
    assert len(failed) == len(errors) + 1 and failed[-1].error.startswith("RecursionError")
    assert "BadAttributes" in failed[6].error and "in handler" in failed[6].error
    assert "SystemExit: the log is broken" in capsys.readouterr().err


def test_an_exit_in_a_handlers_own_task_leaves_the_loop_running(ledger):
    async def leave():
        raise SystemExit(2)

    @ledger.task(max_attempts=2, backoff=0)
    async def parent():
        await asyncio.create_task(leave())

    job = parent.submit()
    with ledger.relay():
        wait_until(lambda: job.snapshot().state == "failed")
    assert job.snapshot().error.startswith("SystemExit: 2")


def test_a_timeout_says_where_the_handler_was(ledger, caplog, tmp_path, delay_timeouts):
    release = threading.Event()
    delay_timeouts(lambda execution: (tmp_path / execution.spec.name).exists())

    def arrive():
        (tmp_path / current_run().task).touch()

    def stuck_here():
        arrive()
        release.wait(30)

    async def waits_here():
        arrive()
        await asyncio.Event().wait()

    def polls_here():
        arrive()
        while not current_run().stopping:
            time.sleep(0.01)

    async def awaits():
        await waits_here()

    async def blocks():
        polls_here()

    def declare(function, **options):
        name = f"{function.__name__} {len(options)}"
        return ledger.task(name=name, timeout=0.2, max_attempts=1, **options)(function).submit()

    jobs = {
        declare(stuck_here): "stuck_here",
        declare(awaits): "waits_here",
        declare(blocks): "polls_here",
        declare(awaits, isolation="process"): "waits_here",
        declare(polls_here, isolation="process"): "polls_here",
        declare(stuck_here, isolation="process", stop_grace=0.5): "stuck_here",
    }
    with ledger.relay():
        # A thread that has not returned is logged all the same.
        wait_until(lambda: any("past its" in m and "in stuck_here" in m for m in caplog.messages))
        release.set()
        wait_until(lambda: all(job.snapshot().state == "failed" for job in jobs))
    for job, place in jobs.items():
        error = job.snapshot().error
        assert error.startswith("timed out after 0.2 s\n\n") and f"in {place}\n" in error
        assert "relay/workers" not in error
    logged = {each.task: str(each.exc_info[1]) for each in caplog.records if each.exc_info}
    assert "in waits_here" in logged["awaits 0"] and "in stuck_here" in logged["stuck_here 2"]
