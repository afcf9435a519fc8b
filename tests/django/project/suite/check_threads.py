"""Threads that share a run's transaction."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from asgiref.sync import sync_to_async
from django.db import (
    OperationalError,
    transaction,
)

from jobledger import Fail, LedgerError
from jobledger.django import ledger
from jobledger.testing import drain
from tests.django.project.notes.tasks import once, write
from tests.waiting import wait_until


def test_threads_with_its_context_take_turns(commits, task, notes):
    def work(n):
        with suppress(KeyError), transaction.atomic():
            write(str(n))
            once.submit(f"job {n}")
            {0: ""}[n % 2]

    @task
    def handler():
        with ThreadPoolExecutor(4) as threads:
            futures = [threads.submit(contextvars.copy_context().run, work, n) for n in range(10)]
        return [future.result() for future in futures]

    handler.submit()
    drain(ledger)
    assert notes() == [*"02468", *(f"job {n}" for n in "02468")]


def test_a_connection_lost_in_atomic_stalls_no_other_thread(commits, task, sql, monkeypatch):
    errors = []

    @task
    def handler():
        if not errors:
            with suppress(OperationalError), transaction.atomic():
                sql("select pg_terminate_backend(pg_backend_pid())")
            with ThreadPoolExecutor() as threads:
                errors.append(threads.submit(contextvars.copy_context().run, write, "").exception())

    monkeypatch.setattr("jobledger.django.run_wrapper.MAX_LOCK_WAIT", 1)
    handler.submit()
    drain(ledger, raise_errors=False)
    assert "connection was lost" in str(errors[0])


def test_a_thread_that_outlives_its_run_is_refused(commits, task, notes):
    over, errors = threading.Event(), []

    def late():
        write("in time")
        began.set()
        over.wait(20)
        try:
            write("late")
        except LedgerError as error:
            errors.append(error)

    @task
    async def handler():
        work = asyncio.ensure_future(sync_to_async(late)())
        await asyncio.to_thread(began.wait, 20)
        work.cancel()
        raise Fail("given up")

    began = threading.Event()
    handler.submit()
    drain(ledger, raise_errors=False)
    over.set()
    assert "is over" in str(wait_until(lambda: errors)[0])
    assert notes() == []
