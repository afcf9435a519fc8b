"""The one kind of background loop. It logs, reports and retries its own failures."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable

from jobledger.clock import monotonic
from jobledger.errors import DatabaseUnavailable, LedgerError
from jobledger.tuning import tuning

# A failure that lasts is logged again after this many seconds, or sooner if its text changes.
LOG_EVERY = 30.0


class Stalled(Exception):
    """Raised by a service that finds something stuck. `detail` goes only to the log."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


class Service:
    """Calls `turn` in a loop. A turn returns the seconds to wait, or None to wait for `trigger`."""

    def __init__(self, name: str, logger: str = "jobledger.relay") -> None:
        self.name = name
        # Why its last turn failed, if it did.
        self.failure: str | None = None
        self._log = logging.getLogger(logger)
        self._triggered = asyncio.Event()
        self._stopped, self._logged = False, ""
        self._backoff = self._failed_at = self._logged_at = 0.0

    @property
    def lasting_failure(self) -> tuple[str, float] | None:
        """The failure and its age in seconds, once it has lasted long enough to be a fault."""
        failure, age = self.failure, monotonic() - self._failed_at
        return (failure, age) if failure and age > tuning.lasting_failure_after else None

    def trigger(self) -> None:
        self._triggered.set()

    def stop(self) -> None:
        """End the loop after its present turn."""
        self._stopped = True
        self._triggered.set()

    async def run(self, turn: Callable[[], Awaitable[float | None]]) -> None:
        call_later = asyncio.get_running_loop().call_later
        while not self._stopped:
            self._triggered.clear()
            try:
                wait = await turn()
            except Exception as error:
                await asyncio.sleep(self._fail(error))
                continue
            self._succeed()
            if wait != 0:
                timer = wait and call_later(wait, self._triggered.set)
                await self._triggered.wait()
                if timer:
                    timer.cancel()

    def run_blocking(self, turn: Callable[[], float], stopped: threading.Event) -> None:
        """For a loop that has a thread to itself."""
        wait = 0.0
        while not stopped.wait(wait):
            try:
                wait = turn()
            except Exception as error:
                wait = min(self._fail(error), 0.25)
            else:
                self._succeed()

    def _succeed(self) -> None:
        if self.failure is not None:
            self._log.warning(
                "%s works again, after %.1f s", self.name, monotonic() - self._failed_at
            )
            self.failure, self._backoff = None, 0.0

    def _fail(self, error: Exception) -> float:
        """Returns how long to wait before the next turn."""
        now, text = (
            monotonic(),
            str(error) if isinstance(error, LedgerError | Stalled) else repr(error),
        )
        if self.failure is None:
            self._failed_at = now
        is_news = self.failure is None or (
            text != self._logged and now > self._logged_at + LOG_EVERY / 6
        )
        is_expected = isinstance(error, DatabaseUnavailable | Stalled)
        if is_news or now > self._logged_at + LOG_EVERY:
            self._logged, self._logged_at = text, now
            if isinstance(error, Stalled):
                self._log.warning("%s: %s", self.name, f"{text}\n{error.detail}".strip())
            else:
                level = logging.WARNING if is_expected else logging.ERROR
                message = "%s failed, and will keep trying: %s"
                self._log.log(level, message, self.name, text, exc_info=not is_expected)
        self.failure = text
        wait, self._backoff = (
            self._backoff,
            min(2 * self._backoff + 0.05, 0.5 if is_expected else 5),
        )
        return wait
