"""An application's declarations, joined to the database that keeps its jobs."""

import asyncio
import json
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeAlias

from jobledger.db.address import Source
from jobledger.db.database import Database
from jobledger.db.operation import Operation, Query, T, call
from jobledger.engine.settle.writing import WriteResult
from jobledger.errors import InvalidRequest
from jobledger.registry import ExternalSpec, Registry, TaskSpec

# No `tx` was given, which differs from `tx=None`.
UNSET: Any = type("Unset", (), {"__repr__": lambda _: "UNSET"})()


class ItemWork(NamedTuple):
    """Background work for chosen items. When the database refuses the whole work, a relay uses this
    to find the item that causes the error, and to do the others."""

    # Takes a limit, and the IDs and keys to skip. Its query lists the oldest due items, each with
    # its ID, the key on which it must stay in order, and a name for operators.
    find: Callable[[int, str, list[str]], Query]
    run: Callable[[list[int]], Operation[WriteResult]]


class BackgroundWork(NamedTuple):
    """Something that every relay does besides running handlers. None of it needs a leader."""

    name: str
    run: Callable[[], Operation[WriteResult | None]]
    # It runs when a survey of the outbox finds one of these kinds of notice or due work.
    when_due: Collection[str] = ()
    # It runs this often, in seconds.
    every: float | None = None
    # It runs before the relay claims anything.
    at_start: bool = False
    # The same work item by item, for when the database has refused `run`.
    by_item: Sequence[ItemWork] = ()
    # It falls due by the time of day, so a test's drain leaves it to `advance`.
    by_the_clock: bool = False


# A feature's background work, given the store and whether this is a relay or only a server.
Feature: TypeAlias = Callable[["Store", bool], Iterable[BackgroundWork]]


class HandlerTransaction(Protocol):
    async_session: Any
    # Concurrent async calls take this lock, since they share one connection.
    turn: asyncio.Lock

    @property
    def session(self) -> Any: ...


class RunningHandler(Protocol):
    """What a write needs to know of the handler that makes it."""

    def log_fields(self) -> dict[str, Any]: ...
    def passed_on(self, store: "Store") -> dict[str, Any]:
        """The options that the jobs which it submits inherit."""

    @property
    def store(self) -> "Store | None": ...
    def belongs_to(self, store: "Store") -> bool: ...
    def loop_from_thread(self) -> asyncio.AbstractEventLoop | None: ...
    @property
    def write_lock(self) -> "threading.RLock": ...
    def transaction(self, is_async: bool) -> HandlerTransaction: ...
    def blocked(
        self, database: object, subject: int | str, timeout: Any
    ) -> AbstractContextManager[Any]:
        """Wraps a call that keeps the handler's worker waiting, such as `job.result()`."""


class Host(Protocol):
    """A framework that keeps each thread's transaction itself, as Django does."""

    def transaction(self) -> Any:
        """The `tx` for a write that is given none. UNSET leaves that to the usual rule."""

    def needs_thread(self) -> bool:
        """Whether async code must make its writes through `call`."""

    async def call(self, function: Callable[[], T]) -> T:
        """Call it on the thread that has the caller's transaction."""

    def make_blocking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For use inside `call`: the function, with any awaitable that it returns awaited."""

    async def enclose(self, called: Awaitable[T]) -> T:
        """Await an async handler or step."""

    def join_test(self, undo: ExitStack) -> Any:
        """The test's open transaction, if any. Handlers work in it until `undo` closes."""


running: ContextVar[RunningHandler | None] = ContextVar("jobledger_run", default=None)

# The process ID. It is set in the context of a relay that owns its process, and of its lifespans.
_owner: ContextVar[int] = ContextVar("jobledger_owner", default=0)
_owners: list[int] = []


@contextmanager
def owning_process() -> Iterator[None]:
    """Mark this process as a relay's own, so that `is_stray` can detect handlers' bare threads."""
    _owners.append(os.getpid())
    token = _owner.set(os.getpid())
    try:
        yield
    finally:
        _owner.reset(token)
        _owners.pop()


def is_stray() -> bool:
    """Whether this is a thread or fork in a relay's own process that belongs to no run.

    A handler probably started it, but what it submits could not commit with that handler.
    """
    return bool(_owners) and _owner.get() != os.getpid() and running.get() is None


