"""Accepting jobs."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from jobledger.db.operation import Operation, call
from jobledger.engine.store import Store
from jobledger.engine.submit.requests import Request, encode_requests
from jobledger.errors import Busy, EventConflict, JobNotFound, LedgerError, QueueFull


class Receipt(NamedTuple):
    """What a handle knows of its job's submit."""

    # The ID of the caller's transaction, if there was one, and the thread that was using it.
    transaction: str | None = None
    thread: int = 0
    # Seconds since the epoch. If a job with this ID was accepted later, a failover has lost ours.
    accepted_by: float | None = None
    # For a follow-up: whether its run has yet to commit or to drop it.
    is_pending: Callable[[], bool] | None = None
    # The ID of the ledger that accepted it, since `configure` may name another afterwards.
    ledger_id: str = ""


NO_RECEIPT = Receipt()


def accept_jobs(
    store: Store, requests: Sequence[Request[Any]], in_callers: bool
) -> Operation[tuple[list[int], Receipt]]:
    """Store the jobs, and return their IDs. An ID is negative if its event ID was a repeat."""
    if not requests:
        return [], NO_RECEIPT
    return (yield from accept_encoded(store, *encode_requests(store, requests), in_callers))


def accept_encoded(
    store: Store, options: str, arguments: str | None, in_callers: bool
) -> Operation[tuple[list[int], Receipt]]:
    notifies = store.database.notifier.is_due()
    mode = "caller" if in_callers else "notify" if notifies else "own"
    ((answer,),) = yield call("_accept_jobs", options, arguments, mode)
    return read_acceptance(store, answer, notifies)


def read_acceptance(store: Store, answer: str, notifies: bool) -> tuple[list[int], Receipt]:
    """The IDs and the receipt in an answer of `_accept_jobs`. Raises if that is a refusal."""
    notifier = store.database.notifier
    ids, refusal, subject, transaction, accepted_by = from_json(answer)
    if refusal is not None:
        raise refusal_error(refusal, subject)
    notifier.record_newest(ids[-1])
    if notifies and transaction is not None:
        notifier.notify(after=transaction)
    ledger_id = store.database.ledger_id
    return ids, Receipt(transaction, threading.get_ident(), accepted_by, None, ledger_id)


def refusal_error(refusal: str, subject: str) -> LedgerError:
    if refusal == "conflict":
        return EventConflict(
            f"event ID {subject!r} already stands for a request with other arguments or another "
            "key; use a new event ID for a new request"
        )
    if refusal == "unknown":
        return JobNotFound(
            f"there is no job {subject} to depend on: its transaction has not committed, or it was "
            "pruned"
        )
    if refusal == "busy":
        return Busy(f"key {subject!r} has a due, pending job, and on_busy is 'reject'")
    return QueueFull(f"queue {subject!r} holds its max_pending jobs; try again later")
