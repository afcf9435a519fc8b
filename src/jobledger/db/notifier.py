"""Tells idle relays that there is work, from outside the transaction that made it.

A notification is only a hint: relays poll as well, and more often just after one.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress

from jobledger.clock import monotonic
from jobledger.db.connection import LedgerConnection
from jobledger.db.operation import array, run_call
from jobledger.service import Service
from jobledger.tuning import tuning

# The least time between two notifications from this thread.
_SPACING = 0.005
# Above this many jobs a second the relays are busy anyway, so they are notified less often.
_FLOOD_RATE, _FLOOD_SPACING = 500, 0.25
# A transaction that stays open for longer than this is left to the relays' polling.
_WATCH_FOR = 2.0


class Notifier:
    def __init__(self, open_connection: Callable[[], LedgerConnection]) -> None:
        self._open_connection = open_connection
        # The callers' transactions to notify after. None among them means now.
        self._asked: deque[str | None] = deque(maxlen=64)
        self._watched: dict[str, float] = {}
        self._closed = False
        self._wanted, self._running = threading.Event(), threading.Lock()
        self._asked_at = self._notified_at = self._flood_until = 0.0
        self._newest = (0, 0.0)

    def is_due(self) -> bool:
        """Whether this submit should notify the relays."""
        now = self._asked_at = monotonic()
        if now < self._flood_until and now < self._notified_at + _FLOOD_SPACING:
            return False
        self._notified_at = now
        return True

    def record_newest(self, job_id: int) -> None:
        """Estimate how fast all processes together are submitting, from the rise in job IDs."""
        now = self._asked_at
        newest, since = self._newest
        if job_id > newest and now - since >= _SPACING:
            flood = job_id - newest > (now - since) * _FLOOD_RATE and now - since < _FLOOD_SPACING
            self._flood_until = now + _FLOOD_SPACING / 2 if flood else 0.0
            self._newest = job_id, now

    def notify(self, after: str | None = None) -> None:
        """Notify the relays now, or once the transaction with this ID has ended."""
        self._asked.append(after)
        if not self._wanted.is_set():
            self._wanted.set()
            if self._running.acquire(blocking=False):
                with suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
                    threading.Thread(
                        target=self._work, name="jobledger-notifier", daemon=True
                    ).start()

    def close(self) -> None:
        self._closed = True
        self._wanted.set()

    def _work(self) -> None:
        finished = threading.Event()
        try:
            with closing(self._open_connection()) as connection:
                Service("notifier").run_blocking(lambda: self._turn(connection, finished), finished)
        finally:
            self._running.release()
            self._wanted.clear()

    def _turn(self, connection: LedgerConnection, finished: threading.Event) -> float:
        has_work = self._watched or self._wanted.wait(tuning.close_idle_connection_after)
        if self._closed or not has_work:
            finished.set()
            return 0
        self._wanted.clear()
        began = monotonic()
        asked = [self._asked.popleft() for _ in range(len(self._asked))]
        deadlines = self._watched | {xid: began + _WATCH_FOR for xid in asked if xid}
        self._watched = {}
        if None in asked:
            connection.run(run_call("_notify_relays"))
        if deadlines:
            still_open = connection.run(run_call("_notify_after", array(deadlines)))
            self._watched = {xid: deadlines[xid] for xid in still_open if deadlines[xid] > began}
        return max(0.0, began + _SPACING - monotonic())
