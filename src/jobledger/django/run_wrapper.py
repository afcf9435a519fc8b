"""The connection that Django's ORM gets in a run or a step, which works in their transaction."""

import asyncio
import contextvars
import logging
import threading
from functools import cache
from typing import Any

import psycopg
from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.backends.postgresql.base import DatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.utils import load_backend
from django.utils.asyncio import async_unsafe
from sqlalchemy import Connection

from jobledger.db.greenlets import wait_on_loop
from jobledger.db.runs.lent_connection import LentConnection
from jobledger.django.host import close_connections, in_callbacks
from jobledger.django.rollbacks import Callback, RollbackWatch
from jobledger.errors import Fail, LedgerError
from jobledger.relay.execution import Execution, Scope, inner_scope

log = logging.getLogger("jobledger.run")

MAX_LOCK_WAIT = 60.0


class _ConnectionLock:
    """Threads share the transaction, so one's savepoint would also undo another's writes."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        if not self._lock.acquire(timeout=MAX_LOCK_WAIT):
            raise LedgerError(
                "another thread of this run keeps its connection, in a statement, in atomic() or "
                "until savepoint_commit(); do not wait there for a thread's queries"
            )

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class ScopeWrappers:
    """The Django connections of one run or step. Each thread has its own, as Django expects."""

    def __init__(self, execution: Execution, scope: Scope) -> None:
        self._execution, self._scope = execution, scope
        self._by_thread: dict[threading.Thread, RunWrapper] = {}
        self.lock = _ConnectionLock()
        self.is_connected = False
        self._connection: Connection
        self._rollbacks: RollbackWatch | None = None

    def for_thread(self, observed: Any) -> "RunWrapper":
        """`observed` is a test's wrapper, whose `assertNumQueries` is to count these queries."""
        thread = threading.current_thread()
        if (wrapper := self._by_thread.get(thread)) is None:
            settings = connections.settings[DEFAULT_DB_ALIAS]
            wrapper = self._by_thread[thread] = _class_for(settings["ENGINE"])(settings, self)
            if observed is not None:
                for name in ("queries_log", "force_debug_cursor"):
                    setattr(wrapper, name, getattr(observed, name))
        return wrapper

    @property
    def is_in_use(self) -> bool:
        """Whether a submit must go through Django's connection, so that `atomic` can undo it."""
        return self.is_connected or any(w.savepoint_ids for w in list(self._by_thread.values()))

    def check_open(self) -> None:
        if self._scope.is_ending:
            raise self._execution.over_error()

    def borrow(self, params: dict[str, Any]) -> LentConnection:
        loop = self._execution.loop if self._execution.spec.is_async else None
        if loop is None:
            with self._execution.write_lock:
                return self._borrow(params)
        return asyncio.run_coroutine_threadsafe(self._aborrow(params), loop).result()

    async def _aborrow(self, params: dict[str, Any]) -> LentConnection:
        opened = self._execution.transaction(is_async=True)
        async with opened.turn:
            return await opened.async_session.run_sync(lambda _: self._borrow(params))

    def _borrow(self, params: dict[str, Any]) -> LentConnection:
        execution = self._execution
        if (inner_scope.get() or execution) is not self._scope:
            raise Fail(
                "this connection is another step's; use django.db.connection where you write"
            )
        opened = execution.transaction(execution.spec.is_async)
        opened.borrower, self.is_connected = self, True
        lent = opened.lend(execution.loop, params["context"], params["cursor_factory"])
        self._connection = opened.connection()
        lent.lock = self.lock  # type: ignore[assignment]
        return lent

    def guard_callback(self, function: Any) -> Callback:
        """Wrap an `on_commit` function, so that a rollback through `run.db` cancels it."""
        if not callable(function):
            raise TypeError("on_commit() takes a function")
        self._rollbacks = self._rollbacks or RollbackWatch(self._connection)
        return self._rollbacks.add(function)

    def after_rollback(self) -> None:
        """The rollback may have undone the role and settings that Django gave the connection."""
        for wrapper in list(self._by_thread.values()):
            if not wrapper.savepoint_ids:
                wrapper.connection = None

    def before_commit(self) -> None:
        if self._rollbacks:
            self._rollbacks.stop()
        for wrapper in list(self._by_thread.values()):
            if wrapper.needs_rollback or (wrapper.connection and wrapper.connection.has_failed):
                raise LedgerError(
                    "the handler went on after an error, or set_rollback(), which undid its "
                    "writes; put what may fail inside `with transaction.atomic():`"
                ) from wrapper.rollback_exc
            if wrapper.savepoint_ids:
                raise LedgerError("the handler returned while one of its threads was in atomic()")

    def after_commit(self) -> None:
        if any(wrapper.run_on_commit for wrapper in self._by_thread.values()):
            if self._execution.spec.is_async:
                wait_on_loop(asyncio.to_thread(self._call_back_and_close))
            else:
                contextvars.copy_context().run(self._call_back)

    def _call_back_and_close(self) -> None:
        self._call_back()
        close_connections()

    def _call_back(self) -> None:
        in_callbacks.set(True)
        inner_scope.set(self._scope)  # It is closed, so a submit is no follow-up.
        try:
            for wrapper in list(self._by_thread.values()):
                wrapper.in_atomic_block = False
                wrapper.run_and_clear_commit_hooks()
        except Exception:
            log.exception("%s: an on_commit callback failed; the commit stands", self._execution)


