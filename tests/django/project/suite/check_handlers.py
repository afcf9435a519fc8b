"""The ORM in a run's transaction."""

from contextlib import suppress

import pytest
from asgiref.sync import sync_to_async
from django.db import (
    DataError,
    IntegrityError,
    close_old_connections,
    connection,
    transaction,
)
from sqlalchemy import text
from typing_extensions import TypedDict

from jobledger import Fail, LedgerError, current_run
from jobledger.django import ledger
from jobledger.testing import drain
from tests.django.project.notes.models import Note
from tests.django.project.notes.tasks import once, write


class Row(TypedDict):
    text: str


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


def roll_back_all(db, work):
    work("undone")
    db.rollback()
    work("kept")


def roll_back_after_a_commit(db, work):
    work("kept")
    db.commit()
    db.execute(text("select 1"))
    work("undone")
    db.rollback()


def roll_back_a_savepoint(db, work):
    with db.begin_nested():
        work("kept")
    with suppress(KeyError), db.begin_nested():
        with db.begin_nested():
            work("undone")
        raise KeyError


@pytest.mark.parametrize("undo", [roll_back_all, roll_back_after_a_commit, roll_back_a_savepoint])
def test_run_db_undoes_writes_with_their_callbacks(either, task, notes, undo):
    called = []

    def work(word):
        write(word)
        transaction.on_commit(lambda: called.append(word))

    task(lambda: undo(current_run().db, work)).submit()
    drain(ledger)
    assert notes() == called == ["kept"]


def roll_back_what_follows_a_commit(db):
    db.commit()
    write("undone")
    db.rollback()


def roll_back_a_block(db):
    with suppress(KeyError), db.begin():
        write("undone")
        raise KeyError


@pytest.mark.parametrize("undo", [roll_back_what_follows_a_commit, roll_back_a_block])
def test_a_rollback_that_misses_a_write_commits_nothing(either, task, notes, undo):
    task(lambda: undo(current_run().db)).submit()
    with pytest.raises(LedgerError, match="could not undo the ORM queries"):
        drain(ledger)
    assert notes() == []


def test_async_db_undoes_writes_with_their_callbacks(commits, task, notes):
    called = []

    @task
    async def handler():
        await Note.objects.acreate(text="undone")
        await sync_to_async(transaction.on_commit)(lambda: called.append("undone"))
        await current_run().async_db.rollback()
        await Note.objects.acreate(text="kept")

    handler.submit()
    drain(ledger)
    assert (notes(), called) == (["kept"], [])