class Store:
    """Joins a `Registry` to one `Database`, and picks the transaction for each write."""

    host: Host | None = None
    # So that a child process can find the store that its imports built.
    every: "weakref.WeakSet[Store]" = weakref.WeakSet()

    def __init__(
        self, registry: Registry, database: Database, require_tx: bool, features: Sequence[Feature]
    ) -> None:
        self.registry, self.database = registry, database
        self._require_tx, self._features = require_tx, features
        self._stored_bounds: dict[str, int] = {}
        # The store that the application declared, and those that `on` has made of it.
        self.origin = self
        self.others: dict[tuple[Source, Any], Store] = {}
        database.in_handler = running.get
        Store.every.add(self)

    def on(self, source: Source, sessionmaker: Any = None) -> "Store":
        """The same declarations on another database."""
        if self.host:
            raise InvalidRequest(
                "Django's ledger is on the default database, whose transactions it joins; for "
                "another database, make a Ledger of your own and pass tx="
            )
        origin, key = self.origin, (source, sessionmaker)
        if key not in origin.others:
            database = origin.database.on(source, sessionmaker)
            other = Store(self.registry, database, self._require_tx, self._features)
            other.origin = origin
            origin.others.setdefault(key, other)
        return origin.others[key]

    def here(self, is_named: bool = False) -> "Store":
        """The store that a call on this one should use.

        In a handler, the declared ledger means the store that runs the job, unless the caller named
        it with `ledger=`. Any store at the same address as the run's also means the run's.
        """
        origin = self.origin
        served = handler.store if origin.others and (handler := running.get()) else None
        if served is None or served is self or served.origin is not origin:
            return self
        if self is origin and not is_named:
            return served
        return served if self.database.has_address_of(served.database) else self

    def configure(self, source: "Source | dict[str, Any] | None") -> None:
        self.database.configure(source)
        self._stored_bounds = {}

    def background_work(self, is_relay: bool) -> list[BackgroundWork]:
        return [work for feature in self._features for work in feature(self, is_relay)]

    def declare_bounds(self) -> Operation[None]:
        """Store the queues' bounds, so that they apply to every submitter."""
        changed = self.registry.bounds.items() - self._stored_bounds.items()
        for queue, max_pending in sorted(changed):
            yield call("bound_queue", queue, max_pending)
            self._stored_bounds[queue] = max_pending

    def declare(self, tasks: Iterable[TaskSpec], work: Iterable[BackgroundWork]) -> Operation[None]:
        """What a relay does before it claims anything."""
        yield from self.declare_bounds()
        specs: list[TaskSpec | ExternalSpec] = [*tasks, *self.registry.external.values()]
        yield call("_declare_tasks", json.dumps({spec.name: spec.stored for spec in specs}))
        for each in work:
            if each.at_start:
                yield from each.run()

    def write(self, operation: Callable[[bool], Operation[T]], tx: Any) -> T:
        """Run the operation in `tx`, else in the running handler's transaction, else in a new one.

        `operation` is called with True if the transaction is the caller's or the handler's.
        """
        if tx is UNSET and self.host:
            tx = self.host.transaction()
        if tx is UNSET:
            if handler := self._running_handler():
                if loop := handler.loop_from_thread():
                    writing = self.awrite(operation, UNSET)
                    return asyncio.run_coroutine_threadsafe(writing, loop).result()
                with handler.write_lock:
                    return self.write(operation, handler.transaction(is_async=False).session)
            tx = None
        if self._stored_bounds != self.registry.bounds:
            self.database.run(self.declare_bounds())
        return self.database.run(operation(tx is not None), tx)

    async def awrite(self, operation: Callable[[bool], Operation[T]], tx: Any) -> T:
        if tx is UNSET:
            if self.host and self.host.needs_thread():
                return await self.host.call(lambda: self.write(operation, UNSET))
            if handler := self._running_handler():
                transaction = handler.transaction(is_async=True)
                async with transaction.turn:
                    return await self.awrite(operation, transaction.async_session)
            tx = None
        if self._stored_bounds != self.registry.bounds:
            await self.database.arun(self.declare_bounds())
        return await self.database.arun(operation(tx is not None), tx)

    def _running_handler(self) -> RunningHandler | None:
        handler = running.get()
        if handler is not None and handler.belongs_to(self):
            return handler
        if handler is not None or self._require_tx:
            cause = "the ledger has require_tx"
            if handler is not None:
                cause = "the handler belongs to another Ledger, and cannot commit with this one"
            raise InvalidRequest(f"{cause}: pass tx=your_session, or tx=None to commit at once")
        if is_stray():
            raise InvalidRequest(
                "this thread or process is in no run, so its submit would commit at once, and "
                "again if a handler is retried. Submit from the handler itself, or through "
                "asyncio.to_thread() or contextvars.copy_context().run(); or pass tx=None to "
                "commit at once"
            )
        return None
