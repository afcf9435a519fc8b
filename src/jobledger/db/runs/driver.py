"""psycopg's connections and cursors, changed so that only the ledger can commit them.

To a distant server, BEGIN is sent with a run's first statement, which saves a round trip.
"""

import re
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from jobledger.clock import monotonic
from jobledger.db.address import Address
from jobledger.errors import Fail

_COMMITS = re.compile(r"(?:^|;)\s*(?:commit|end|prepare\s+transaction)\b", re.IGNORECASE)
_COMMENT_OR_QUOTED = re.compile(
    r"""--[^\n]*|/\*.*?\*/|\b[eE]'(?:[^'\\]|\\.)*'|'[^']*'|"[^"]*"|(\$\w*\$).*?\1""", re.DOTALL
)
_PREPARES = re.compile(r"(?:^|;)\s*prepare\s")
# The server ends a session whose transaction idles, or lasts, for longer than it allows.
_TOO_SLOW = ("25P03", "25P04")


def refuse_commit() -> Fail:
    return Fail("run.db commits with the job's result; use run.step() to commit earlier")


def begin_statement(level: psycopg.IsolationLevel | None) -> str:
    return f"begin isolation level {level.name.replace('_', ' ')}" if level else "begin"


def check_statement(query: Any) -> None:
    if isinstance(query, str):
        if ";" in query or not query[:1].isalpha():
            found = _COMMITS.search(_COMMENT_OR_QUOTED.sub(" ", query))
        else:
            found = _COMMITS.match(query)
        if found:
            raise refuse_commit()


class RunDriver(psycopg.BaseConnection[Any]):
    """What the blocking and the async connection share."""

    backend = 0
    # True while a run uses it. Before that, the application's listeners may commit.
    is_guarded = False
    # The handler tried to commit, and was rolled back instead.
    refused = False
    waiting_since: float | None = None
    # For a step: the backends of the run and the steps around it, and whether one blocked it.
    outer: Sequence[int] = ()
    blocked_itself = False
    # The server's message, if it ended the session because the handler was too slow.
    too_slow = ""
    # Whether the run may have changed its role, or run PREPARE, which only a reconnect undoes.
    may_have_role = has_prepared = False
    # The statements of the application's `connect` listeners, while those run.
    setup: list[str] | None = None
    # The settings that those left, as JSON, which each run starts from.
    settings: str | None = None
    may_pipeline = False
    address: Address
    # psycopg is in autocommit while we send BEGIN ourselves. Other libraries must not see that.
    hides_autocommit = False

    @property
    def autocommit(self) -> bool:
        return super().autocommit and not self.hides_autocommit

    @autocommit.setter
    def autocommit(self, value: bool) -> None:
        psycopg.BaseConnection.autocommit.fset(self, value)  # type: ignore[attr-defined]

    @property
    def is_idle(self) -> bool:
        return self.pgconn.transaction_status == TransactionStatus.IDLE

    def note_error(self, diagnostic: psycopg.errors.Diagnostic) -> None:
        if diagnostic.sqlstate in _TOO_SLOW:
            self.too_slow = diagnostic.message_primary or ""

    def note_failure(self, error: psycopg.Error) -> None:
        self.note_error(error.diag)
        # psycopg 3.2's async connections give only the text.
        if not error.sqlstate and (
            found := re.search("terminating .*transaction timeout", str(error))
        ):
            self.too_slow = found[0]

    def inspect(self, query: Any, params: Any) -> str | None:
        """Look at a statement before it is sent. Returns the BEGIN to send with it, if any."""
        text = query if isinstance(query, str) else repr(query)
        if self.setup is not None:
            self.setup.append(f"{text} {params}")
        if not self.is_guarded:
            return None
        check_statement(query)
        lowered = text.lower()
        self.may_have_role |= "role" in lowered or "authorization" in lowered
        self.has_prepared |= "prepare" in lowered and bool(_PREPARES.search(lowered))
        if not self.may_pipeline or not self.address.is_distant:
            return None
        if not self.is_idle or self.pgconn.pipeline_status:
            return None
        # Several statements cannot be pipelined, and an idle timeout would not apply afterwards.
        if ";" in text or "idle_in_transaction" in lowered:
            return None
        return begin_statement(self.isolation_level)


class BlockingDriver(RunDriver, psycopg.Connection[Any]):
    def commit(self) -> None:
        if self.is_guarded:
            self.refused = True
            self.rollback()
            raise refuse_commit()
        super().commit()

    def rollback(self) -> None:
        super().rollback()
        self.leave_autocommit()

    def leave_autocommit(self) -> None:
        if self.hides_autocommit and self.is_idle:
            self.set_autocommit(False)
            self.hides_autocommit = False

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        self.waiting_since = monotonic()
        try:
            return super().wait(*args, **kwargs)
        except psycopg.Error as error:
            self.note_failure(error)
            raise
        finally:
            self.waiting_since = None


class AsyncDriver(RunDriver, psycopg.AsyncConnection[Any]):
    async def commit(self) -> None:
        if self.is_guarded:
            self.refused = True
            await self.rollback()
            raise refuse_commit()
        await super().commit()

    async def rollback(self) -> None:
        await super().rollback()
        await self.leave_autocommit()

    async def leave_autocommit(self) -> None:
        if self.hides_autocommit and self.is_idle:
            await self.set_autocommit(False)
            self.hides_autocommit = False

    async def wait(self, *args: Any, **kwargs: Any) -> Any:
        self.waiting_since = monotonic()
        try:
            return await super().wait(*args, **kwargs)
        except psycopg.Error as error:
            self.note_failure(error)
            raise
        finally:
            self.waiting_since = None


class _Cursor(psycopg.Cursor[Any]):
    def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        driver: Any = self.connection
        if begin := driver.inspect(query, params):
            driver.set_autocommit(True)
            driver.hides_autocommit = True
            with driver.pipeline():
                psycopg.Cursor(driver).execute(begin)
                super().execute(query, params, **options)
        else:
            super().execute(query, params, **options)
        if driver.hides_autocommit:
            driver.leave_autocommit()  # The statement may have been a ROLLBACK.
        return self


class _AsyncCursor(psycopg.AsyncCursor[Any]):
    async def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        driver: Any = self.connection
        if begin := driver.inspect(query, params):
            await driver.set_autocommit(True)
            driver.hides_autocommit = True
            async with driver.pipeline():
                await psycopg.AsyncCursor(driver).execute(begin)
                await super().execute(query, params, **options)
        else:
            await super().execute(query, params, **options)
        if driver.hides_autocommit:
            await driver.leave_autocommit()
        return self


class _ClientCursor(_Cursor, psycopg.ClientCursor[Any]):
    pass


class _AsyncClientCursor(_AsyncCursor, psycopg.AsyncClientCursor[Any]):
    pass


def cursor_class(is_async: bool, binds_in_client: bool) -> type:
    """psycopg2 puts parameters into the text, so its users may write `SET x = :value`."""
    if is_async:
        return _AsyncClientCursor if binds_in_client else _AsyncCursor
    return _ClientCursor if binds_in_client else _Cursor
