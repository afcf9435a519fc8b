"""How runs take connections, and give them back."""

import asyncio
from datetime import timedelta

import pytest
from django.db import (
    connection,
    connections,
    transaction,
)
from django.db.backends.signals import connection_created

from jobledger import LedgerError, current_run
from jobledger.django import ledger
from jobledger.testing import drain
from tests.django.project.notes.models import Note
from tests.django.project.notes.tasks import write
from tests.waiting import wait_until

BACKENDS = """select application_name from pg_stat_activity
    where datname = current_database() and pid <> pg_backend_pid() and backend_type ~ 'client'"""


def test_more_steps_are_gathered_than_there_are_connections(commits, task, notes):
    async def step(n):
        await Note.objects.acreate(text="a")
        await Note.objects.acreate(text="b")

    @task(timeout=20)
    async def handler():
        await asyncio.gather(*(current_run().astep(f"step {n}", step, n) for n in range(6)))

    job = handler.submit()
    with ledger.relay(db_connections=2):
        job.result(30)
    assert notes() == ["a"] * 6 + ["b"] * 6


@pytest.mark.filterwarnings("error")
def test_an_unfinished_iterator_is_harmless(commits, task):
    kept = []

    @task
    def blocking():
        kept.append(rows := Note.objects.iterator(chunk_size=1))
        next(rows)

    @task
    async def awaiting():
        async for _ in Note.objects.aiterator(chunk_size=1):
            break
        await asyncio.sleep(0)

    write("a"), write("b"), blocking.submit(), awaiting.submit()
    assert [ran.outcome for ran in drain(ledger)] == ["done", "done"]
    kept.clear()


def test_each_run_starts_as_a_new_connection_does(commits, task, sql):
    def set_up(connection, **_):
        connection.cursor().execute("set app.made = 'by the receiver'")

    @task
    def handler():
        sql("select 1"), current_run().db.rollback()
        found = sql("select current_setting('app.made'), current_setting('app.stale', true)")
        sql("set app.stale = 'behind'; set app.made = 'changed'")
        return found[0][0], found[0][1] or None

    jobs = [handler.submit() for _ in range(2)]
    connection_created.connect(set_up)
    drain(ledger)
    connection_created.disconnect(set_up)
    assert [job.result() for job in jobs] == [["by the receiver", None]] * 2


def test_a_handler_that_makes_no_query_takes_no_connection(commits, task, sql):
    @task
    def handler():
        assert connection.in_atomic_block
        return connection.connection is None

    job = handler.submit()
    with ledger.relay() as relay:
        assert job.result(20) is True
        assert relay._supervisor.lease.context._pools is None


def test_a_step_that_waits_for_its_own_run_fails(commits, task, monkeypatch):
    monkeypatch.setattr("jobledger.tuning.tuning.suspect_connection_after", 0.05)

    @task
    def handler():
        Note.objects.update(text="run")
        current_run().step("again", lambda: Note.objects.update(text="step"))

    write("row")
    job = handler.submit()
    with ledger.relay(), pytest.raises(LedgerError, match="a lock that its own run holds"):
        job.result(timedelta(seconds=20))


def test_connections_are_replaced_and_none_is_held(commits, handler, notes, sql, monkeypatch):
    def work():
        write("row")
        Note.objects.using("other").count()
        transaction.on_commit(Note.objects.count)
        if current_run().generation == 1:
            sql("select pg_terminate_backend(pg_backend_pid())")

    jobs = [handler(work, max_attempts=2, backoff=0) for _ in range(5)]
    connections["other"].close()
    with ledger.relay():
        assert [job.result(30) for job in jobs] == [None] * 5
        wait_until(lambda: all(name.startswith("jobledger") for (name,) in sql(BACKENDS)))
        monkeypatch.setattr("jobledger.tuning.tuning.close_idle_connection_after", 0)
        used = f"{BACKENDS} and query = 'COMMIT'"
        wait_until(lambda: not sql(used))
    assert notes() == ["row"] * 5
    assert [job.snapshot().failures for job in jobs] == [0] * 5
