"""Sending a value to a job."""

from typing import Any

from pydantic_core import from_json, to_json

from jobledger.checks import check_optional_text, check_text
from jobledger.db.operation import Operation, call
from jobledger.engine.results.results import not_found
from jobledger.engine.store import Store
from jobledger.errors import EventConflict, QueueFull


class Signal:
    """A value to send. It is checked and encoded here, before any transaction is opened."""

    def __init__(
        self,
        store: Store,
        job_id: int,
        accepted_by: float | None,
        name: str,
        value: Any,
        event_id: str | None,
    ) -> None:
        self._store, self._job_id, self._event_id = store, job_id, event_id
        checked = check_text("a signal's name", name), check_optional_text("event_id", event_id)
        self._details = to_json([job_id, *checked, accepted_by]).decode()
        self._value = store.registry.any_json.encode(value, ordered=True)

    def send(self, in_callers: bool) -> Operation[str]:
        mode = "caller" if in_callers else "notify"
        ((reply,),) = yield call("_accept_signal", self._details, self._value, mode)
        answer, transaction = from_json(reply)
        if answer == "unknown":
            raise not_found(self._job_id)
        if answer == "conflict":
            raise EventConflict(
                f"event ID {self._event_id!r} already stands for another signal or value of job "
                f"{self._job_id}; use a new event ID for a new one"
            )
        if answer == "full":
            raise QueueFull(
                f"job {self._job_id} has 10,000 unread signals; try again once it has read some"
            )
        if transaction is not None:
            self._store.database.notifier.notify(after=transaction)
        return str(answer)
