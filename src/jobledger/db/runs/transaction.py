"""The transaction of a run or a step: the handler's writes, then the fence, then one commit.

The fence is an operation of one `call`, whose column `missed` is empty if the run owns its job.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol, cast

import psycopg
from psycopg.pq import TransactionStatus
from pydantic_core import from_json
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError, OperationalError, SQLAlchemyError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.orm import Session

from jobledger.db import adapters
from jobledger.db.greenlets import wait_on_loop
from jobledger.db.operation import Operation, Query, Rows, drive
from jobledger.db.release import Schema
from jobledger.db.runs.driver import refuse_commit
from jobledger.db.runs.lent_connection import LentConnection
from jobledger.db.runs.pipeline import send_together
from jobledger.db.runs.sessions import RunSession, Sessions
from jobledger.errors import DatabaseUnavailable, Fail, LedgerError, RunReplaced

log = logging.getLogger("jobledger.run")

# This statement is planned each time, which is much quicker without a FROM.
_FENCE = "select {{schema}}._end_run_transaction({}, %s)"
_HAS_WRITTEN = "select pg_current_xact_id_if_assigned() is not null"
_MISSED = "JL001"
# The fence needs the relay's own role. Deferred triggers still run under the handler's.
_LEAVE_ROLE = [
    Query("set constraints all immediate"),
    Query("reset session authorization"),
    Query("reset role"),
]
_BEGIN, _COMMIT = Query("begin isolation level read committed"), Query("COMMIT")
# The rest of what a run did to its session goes with the rollback.
_ROLL_BACK = "rollback; select pg_advisory_unlock_all(); discard sequences"


class Borrower(Protocol):
    """Another library that works in a run's transaction, through `lend`."""

    def before_commit(self) -> None:
        """Raises to refuse the commit."""

    def after_rollback(self) -> None:
        """Called after the handler's own `rollback()` of the session."""

    def after_commit(self) -> None:
        """Called once the connection has been given back."""


