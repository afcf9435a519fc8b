import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection, transaction

from jobledger import current_run
from jobledger.django import ledger
from tests.django.project.notes.models import Note

task = import_module(settings.PACKAGE).task


def write(text):
    Note.objects.create(text=text)


@ledger.task
def once(text: str) -> None:
    write(text)
    if text == "fatal" and not ledger.job(current_run().job_id).snapshot().crashes:
        os.kill(os.getpid(), signal.SIGKILL)


@ledger.task(isolation="process")
def isolated(text: str) -> None:
    write(text)
    transaction.on_commit(lambda: once.submit(f"after {text}"))


@ledger.task(max_attempts=1)
def on_a_bare_thread() -> None:
    with ThreadPoolExecutor() as threads:
        threads.submit(Note.objects.count).result()
        threads.submit(write, "stray").result()


@ledger.task
def settings_in_force() -> list[str]:
    with connection.cursor() as cursor:
        cursor.execute("select current_user::text, current_setting('transaction_isolation')")
        return list(cursor.fetchone())


@ledger.task(max_attempts=1)
def forking() -> int:
    write("before the fork")
    with multiprocessing.get_context("fork").Pool(1) as children:
        return children.apply(count_notes, ["before the fork"])


def count_notes(text):
    return Note.objects.filter(text=text).count()


@ledger.task
def time_zone_and_rows() -> list[str]:
    with connection.cursor() as cursor:
        cursor.execute("show timezone")
        return [*cursor.fetchone(), *(note.text for note in Note.objects.iterator(chunk_size=1))]


# The crash run's. Each holds its write open for a while, so that faults find many under way.


def write_slowly(text):
    """The slug is unique, so a rerun waits for a frozen relay's row until that is rolled back."""
    with transaction.atomic():
        write(text)
        Note.objects.get_or_create(slug=text, text="lock")
    time.sleep(0.05)


@ledger.task
def plain(n: int) -> None:
    write_slowly(str(n))


@ledger.task
def in_a_step(n: int) -> None:
    current_run().step("write", write_slowly, str(n))
    time.sleep(0.01)


@ledger.task
async def awaiting(n: int) -> None:
    await sync_to_async(write_slowly)(str(n))


@task
def enqueued(n):
    write_slowly(str(n))


@task(backend="immediate")
def of_another_backend():
    return "ran"
