"""How a run ended."""

from datetime import timedelta
from enum import StrEnum, auto
from typing import NamedTuple

from jobledger.errors import (
    DatabaseUnavailable,
    DeliveryError,
    Fail,
    LedgerError,
    Retry,
    RunReplaced,
)

# The longest duration of any kind: a thousand years.
MAX_SECONDS = 1000 * 365 * 86400


class Outcome(StrEnum):
    DONE = auto()
    FAILED = auto()  # raised an error, or a Retry that counts
    FATAL = auto()  # raised Fail, a wait's error or one outside `retry_on`, or had a bad value
    TIMED_OUT = auto()
    SNOOZED = auto()  # raised Retry
    SUSPENDED = auto()  # came to a wait that has no outcome yet
    ABANDONED = auto()  # was cancelled; its result is not used
    RELEASED = auto()  # was handed back before it started
    STOPPED = auto()  # was cut short by a shutdown or a lease in doubt
    INTERRUPTED = auto()  # lost its database connection
    CRASHED = auto()  # its incarnation died
    DIED = auto()  # its own child process or agent died


# The outcomes that are stored with the error that caused them.
ERROR_OUTCOMES = (Outcome.FAILED, Outcome.FATAL, Outcome.TIMED_OUT, Outcome.INTERRUPTED)


class StopCause(StrEnum):
    """Why a run is asked to stop."""

    CANCEL = auto()
    TIMEOUT = auto()
    # Its relay is shutting down, is replaced, or cannot renew its lease. This one is never stored.
    SHUTDOWN = auto()


class Judgement(NamedTuple):
    """A run's outcome, and the delay that its error asks for."""

    outcome: Outcome
    # The least time before the next run, in seconds. With `own_wait`, no backoff is added to it.
    min_wait: float = 0.0
    own_wait: bool = False


# Of the errors in a group, the one whose outcome comes first here decides.
_PRECEDENCE = (Outcome.STOPPED, Outcome.FATAL, Outcome.FAILED, Outcome.INTERRUPTED, Outcome.SNOOZED)


def outcome_of(
    error: BaseException,
    started: bool = True,
    stop: StopCause | None = None,
    saw_stop: bool = False,
    lost_connection: bool = False,
    retry_on: tuple[type[BaseException], ...] | None = None,
) -> Judgement:
    """The outcome of a run that raised this error, and the delay that the error asks for.

    `stop` is why the run was asked to stop, and `saw_stop` whether its handler noticed.
    """
    if not started:
        return Judgement(Outcome.RELEASED)
    if stop is StopCause.TIMEOUT:
        return Judgement(Outcome.TIMED_OUT)
    if stop is StopCause.CANCEL or saw_stop:
        return Judgement(Outcome.STOPPED)
    if retry_on is not None and isinstance(error, retry_on):
        retry_on = None
    outcomes, waits, own_waits = zip(
        *(_judge(member, lost_connection, retry_on) for member in members_of(error)), strict=True
    )
    outcome = min(outcomes, key=_PRECEDENCE.index)
    if outcome in (Outcome.STOPPED, Outcome.FATAL):
        return Judgement(outcome)
    return Judgement(outcome, max(waits), all(own_waits))


def members_of(error: BaseException) -> list[BaseException]:
    """The error itself or, for an exception group, its members at every depth."""
    members, waiting = [], [error]
    while waiting:
        if isinstance(each := waiting.pop(), BaseExceptionGroup):
            waiting += reversed(each.exceptions)
        else:
            members.append(each)
    return members


def wait_of(error: BaseException) -> str | None:
    """The name of the wait that raised this error, if any. A new attempt would raise it again."""
    return error._wait if isinstance(error, LedgerError) else None


def _judge(
    error: BaseException, lost_connection: bool, retry_on: tuple[type[BaseException], ...] | None
) -> Judgement:
    if isinstance(error, RunReplaced):
        return Judgement(Outcome.STOPPED)
    if isinstance(error, Retry):
        outcome = Outcome.FAILED if error.counts else Outcome.SNOOZED
        return Judgement(outcome, _bounded(error.after), own_wait=error.after is not None)
    if isinstance(error, Fail) or wait_of(error) is not None:
        return Judgement(Outcome.FATAL)
    if lost_connection or isinstance(error, DatabaseUnavailable):
        return Judgement(Outcome.INTERRUPTED)
    if retry_on is not None and not isinstance(error, retry_on):
        return Judgement(Outcome.FATAL)
    wait = error.retry_after if isinstance(error, DeliveryError) else None
    return Judgement(Outcome.FAILED, _bounded(wait))


def _bounded(wait: float | timedelta | None) -> float:
    seconds = wait.total_seconds() if isinstance(wait, timedelta) else float(wait or 0)
    return min(seconds, MAX_SECONDS) if seconds > 0 else 0.0
