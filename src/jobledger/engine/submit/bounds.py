"""The background work for a new `max_pending`: marking the jobs that its queue already has."""

from collections.abc import Iterator

from jobledger.db.operation import Operation, run_call
from jobledger.engine.settle.writing import WriteResult
from jobledger.engine.store import BackgroundWork, Store


def background_work(store: Store, is_relay: bool) -> Iterator[BackgroundWork]:
    yield BackgroundWork("queue bounds", mark_bounded, {"bound"})


def mark_bounded() -> Operation[WriteResult]:
    return WriteResult(int((yield from run_call("_mark_bounded"))))
