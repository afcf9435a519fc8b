"""A ledger's database: found at first use, checked once, and reached through a small pool."""

import os
import re
import threading
import weakref
from collections.abc import Callable
from contextlib import closing
from typing import Any, Protocol

from jobledger.db import adapters
from jobledger.db.address import Address, Source
from jobledger.db.citus import refuse_coordinator
from jobledger.db.connection import AsyncLedgerConnection, LedgerConnection
from jobledger.db.identity import READ_IDENTITY, Identity, OtherIdentity
from jobledger.db.notifier import Notifier
from jobledger.db.operation import Operation, T, call, rows_of, run_call
from jobledger.db.own_threads import in_own_thread
from jobledger.db.pool import HANDLERS_SHARE, POOL_SIZE, IdleConnections, Slots
from jobledger.db.release import REVISION, Release, Schema
from jobledger.db.watch.watch import Watch
from jobledger.errors import DatabaseUnavailable, InvalidRequest, SchemaError


def check_schema_name(schema: str) -> str:
    if not isinstance(schema, str) or not re.fullmatch(r"[A-Za-z_][\w-]{0,62}", schema, re.A):
        raise InvalidRequest(f"schema must be 1 to 63 letters, digits, _ or -, not {schema!r}")
    return schema


class Executor(Protocol):
    def run(self, operation: Operation[T]) -> T: ...
    async def arun(self, operation: Operation[T]) -> T: ...


