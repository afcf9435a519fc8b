from django.conf import settings

from benchmarks.django_app.models import Row


def write(n: int, text: str) -> None:
    Row.objects.create(n=n, text=text)


if settings.IS_PEER:
    from procrastinate.contrib.django import app

    peers = app.task(name="write")(write)
else:
    from jobledger.django import ledger
    from jobledger.django.framework import base

    blocking = ledger.task(write)

    @ledger.task
    async def awaiting(n: int, text: str) -> None:
        await Row.objects.acreate(n=n, text=text)

    @base.task
    def enqueued(n: int, text: str) -> None:
        write(n, text)
