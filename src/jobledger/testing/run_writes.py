"""Whether a run has written outside its steps, in a test's transaction.

There the run, its steps and the ledger share one transaction ID, so changed rows are counted.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jobledger.db.operation import Query, Rows

_COUNT = Query(
    "select coalesce(sum(n_tup_ins + n_tup_upd + n_tup_del), 0) from pg_stat_xact_user_tables"
)


class RunWrites:
    def __init__(self, execute: Callable[[Query], Rows]) -> None:
        self._execute = execute
        # How many rows were changed by anything but the run. None while no run is counted.
        self._others: int | None = None
        self._is_leaving_out = False

    def exist(self) -> bool:
        return self._others is not None and self._count() > self._others

    @contextmanager
    def counted(self) -> Iterator[None]:
        self._others = self._count()
        try:
            yield
        finally:
            self._others = None

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """Writes in the block do not count as the run's."""
        if self._others is None or self._is_leaving_out:
            yield
            return
        before, self._is_leaving_out = self._count(), True
        try:
            yield
        finally:
            self._is_leaving_out = False
            if self._others is not None:
                self._others += self._count() - before

    def _count(self) -> int:
        return int(self._execute(_COUNT)[0][0])