class _Borrowing(DatabaseWrapper):
    """The last base class, so that the project's own backend can extend `get_new_connection`."""

    scope: ScopeWrappers

    def get_new_connection(self, conn_params: dict[str, Any]) -> LentConnection:
        lent = self.scope.borrow(conn_params)
        self.isolation_level = lent.isolation_level
        return lent


class RunWrapper(DatabaseWrapper):
    """A connection that starts inside an `atomic`, and connects at its first query."""

    pool = None
    # The class of Django's own wrappers.
    sender: type

    def __init__(self, settings: dict[str, Any], scope: ScopeWrappers) -> None:
        super().__init__(settings)
        self.scope = scope
        # Its open savepoints. Each has acquired the scope's lock once.
        self._open_savepoints: list[str] = []
        self.in_atomic_block, self.atomic_blocks = True, [transaction.atomic()]

    @async_unsafe
    def connect(self) -> None:
        self.check_settings()
        self.connection = self.get_new_connection(self.get_connection_params())
        self.autocommit = True  # Or Django would commit the time zone and the role that it sets.
        try:
            self.init_connection_state()
        finally:
            self.autocommit = False
        connection_created.send(sender=self.sender, connection=self)

    def close(self) -> None:
        """The run gives the connection back."""

    def on_commit(self, func: Any, robust: bool = False) -> None:
        self.scope.check_open()
        self.ensure_connection()  # Without a transaction, the run would have no commit to follow.
        super().on_commit(self.scope.guard_callback(func), robust)

    def set_rollback(self, rollback: bool) -> None:
        self.ensure_connection()
        super().set_rollback(rollback)

    def savepoint(self) -> Any:
        with self.scope.lock:
            self._open_savepoints.append(sid := super().savepoint())
            self.scope.lock.__enter__()
        return sid

    def savepoint_commit(self, sid: str) -> None:
        super().savepoint_commit(sid)
        self._release_lock(sid)

    def savepoint_rollback(self, sid: str) -> None:
        """Keep the lock, since `atomic` goes on to release the savepoint, unless this fails."""
        try:
            super().savepoint_rollback(sid)
        except BaseException:
            self._release_lock(sid)
            raise

    def _release_lock(self, sid: str) -> None:
        """Release it for this savepoint and for the later ones, which Postgres has also ended."""
        while sid in self._open_savepoints:
            self._open_savepoints.pop()
            self.scope.lock.__exit__()

    def chunked_cursor(self) -> Any:
        """An unfinished iterator closes its cursor when it is collected, perhaps after the run."""
        wrapped, lent = super().chunked_cursor(), self.connection
        cursor = wrapped.cursor

        def close() -> None:
            (type(cursor) if lent.is_usable_here else psycopg.Cursor).close(cursor)

        wrapped.close = close
        return wrapped


@cache
def _class_for(engine: str) -> Any:
    theirs = load_backend(engine).DatabaseWrapper
    middle = () if theirs is DatabaseWrapper else (theirs,)
    return type("DatabaseWrapper", (RunWrapper, *middle, _Borrowing), {"sender": theirs})
