"""Splits background work that the database refuses, and sets the refused items aside."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from psycopg.errors import QueryCanceled

from jobledger.clock import monotonic
from jobledger.db.operation import Operation, array
from jobledger.engine.settle.writing import WriteResult
from jobledger.engine.store import ItemWork
from jobledger.errors import DatabaseUnavailable, LedgerError, SchemaError

MAX_ITEMS, MAX_RETRIED = 1000, 100
# With more than this, the fault is not in single items, and the whole service fails.
MAX_SET_ASIDE = 1000
# An item stays set aside this long after its last refusal. A retry that changes nothing may only
# have skipped a row that another relay had locked.
FORGET_AFTER = 2.0
# The class of SQLSTATE for a statement that exceeds one of Postgres's limits.
_TOO_LARGE = "54"


class Item(NamedTuple):
    id: int
    key: str | None
    name: str


class Refusal(NamedTuple):
    error: str
    at: float


def raise_if_general(error: LedgerError) -> None:
    """Raise an error that any write would get, since no single item is its cause."""
    if isinstance(error, DatabaseUnavailable):
        if not (took_too_long(error) or (error._sqlstate or "").startswith(_TOO_LARGE)):
            raise error
    elif isinstance(error, SchemaError):
        raise error


def took_too_long(error: LedgerError) -> bool:
    """Whether the server cancelled the statement. A long wait for a lock is another error."""
    return isinstance(error, DatabaseUnavailable) and error._sqlstate == QueryCanceled.sqlstate


class SetAside:
    """The refused items of one step. The later items of their keys wait for them.

    Nothing is stored: each relay finds them for itself, and they stay due in the database.
    """

    def __init__(self, step: ItemWork) -> None:
        self._step = step
        self.items: dict[Item, Refusal] = {}

    def run_others(self) -> Operation[WriteResult]:
        # If it fails with no items, then no item is to blame.
        written = yield from self._step.run([])
        ids = array(item.id for item in self.items)
        rows = yield self._step.find(MAX_ITEMS, ids, list(self._keys()))
        yield from self._run_apart([Item(*row) for row in rows], written)
        return written

    def retry(self) -> Operation[WriteResult]:
        written = WriteResult()
        for item, last in list(islice(self.items.items(), MAX_RETRIED)):
            try:
                done = yield from self._step.run([item.id])
            except LedgerError as error:
                raise_if_general(error)
                done, last = WriteResult(), Refusal(str(error), monotonic())
            written.add(done)
            del self.items[item]
            if not done.count and monotonic() < last.at + FORGET_AFTER:
                self.items[item] = last  # At the back, so that each has its turn.
        return written

    def _keys(self) -> set[str]:
        return {item.key for item in self.items if item.key is not None}

    def _run_apart(self, items: Sequence[Item], written: WriteResult) -> Operation[None]:
        """Halves them, in order, until each one that is refused is alone."""
        keys = self._keys()
        if not (items := [item for item in items if item.key not in keys]):
            return
        try:
            written.add((yield from self._step.run([item.id for item in items])))
        except LedgerError as error:
            raise_if_general(error)
            if len(self.items) >= MAX_SET_ASIDE:
                raise
            if len(items) == 1:
                self.items[items[0]] = Refusal(str(error), monotonic())
            else:
                yield from self._run_apart(items[: len(items) // 2], written)
                yield from self._run_apart(items[len(items) // 2 :], written)
