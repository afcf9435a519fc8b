import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from asgiref.sync import sync_to_async
from django.db import (
    DataError,
    IntegrityError,
    OperationalError,
    close_old_connections,
    connection,
    connections,
    transaction,
)
from django.db.backends.signals import connection_created
from sqlalchemy import text
from typing_extensions import TypedDict

from jobledger import Fail, LedgerError, current_run
from jobledger.django import ledger
from jobledger.testing import advance, drain
from tests.django.project.notes.models import Note
from tests.django.project.notes.tasks import once, write
from tests.waiting import wait_until

BACKENDS = """select application_name from pg_stat_activity
    where datname = current_database() and pid <> pg_backend_pid() and backend_type ~ 'client'"""


class Row(TypedDict):
    text: str


def as_async(function):
    async def handler():
        return await sync_to_async(function)()

    return handler


@pytest.fixture(params=["def", "async def"])
def handler(request, task):
    """Submits a job that calls the function: as its handler, or from an async one."""

    def handler(function, **options):
        return task(function if request.param == "def" else as_async(function), **options).submit()

    return handler


def test_writes_commit_with_the_result_or_not_at_all(either, handler, notes):
    def flaky():
        write(f"attempt {current_run().attempt}")
        transaction.on_commit(lambda: once.submit("follows"))
        assert current_run().attempt == 2

    handler(flaky, max_attempts=2, backoff=0)
    drain(ledger, raise_errors=False)
    assert notes() == ["attempt 2", "follows"]


def test_nested_atomics_and_callbacks(either, handler, notes, caplog):
    def nested():
        Note.objects.create(text="first", slug="a")
        with suppress(IntegrityError), transaction.atomic():
            transaction.on_commit(lambda: write("undone callback"))
            once.submit("undone job")
            Note.objects.create(text="second", slug="a")
        transaction.on_commit(lambda: 1 / 0, robust=True)
        transaction.on_commit(lambda: write(f"callback saw {Note.objects.count()}"))
        transaction.on_commit(lambda: {}["missing"])
        close_old_connections()
        Note.objects.select_for_update().get(slug="a")
        return "done"

    job = handler(nested)
    drain(ledger)
    assert (job.result(), notes()) == ("done", ["callback saw 1", "first"])
    assert "an on_commit callback failed; the commit stands" in caplog.text


def test_a_callback_follows_the_commit_of_a_run_with_no_query(commits, handler):
    seen = []
    job = handler(lambda: transaction.on_commit(lambda: seen.append(job.snapshot().state)))
    drain(ledger)
    assert seen == ["done"]


def test_values_are_as_in_a_request(either, handler):
    def read():
        note = Note.objects.get()
        day = Note.objects.raw("select id, made_at::text as shown from notes_note")[0].shown
        texts = [each.text for each in Note.objects.iterator(chunk_size=1)]
        with connection.cursor() as cursor:
            cursor.executemany("update notes_note set slug = %s", [["a"], ["b"]])
        return [note.data, note.made_at.isoformat(), day, texts]

    Note.objects.create(text="100%s é", data={"a": [1.5, None]})
    job = handler(read)
    drain(ledger)
    assert job.result() == read()


def swallow_an_error():
    Note.objects.create(text="first", slug="a")
    with suppress(IntegrityError):
        Note.objects.create(text="second", slug="a")


def swallow_a_read_s_error():
    write("early")
    with suppress(DataError):
        Note.objects.filter(text__regex="(").count()


def undo_a_submit_with_no_savepoint():
    with suppress(KeyError), transaction.atomic(savepoint=False):
        once.submit("undone")
        raise KeyError


