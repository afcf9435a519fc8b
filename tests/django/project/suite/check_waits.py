import pytest
from asgiref.sync import sync_to_async
from django.db import transaction

from jobledger import current_run
from jobledger.django import ledger
from jobledger.testing import advance, drain
from tests.django.project.notes.models import Note
from tests.django.project.notes.tasks import once, task, write


@task(takes_context=True)
def naps(context):
    current_run().sleep("first", 60)
    current_run().sleep("second", 60)
    return context.attempt


def test_reads_and_steps_may_come_before_a_wait(either, task, notes):
    @task
    def flow() -> int:
        run, before = current_run(), Note.objects.count()
        run.step("write", write, "step")
        with transaction.atomic():
            run.call("child", once.request("child"))
        write(run.receive("word"))
        return before

    job = flow.submit()
    drain(ledger)
    assert notes() == ["child", "step"]
    with transaction.atomic():
        job.send("word", "undone")
        transaction.set_rollback(True)
    job.send("word", "sent")
    drain(ledger)
    assert (job.result(0), notes()) == (2, ["child", "sent", "step"])


def test_an_async_handler_waits_between_its_queries(either, task, notes):
    @task
    async def flow() -> int:
        run, before = current_run(), await Note.objects.acount()
        await run.astep("write", sync_to_async(write), "step")
        await run.acall("child", once.request("child"))
        await Note.objects.acreate(text="end")
        return before

    job = flow.submit()
    drain(ledger)
    assert (job.result(0), notes()) == (2, ["child", "end", "step"])


def test_a_wait_after_a_write_is_refused(either, task, notes):
    @task
    def blocking() -> None:
        write("lost")
        current_run().receive("word")

    @task
    async def awaiting() -> None:
        await Note.objects.acreate(text="lost")
        await current_run().areceive("word")

    @task
    def submitting() -> None:
        Note.objects.count()
        once.submit("lost")
        current_run().receive("word")

    jobs = [each.submit() for each in (blocking, awaiting, submitting)]
    drain(ledger, raise_errors=False)
    assert ["follows a write" in job.snapshot().error for job in jobs] == [True] * 3
    assert notes() == []


@pytest.mark.django_db
def test_a_wait_is_no_attempt_of_django_s_task():
    result = naps.enqueue()
    for _ in range(3):
        drain(ledger)
        result.refresh()
        assert result.attempts == 1
        advance(ledger, 60)
    assert result.return_value == 1
