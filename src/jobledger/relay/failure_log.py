"""Logs the failures of runs, and sums up those that repeat."""

import contextvars
import logging
import sys
import threading
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

from jobledger.logging import JobFilter
from jobledger.relay.error_text import describe_error
from jobledger.tuning import tuning

if TYPE_CHECKING:
    from jobledger.relay.execution import Execution

log = logging.getLogger("jobledger.run")
log.addFilter(JobFilter())

# How many failures with one cause are logged in each period. The rest are only counted.
LOGGED_IN_FULL = 20


class FailureLog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._timer: threading.Timer | None = None

    def add(
        self,
        cause: str,
        message: str,
        *args: object,
        level: int = logging.WARNING,
        error: BaseException | None = None,
    ) -> None:
        """Never raises."""
        with self._lock:
            if self._timer is None:
                self._start_period()
            self._counts[cause] += 1
            is_repeat = self._counts[cause] > LOGGED_IN_FULL
        if not is_repeat:
            log_safely(level, message, args, error)

    def _start_period(self) -> None:
        # In a context of its own: the summary belongs to no job.
        in_no_run = contextvars.Context().run
        timer = threading.Timer(tuning.summarise_failures_every, in_no_run, [self.summarise])
        timer.daemon = True
        with suppress(RuntimeError):  # No thread can be started. The next failure tries.
            timer.start()
            self._timer = timer

    def summarise(self) -> None:
        """Log how many failures went unlogged, and end the present period."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            counts, self._counts, self._timer = self._counts, Counter(), None
        for cause, count in counts.items():
            if count > LOGGED_IN_FULL:
                message = "%s, in %d more runs; the view `errors` has their causes"
                log_safely(logging.WARNING, message, (cause, count - LOGGED_IN_FULL))


def log_own_error(execution: "Execution", what: str, error: BaseException) -> None:
    """For an error around a run that leaves its outcome as it is."""
    execution.context.failure_log.add(
        f"{what}: {type(error).__name__}",
        *("%s: %s", str(execution), what),
        level=logging.ERROR,
        error=error,
    )


def log_safely(
    level: int,
    message: str,
    args: tuple[object, ...],
    error: BaseException | None = None,
    extra: dict[str, object] | None = None,
) -> None:
    try:
        # As a tuple, since an exception can be falsy.
        info = None if error is None else (type(error), error, error.__traceback__)
        log.log(level, message, *args, exc_info=info, extra=extra)
    except BaseException as problem:
        # The application's log handler or filter is broken, which leaves only stderr.
        with suppress(BaseException):
            sys.stderr.write(f"{message % args}\nLogging that raised {describe_error(problem)}\n")
