"""The connections that a relay's services share: one while it is idle, and more as they are needed.

Any of them can settle what another has claimed, so a relay that gets no more still works.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

from jobledger.clock import monotonic
from jobledger.db.connection import AsyncLedgerConnection
from jobledger.db.operation import Operation, Query, T, rows_of
from jobledger.errors import LedgerError
from jobledger.relay.lease import Lease
from jobledger.service import LOG_EVERY
from jobledger.tuning import tuning

log = logging.getLogger("jobledger.relay")

# Background work gets fewer than all, so that claiming and settling always find one.
MAX_CONNECTIONS, MAX_IN_BACKGROUND = 6, 4
# How long an operation of an idle relay waits before another connection is opened.
GROW_AFTER = 0.1
RETRY_GROWING_AFTER = 1.0


class RelayConnections:
    def __init__(self, lease: Lease, is_busy: Callable[[], bool]) -> None:
        self._lease, self._is_busy = lease, is_busy
        # Called after a connection has failed, when the database answers again.
        self.on_reconnect: Callable[[], None] = lambda: None
        self.background = asyncio.Semaphore(MAX_IN_BACKGROUND)
        # The one used last is taken first, so that the others expire.
        self._idle = deque([(self._new_connection(), monotonic())])
        self._count = 1
        self._last_used: dict[object, AsyncLedgerConnection] = {}
        self._waiters: deque[asyncio.Future[AsyncLedgerConnection]] = deque()
        self._growing: asyncio.Task[None] | None = None
        self._warned_at = -LOG_EVERY
        self._has_failed = self._closed = False

    async def run(self, operation: Operation[T]) -> T:
        connection = self._take_idle() if self._idle else await self._wait()
        self._last_used[asyncio.current_task()] = connection
        # Recovery finds a dead incarnation's backends by this tag.
        if connection.tag != self._lease.incarnation:
            connection.close()
            connection.tag = self._lease.incarnation
        connects_before = connection.connects
        try:
            result = await connection.run(operation)
        except LedgerError:
            self._has_failed |= not connection.is_open
            raise
        finally:
            self._give_back(connection)
        if self._has_failed or 0 < connects_before < connection.connects:
            self._has_failed = False
            self.on_reconnect()
        return result

    def close(self) -> None:
        """Those that are in use close as they come back."""
        self._closed = True
        if self._growing:
            self._growing.cancel()
        while self._idle:
            self._idle.pop()[0].close()

    def _take_idle(self) -> AsyncLedgerConnection:
        """Under load a service reuses its last connection, which has compiled its SQL functions."""
        own = self._last_used.get(asyncio.current_task()) if self._is_busy() else None
        entry = next((each for each in self._idle if each[0] is own), self._idle[-1])
        self._idle.remove(entry)
        return entry[0]

    def _new_connection(self) -> AsyncLedgerConnection:
        connection = self._lease.database.async_connection(
            self._lease.incarnation, tuning.statement_timeout
        )
        connection.lock_timeout = tuning.lock_timeout
        return connection

    async def _wait(self) -> AsyncLedgerConnection:
        waiter: asyncio.Future[AsyncLedgerConnection] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        try:
            if self._is_busy():
                self._grow()
            while not (await asyncio.wait([waiter], timeout=GROW_AFTER))[0]:
                self._grow()
        except asyncio.CancelledError:
            if waiter.done():
                self._give_back(waiter.result())
            else:
                self._waiters.remove(waiter)
            raise
        return waiter.result()

    def _grow(self) -> None:
        if self._count < MAX_CONNECTIONS and (self._growing is None or self._growing.done()):
            self._growing = asyncio.create_task(self._open_another())

    async def _open_another(self) -> None:
        connection = self._new_connection()
        try:
            await connection.run(rows_of(Query("select 1")))
        except LedgerError as error:
            if monotonic() > self._warned_at + LOG_EVERY:
                self._warned_at = monotonic()
                log.warning("going on with %d shared connections: %s", self._count, error)
            await asyncio.sleep(RETRY_GROWING_AFTER)
        else:
            self._count += 1
            self._give_back(connection)

    def _give_back(self, connection: AsyncLedgerConnection) -> None:
        now = monotonic()
        if self._closed or (not connection.is_open and self._count > 1):
            self._discard(connection)
        elif self._waiters:
            self._waiters.popleft().set_result(connection)
        else:
            self._idle.append((connection, now))
            if self._idle[0][1] < now - tuning.close_extra_connection_after:
                self._discard(self._idle.popleft()[0])

    def _discard(self, connection: AsyncLedgerConnection) -> None:
        connection.close()
        self._count -= 1
