"""The connections behind `run.db`. Only the ledger can commit them."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from sqlalchemy import Engine, create_engine, event
from sqlalchemy.exc import DisconnectionError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from jobledger.clock import monotonic
from jobledger.db.database import Database
from jobledger.db.greenlets import in_greenlet
from jobledger.db.libpq_settings import from_url, with_setting
from jobledger.db.operation import Operation, Query, adrive, array, call, drive, same
from jobledger.db.runs.app_engine import copy_listeners, engine_options, json_adapters
from jobledger.db.runs.driver import AsyncDriver, BlockingDriver, cursor_class
from jobledger.db.runs.pooler_gate import PoolerGate
from jobledger.db.runs.sessions import Sessions
from jobledger.db.runs.transaction import RunTransaction, SessionTransaction
from jobledger.db.watchdog import cut, is_stale
from jobledger.errors import InvalidRequest
from jobledger.tuning import tuning

_FIND_WORKING = """
select pid, pg_blocking_pids(pid) from pg_stat_activity where pid = any(%s::integer[])
    and (not starts_with(state, 'idle') or state_change > now() - interval '2 s')"""


class TransactionSource(Protocol):
    def open_transaction(
        self,
        is_async: bool,
        outer: Sequence[SessionTransaction | None],
        is_current: Callable[[], bool],
        gave_up: Callable[[], bool],
    ) -> SessionTransaction: ...


class RunConnections:
    """One incarnation's pools for `run.db`. Each depth of nested steps has its own pool, so a step
    never waits for a connection that only its own run could give back."""

    def __init__(self, database: Database, incarnation: str, size: int) -> None:
        self._database, self._incarnation, self._size = database, incarnation, size
        self._lock = threading.Lock()
        self._engines: dict[tuple[bool, int], Engine] = {}
        self._connections: weakref.WeakSet[BlockingDriver | AsyncDriver] = weakref.WeakSet()
        self._lost_backends: set[int] = set()
        # The connections that no run has, and since when.
        self._unused: dict[Any, float] = {}
        self._sessions = Sessions(database.sessionmaker)
        # The application's engine, whose listeners and options the pools copy.
        self._app_engine = database.own_engine or self._sessions.engine or database.engine

    async def try_out(self, is_async: bool) -> None:
        """Connect once, to raise early if `run.db` cannot copy the application's engine or
        sessions."""
        bound, database = self._sessions.engine, self._database
        if bound is not None and database.source is database.declared_source:
            theirs, ours = from_url(bound.url), database.address.settings
            for name in ("user", "dbname"):
                if name in theirs and theirs[name] != ours.get(name, theirs[name]):
                    raise InvalidRequest(
                        f"the sessionmaker connects with {name}={theirs[name]}, and the ledger "
                        f"with {name}={ours[name]}; give the ledger the sessionmaker's engine"
                    )
        engine = self._engines[is_async, 0] = self._create(is_async)
        await in_greenlet(lambda: engine.connect().close())

    def open_transaction(
        self,
        is_async: bool,
        outer: Sequence[SessionTransaction | None],
        is_current: Callable[[], bool],
        gave_up: Callable[[], bool],
    ) -> SessionTransaction:
        depth = len(outer)
        with self._lock:
            if (engine := self._engines.get((is_async, depth))) is None:
                engine = self._engines[is_async, depth] = self._create(is_async)
        schema, on_lost = self._database.sql_schema, self._lost_backends.add
        return RunTransaction(engine, self._sessions, schema, outer, is_current, gave_up, on_lost)

    def _create(self, is_async: bool) -> Engine:
        address, pooled = self._database.address, self._database.pooled
        tag, threshold = ("", None) if pooled else (self._incarnation, 5)

        source = self._app_engine
        options: dict[str, Any] = {
            "prepare_threshold": threshold,
            "cursor_factory": cursor_class(is_async, bool(source and source.driver == "psycopg2")),
            "context": json_adapters(source),
        }

        if (zone := self._database.time_zone) and not pooled:
            options["options"] = with_setting(address.settings, "timezone", zone)

        def connect() -> Any:
            return self._watch(drive(address.connect(BlockingDriver, tag, **options), same))

        async def aconnect() -> Any:
            return self._watch(await adrive(address.connect(AsyncDriver, tag, **options), same))

        settings: dict[str, Any] = {
            "pool_size": self._size,
            "max_overflow": 0,
            # Waiters time out and ask again: the pool does not wake them when another connect
            # fails.
            "pool_timeout": 2,
            "pool_use_lifo": True,
            # Errors are stored and logged, and parameters may be secret.
            "hide_parameters": True,
            "isolation_level": self._database.isolation_level,
            **engine_options(source),
        }
        url = "postgresql+psycopg://"
        if is_async:
            engine = create_async_engine(url, async_creator=aconnect, **settings).sync_engine
        else:
            engine = create_engine(url, creator=connect, **settings)
        event.listen(engine.pool, "checkout", self._on_checkout)
        event.listen(engine.pool, "checkin", self._on_checkin)
        if pooled:
            # Tag each transaction, not the session. Behind a pooler a session's tag would stay on
            # the backend, and recovery would end its next user.
            naming = f"set local application_name = 'jobledger {self._incarnation}'"
            gate = PoolerGate(self._database, is_async)
            event.listen(
                engine, "begin", lambda each: gate.begin(each, lambda: each.exec_driver_sql(naming))
            )
        copy_listeners(source, engine)
        return engine

    def _watch(self, connection: Any) -> Any:
        # An error that arrives between statements comes as a notice.
        reference = weakref.ref(connection)
        connection.add_notice_handler(lambda notice: (it := reference()) and it.note_error(notice))
        # Through a pooler, the backend is not known.
        connection.backend = 0 if self._database.pooled else connection.pgconn.backend_pid
        connection.address = self._database.address
        with self._lock:
            self._connections.add(connection)
        return connection

    def _on_checkout(self, _: Any, record: Any, __: Any) -> None:
        with self._lock:
            self._unused.pop(record.driver_connection, None)
        if is_stale(record.driver_connection):
            raise DisconnectionError

    def _on_checkin(self, connection: Any, record: Any) -> None:
        if connection is not None:
            with self._lock:
                self._unused[record.driver_connection] = monotonic()

    def _close_unused(self) -> None:
        """Close connections that have long been unused. The pool reopens each when it is needed."""
        unused_since = monotonic() - tuning.close_idle_connection_after
        with self._lock:
            for connection in [c for c, since in self._unused.items() if since < unused_since]:
                del self._unused[connection]
                connection.pgconn.finish()

    def cut_stuck(self) -> Operation[None]:
        """Cut connections that wait for a reply that is not coming, and free their locks."""
        self._close_unused()
        overdue = monotonic() - tuning.suspect_connection_after
        with self._lock:
            waiting = {c: c.waiting_since for c in self._connections if c.backend}
        waiting = {c: since for c, since in waiting.items() if since and since < overdue}
        if waiting:
            rows = yield Query(_FIND_WORKING, (array(c.backend for c in waiting),))
            blockers = {backend: set(others) for backend, others in rows}
            for connection, since in waiting.items():
                if connection.waiting_since != since:
                    continue
                if connection.backend not in blockers:
                    cut(connection)
                elif blockers[connection.backend].intersection(connection.outer):
                    # A deadlock that Postgres cannot see: the run waits for its step.
                    connection.blocked_itself = True
                    cut(connection)
        if lost := self._lost_backends.copy():
            yield call("_end_backends", [self._incarnation], array(lost))
            self._lost_backends -= lost

    async def close(self) -> None:
        for (is_async, _), engine in list(self._engines.items()):
            if is_async:
                await AsyncEngine(engine).dispose()
            else:
                engine.dispose()
