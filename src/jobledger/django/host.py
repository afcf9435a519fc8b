"""Joins the ledger's transactions to Django's, for submits and for handlers."""

import inspect
import re
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections

from jobledger.django.testing import is_testing
from jobledger.engine.store import UNSET, Store, is_stray, running
from jobledger.errors import InvalidRequest
from jobledger.relay.execution import Execution, Scope, inner_scope

T = TypeVar("T")

_WRITE = re.compile(r"\s*(insert|update|delete|merge|truncate)\b", re.IGNORECASE)

# True while a run's `on_commit` callbacks are being called.
in_callbacks = ContextVar("jobledger_in_callbacks", default=False)
_handlers_thread = ContextVar("jobledger_handlers_thread", default=0)


class DjangoHost:
    def __init__(self, store: Store) -> None:
        self._store = store
        # The wrapper of the test whose transaction handlers work in.
        self._test_wrapper: Any = None
        self._new_wrappers: Any = None

    def enter_run(self) -> bool:
        """Prepare Django for the run. Returns whether its handler is async."""
        _handlers_thread.set(threading.get_ident())
        if self._new_wrappers is None:
            self._route_connections()
        return cast(Execution, running.get()).spec.is_async

    def _route_connections(self) -> None:
        """Make Django look for the run's connection by context, not by thread.

        Steps change the context, and a handler's threads copy it. This is done at the first run, so
        a process that runs no job is left unchanged.
        """
        from jobledger.django.run_wrapper import ScopeWrappers

        handler_class: Any = type(connections)
        find = self._find_wrapper

        class RunAwareConnections(handler_class):
            def __getitem__(self, alias: str) -> Any:
                return (alias == DEFAULT_DB_ALIAS and find()) or super().__getitem__(alias)

        connections.__class__, self._new_wrappers = RunAwareConnections, ScopeWrappers

    def _execution(self) -> Execution | None:
        found = running.get()
        return found if isinstance(found, Execution) and found.belongs_to(self._store) else None

    @staticmethod
    def _scope_in(execution: Execution) -> Scope | None:
        """The run or step that a query belongs to, or None after the commit.

        A thread that outlives its run still gets that run, which refuses its queries.
        """
        if in_callbacks.get() or (
            execution.closed and _handlers_thread.get() == threading.get_ident()
        ):
            return None
        return inner_scope.get() or execution

    def _find_wrapper(self) -> Any:
        if (execution := self._execution()) is None:
            return None
        if (scope := self._scope_in(execution)) is None:
            return self._test_wrapper
        state = vars(scope)
        wrappers = state.get("wrappers") or state.setdefault(
            "wrappers", self._new_wrappers(execution, scope)
        )
        return wrappers.for_thread(self._test_wrapper)

    @staticmethod
    def _uses_orm(scope: Scope) -> bool:
        wrappers = vars(scope).get("wrappers")
        return bool(wrappers and wrappers.is_in_use)

    def transaction(self) -> Any:
        execution = self._execution()
        if execution and (scope := self._scope_in(execution)):
            return connections[DEFAULT_DB_ALIAS] if self._uses_orm(scope) else UNSET
        if is_stray():
            return UNSET
        if _in_transaction(default := connections[DEFAULT_DB_ALIAS]):
            return default
        for other in connections.all(initialized_only=True):
            if other.in_atomic_block:
                raise InvalidRequest(
                    f"the open atomic() is on {other.alias!r}, and the ledger is on 'default', so "
                    "the job would not roll back with your writes; submit from on_commit(..., "
                    f"using={other.alias!r}), or pass tx=None to commit at once"
                )
        if execution:
            return None
        if is_testing():
            default.ensure_connection()  # Refuses a test that may not use the database.
        return UNSET

    def needs_thread(self) -> bool:
        execution = self._execution()
        if execution is None or not execution.spec.is_async:
            return True
        scope = self._scope_in(execution)
        return scope is None or self._uses_orm(scope)

    async def call(self, function: Callable[[], T]) -> T:
        return await sync_to_async(function)()

    def make_blocking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            value = function(*args, **kwargs)
            return await value if inspect.isawaitable(value) else value

        return async_to_sync(awaited)

    async def enclose(self, called: Awaitable[T]) -> T:
        """Give each handler or step its own thread for `sync_to_async`, as a request has.

        On a shared thread, a query that waits for a lock would block the run that has the lock.
        """
        thread = _LazyThread(max_workers=1, thread_name_prefix="jobledger-django")
        try:
            async with ThreadSensitiveContext(executor=thread):
                return await called
        finally:
            if thread.is_started:
                thread.submit(connections.close_all)
                thread.shutdown(wait=False)

    def join_test(self, undo: ExitStack) -> Any:
        wrapper = connections[DEFAULT_DB_ALIAS]
        wrapper.ensure_connection()
        if not wrapper.in_atomic_block:
            return None
        wrapper.inc_thread_sharing()
        undo.callback(wrapper.dec_thread_sharing)
        undo.callback(setattr, self, "_test_wrapper", self._test_wrapper)
        self._test_wrapper = wrapper
        return wrapper.connection


class _LazyThread(ThreadPoolExecutor):
    is_started = False

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        self.is_started = True
        return super().submit(function, *args, **kwargs)


def _in_transaction(wrapper: Any) -> bool:
    connected = wrapper.connection is not None
    return not (wrapper.autocommit if connected else wrapper.settings_dict["AUTOCOMMIT"])


def close_connections() -> None:
    """Close this thread's ordinary connections, as after a request. A test's stays open."""
    for wrapper in connections.all(initialized_only=True):
        if not wrapper.in_atomic_block:
            wrapper.close()


def refuse_stray_write(execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
    """An execute wrapper, for the default database's ordinary connections."""
    if is_stray() and _WRITE.match(str(sql)):
        raise InvalidRequest(
            "this thread or process is in no run, so its write would commit at once, and again if "
            "a handler is retried. Write from the handler itself, or through "
            "contextvars.copy_context().run(); or use another database alias to commit at once"
        )
    return execute(sql, params, many, context)
