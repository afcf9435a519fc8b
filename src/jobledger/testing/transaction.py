"""Runs the ledger's operations and its handlers in a test's open transaction."""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import psycopg
from psycopg.rows import tuple_row
from psycopg.sql import Literal
from psycopg.types.json import set_json_loads
from sqlalchemy import Connection, NestedTransaction, NullPool, create_engine, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from jobledger.db import adapters
from jobledger.db.connection import ledger_error
from jobledger.db.greenlets import in_greenlet, wait_on_loop
from jobledger.db.operation import Operation, Query, Rows, T, drive, rows_of
from jobledger.db.release import Schema
from jobledger.db.runs.driver import check_statement, refuse_commit
from jobledger.db.runs.sessions import Sessions
from jobledger.db.runs.transaction import SessionTransaction
from jobledger.errors import InvalidRequest
from jobledger.testing.run_writes import RunWrites
from jobledger.testing.saved_settings import SavedSettings


class TestTransaction:
    """Replaces the ledger's pool and a relay's `RunConnections`. Savepoints replace commits.

    On an async driver, its blocking methods must be called in a greenlet.
    """

    __test__ = False

    def __init__(self, tx: Any, schema: Schema, sessions: Sessions, undo: ExitStack) -> None:
        self.sessions = sessions
        self.tx, self.schema, self._lock = tx, schema, asyncio.Lock()
        self._blocking_tx = _as_sqlalchemy(tx, schema, undo)
        self._has_session = not isinstance(self._blocking_tx, Connection)
        self.run_writes = RunWrites(self.execute)

    @property
    def connection(self) -> Connection:
        tx = self._blocking_tx
        connection: Connection = adapters.connection_of(tx) if self._has_session else tx
        return connection

    @contextmanager
    def synchronize_session(self) -> Iterator[None]:
        """Flush the test's session before the block, and have it reload its objects afterwards."""
        if self._has_session:
            self._blocking_tx.flush()
        yield
        # An async session could not reload its expired objects.
        if self._has_session and not is_async(self.tx):
            self._blocking_tx.flush()
            self._blocking_tx.expire_all()

    @contextmanager
    def forbid_commits(self) -> Iterator[None]:
        """While handlers run, none can commit the test's transaction."""
        listeners = {"commit": _refuse_commit, "before_cursor_execute": _refuse_commit_statement}
        with ExitStack() as undo:
            for name, listener in listeners.items():
                event.listen(self.connection, name, listener)
                undo.callback(event.remove, self.connection, name, listener)
            yield

    def execute(self, query: Query) -> Rows:
        # Postgres types literals as it types the parameters of the ledger's own driver.
        values = tuple(Literal(value).as_string() for value in query.params)
        sql = self.schema.render(query.sql) % values
        options = {"no_parameters": True}
        return [tuple(row) for row in self.connection.exec_driver_sql(sql, None, options)]

    def run(self, operation: Operation[T]) -> T:
        try:
            with self.run_writes.left_out(), self.connection.begin_nested():
                return drive(operation, self.execute)
        except DBAPIError as error:
            raise ledger_error(error.orig or error, self.schema) from None

    async def arun(self, operation: Operation[T]) -> T:
        async with self._lock:
            return await in_greenlet(self.run, operation)

    def open_transaction(
        self, is_async: bool, outer: Sequence[Any], is_current: Callable[[], bool], gave_up: Any
    ) -> SessionTransaction:
        return _RunSavepoint(self, is_async, is_current, is_step=bool(outer))