class SessionTransaction:
    """A handler's session, and the one commit that the ledger makes of what it wrote."""

    borrower: Borrower | None = None
    _session: Session | None = None
    _lent: Sequence[LentConnection] = ()

    def __init__(
        self,
        sessions: Sessions,
        schema: Schema,
        is_async: bool,
        is_current: Callable[[], bool],
        *mixins: type,
    ) -> None:
        self._schema, self._is_current = schema, is_current
        self.first: Operation[object] | None = None
        self._fence: Operation[object] | None = None
        self._is_committed = False
        if is_async:
            self.async_session = sessions.awaitable(self, *mixins)
            self._session = self.async_session.sync_session
            self.turn = asyncio.Lock()
        self._sessions = sessions

    @property
    def session(self) -> Session:
        """A blocking one is made at its first use, since a borrower needs none."""
        if self._session is None:
            self._session = self._sessions.blocking(self)
        return self._session

    def begin_with(self, operation: Operation[object]) -> None:
        """Run this operation as the session's first write, once there is a connection."""
        self.first = operation
        self.session.begin()

    def connection(self) -> Connection:
        self.check_current()
        connection = self._connect()
        if self.first is not None:
            first, self.first = self.first, None
            adapters.run(first, connection, self._schema)
        return connection

    def lend(
        self, loop: asyncio.AbstractEventLoop | None, context: Any, cursor_class: type
    ) -> LentConnection:
        """Its connection for another library, usable until this transaction commits or closes."""
        driver = self.connection().connection.driver_connection
        lent = LentConnection(driver, self._note_borrowed, loop, context, cursor_class)
        self._lent = [*self._lent, lent]
        return lent

    def _take_back(self) -> None:
        lent, self._lent = self._lent, ()
        for each in lent:
            each.take_back()

    def _note_borrowed(self, query: Any, params: Any) -> None:
        self._inspect(query, params)
        if self._session is not None:
            cast(RunSession, self._session).note_borrowed_statement()

    def _inspect(self, query: Any, params: Any) -> None:
        """Look at a borrower's statement before it is sent."""
        raise NotImplementedError

    def _check_commit(self) -> None:
        if self.borrower:
            self._take_back()
            self.borrower.before_commit()
            if (
                self._session is not None
                and cast(RunSession, self._session).has_incomplete_rollback
            ):
                raise LedgerError(
                    "a rollback of run.db could not undo the ORM queries that followed its begin() "
                    "or commit(), so nothing is committed; undo them with transaction.atomic() or "
                    "run.db.begin_nested()"
                )

    def _connect(self) -> Connection:
        raise NotImplementedError

    def _commit_behind(self, fence: Operation[object]) -> None:
        raise NotImplementedError

    def has_written(self) -> bool:
        """Whether a rollback would undo anything."""
        session = self.session
        if self.first or session.new or session.deleted:
            return True
        return any(map(session.is_modified, session.dirty)) or self._has_changed_rows()

    def _has_changed_rows(self) -> bool:
        raise NotImplementedError

    async def ahas_written(self) -> bool:
        async with self.turn:
            return await self.async_session.run_sync(lambda _: self.has_written())

    def loss(self) -> Exception | None:
        """The error to raise if the connection has gone."""
        return None

    def check_current(self) -> None:
        if not self._is_current():
            raise Fail(
                "this session belongs to another step or to a run that is over, so the write would "
                "not commit with this one; use current_run().db where you write"
            )

    def on_session_commit(self) -> None:
        if self._fence is None:
            # The handler called commit(). Use savepoints from now on, so that its later rollback()
            # does not undo what it has written so far.
            self.session.join_transaction_mode = "create_savepoint"
        else:
            self._commit_behind(self._fence)
            self._is_committed = True

    def commit(self, fence: Operation[object]) -> None:
        """Commit, unless `fence` raises. Raises DatabaseUnavailable if the connection is lost."""
        self._check_commit()
        try:
            if self._session is None:
                self.connection()
                self._fence = fence
                return self.on_session_commit()
            # Raises if the handler swallowed an error that undid its writes.
            self.session.connection()
            self._fence = fence
            if cast(RunSession, self.session).flush_for_commit():
                self.on_session_commit()
            else:
                self.session.commit()
        except Exception as error:
            if self._is_committed:
                log.exception("a session's after_commit listener failed; the commit stands")
            elif loss := self.loss():
                raise loss from error
            else:
                raise

    def close(self) -> bool:
        """Roll back what is not committed. Returns whether its connection was lost to an outage."""
        borrower, self.borrower = self.borrower, None
        self._take_back()
        lost = self._close()
        if borrower and self._is_committed:
            borrower.after_commit()
        return lost

    def _close(self) -> bool:
        raise NotImplementedError

    async def acommit(self, fence: Operation[object]) -> None:
        await self.async_session.run_sync(lambda _: self.commit(fence))

    async def aclose(self) -> bool:
        return await self.async_session.run_sync(lambda _: self.close())


