"""The waits that have a deadline: `sleep` and `receive`."""

from datetime import datetime, timedelta
from typing import Any

from jobledger.checks import Duration, check_moment, check_seconds, check_text
from jobledger.errors import WaitTimeout
from jobledger.features.steps.checkpoints import Checkpoint, Checkpoints
from jobledger.features.steps.waits.wait import Calls, Wait
from jobledger.relay.execution import Execution
from jobledger.values import cached_codec


def _deadline(what: str, given: Duration | datetime) -> dict[str, Any]:
    if isinstance(given, datetime):
        return {"at": check_moment(what, given)}
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    # A duration that is worked out from the clock is negative by the time that the job resumes.
    is_past = isinstance(seconds, int | float) and seconds < 0
    return {"seconds": 0 if is_past else check_seconds(what, seconds)}


class Sleep(Wait):
    kinds = ("sleep",)

    def __init__(
        self, execution: Execution, known: Checkpoints, name: str, until: Duration | datetime
    ) -> None:
        super().__init__(execution, known, name)
        self._until = until

    def _ask(self) -> tuple[dict[str, Any], str]:
        return _deadline("the time to sleep", self._until), ""

    def _answer(self, outcome: Checkpoint) -> Calls[None]:
        yield from ()


class Receive(Wait):
    kinds = ("signal", "timeout")

    def __init__(
        self,
        execution: Execution,
        known: Checkpoints,
        name: str,
        signal: str | None,
        timeout: Duration | datetime | None,
        returns: Any,
    ) -> None:
        super().__init__(execution, known, name)
        self._signal, self._timeout = name if signal is None else signal, timeout
        limits = execution.context.store.registry.limits
        self._codec = cached_codec("the value of a signal", returns, limits)

    def _ask(self) -> tuple[dict[str, Any], str]:
        deadline = {} if self._timeout is None else _deadline("timeout", self._timeout)
        return {"subject": check_text("a signal's name", self._signal), **deadline}, ""

    def _answer(self, outcome: Checkpoint) -> Calls[Any]:
        yield from ()
        if outcome.kind == "timeout":
            raise self._as_outcome(WaitTimeout(f"the signal {self._signal!r} did not come in time"))
        return self._decode(self._codec, outcome.result)
