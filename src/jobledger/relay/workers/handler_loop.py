"""The event loop of `async def` handlers. It is not the services' loop, which they could block."""

import asyncio
import contextvars
import logging
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from jobledger.clock import monotonic
from jobledger.relay.failure_log import log_safely
from jobledger.relay.workers.subprocess_loop import SubprocessLoop
from jobledger.service import Stalled
from jobledger.tuning import tuning

T = TypeVar("T")

# How long clients get to close, and leftover tasks to end.
CLOSE_WAIT, CANCEL_WAIT = 6.0, 0.25
LEFT_OPEN = "the event loop of async handlers is blocked, so its connections are left open"


def run_loop(loop: asyncio.AbstractEventLoop, main: Awaitable[object]) -> None:
    """Like `asyncio.run`, but does not wait for ever on a task that ignores its cancellation."""
    try:
        loop.run_until_complete(main)
    finally:
        left = [task for task in asyncio.all_tasks(loop) if task.cancel()]
        left.append(loop.create_task(loop.shutdown_asyncgens()))
        loop.run_until_complete(asyncio.wait(left, timeout=CANCEL_WAIT))
        loop.close()


def _run_handlers(loop: asyncio.AbstractEventLoop, finished: asyncio.Future[None]) -> None:
    while not finished.done():
        try:
            loop.run_until_complete(finished)
        except (SystemExit, KeyboardInterrupt) as error:
            # asyncio lets these out of any task or callback. No signal comes to this thread.
            message = "a task or callback of an async handler raised %s"
            log_safely(logging.WARNING, message, (type(error).__name__,))
    run_loop(loop, finished)


class HandlerLoop:
    """Wraps the application's loop, if given one. Otherwise it starts its own at first use."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop, self._thread = loop, threading.current_thread()
        self._finished: asyncio.Future[None] | None = None
        self._pinged_at: float | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = SubprocessLoop()
            self._finished = self._loop.create_future()
            self._thread = threading.Thread(
                target=_run_handlers,
                args=(self._loop, self._finished),
                name="jobledger-handlers",
                daemon=True,
            )
            self._thread.start()
        return self._loop

    @property
    def is_blocked(self) -> bool:
        pinged_at = self._pinged_at
        return pinged_at is not None and monotonic() > pinged_at + tuning.loop_blocked_after

    async def check(self) -> float:
        """A service's turn: it fails while the loop does not answer."""
        if self.is_blocked:
            frame = sys._current_frames().get(self._thread.ident or 0)
            raise Stalled(
                "the event loop of async handlers is blocked, so none can start or stop; move the "
                "blocking call to a def handler or to asyncio.to_thread",
                "".join(traceback.format_stack(frame)) if frame else "",
            )
        if self._loop is not None and self._pinged_at is None:
            self._pinged_at = monotonic()
            self._loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
        return tuning.loop_blocked_after / 2

    async def close(self, closes: list[Callable[[], Coroutine[Any, Any, None]]]) -> None:
        """Run these on the loop, since their clients belong to it, and then let it go."""
        for close in closes:
            if self._loop is None or self._loop.is_closed():
                await close()
            elif self.is_blocked:
                log_safely(logging.WARNING, LEFT_OPEN, ())
                break
            else:
                closing = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(close(), self._loop))
                with suppress(TimeoutError):
                    await asyncio.wait_for(closing, CLOSE_WAIT)
        self.stop()

    def run(self, work: Coroutine[Any, Any, T], *, context: contextvars.Context) -> T:
        """As `asyncio.Runner.run`, but the loop goes on between calls."""
        return context.run(asyncio.run_coroutine_threadsafe, work, self.loop).result()

    def stop(self) -> None:
        """End the loop, unless it is the application's."""
        if self._finished is not None:
            self.loop.call_soon_threadsafe(self._finished.set_result, None)
            self._thread.join(2 * CANCEL_WAIT)