class _RunSavepoint(SessionTransaction):
    def __init__(
        self, test: TestTransaction, is_async: bool, is_current: Callable[[], bool], is_step: bool
    ) -> None:
        mixins = [] if test.connection.dialect.is_async else [_BlockingAsyncSession]
        super().__init__(test.sessions, test.schema, is_async, is_current, *mixins)
        self._test, self._is_step, self._undo = test, is_step, ExitStack()
        self._was_checked = False
        self._savepoint: NestedTransaction | None = None
        self._settings = SavedSettings(test.connection, test.execute)

    def _connect(self) -> Connection:
        if self._savepoint is None:
            writes = self._test.run_writes
            self._undo.enter_context(writes.left_out() if self._is_step else writes.counted())
        if self._savepoint is None or not self._savepoint.is_active:
            self._savepoint = self._test.connection.begin_nested()
        return self._test.connection

    def _has_changed_rows(self) -> bool:
        self._was_checked = True
        return self._test.run_writes.exist()

    def _commit_behind(self, fence: Operation[object]) -> None:
        self._settings.restore()
        drive(fence, self._test.execute)
        # After the handler's own `commit()`, its session has a savepoint inside the run's.
        while self._savepoint is not None and self._savepoint.is_active:
            (self._test.connection.get_nested_transaction() or self._savepoint).commit()

    def _inspect(self, query: Any, params: Any) -> None:
        check_statement(query)
        self._settings.save_before(str(query), params)

    def _close(self) -> bool:
        with self._undo:
            self._is_current = lambda: False
            savepoint = self._savepoint
            if savepoint is not None and savepoint.is_active and self._has_only_read():
                # Its waits and steps were recorded inside the savepoint, and must outlive it.
                self._settings.restore()
                savepoint.commit()
            self._settings.close()
            self.session.close()
            if savepoint is not None and savepoint.is_active:
                savepoint.rollback()
        return False

    def _has_only_read(self) -> bool:
        try:
            return self._was_checked and not self._test.run_writes.exist()
        except DBAPIError:  # A statement of the run's has failed, and only a rollback ends that.
            return False


class _BlockingAsyncSession(AsyncSession):
    """`run.async_db` on a blocking driver. Only `execute` expects an async driver's cursor."""

    async def execute(self, statement: Any, params: Any = None, **options: Any) -> Any:
        return await self.run_sync(lambda session: session.execute(statement, params, **options))


def is_async(tx: Any) -> bool:
    return adapters.kind_of(type(tx)).startswith("async")  # type: ignore[arg-type]


def _as_sqlalchemy(tx: Any, schema: Schema, undo: ExitStack) -> Any:
    """`tx` as a blocking SQLAlchemy session or connection."""
    # Refuse whatever a submit would refuse, such as autocommit.
    probe = rows_of(Query("select 1"))
    if is_async(tx):
        wait_on_loop(adapters.arun(probe, tx, schema))
    else:
        adapters.run(probe, tx, schema)
    match adapters.kind_of(type(tx)):  # type: ignore[arg-type]
        case "async scoped":
            return tx().sync_session
        case "async sqlalchemy":
            return tx.sync_session if isinstance(tx, AsyncSession) else tx.sync_connection
        case "session" | "connection":
            return tx
        case "django":
            tx = tx.connection
    url, settings = "postgresql+psycopg://", {"poolclass": NullPool, "use_native_hstore": False}
    if isinstance(tx, psycopg.AsyncConnection):
        proxy = _AsyncConnectionProxy(tx)
        engine = create_async_engine(url, async_creator=proxy.connect, **settings).sync_engine
    elif isinstance(tx, psycopg.Connection):
        engine = create_engine(url, creator=lambda: _ConnectionProxy(tx), **settings)
    else:
        raise InvalidRequest(
            "tx must be on psycopg 3; set Django's ENGINE to its postgresql backend"
        )
    return undo.enter_context(engine.connect())


class _ConnectionProxy:
    """The test's psycopg connection, for SQLAlchemy to use but not to commit, change or close."""

    _cursor_class: Any = psycopg.Cursor

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def _ignore(self, *_: object) -> Any:
        pass

    commit = rollback = close = add_notice_handler = _ignore

    def cursor(self) -> Any:
        # The defaults, whichever row factory and JSON loader the test has set.
        cursor = self._cursor_class(self._connection, row_factory=tuple_row)
        set_json_loads(json.loads, cursor)
        return cursor


class _AsyncConnectionProxy(_ConnectionProxy):
    _cursor_class = psycopg.AsyncCursor

    async def connect(self) -> "_AsyncConnectionProxy":
        return self

    async def _aignore(self, *_: object) -> None:
        pass

    commit = rollback = close = _aignore


def _refuse_commit(*_: Any) -> None:
    raise refuse_commit()


def _refuse_commit_statement(_: Connection, __: Any, statement: str, *___: Any) -> None:
    check_statement(statement)
