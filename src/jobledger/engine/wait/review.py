"""Resuming the jobs whose waits are over, and cancelling those that can never go on."""

from collections.abc import Iterator
from functools import partial

from jobledger.core.decisions import Command
from jobledger.db.operation import Operation, array, call
from jobledger.engine.settle.situations import LoadedJob
from jobledger.engine.settle.writing import Change, WriteResult, change_jobs, lane_heads
from jobledger.engine.store import BackgroundWork, ItemWork, Store

MAX_ROWS = 1000


def background_work(store: Store, is_relay: bool) -> Iterator[BackgroundWork]:
    by_item = ItemWork(partial(call, "_list_wait_notices"), review_waits)
    yield BackgroundWork("waits", review_waits, {"review", "dependants"}, by_item=[by_item])


def review_waits(chosen: list[int] | None = None) -> Operation[WriteResult]:
    only = None if chosen is None else array(chosen)
    ((handled, lanes, listed),) = yield call("_review_waits", MAX_ROWS, only)
    written = WriteResult(handled, lanes=lane_heads(lanes))
    if not listed:
        return written
    cancels = {job_id: (revision, reason or "") for job_id, revision, reason in listed}

    def choose(job: LoadedJob) -> Change | None:
        revision, reason = cancels[job.job_id]
        return Change(Command.CANCEL, error=reason) if job.situation.revision == revision else None

    written.add((yield from change_jobs(cancels, choose)))
    return written
