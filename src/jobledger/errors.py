"""Every exception that jobledger raises, and those that handlers and destinations raise."""

from datetime import timedelta


class LedgerError(Exception):
    """The base of every error that jobledger raises."""

    # The name of the wait that raised it, such as that of a `run.call`.
    _wait: str | None = None


class InvalidRequest(LedgerError, ValueError):
    """An argument or option is wrong. Nothing was stored."""


class SchemaError(LedgerError):
    """The ledger's schema is missing, or does not fit this release. See `ledger.migrate()`."""


class AccessDenied(LedgerError):
    """The database role, or the token, lacks the access that the call needs."""


class DatabaseUnavailable(LedgerError):
    """The database could not be reached, or its reply was lost. A write may have committed."""

    _sqlstate: str | None = None


class JobNotFound(LedgerError, LookupError):
    """There is no such job, batch or schedule: it was never committed, or it has been pruned."""


class EventConflict(LedgerError):
    """The event ID, or the batch's name, was already used for a different request."""


class Busy(LedgerError):
    """A submit with `on_busy="reject"` found a job on its key. Nothing was stored.

    Also raised when an import would add to a batch whose final job is under way.
    """


class QueueFull(LedgerError):
    """The queue is at its `max_pending`, or the job has too many unread signals."""


class JobFailed(LedgerError):
    """The job has failed, and so has no result. It has `job_id`, and the last `error` as text."""

    def __init__(self, job_id: int, error: str) -> None:
        super().__init__(job_id, error)
        self.job_id = job_id
        self.error = error

    def __str__(self) -> str:
        return f"job {self.job_id} failed: {self.error}"


class JobCancelled(LedgerError):
    """The job was cancelled, and so has no result."""


class ResultTimeout(LedgerError, TimeoutError):
    """The `timeout` of `result()`, `stream()` or `wait()` has passed. The jobs are not affected."""


class WaitTimeout(LedgerError, TimeoutError):
    """The signal did not come before the `timeout` of `run.receive`."""


class Suspended(BaseException):
    """Raised by a wait, such as `run.sleep`, to end the run and free its worker. Do not catch it.

    The handler runs again from the top when the wait is over. `except Exception` lets it pass, but
    `finally` blocks run each time.
    """


class RunReplaced(LedgerError):
    """A write was refused because the job has been taken from this run, as after a lost lease.

    Let it end the handler: this run can commit nothing more.
    """


class Retry(Exception):
    """Raise it in a handler to run the job again later.

        raise Retry(after=30)

    `after` is seconds or a timedelta. Without it, the job waits for the task's backoff. The run
    counts toward `max_attempts` only with `counts=True`.
    """

    after: float | None = None
    counts = False

    def __init__(self, after: float | timedelta | None = None, counts: bool = False) -> None:
        super().__init__(*() if after is None else (after,))
        self.counts = counts
        if after is not None:
            try:
                self.after = after.total_seconds() if isinstance(after, timedelta) else float(after)
            except (TypeError, ValueError):
                raise InvalidRequest(
                    f"Retry's `after` is seconds or a timedelta, not a {type(after).__name__}"
                ) from None


class Fail(Exception):
    """Raise it in a handler to fail the job at once, however many attempts are left.

    raise Fail("the order does not exist")
    """


class DeliveryError(Exception):
    """Raise it in a destination's `send` to fail the attempt with this message.

    - `retry_after`: the least wait before the next attempt, in seconds.
    - `slow_down`: make all of the subscription's deliveries wait that long.
    - `pause`: pause the subscription until an operator resumes it.
    """

    slow_down = pause = False

    def __init__(
        self,
        message: str,
        retry_after: float | None = None,
        *,
        slow_down: bool = False,
        pause: bool = False,
    ) -> None:
        super().__init__(message)
        self.retry_after, self.slow_down, self.pause = retry_after, slow_down, pause
