"""The watch's thread. In each round it sends one statement for all of the waiters."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from jobledger.clock import monotonic
from jobledger.db.operation import Operation, Rows, rows_of, union_of
from jobledger.db.watch.waiters import Waiter, wake
from jobledger.db.watch.waits import Kind
from jobledger.db.watch.watchlist import Watchlist
from jobledger.errors import DatabaseUnavailable
from jobledger.service import Service

log = logging.getLogger("jobledger.watch")

# Seconds from one round to the next. With few waiters, each new one resets this to the shortest, so
# that a quick job's result comes quickly.
SHORTEST_INTERVAL, INTERVAL = 0.001, 0.011
# With this many waiters or more, a new one no longer brings the next round forward.
CROWD = 8
# A slow round is followed by a pause as long as itself, up to this.
MAX_PAUSE = 0.25
# A round that loses its connection sooner than this is tried once more before its waiters fail.
RETRY_WITHIN = 1.0


def interval_after(waited: float) -> float:
    return min(max(SHORTEST_INTERVAL, 0.3 * waited), INTERVAL)


class Rounds:
    def __init__(self, run: Callable[[Operation[Rows]], Rows]) -> None:
        self._run = run
        self._present: set[Waiter[Any]] = set()
        # Changes wait here for the next round, so that none is answered from an older snapshot.
        self._inbox: deque[tuple[Callable[[Watchlist, Waiter[Any]], None], Waiter[Any]]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._hurried = threading.Event()
        self._watchlists: dict[Kind, Watchlist] = {}
        self._arrived_at = self._began_at = self._pause_until = 0.0

    @property
    def is_crowded(self) -> bool:
        return len(self._present) >= CROWD

    def join(self, waiter: Waiter[Any]) -> bool:
        """Add a waiter. Returns False if no thread can start, as while the interpreter exits."""
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(
                    target=self._work, name="jobledger-watch", daemon=True
                )
                try:
                    self._thread.start()
                except RuntimeError:
                    return False
            self._arrived_at = monotonic()
            self._present.add(waiter)
            self._inbox.append((Watchlist.add, waiter))
        self._hurry()
        return True

    def expire(self, waiter: Waiter[Any]) -> None:
        """The waiter's time is up: the next look ends its wait."""
        self._inbox.append((_add_for_last_look, waiter))
        self._hurry()

    def leave(self, waiter: Waiter[Any]) -> None:
        """Takes no lock, since the garbage collector may call it, by closing a coroutine."""
        if waiter in self._present:
            self._inbox.append((Watchlist.remove, waiter))
            self._present.discard(waiter)

    def _hurry(self) -> None:
        if not self.is_crowded:
            self._hurried.set()

    def _work(self) -> None:
        finished = threading.Event()
        Service("watch", log.name).run_blocking(lambda: self._turn(finished), finished)

    def _turn(self, finished: threading.Event) -> float:
        with self._lock:
            if not self._present:
                self._inbox.clear()
                self._watchlists.clear()
                self._thread, self._began_at, self._pause_until = None, 0.0, 0.0
                finished.set()
                return 0
        self._wait_for_round()
        if watchlists := [each for each in self._watchlists.values() if each.has_waiters]:
            self._began_at = began = monotonic()
            self._ask(watchlists, retry_until=began + RETRY_WITHIN)
            self._pause_until = (now := monotonic()) + min(now - began, MAX_PAUSE)
        return 0

    def _wait_for_round(self) -> None:
        while True:
            self._hurried.clear()
            for _ in range(len(self._inbox)):
                change, waiter = self._inbox.popleft()
                if (kind := waiter.wait.kind) not in self._watchlists:
                    self._watchlists[kind] = Watchlist(kind)
                if not waiter.is_over:
                    change(self._watchlists[kind], waiter)
            if self.is_crowded:
                due = self._began_at + INTERVAL
            elif any(each.unread for each in self._watchlists.values()):
                return
            else:
                since = max(self._began_at, self._arrived_at)
                due = since + interval_after(since - self._arrived_at)
                if self._began_at:
                    # Arrivals must not put a round off for ever.
                    due = min(due, self._began_at + INTERVAL)
            if (left := max(due, self._pause_until) - monotonic()) <= 0:
                return
            self._hurried.wait(left)

    def _ask(self, watchlists: Collection[Watchlist], retry_until: float = 0) -> None:
        ended: list[Waiter[Any]] = []
        try:
            lookups = [lookup for each in watchlists for lookup in each.lookups()]
            rows = self._run(rows_of(union_of([each.query for each in lookups]))) if lookups else ()
            for index, n, facts, payload in rows:
                watchlist, questions, _ = lookups[index]
                ended += watchlist.answer(questions[n - 1], facts, payload)
        except Exception as error:
            is_unavailable = isinstance(error, DatabaseUnavailable)
            if is_unavailable and monotonic() < retry_until:
                log.warning("the watch failed, and tries once more: %s", error)
                self._ask(watchlists)
            elif is_unavailable or len(watchlists) == 1:
                ended += [waiter for each in watchlists for waiter in each.fail(error)]
            else:
                # The role may lack the right to only one kind.
                for each in watchlists:
                    self._ask([each])
        finally:
            self._present.difference_update(ended)
            wake(ended)


def _add_for_last_look(watchlist: Watchlist, waiter: Waiter[Any]) -> None:
    waiter.is_last_look = True
    watchlist.add(waiter)
