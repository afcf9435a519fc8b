"""Waiting for a job's end."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from jobledger.checks import Duration, check_text
from jobledger.db.operation import Operation, Query, call
from jobledger.db.watch.waits import Kind, NotYet, Wait, as_ranges
from jobledger.engine.submit.accept import Receipt
from jobledger.errors import JobNotFound, LedgerError


class End(NamedTuple):
    """How a job settled. `result` is JSON text."""

    state: str
    task: str
    error: str | None
    result: str | None


def _find_changes(questions: Sequence[tuple[int, str]]) -> Query:
    return call("_watch_results", *as_ranges(job_id for job_id, _ in questions))


_RESULTS = Kind("_read_results", _find_changes)


class AwaitedJob:
    """The state of one call that waits for a job. Create it on the calling thread."""

    __slots__ = ("_receipt", "_thread", "_timeout", "_was_pending", "id")

    def __init__(self, job_id: int, receipt: Receipt, timeout: Duration | None) -> None:
        self.id, self._receipt, self._timeout = job_id, receipt, timeout
        self._thread = threading.get_ident()
        self._was_pending = bool(receipt.is_pending and receipt.is_pending())

    @property
    def question(self) -> tuple[int, str]:
        return self.id, self._receipt.transaction or ""

    def is_settled(self, state: str | None, accepted: float | None) -> bool:
        """Interpret an answer of `_find_job`. Raises if the job is gone, or can never start."""
        receipt = self._receipt
        # The follow-up may have committed just after this read, so read once more before giving up.
        if self._was_pending and accepted is None and receipt.is_pending:
            state, self._was_pending = "uncommitted", receipt.is_pending()
        if state == "uncommitted":
            if receipt.thread == self._thread:
                raise LedgerError(
                    f"job {self.id} was submitted by your own transaction, which is still open, so "
                    "it cannot start; commit first or, in a handler, submit it with tx=None"
                )
            return False
        if accepted is None or accepted > (receipt.accepted_by or accepted):
            raise not_found(self.id)
        return state != "pending"

    def not_yet(self) -> NotYet:
        return NotYet(
            f"job {self.id} is still pending after {self._timeout} s; "
            "snapshot().waiting_on says why"
        )

    def end(self) -> Wait[End]:
        return Wait(_RESULTS, self.question, self._judge_end)

    def _judge_end(self, facts: list[Any], result: str | None) -> End:
        state, accepted, task, error = facts
        if not self.is_settled(state, accepted):
            raise self.not_yet()
        return End(state, task, error, result)


def read_results(job_ids: Sequence[int]) -> Operation[dict[int, str]]:
    """The results of done jobs, as JSON. A reply is limited in size, so this may need several."""
    results: dict[int, str] = {}
    while page := job_ids[len(results) : len(results) + 2500]:
        for n, _, result in (
            yield call("_read_results", to_json([[id, ""] for id in page]).decode())
        ):
            results[page[n - 1]] = result or "null"
    return results


def find_by_event(task: str, event_id: str) -> Operation[tuple[int, Receipt]]:
    ((found,),) = yield call("_find_by_event", task, check_text("event_id", event_id))
    if found is None:
        raise JobNotFound(
            f"no job of {task} has the event ID {event_id!r}: its transaction has not committed, "
            "or it was pruned"
        )
    job_id, accepted = from_json(found)
    return job_id, Receipt(accepted_by=accepted)


def not_found(job_id: int) -> JobNotFound:
    return JobNotFound(
        f"there is no job {job_id}: its transaction has not committed, or it was pruned, or "
        "lost in a failover"
    )
