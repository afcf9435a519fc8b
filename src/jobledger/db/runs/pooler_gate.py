"""Keeps runs from taking the last server connection of a transaction pooler.

A run's transaction holds a server connection until the run ends. If runs held them all, no step
could be recorded and no lease renewed. A client cannot ask for the pool's size, so each transaction
begins by checking that another statement still gets through.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any
from weakref import WeakSet

from sqlalchemy import Connection

from jobledger.clock import monotonic
from jobledger.db.database import Database
from jobledger.db.greenlets import wait_on_loop
from jobledger.db.operation import Query, rows_of
from jobledger.service import LOG_EVERY

log = logging.getLogger("jobledger.relay")

# How long that statement may take, and how long the pool then counts as full.
PROBE_TIMEOUT, FULL_FOR = 0.25, 3.0
RETRY_AFTER = 0.005


class PoolerGate:
    def __init__(self, database: Database, is_async: bool) -> None:
        self._database, self._is_async = database, is_async
        self._lock = threading.Lock()
        self._admitted: WeakSet[Any] = WeakSet()
        self._prober = ThreadPoolExecutor(1, "jobledger-pooler")
        self._limit, self._limit_until, self._warned_at = 0, 0.0, -LOG_EVERY

    def begin(self, connection: Connection, first_statement: Callable[[], object]) -> None:
        """Wait for room, and open the transaction. The first run never waits, so any pool works."""
        driver = connection.connection.driver_connection
        while True:
            if self._has_room():
                first_statement()
                with self._lock:
                    if not self._count_open(but=driver):
                        return self._admitted.add(driver)
                if self._has_room(but=driver) and self._finds_spare(driver):
                    with self._lock:
                        return self._admitted.add(driver)
                with self._lock:
                    self._admitted.discard(driver)
                connection.connection.rollback()
            if self._is_async:
                wait_on_loop(asyncio.sleep(RETRY_AFTER))
            else:
                time.sleep(RETRY_AFTER)

    def _count_open(self, but: Any) -> int:
        others = (each for each in self._admitted if each is not but and not each.closed)
        return sum(1 for each in others if each.pgconn.transaction_status)

    def _has_room(self, but: Any = None) -> bool:
        with self._lock:
            return monotonic() > self._limit_until or self._count_open(but) < self._limit

    def _finds_spare(self, driver: Any) -> bool:
        probe = self._prober.submit(self._database.run, rows_of(Query("select 1")))
        if self._is_async:
            wait_on_loop(asyncio.wait([asyncio.wrap_future(probe)], timeout=PROBE_TIMEOUT))
        else:
            wait([probe], PROBE_TIMEOUT)
        if probe.done() and probe.exception() is None:
            return True
        probe.cancel()
        with self._lock:
            now = monotonic()
            self._limit, self._limit_until = max(1, self._count_open(driver)), now + FULL_FOR
            if now > self._warned_at + LOG_EVERY:
                self._warned_at = now
                message = (
                    "the pooler has no connection to spare, so only %d runs use run.db at once"
                )
                log.warning(message, self._limit)
        return False
