import asyncio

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


@task
async def awaits_every_wait():
    run = current_run()

    async def step(text):
        await Note.objects.acreate(text=text)
        return text

    words = await asyncio.gather(run.astep("a", step, "a"), run.astep("b", step, "b"))
    await run.asleep("nap", 60)
    await run.acall("child", once.request("child"))
    await run.aemit("chunk")
    return [*words, await step(await run.areceive("word"))]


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


def test_an_async_task_of_django_s_awaits_its_steps_and_waits(either, notes):
    job = ledger.job(int(awaits_every_wait.enqueue().id))
    drain(ledger)
    assert (job.snapshot().waiting_on[:8], notes()) == ("sleeping", ["a", "b"])
    job.send("word", "sent")
    advance(ledger, 60)
    drain(ledger)
    assert (job.result(0), notes()) == (["a", "b", "sent"], ["a", "b", "child", "sent"])
