from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.db.models.signals import post_save

from jobledger import InvalidRequest
from jobledger.django import ledger
from jobledger.testing import adrain, asubmitted, drain, submitted
from tests.django.project.notes.models import Note
from tests.django.project.notes.tasks import once, write


def pending():
    return [job.args["text"] for job in submitted(ledger, once) if job.state == "pending"]


def test_a_submit_joins_the_open_atomic(either):
    once.submit("bare")
    with transaction.atomic():
        once.submit("kept")
        with suppress(KeyError), transaction.atomic():
            once.submit("inner")
            raise KeyError
    with suppress(KeyError), transaction.atomic():
        once.submit("one")
        ledger.submit_many([once.request("many")])
        ledger.batch("rolled back").add([once.request("member")])
        async_to_sync(once.asubmit)("async")
        message = ledger.publish("note.written", {})
        raise KeyError
    assert pending() == ["bare", "kept"]
    assert message.id not in [job.id for job in submitted(ledger)]


def test_tx_none_commits_at_once(commits):
    with suppress(KeyError), transaction.atomic():
        once.using(tx=None).submit("kept")
        raise KeyError
    assert pending() == ["kept"]


def test_an_atomic_on_another_database_is_refused(commits):
    with transaction.atomic("other"):
        with pytest.raises(InvalidRequest, match="is on 'other'"):
            once.submit("lost")
        transaction.on_commit(lambda: once.submit("after"), using="other")
    assert pending() == ["after"]


def test_a_signal_submits_with_its_row(either, task, notes):
    def announce(instance, **_):
        if not instance.text.startswith("saw"):
            once.submit(f"saw {instance.text}")

    @task
    def handler():
        once.submit("saw the start")
        with suppress(KeyError), transaction.atomic():
            write("undone")
            raise KeyError
        write("kept")

    post_save.connect(announce, Note)
    handler.submit()
    drain(ledger)
    post_save.disconnect(announce, Note)
    assert notes() == ["kept", "saw kept", "saw the start"]


def test_a_test_without_the_database_submits_nowhere():
    for call in (lambda: once.submit("leak"), lambda: drain(ledger)):
        with pytest.raises(RuntimeError, match="Database access not allowed"):
            call()


def test_the_ledger_fixture(jobledger_ledger, db, notes):
    job = once.submit("a")
    assert job.snapshot().state == "pending"
    assert once.submit("b").cancel() == "cancelled"
    drain(jobledger_ledger)
    assert (job.result(), notes()) == (None, ["a"])


def test_an_async_test(either, task, notes):
    @task
    async def handler():
        await Note.objects.acreate(text="async")
        await once.asubmit("def")
        return 7

    async def test():
        job = await handler.asubmit()
        assert len(await asubmitted(ledger, handler)) == 1
        await adrain(ledger)
        return await job.aresult(5)

    assert (async_to_sync(test)(), notes()) == (7, ["async", "def"])


def test_a_test_counts_its_handlers_queries(db, django_assert_num_queries):
    once.submit("counted")
    with django_assert_num_queries(1):
        drain(ledger)
