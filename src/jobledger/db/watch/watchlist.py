"""The waiters of one kind, and what to ask for them next. Only the watch's thread uses it."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import from_json

from jobledger.clock import monotonic
from jobledger.db.operation import Query
from jobledger.db.watch.waiters import Waiter
from jobledger.db.watch.waits import Kind

# One round reads in full this many new or timed-out questions, and this many older ones.
MAX_READS, MAX_REREADS = 2000, 25
# Older questions are read again to detect a job that is gone: after 0.1 s, or 1 s for each 1,000
# waiters if that is longer.
REREAD_AFTER, REREAD_AFTER_PER_WAITER = 0.1, 0.001


class Lookup(NamedTuple):
    """One function's part in a round's statement."""

    watchlist: "Watchlist"
    questions: Sequence[Any]
    query: Query


class Watchlist:
    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._waiters: dict[Any, set[Waiter[Any]]] = {}
        self._count = 0
        # The questions that a waiter needs read in full, oldest first.
        self.unread: dict[Any, None] = {}
        # When each of the others was last read, oldest first.
        self._read_at: OrderedDict[Any, float] = OrderedDict()
        self._changes: Lookup | None = None

    @property
    def has_waiters(self) -> bool:
        return self._count > 0

    def add(self, waiter: Waiter[Any]) -> None:
        """Add a waiter, or ask for the last read of one that has timed out."""
        question = waiter.wait.question
        waiters = self._waiters.setdefault(question, set())
        self._count += waiter not in waiters
        waiters.add(waiter)
        if waiter.is_last_look or not waiter.has_looked:
            self.unread[question] = None
        elif question not in self._read_at:
            self._note_read(question)

    def remove(self, waiter: Waiter[Any]) -> None:
        question = waiter.wait.question
        if waiter not in (waiters := self._waiters.get(question, set())):
            return
        waiters.remove(waiter)
        self._count -= 1
        if not waiters:
            del self._waiters[question]
            self.unread.pop(question, None)
            if self._read_at.pop(question, None) is not None:
                self._changes = None

    def lookups(self) -> list[Lookup]:
        to_read = dict.fromkeys(islice(self.unread, MAX_READS))
        due = monotonic() - max(REREAD_AFTER, self._count * REREAD_AFTER_PER_WAITER)
        to_read |= {q: None for q, at in islice(self._read_at.items(), MAX_REREADS) if at < due}
        lookups = [Lookup(self, [*to_read], self._kind.read([*to_read]))] if to_read else []
        if self._read_at:
            if self._changes is None:
                watched = sorted(self._read_at)
                self._changes = Lookup(self, watched, self._kind.find_changes(watched))
            lookups.append(self._changes)
        return lookups

    def answer(self, question: Any, facts: str, payload: str | None) -> list[Waiter[Any]]:
        """Returns the waiters whose wait this ends."""
        parsed, waiters = from_json(facts), self._waiters.get(question, ())
        for waiter in waiters:
            waiter.judge(parsed, payload)
        ended = [waiter for waiter in waiters if waiter.is_over or waiter.is_abandoned]
        for waiter in ended:
            self.remove(waiter)
        if question in self._waiters:
            self.unread.pop(question, None)
            self._note_read(question)
        return ended

    def fail(self, error: Exception) -> list[Waiter[Any]]:
        """Ends every wait with this error, and returns the waiters."""
        ended = [waiter for waiters in self._waiters.values() for waiter in waiters]
        for waiter in ended:
            # Each needs its own, since raising one writes its traceback.
            waiter.error, waiter.is_over = _copy_of(error), True
            self.remove(waiter)
        return ended

    def _note_read(self, question: Any) -> None:
        if question not in self._read_at:
            self._changes = None
        self._read_at[question] = monotonic()
        self._read_at.move_to_end(question)


def _copy_of(error: Exception) -> Exception:
    try:
        duplicate = copy.copy(error)
    except TypeError:  # Its class takes other arguments than it keeps.
        return error
    duplicate.__cause__ = error.__cause__
    return duplicate
