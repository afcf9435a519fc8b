"""Every exception that jobledger raises, and those that handlers and destinations raise."""

from datetime import timedelta


class LedgerError(Exception):
    """The base of every error that jobledger raises."""

    # The wait whose recorded outcome it is, if any.
    _wait: str | None = None


class InvalidRequest(LedgerError, ValueError):
    """An argument or option is wrong. Nothing was stored."""


class SchemaError(LedgerError):
    """The database does not hold the schema that this version needs."""


class AccessDenied(LedgerError):
    """The database role, or the token, lacks the access that this takes."""


class DatabaseUnavailable(LedgerError):
    """The database could not be reached, or its reply was lost."""

    _sqlstate: str | None = None


class JobNotFound(LedgerError, LookupError):
    """No committed job has this ID."""


class EventConflict(LedgerError):
    """The event ID, or the batch name, already stands for a different request."""


class Busy(LedgerError):
    """The key has a due, pending job and the request said `on_busy="reject"`; or an import would
    grow a batch whose final job is under way."""


class QueueFull(LedgerError):
    """The queue holds its `max_pending` jobs, or the job all the unread signals that it may."""


class JobFailed(LedgerError):
    """The job settled as failed. `error` is the text of its last run's error."""

    def __init__(self, job_id: int, error: str) -> None:
        super().__init__(job_id, error)
        self.job_id = job_id
        self.error = error

    def __str__(self) -> str:
        return f"job {self.job_id} failed: {self.error}"


class JobCancelled(LedgerError):
    """The job settled as cancelled."""


class ResultTimeout(LedgerError, TimeoutError):
    """The job did not settle in time. It is unharmed."""


class WaitTimeout(LedgerError, TimeoutError):
    """No value of the signal came before the deadline of `run.receive`."""


class Suspended(BaseException):
    """Ends a run whose wait has no outcome yet. Let it pass: the job runs again once it has one."""


class RunReplaced(LedgerError):
    """The run no longer owns its job, so the write was refused."""


class Retry(Exception):
    """Raised by a handler: run the job again after this long, or else after the task's backoff.

    It costs an attempt only if `counts`.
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
    """Raised by a handler: fail the job now, whatever attempts are left."""


class DeliveryError(Exception):
    """Raised by a destination: the attempt failed. `retry_after` is the least wait in seconds.

    With `slow_down`, the whole subscription waits that long; with `pause`, until it is resumed.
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