def commit_by_sql():
    write("early")
    connection.cursor().execute("select 1; commit")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (swallow_an_error, "inside `with transaction.atomic"),
        (swallow_a_read_s_error, "inside `with transaction.atomic"),
        (undo_a_submit_with_no_savepoint, "inside `with transaction.atomic"),
        (lambda: transaction.set_rollback(bool(once.submit("job"))), "set_rollback"),
        (commit_by_sql, "commits with the job's result"),
        (lambda: (write("early"), connection.connection.commit()), "commits with the job's result"),
        (lambda: (write("early"), transaction.commit()), "forbidden when an 'atomic'"),
        (lambda: transaction.atomic(durable=True)(write)("early"), "durable"),
    ],
)
def test_what_cannot_hold_is_refused(either, task, notes, function, message):
    task(function).submit()
    with pytest.raises(Exception, match=message):
        drain(ledger)
    drain(ledger)
    assert notes() == []


def test_psycopg_s_own_block_is_a_savepoint(commits, handler, notes):
    def work():
        connection.ensure_connection()
        with connection.connection.transaction():
            write("undone")
        raise Fail("after it")

    job = handler(work)
    drain(ledger, raise_errors=False)
    assert (job.snapshot().error, notes()) == ("Fail: after it", [])


def test_a_wait_follows_reads_and_steps_but_no_other_write(either, task, notes):
    @task
    def blocking(writes: bool):
        current_run().step("before", write, "step")
        write("outside") if writes else Note.objects.count()
        current_run().sleep("nap", 60)
        write("after")

    @task
    async def awaiting(writes: bool):
        await (Note.objects.acreate(text="outside") if writes else Note.objects.acount())
        await current_run().asleep("nap", 60)
        await Note.objects.acreate(text="after")

    refused = [blocking.submit(True), awaiting.submit(True)]
    blocking.submit(False), awaiting.submit(False)
    drain(ledger, raise_errors=False)
    advance(ledger, 60)
    drain(ledger)
    assert all("follows a write" in job.snapshot().error for job in refused)
    assert notes() == ["after", "after", "step", "step"]


def test_a_deferred_constraint_fails_the_run(commits, handler, notes):
    job = handler(lambda: Note.objects.create(text="orphan", parent_id=-1).id)
    drain(ledger, raise_errors=False)
    assert "violates foreign key" in job.snapshot().error
    assert notes() == []


def test_each_step_commits_by_itself(commits, task, notes):
    def step(name):
        write(name)
        transaction.on_commit(lambda: once.submit(f"after {name}"))
        assert name != "bad"

    @task(max_attempts=2, backoff=0)
    def handler():
        write("outside")
        current_run().step("good", step, "good")
        with suppress(AssertionError):
            current_run().step("bad", step, "bad")
        raise KeyError

    handler.submit()
    drain(ledger, raise_errors=False)
    assert notes() == ["after good", "good"]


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


def test_run_db_and_the_orm_share_the_transaction(either, task, notes):
    update = text("update notes_note set text = text || ' sql' returning data")

    @task
    def blocking():
        assert current_run().db.scalar(update) == {"a": 1}
        Note.objects.update(text=f"{Note.objects.get().text} orm")

    @task
    async def awaiting():
        await Note.objects.aupdate(text=f"{(await Note.objects.aget()).text} orm")
        assert await current_run().async_db.scalar(update) == {"a": 1}

    Note.objects.create(text="row", data={"a": 1})
    blocking.submit(), awaiting.submit()
    drain(ledger)
    assert notes() == ["row sql orm orm sql"]


def test_a_bulk_task_writes_once(either, notes, request):
    @ledger.bulk_task(name=request.node.name, max_attempts=1)
    def handler(rows: list[Row]) -> None:
        Note.objects.bulk_create(Note(**row) for row in rows)
        assert {"text": "bad"} not in rows

    for word in ("a", "bad", "c"):
        handler.submit({"text": word})
    drain(ledger, raise_errors=False)
    assert notes() == ["a", "c"]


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

    monkeypatch.setattr("jobledger.django.run_wrapper.MAX_WAIT_FOR_TURN", 1)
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
