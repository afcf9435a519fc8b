"""One of the ledger's own connections: it connects when needed and never waits without bound.

Each statement is its own READ COMMITTED transaction. A transaction-mode pooler may stand in
between, and then no session state is set.
"""

import os
import re
from collections.abc import Callable, Generator
from typing import Any, TypeAlias

import psycopg
from psycopg import errors

from jobledger.clock import monotonic
from jobledger.db.address import Address
from jobledger.db.callers import caller
from jobledger.db.green_threads import GreenConnection, patching_library
from jobledger.db.operation import Operation, Query, Rows, T, adrive, drive, rows_of, same
from jobledger.db.release import Schema
from jobledger.db.watchdog import is_stale, watchdog
from jobledger.errors import (
    AccessDenied,
    DatabaseUnavailable,
    InvalidRequest,
    JobNotFound,
    LedgerError,
    SchemaError,
)

Steps: TypeAlias = Generator[Any, Any, T]

_CALL = re.compile(r"select (?:\d+, )?\* from \{schema\}\.\w+\([%s, ]*\)")
_INSPECT = """select pg_backend_pid(), current_setting('transaction_isolation') = 'read committed',
    starts_with(current_setting('DateStyle'), 'ISO')"""
_SET_TIMEOUTS = (
    "select set_config('statement_timeout', %s, false), set_config('lock_timeout', %s, false)"
)
_FIND_STUCK_COMMIT = """select pid from pg_stat_activity
    where wait_event = 'SyncRep' and starts_with(application_name, 'jobledger')
        and datname = current_database() and query_start < now() - interval '1 s'"""
# A client that froze or was cut off before its COMMIT would keep its locks for hours.
_BEGIN = b"""begin isolation level read committed;
    set local idle_in_transaction_session_timeout = '5s'"""
# A schema, function, view or type does not exist.
_MISSING = ("3F000", "42883", "42P01", "42704")
_READ_ONLY, _IDLE_TOO_LONG = "25006", "25P03"


def sqlstate_of(error: object) -> str | None:
    """The SQLSTATE of an error from psycopg, psycopg2 or asyncpg."""
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def ledger_error(error: Any, schema: Schema) -> LedgerError:
    """What a driver's error means to the ledger's user."""
    message = getattr(getattr(error, "diag", None), "message_primary", None) or str(error)
    state = sqlstate_of(error)
    if state in _MISSING:
        fix = "run `jobledger migrate`, or call ledger.migrate()"
        if schema.release.hash in message:
            fix = f"if a newer release has migrated it, upgrade jobledger; otherwise {fix}"
        return SchemaError(
            f"the database has no usable ledger in schema {schema.name!r} ({message}); {fix}"
        )
    if state == errors.InvalidParameterValue.sqlstate:
        return InvalidRequest(message)
    if state == errors.InsufficientPrivilege.sqlstate:
        message = message.replace(f"_{schema.release.hash}", "")
        if message.startswith("permission denied for"):  # The ledger's own refusals name their fix.
            message += "; connect as the schema's owner, or have it run grant_access for this role"
        return AccessDenied(f"the database refused: {message}")
    if state == errors.NoDataFound.sqlstate:
        return JobNotFound(message)
    if isinstance(error, psycopg.OperationalError) or state in (_READ_ONLY, _IDLE_TOO_LONG):
        what = "cannot do this now" if state else "did not answer"
        unavailable = DatabaseUnavailable(f"the database {what}: {message}")
        unavailable._sqlstate = state
        return unavailable
    return LedgerError(f"the database refused: {message}")


def is_timeout(error: DatabaseUnavailable) -> bool:
    """Whether the server gave up on a statement, as it does behind a lock."""
    return error._sqlstate in (errors.LockNotAvailable.sqlstate, errors.QueryCanceled.sqlstate)


