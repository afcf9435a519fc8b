"""What the runs of one incarnation share."""

import os
import threading
from collections import defaultdict
from typing import TYPE_CHECKING

from jobledger.db.operation import Operation, T
from jobledger.engine.store import Store
from jobledger.relay.failure_log import FailureLog
from jobledger.relay.recorders import DirectRecorder, Recorder
from jobledger.relay.spare_ids import SpareIds
from jobledger.tuning import tuning

if TYPE_CHECKING:
    from jobledger.db.runs.connections import RunConnections, TransactionSource


async def check_run_db(store: Store, kinds: set[bool]) -> None:
    """Fail now if `run.db` cannot use the application's engine or sessionmaker.

    `kinds` has True if there are async handlers, and False if there are plain ones.
    """
    if store.database.engine is not None or store.database.sessionmaker is not None:
        from jobledger.db.runs.connections import RunConnections

        pools = RunConnections(store.database, "", 1)
        try:
            for is_async in kinds:
                await pools.try_out(is_async)
        finally:
            await pools.close()


class RunContext:
    """Runs get their transactions from `transactions`, if a test gives that, or else from pools."""

    def __init__(
        self,
        store: Store,
        incarnation: str,
        db_connections: int,
        transactions: "TransactionSource | None" = None,
        recorder: Recorder | None = None,
    ) -> None:
        self.store, self.incarnation = store, incarnation
        self._db_connections, self._transactions = db_connections, transactions
        self._pools: RunConnections | None = None
        self._lock = threading.Lock()
        self.failure_log = FailureLog()
        # By the queue of the follow-ups.
        self.spare_ids: defaultdict[str, SpareIds] = defaultdict(SpareIds)
        self._direct_recorder, self._pid = DirectRecorder(store.database), os.getpid()
        self._recorder = recorder or self._direct_recorder
        self.middleware = store.registry.middleware
        # A test's drain runs one job at a time, and keeps tracebacks to raise errors again.
        self.is_drain = False

    @property
    def is_forked(self) -> bool:
        """Whether this is the copy in a fork, which any thread may have made."""
        return os.getpid() != self._pid

    @property
    def recorder(self) -> Recorder:
        # A fork has none of the threads that would answer it.
        return self._direct_recorder if self.is_forked else self._recorder

    @property
    def transactions(self) -> "TransactionSource":
        # Late, so that a relay whose handlers never use run.db never imports SQLAlchemy.
        with self._lock:
            if self._transactions is None:
                from jobledger.db.runs.connections import RunConnections

                pools = RunConnections(self.store.database, self.incarnation, self._db_connections)
                self._transactions = self._pools = pools
            return self._transactions

    def run(self, operation: Operation[T]) -> T:
        """For a run's reads outside its transaction."""
        return self.store.database.run(operation, timeout=tuning.statement_timeout)

    async def arun(self, operation: Operation[T]) -> T:
        return await self.store.database.arun(operation, timeout=tuning.statement_timeout)

    def cut_stuck_connections(self) -> Operation[None]:
        if self._pools:
            yield from self._pools.cut_stuck()

    async def close(self) -> None:
        self.failure_log.summarise()
        if self._pools:
            await self._pools.close()
