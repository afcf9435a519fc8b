"""Waiting, as a caller does it: first with a query of its own, then through the shared rounds."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from jobledger.checks import Duration, check_seconds
from jobledger.clock import monotonic
from jobledger.db.operation import Operation, T
from jobledger.db.watch.rounds import Rounds, interval_after
from jobledger.db.watch.waiters import Waiter
from jobledger.db.watch.waits import Wait

if TYPE_CHECKING:
    from jobledger.db.database import Database

# With many waiters, once a caller's own query finds nothing, none sends one for this many seconds.
OWN_LOOK_PAUSE = 0.5


class Watch:
    def __init__(self, database: "Database") -> None:
        self._database = database
        self._rounds = Rounds(database.run_on_pool)
        self._next_own_look = 0.0

    def wait(self, wait: Wait[T], timeout: Duration | None) -> T:
        """Return what the wait's judge returns. At the timeout it checks once more before it
        raises."""
        with self._blocking_handler(wait, timeout) as timeout:
            return self._wait(wait, timeout)

    async def await_(self, wait: Wait[T], timeout: Duration | None) -> T:
        with self._blocking_handler(wait, timeout) as timeout:
            return await self._await(wait, timeout)

    def _blocking_handler(
        self, wait: Wait[T], timeout: Duration | None
    ) -> AbstractContextManager[Duration | None]:
        handler: Any = self._database.in_handler()
        database = self._database
        return handler.blocked(database, wait.subject, timeout) if handler else nullcontext(timeout)

    def _wait(self, wait: Wait[T], timeout: Duration | None) -> T:
        deadline = _Deadline(timeout)
        waiter = Waiter(wait, deadline.left == 0)
        if self._takes_own_look():
            with self._own_look(waiter):
                self._database.run(_look(waiter))
        if not waiter.is_over and not self._database.override:
            waiter.woken = woken = threading.Event()
            try:
                if self._rounds.join(waiter) and not woken.wait(deadline.left):
                    self._rounds.expire(waiter)
                    woken.wait()
            finally:
                self._rounds.leave(waiter)
        for pause in _pauses_alone(waiter, deadline):
            time.sleep(pause)
            self._database.run(_look(waiter))
        return waiter.outcome()

    async def _await(self, wait: Wait[T], timeout: Duration | None) -> T:
        deadline = _Deadline(timeout)
        waiter = Waiter(wait, deadline.left == 0)
        if self._takes_own_look():
            with self._own_look(waiter):
                await self._database.arun(_look(waiter))
        if not waiter.is_over and not self._database.override:
            loop, left = asyncio.get_running_loop(), deadline.left
            waiter.woken = woken = loop.create_future()
            timer = None if left is None else loop.call_later(left, self._rounds.expire, waiter)
            try:
                if self._rounds.join(waiter):
                    await woken
            finally:
                self._rounds.leave(waiter)
                if timer:
                    timer.cancel()
        for pause in _pauses_alone(waiter, deadline):
            await asyncio.sleep(pause)
            await self._database.arun(_look(waiter))
        return waiter.outcome()

    def _takes_own_look(self) -> bool:
        """Whether this caller may query by itself. One at a time may, so that a settled job's
        result needs no thread."""
        if (now := monotonic()) < self._next_own_look:
            return False
        self._next_own_look = now + OWN_LOOK_PAUSE
        return True

    @contextmanager
    def _own_look(self, waiter: Waiter[Any]) -> Iterator[None]:
        try:
            yield
        finally:
            if waiter.is_over or not self._rounds.is_crowded:
                self._next_own_look = 0.0


class _Deadline:
    def __init__(self, timeout: Duration | None) -> None:
        self.began = monotonic()
        self._at = None if timeout is None else self.began + check_seconds("timeout", timeout)

    @property
    def left(self) -> float | None:
        if self._at is None:
            return None
        return min(max(0.0, self._at - monotonic()), threading.TIMEOUT_MAX)


def _look(waiter: Waiter[Any]) -> Operation[None]:
    ((_, facts, payload),) = yield waiter.wait.kind.read([waiter.wait.question])
    waiter.judge(from_json(facts), payload)


def _pauses_alone(waiter: Waiter[Any], deadline: _Deadline) -> Iterator[float]:
    """The pauses between the queries of a waiter that has no thread, as in a test's transaction."""
    while not waiter.is_over:
        pause, left = interval_after(monotonic() - deadline.began), deadline.left
        if left is not None and left <= pause:
            pause, waiter.is_last_look = left, True
        yield pause