class _BaseConnection:
    """The logic of both connections. Its methods are generators that yield what psycopg returns: a
    value for a blocking connection, an awaitable for an async one."""

    def __init__(
        self, address: Address, schema: Schema, tag: str, timeout: float, pooled: bool
    ) -> None:
        self.address, self.schema, self.tag, self.timeout = address, schema, tag, timeout
        self.pooled = pooled
        # In seconds. With 0, only `timeout` bounds the wait for a lock.
        self.lock_timeout = 0.0
        # How often it has connected.
        self.connects = 0
        self._read_committed, self._server_timeout = True, 0.0
        self._connection: Any = None
        self._cursor: Any = None

    @property
    def _driver(self) -> Any:
        raise NotImplementedError

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def close(self) -> None:
        if self._connection is not None:
            watchdog.deadlines.pop(self._connection, None)
            self._connection.pgconn.finish()
            self._connection = self._cursor = None

    def abandon(self) -> None:
        """Close a forked child's copy, without the message that would end the parent's session."""
        if self._connection is not None and not self._connection.closed:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._connection.fileno())
        self.close()

    def _connect(self) -> Steps[None]:
        self.close()
        watchdog.start()
        tag, address = "" if self.pooled else self.tag, self.address
        seconds = min(int(address.settings["connect_timeout"]), int(self.timeout))
        self._connection = connection = yield from address.connect(
            self._driver, tag, autocommit=True, connect_timeout=seconds
        )
        self._cursor, self._server_timeout = connection.cursor(), 0.0
        self.connects += 1
        watchdog.deadlines[connection] = monotonic() + self.timeout
        yield self._cursor.execute(_INSPECT)
        backend, self._read_committed, has_iso_dates = yield self._cursor.fetchone()
        # A pooler gives out a backend ID of its own.
        self.pooled = backend != connection.pgconn.backend_pid
        connection.prepare_threshold = None if self.pooled else 2
        if not has_iso_dates:
            # The driver reads no other style. A pooler keeps this setting for each of its clients.
            yield self._cursor.execute("set DateStyle = ISO")
        if address.has_timed_out:
            # No timeout ends a commit that waits for a standby, so each try would leave a backend.
            yield self._cursor.execute(_FIND_STUCK_COMMIT)
            if stuck := (yield self._cursor.fetchone()):
                self.close()
                raise DatabaseUnavailable(
                    f"commits are waiting for a synchronous standby, as in backend {stuck[0]}; "
                    "bring it back, or change synchronous_standby_names"
                )
            address.has_timed_out = False

    def _execute(self, query: Query) -> Steps[Rows]:
        try:
            if self._connection is None or is_stale(self._connection):
                yield from self._connect()
            watchdog.deadlines[self._connection] = monotonic() + self.timeout
            if self._server_timeout != self.timeout and not self.pooled:
                # The server gives up first, so that no backend goes on without its client.
                limits = [
                    f"{seconds * 1000:.0f}" for seconds in (0.9 * self.timeout, self.lock_timeout)
                ]
                yield self._cursor.execute(_SET_TIMEOUTS, limits)
                self._server_timeout = self.timeout
            if settings := caller.get():
                yield self._cursor.execute(_BEGIN + settings.as_sql(), prepare=False)
            elif not self._read_committed:
                yield self._cursor.execute(_BEGIN, prepare=False)
            sent_at = monotonic()
            yield self._cursor.execute(self._text(query), query.params)
            self.address.round_trip = min(self.address.round_trip, monotonic() - sent_at)
            rows: Rows = yield self._cursor.fetchall()
            if settings or not self._read_committed:
                yield self._connection.commit()
        except BaseException as error:
            raise self._failed(error) from None
        finally:
            watchdog.deadlines.pop(self._connection, None)
        return rows

    def _text(self, query: Query) -> str:
        sql = self.schema.render(query.sql)
        if not self.pooled or not _CALL.fullmatch(query.sql.partition(" union all ")[0]):
            return sql
        # Behind a pooler, set these for this statement only. Session settings would stay on the
        # backend, and recovery could end its next user because of our tag.
        lock_timeout = (self.lock_timeout or 0.9 * self.timeout) * 1000
        settings = f"set_config('lock_timeout', '{lock_timeout:.0f}', true)"
        if self.tag:
            settings += f" || set_config('application_name', 'jobledger {self.tag}', true)"
        first, union, rest = sql.partition(" union all ")
        return f"{first} where (select {settings}) is not null{union}{rest}"

    def _failed(self, error: BaseException) -> BaseException:
        connection = self._connection
        if is_read_only := getattr(error, "sqlstate", None) == _READ_ONLY:
            self.address.require_writable()
        if connection is not None:
            is_late = monotonic() > watchdog.deadlines.get(connection, float("inf"))
            if is_read_only or connection.pgconn.transaction_status:
                self.close()
            if is_late and isinstance(error, psycopg.OperationalError) and not error.sqlstate:
                self.address.has_timed_out = True
                return DatabaseUnavailable(f"the database did not answer in {self.timeout:g} s")
        return ledger_error(error, self.schema) if isinstance(error, psycopg.Error) else error


class LedgerConnection(_BaseConnection):
    @property
    def _driver(self) -> Any:
        return GreenConnection if patching_library() else psycopg.Connection

    def run(self, operation: Operation[T]) -> T:
        return drive(operation, lambda query: drive(self._execute(query), same))


class AsyncLedgerConnection(_BaseConnection):
    _driver = psycopg.AsyncConnection

    async def run(self, operation: Operation[T]) -> T:
        return await adrive(operation, lambda query: adrive(self._execute(query), same))

    async def listen(self, on_notify: Callable[[], None]) -> float | None:
        """Call `on_notify` for each notification, for `timeout` seconds. It is one turn of a
        service."""
        # After a failure, return at once, so that the service can report that it works again.
        seconds = self.timeout if self.is_open else 0
        await self.run(rows_of(Query("select 1")))
        if self.pooled:  # A pooler passes no notification on.
            return None
        try:
            watchdog.deadlines[self._connection] = monotonic() + 3 * self.timeout
            await self._connection.execute(self.schema.render("listen {schema}"))
            async for _ in self._connection.notifies(timeout=seconds):
                on_notify()
        except BaseException as error:
            raise self._failed(error) from None
        finally:
            watchdog.deadlines.pop(self._connection, None)
        return 0
