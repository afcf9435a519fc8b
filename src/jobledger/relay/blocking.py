"""Tracks a handler that waits in `result()`, `wait()` or `stream()`, and so keeps its worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any

from jobledger.checks import Duration
from jobledger.clock import monotonic
from jobledger.errors import LedgerError, ResultTimeout
from jobledger.relay.run_context import RunContext
from jobledger.tuning import tuning


class CanBlock:
    """A base class of `Execution`."""

    context: RunContext
    # When it was last in such a wait; infinite while it is.
    blocked_until = 0.0
    # The job's ID or the batch's name in its oldest such wait. None if that is in another database.
    blocked_on: int | str | None = None
    on_blocked: Callable[[Any], None] | None = None

    @contextmanager
    def blocked(
        self, database: object, subject: int | str, timeout: Duration | None
    ) -> Iterator[Duration | None]:
        """Encloses one wait, and yields the timeout to use for it."""
        is_ours = database is self.context.store.database
        # While a handler waits, a drain runs nothing else. A test must not hang on that.
        is_capped = timeout is None and is_ours and self.context.is_drain
        # An async handler, or one with threads, can be in several waits at once.
        waits: list[int | str | None] = vars(self).setdefault("_waits", [])
        waits.append(own := subject if is_ours else None)
        self.note_blocked(True, waits[0])
        try:
            yield tuning.stalled_after if is_capped else timeout
        except ResultTimeout:
            if not is_capped:
                raise
            raise LedgerError(
                f"{self} waits for {describe_subject(subject)}, but drain() runs one job at a "
                "time; wait with run.call or run.gather, or test it in `with ledger.relay():`"
            ) from None
        finally:
            waits.remove(own)
            self.note_blocked(bool(waits), next(iter(waits), own))

    def note_blocked(self, is_blocked: bool, subject: int | str | None) -> None:
        self.blocked_until, self.blocked_on = inf if is_blocked else monotonic(), subject
        if self.on_blocked:
            self.on_blocked(self)


def describe_subject(subject: int | str) -> str:
    return f"job {subject}" if isinstance(subject, int) else f"batch {subject!r}"