class RunTransaction(SessionTransaction):
    """Takes a connection at its first statement. With an async engine, it works in a greenlet."""

    def __init__(
        self,
        engine: Engine,
        sessions: Sessions,
        schema: Schema,
        outer: Sequence[Any],
        is_current: Callable[[], bool],
        gave_up: Callable[[], bool],
        on_lost: Callable[[int], None],
    ) -> None:
        super().__init__(sessions, schema, engine.dialect.is_async, is_current)
        self._engine, self._outer = engine, outer
        self._gave_up, self._on_lost = gave_up, on_lost
        self._connection: Connection | None = None
        self._driver: Any = None

    def _connect(self) -> Connection:
        while self._connection is None:
            try:
                self._connection = self._engine.connect()
            except PoolTimeout:
                continue
            except (DatabaseUnavailable, OperationalError):
                # Nothing is written yet, so the run can wait for the database.
                if self._gave_up():
                    raise
                self._wait((asyncio if self._engine.dialect.is_async else time).sleep(0.25))
            else:
                self._driver = driver = self._connection.connection.driver_connection
                self._guard(driver)
        if loss := self.loss():
            raise loss
        if self._driver.refused:
            raise refuse_commit()
        if not self._connection.in_transaction():
            self._connection.begin()
        return self._connection

    def _has_changed_rows(self) -> bool:
        if self._connection is None or self._driver.is_idle:
            return False
        return bool(self._connect().exec_driver_sql(_HAS_WRITTEN).scalar())

    def _guard(self, driver: Any) -> None:
        driver.is_guarded, driver.refused = True, False
        settings = driver.settings or ""
        driver.may_have_role = (
            not driver.is_idle or '"role"' in settings or '"session_authorization"' in settings
        )
        driver.outer = [each._driver.backend for each in self._outer if each and each._driver]
        if driver.autocommit:
            # An application's listener left it so, and each write would commit before the fence.
            self._wait(driver.set_autocommit(False))

    def _wait(self, answer: Any) -> Any:
        return wait_on_loop(answer) if self._engine.dialect.is_async else answer

    def loss(self) -> Exception | None:
        if self._driver is None or not self._driver.closed:
            return None
        if self._driver.blocked_itself:
            return Fail(
                "the step waited for a lock that its own run holds until it ends; move the earlier "
                "write into a step, or after this one"
            )
        if self._driver.too_slow:
            return LedgerError(
                f"the database ended the run's transaction ({self._driver.too_slow}); do slow work "
                "before the first use of run.db, or put the earlier statements in a step"
            )
        return DatabaseUnavailable("the run's connection was lost")

    def _inspect(self, query: Any, params: Any) -> None:
        self._driver.inspect(query, params)

    def _check_commit(self) -> None:
        super()._check_commit()
        if self._driver and self._driver.pgconn.transaction_status == TransactionStatus.INERROR:
            raise LedgerError(
                "the handler went on after a SQL error on run.db, which undid its writes; "
                "put a statement that may fail inside `with run.db.begin_nested():`"
            )

    def _commit_behind(self, fence: Operation[object]) -> None:
        connection = self._connect()
        drive(fence, self._send_with_commit)
        self._driver.is_guarded = False
        connection.commit()  # The server has committed; this only tells SQLAlchemy.

    def _send_with_commit(self, fence: Query) -> Rows:
        driver = self._driver
        sql = self._schema.render(_FENCE.format(fence.sql.removeprefix("select * from ")))
        queries = [Query(sql, (*fence.params, driver.settings)), _COMMIT]
        if driver.may_have_role:
            queries = _LEAVE_ROLE + queries
        if driver.is_idle:
            queries = [_BEGIN, *queries]
        try:
            answer = self._wait(driver.wait(send_together(driver.pgconn, queries)))
        except psycopg.Error as error:
            if error.diag.sqlstate == _MISSED:
                raise RunReplaced(
                    "this run no longer owns its job; its writes are refused"
                ) from None
            raise DBAPIError.instance(None, None, error, psycopg.Error) from error
        if driver.hides_autocommit:
            self._wait(driver.leave_autocommit())
        return [list(from_json(answer).values())]

    def _close(self) -> bool:
        connection, driver, self._connection = self._connection, self._driver, None
        self._is_current = lambda: False
        if connection is None:
            return False
        lost = bool(driver.closed) and not driver.too_slow
        driver.is_guarded = False
        with suppress(SQLAlchemyError):
            try:
                if not self._is_committed:
                    self._roll_back(connection)
                if driver.has_prepared:
                    connection.invalidate()
                if self._session:
                    self._session.close()
            finally:
                connection.close()
        if driver.closed and driver.backend:
            self._on_lost(driver.backend)
        return lost

    def _roll_back(self, connection: Connection) -> None:
        try:
            self._wait(self._driver.execute(_ROLL_BACK, prepare=False))
        except psycopg.Error:
            connection.invalidate()  # Its session ends, which undoes as much.
        connection.rollback()
