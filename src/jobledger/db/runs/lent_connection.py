"""A run's connection for another library, such as Django: blocking, with that library's types."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.generators import execute
from psycopg.pq import ExecStatus, TransactionStatus

from jobledger.db.greenlets import wait_on_loop
from jobledger.db.runs.driver import begin_statement, refuse_commit
from jobledger.errors import Fail, LedgerError


class _InspectedCursor(psycopg.Cursor[Any]):
    connection: "LentConnection"

    def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        lent = self.connection
        lent.inspect(query, params)
        with lent.lock:
            if not (lent.is_idle and isinstance(self, psycopg.ClientCursor) and type(query) is str):
                return super().execute(query, params, **options)
            # Such a cursor sends plain text, so BEGIN needs no round trip of its own.
            lent.is_beginning = True
            try:
                super().execute(
                    f"{begin_statement(lent.isolation_level)}; {query}", params, **options
                )
            finally:
                lent.is_beginning = False
        self.nextset()
        return self

    def executemany(self, query: Any, params_seq: Any, **options: Any) -> None:
        self.connection.inspect(query, None)
        super().executemany(query, params_seq, **options)


@lru_cache(maxsize=16)
def _inspected(cursor_class: type) -> Any:
    return type(cursor_class.__name__, (_InspectedCursor, cursor_class), {})


class LentConnection(psycopg.Connection[Any]):
    """A second psycopg connection object for the same session as `driver`, which does all its I/O.

    It cannot end the transaction. With an async driver, use it only off the thread of `loop`.
    """

    def __init__(
        self,
        driver: Any,
        inspect: Callable[[Any, Any], object],
        loop: asyncio.AbstractEventLoop | None,
        context: Any,
        cursor_class: type,
    ) -> None:
        pgconn = driver.pgconn
        handlers = pgconn.notice_handler, pgconn.notify_handler
        super().__init__(pgconn)
        pgconn.notice_handler, pgconn.notify_handler = handlers
        self._driver, self._inspect, self._own_adapters = driver, inspect, AdaptersMap(context)
        self._loop = loop if isinstance(driver, psycopg.AsyncConnection) else None
        self.cursor_factory = _inspected(cursor_class)
        self.prepare_threshold = None  # Its statements' names would clash with the driver's.
        self._is_taken_back = self.is_beginning = self._is_made = False
        if self.is_idle:
            self.set_autocommit(True)  # So that psycopg leaves BEGIN to us.
        self._is_made = True

    def __del__(self, *_: Any) -> None:
        """The driver closes the session."""

    @property
    def adapters(self) -> AdaptersMap:
        return self._own_adapters

    @property  # type: ignore[misc]
    def isolation_level(self) -> Any:
        return self._driver.isolation_level

    @property  # type: ignore[misc]
    def autocommit(self) -> bool:
        return False

    @property
    def is_idle(self) -> bool:
        return self.pgconn.transaction_status == TransactionStatus.IDLE

    @property
    def has_failed(self) -> bool:
        return self.pgconn.transaction_status == TransactionStatus.INERROR

    @property
    def is_usable_here(self) -> bool:
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop:
                return False
        return not self._is_taken_back

    def take_back(self) -> None:
        """Waits for a statement that another thread has under way, and refuses any more."""
        self._is_taken_back = True
        if self._loop:
            wait_on_loop(self._driver.lock.acquire())
        else:
            self._driver.lock.acquire()
        self._driver.lock.release()

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        self._check()
        return super().cursor(*args, **kwargs)

    def inspect(self, query: Any, params: Any) -> None:
        self._check()
        self._inspect(query, params)

    def _check(self) -> None:
        if self._is_taken_back:
            raise LedgerError("the run or step is over, so nothing more can commit with it")

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_made:
            return next(gen, None)
        gen = self._in_transaction(gen)
        if self._loop is None:
            with self._driver.lock:
                self._check()
                return self._driver.wait(gen, *args, **kwargs)
        self._check()
        if not self.is_usable_here:
            raise Fail("an async def handler must not block: query through sync_to_async()")
        return asyncio.run_coroutine_threadsafe(self._await(gen), self._loop).result()

    def _in_transaction(self, gen: Any) -> Any:
        if self.is_idle and not self.is_beginning:
            self.pgconn.send_query(begin_statement(self.isolation_level).encode())
            (result,) = yield from execute(self.pgconn)
            if result.status != ExecStatus.COMMAND_OK:
                raise psycopg.OperationalError(result.error_message.decode(errors="replace"))
        return (yield from gen)

    async def _await(self, gen: Any) -> Any:
        async with self._driver.lock:
            self._check()
            return await self._driver.wait(gen)

    def commit(self) -> None:
        raise refuse_commit()

    def rollback(self) -> None:
        raise Fail("to roll a run back, raise an error; to undo a part, use a savepoint")

    def close(self) -> None:
        """The driver closes the session."""
