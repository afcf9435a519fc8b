"""Enters and leaves an application's lifespans, for a relay, a child process or a drain.

Each stays in one task, or on one thread, from its entry to its exit: task groups and some clients
belong to whichever opened them.
"""

import asyncio
import contextvars
import inspect
import logging
import threading
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from jobledger.errors import InvalidRequest, LedgerError
from jobledger.registry import Registry
from jobledger.signatures import signature_of
from jobledger.tuning import tuning

log = logging.getLogger("jobledger.relay")


class Lifespan(NamedTuple):
    name: str
    function: Callable[[], Any]
    is_async: bool

    def open(self) -> Any:
        """Its context manager. The function may have been made one already."""
        made = self.function()
        if inspect.isasyncgen(made):
            return asynccontextmanager(lambda: made)()
        return contextmanager(lambda: made)() if inspect.isgenerator(made) else made


def add_lifespan(registry: Registry, function: Callable[[], Any]) -> None:
    name, inner = getattr(function, "__name__", repr(function)), inspect.unwrap(function)
    is_async = inspect.isasyncgenfunction(inner)
    if not is_async and not inspect.isgeneratorfunction(inner):
        raise InvalidRequest(
            f"lifespan {name} must be a generator function: set up, yield once, and clean up"
        )
    try:
        signature_of(function, follow_wrapped=False).bind()
    except TypeError:
        raise InvalidRequest(f"lifespan {name} gets no arguments; remove its parameters") from None
    registry.note_setup(f"lifespan {name}")
    declared = registry.of_type(Lifespan)
    declared[f"{len(declared)} {name}"] = Lifespan(name, function, is_async)


def lifespans_of(registry: Registry) -> list[Lifespan]:
    return list(registry.of_type(Lifespan).values())


def has_async_lifespan(registry: Registry) -> bool:
    return any(lifespan.is_async for lifespan in lifespans_of(registry))


class _Holder:
    """Keeps one lifespan open until `leave` is done. `ended` gives its error, if it had one."""

    def __init__(self, lifespan: Lifespan, get_loop: Callable[[], asyncio.AbstractEventLoop]):
        self.lifespan = lifespan
        self.entered, self.leave = Future[None](), Future[None]()
        self.ended = Future[BaseException | None]()
        for future in (self.entered, self.leave, self.ended):
            future.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        self._task: Future[None] | None = None
        if lifespan.is_async:
            self._task = asyncio.run_coroutine_threadsafe(self._ahold(), get_loop())
        else:
            hold = partial(contextvars.copy_context().run, self._hold)
            threading.Thread(target=hold, name="jobledger-lifespan", daemon=True).start()

    def cancel(self) -> None:
        if self._task:
            with suppress(RuntimeError):  # Its loop has closed.
                self._task.cancel()

    def _hold(self) -> None:
        try:
            with self.lifespan.open():
                self.entered.set_result(None)
                self.leave.result()
        except BaseException as error:
            self.ended.set_result(error)
        else:
            self.ended.set_result(None)

    async def _ahold(self) -> None:
        try:
            async with self.lifespan.open():
                self.entered.set_result(None)
                await asyncio.wrap_future(self.leave)
        except BaseException as error:
            self.ended.set_result(error)
        else:
            self.ended.set_result(None)


class Lifespans:
    """Its coroutines can be awaited on any loop. Async lifespans run on that of `get_loop`."""

    def __init__(
        self, declared: Iterable[Lifespan], get_loop: Callable[[], asyncio.AbstractEventLoop]
    ) -> None:
        self.declared, self._get_loop = list(declared), get_loop
        self._holders: list[_Holder] = []
        # Gets an error when a lifespan ends too early, as when its task group fails.
        self.broken = Future[LedgerError]()
        self.broken.set_running_or_notify_cancel()

    async def enter(self) -> None:
        """Enter them in order. If one fails, leave those that were entered."""
        try:
            for lifespan in self.declared:
                await self._enter(lifespan)
        except BaseException:
            await self.leave()
            raise

    async def _enter(self, lifespan: Lifespan) -> None:
        self._holders.append(holder := _Holder(lifespan, self._get_loop))
        waits: list[asyncio.Future[Any]] = [
            asyncio.wrap_future(holder.entered),
            asyncio.wrap_future(holder.ended),
        ]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            log.warning("giving up on lifespan %s, which has not reached its yield", lifespan.name)
            holder.cancel()
            raise
        finally:
            for wait in waits:
                wait.cancel()
        if not holder.entered.done():
            raise _report(self._holders.pop(), "failed to start")
        holder.ended.add_done_callback(lambda _: self._on_ended(holder))

    def _on_ended(self, holder: _Holder) -> None:
        if not holder.leave.done() and not self.broken.done():
            self.broken.set_result(_report(holder, "ended while it was still needed"))

    async def leave(self) -> list[LedgerError]:
        """Leave all of them, in reverse order. One that fails or hangs is logged."""
        errors = []
        while self._holders:
            holder, seconds = self._holders.pop(), tuning.lifespan_exit_timeout
            if holder.ended.done():
                continue
            holder.leave.set_result(None)
            try:
                error = await asyncio.wait_for(asyncio.wrap_future(holder.ended), seconds)
                if error is not None and holder.entered.done():
                    errors.append(_report(holder, "failed to clean up"))
            except TimeoutError:
                holder.cancel()
                errors.append(_report(holder, f"did not end within {seconds:g} s"))
        return errors


def _report(holder: _Holder, what: str) -> LedgerError:
    cause = holder.ended.result() if holder.ended.done() else None
    summary = "".join(traceback.format_exception_only(cause)).strip() if cause else ""
    error = LedgerError(f"lifespan {holder.lifespan.name} {what}{summary and ': '}{summary}")
    error.__cause__ = cause
    log.error("%s", error, exc_info=cause)
    return error
