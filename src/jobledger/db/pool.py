"""A process's own connections. One that goes unused is closed, so a burst leaves nothing behind."""

import asyncio
import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from typing import Generic, TypeVar

from jobledger.clock import monotonic
from jobledger.db.connection import AsyncLedgerConnection, LedgerConnection
from jobledger.tuning import tuning

C = TypeVar("C", LedgerConnection, AsyncLedgerConnection)

# For blocking calls, and again for each event loop.
POOL_SIZE = 16
# Handlers may use this many. The rest is for the application, which may need to cancel them.
HANDLERS_SHARE = 14


class IdleConnections(Generic[C]):
    def __init__(self) -> None:
        # Reentrant: the garbage collector may call `close` at any point.
        self._lock = threading.RLock()
        self._idle: deque[tuple[C, float]] = deque()
        self._timer: threading.Timer | None = None

    def take(self) -> C | None:
        """Take the most recently used connection, so that the others can expire."""
        with self._lock:
            return self._idle.pop()[0] if self._idle else None

    def keep(self, connection: C) -> None:
        with self._lock:
            self._idle.append((connection, monotonic()))
            if self._timer is None:
                self._expire_later()

    def close(self, unused_for: float = 0.0) -> None:
        with self._lock:
            while self._idle and self._idle[0][1] <= monotonic() - unused_for:
                self._idle.popleft()[0].close()
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            if self._idle:
                self._expire_later()

    def abandon(self) -> None:
        """In a forked child, which inherits neither the timer nor a right to the connections."""
        self._lock, self._timer = threading.RLock(), None
        while self._idle:
            self._idle.pop()[0].abandon()

    def _expire_later(self) -> None:
        seconds = tuning.close_idle_connection_after
        self._timer = threading.Timer(seconds, self.close, [seconds])
        self._timer.name, self._timer.daemon = "jobledger-idle", True
        with suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
            self._timer.start()


class Slots:
    """Limits how many connections are in use."""

    def __init__(self, size: int) -> None:
        self._size = size
        # A semaphore, at a tenth of the cost of threading's.
        self.blocking: SimpleQueue[None] = SimpleQueue()
        for _ in range(size):
            self.blocking.put(None)
        self._by_loop: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    def for_running_loop(self) -> asyncio.Semaphore:
        if (loop := asyncio.get_running_loop()) not in self._by_loop:
            for closed in [old for old in self._by_loop.copy() if old.is_closed()]:
                self._by_loop.pop(closed, None)
            self._by_loop[loop] = asyncio.Semaphore(self._size)
        return self._by_loop[loop]