class Database:
    def __init__(
        self,
        source: "Source | dict[str, Any] | None",
        schema: str,
        release: Release,
        sessionmaker: Any = None,
    ) -> None:
        # A test may change `schema`. A child process finds the ledger by the declared one.
        self.schema = self.declared_schema = check_schema_name(schema)
        self.source, self.release = source, release
        # `run.db` copies its options from these, even after `configure` has named another URL.
        self.declared_source, self.sessionmaker = source, sessionmaker
        self.engine = _engine_in(source)
        # The engine given to `on`. `run.db` copies it, rather than the sessionmaker's engine.
        self.own_engine: Any = None
        # For runs' connections, unless an engine sets them. The time zone saves Django a SET.
        self.isolation_level, self.time_zone = "READ COMMITTED", ""
        self.ledger_id = ""
        self.identity = Identity("", "", False)
        # Whether a pooler such as PgBouncer stands in between.
        self.pooled = False
        # Set by the test tools, to run in the test's transaction what would run on the pool.
        self.override: Executor | None = None
        # The caller's handler, if it is in one. Handlers cannot take the whole pool.
        self.in_handler: Callable[[], object] = lambda: None
        self._address: Address | None = None
        self._idle: IdleConnections[LedgerConnection] = IdleConnections()
        self._idle_async: IdleConnections[AsyncLedgerConnection] = IdleConnections()
        weakref.finalize(self, self._idle.close)
        weakref.finalize(self, self._idle_async.close)
        self._begin_in_process()
        _databases.add(self)

    def _begin_in_process(self) -> None:
        """Called again after a fork: the child lacks the threads that may have these locks."""
        self._lock = threading.RLock()
        self._slots, self._handlers_slots = Slots(POOL_SIZE), Slots(HANDLERS_SHARE)
        self._idle.abandon()
        self._idle_async.abandon()
        self.notifier = Notifier(self.connection)
        self.watch = Watch(self)

    def on(self, source: Source, sessionmaker: Any) -> "Database":
        """Another database. Without a `sessionmaker`, its `run.db` uses this one's."""
        if sessionmaker is not None:
            return Database(source, self.declared_schema, self.release, sessionmaker)
        other = Database(
            self.declared_source, self.declared_schema, self.release, self.sessionmaker
        )
        other.configure(source)
        other.own_engine = _engine_in(source)
        return other

    def has_address_of(self, other: "Database") -> bool:
        """Whether this is the schema and address of `other`, or a known alias of that address."""
        if self.schema != other.schema:
            return False
        return (
            place := self.address.place
        ) == other.address.place or place in other.address.aliases

    def learn_if_same(self, other: "Database") -> bool:
        """Ask both servers whether the two addresses lead to one database."""
        with closing(other.connection()) as theirs, closing(self.connection()) as ours:
            if is_same := _read_identity(theirs) == _read_identity(ours):
                ours.address.aliases.add(theirs.address.place)
        return is_same

    def configure(self, source: "Source | dict[str, Any] | None") -> None:
        with self._lock:
            self.close()
            self.source, self._address, self.ledger_id = source, None, ""
            self.engine = _engine_in(source) or self.engine

    def close(self) -> None:
        """Close idle connections. The next call opens new ones."""
        self.notifier.close()
        self.notifier = Notifier(self.connection)
        self._close_idle()

    def _close_idle(self) -> None:
        """Also called after a failure, when the other idle connections may be dead too."""
        self._idle.close()
        self._idle_async.close()

    @property
    def address(self) -> Address:
        with self._lock:
            if self._address is None:
                self._address = Address(self.source)
            return self._address

    @property
    def sql_schema(self) -> Schema:
        return Schema(self.schema, self.release)

    def connection(self, tag: str = "", timeout: float = 60) -> LedgerConnection:
        """A connection outside the pool, for the caller to keep and close."""
        return LedgerConnection(self.address, self.sql_schema, tag, timeout, self.pooled)

    def async_connection(self, tag: str = "", timeout: float = 60) -> AsyncLedgerConnection:
        return AsyncLedgerConnection(self.address, self.sql_schema, tag, timeout, self.pooled)

    def migrate(self, role: str | None = None) -> None:
        from jobledger.db.migrate import migrate

        migrate(self.address, self.schema, self.release, role)

    def check(self, lock_timeout: float = 0.0) -> None:
        """Check the schema once, on a connection of our own, so no error aborts a caller's work."""
        with self._lock:
            if self.ledger_id:
                return
            try:
                self._check_release(lock_timeout)
            except SchemaError:
                if not self.address.embedded:
                    raise
                self.migrate()
                self._check_release(lock_timeout)

    def _check_release(self, lock_timeout: float) -> None:
        connection = self.connection()
        connection.lock_timeout = lock_timeout
        try:
            connection.run(refuse_coordinator())
            self.identity = _read_identity(connection)
            ((revision, ledger_id, encoding),) = connection.run(rows_of(call("describe_ledger")))
            try:
                is_migrated = connection.run(run_call("_is_migrated", REVISION))
            except SchemaError:
                is_migrated = False
        finally:
            connection.close()
        if encoding != "UTF8":
            raise SchemaError(f"the database's encoding is {encoding}; use one with UTF8")
        if not is_migrated:
            fix = "upgrade jobledger" if revision > REVISION else "run `jobledger migrate`"
            revisions = "" if revision == REVISION else f" (revision {revision}, not {REVISION})"
            raise SchemaError(
                f"schema {self.schema!r} is not set up for this version of jobledger{revisions}; "
                + fix
            )
        self.pooled, self.ledger_id = connection.pooled, ledger_id

    def _refuse_unless_moved(self, other: OtherIdentity) -> None:
        """Refuse the caller's transaction, unless a restart or failover explains the difference."""
        # On a new connection: an idle one may still reach the old primary.
        with closing(self.connection()) as connection:
            own = _read_identity(connection)
            if own.is_standby and not other.found.is_standby:
                self.address.require_writable()
                connection.close()
                own = _read_identity(connection)
        if own != self.identity:
            self.identity = own
            self._close_idle()
        if other.found != own:
            raise other.refusal(own)

    def run(self, operation: Operation[T], tx: Any = None, timeout: float = 60) -> T:
        """Run the operation in the caller's transaction, or else on a connection of our own."""
        if self.override and tx is None:
            return self.override.run(operation)
        if not self.ledger_id:
            self.check()
        if tx is not None:
            try:
                return adapters.run(operation, tx, self.sql_schema, self.pooled, self.identity)
            except OtherIdentity as error:
                other = error
            self._refuse_unless_moved(other)
            return adapters.run(operation, tx, self.sql_schema, self.pooled)
        if not self.in_handler():
            return self.run_on_pool(operation, timeout)
        share = self._handlers_slots.blocking
        share.get()
        try:
            return self.run_on_pool(operation, timeout)
        finally:
            share.put(None)

    def run_on_pool(self, operation: Operation[T], timeout: float = 60) -> T:
        """Run on the pool even in a test, whose transaction only the test's own thread may use."""
        if not self.ledger_id:
            self.check()
        slots = self._slots.blocking
        slots.get()
        try:
            connection = self._idle.take() or self.connection()
            connection.timeout = timeout
            try:
                return connection.run(operation)
            except DatabaseUnavailable:
                self._close_idle()
                raise
            finally:
                self._give_back(self._idle, connection)
        finally:
            slots.put(None)

    async def arun(self, operation: Operation[T], tx: Any = None, timeout: float = 60) -> T:
        if self.override and tx is None:
            return await self.override.arun(operation)
        if not self.ledger_id:
            # The slot bounds the threads.
            async with self._slots.for_running_loop():
                await in_own_thread(self.check)
        if tx is not None:
            try:
                schema = self.sql_schema
                return await adapters.arun(operation, tx, schema, self.pooled, self.identity)
            except OtherIdentity as error:
                other = error
            async with self._slots.for_running_loop():
                await in_own_thread(lambda: self._refuse_unless_moved(other))
            return await adapters.arun(operation, tx, schema, self.pooled)
        if not self.in_handler():
            return await self._arun_on_pool(operation, timeout)
        async with self._handlers_slots.for_running_loop():
            return await self._arun_on_pool(operation, timeout)

    async def _arun_on_pool(self, operation: Operation[T], timeout: float) -> T:
        async with self._slots.for_running_loop():
            connection = self._idle_async.take() or self.async_connection()
            connection.timeout = timeout
            try:
                return await connection.run(operation)
            except DatabaseUnavailable:
                self._close_idle()
                raise
            finally:
                self._give_back(self._idle_async, connection)

    def _give_back(
        self, idle: IdleConnections[Any], connection: LedgerConnection | AsyncLedgerConnection
    ) -> None:
        if connection.address is self._address:
            idle.keep(connection)
        else:
            connection.close()


def _read_identity(connection: LedgerConnection) -> Identity:
    return Identity(*connection.run(rows_of(READ_IDENTITY))[0])


def _engine_in(source: Any) -> Any:
    return getattr(source, "sync_engine", source) if hasattr(source, "pool") else None


_databases: weakref.WeakSet[Database] = weakref.WeakSet()


def _after_fork() -> None:
    for database in _databases:
        database._begin_in_process()


os.register_at_fork(after_in_child=_after_fork)
