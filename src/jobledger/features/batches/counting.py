"""The relays' work for batches: counting the members that have ended."""

from collections.abc import Iterator
from functools import partial

from jobledger.db.operation import Operation, array, call, run_call
from jobledger.engine.settle.writing import WriteResult
from jobledger.engine.store import BackgroundWork, ItemWork, Store


def background_work(store: Store, is_relay: bool) -> Iterator[BackgroundWork]:
    by_item = ItemWork(partial(call, "_list_uncounted_batches"), count_batches)
    yield BackgroundWork("batch counting", count_batches, when_due={"batch"}, by_item=[by_item])


def count_batches(chosen: list[int] | None = None) -> Operation[WriteResult]:
    only = None if chosen is None else array(chosen)
    return WriteResult((yield from run_call("_count_batches", 1000, only)))
