"""Records and reports how a run without a result ended."""

import contextvars
import json
import logging
from typing import cast

from jobledger import sentry
from jobledger.core.decisions import Ended
from jobledger.core.lifecycle import TaskState
from jobledger.core.outcomes import (
    ERROR_OUTCOMES,
    Judgement,
    Outcome,
    members_of,
    outcome_of,
    wait_of,
)
from jobledger.core.splitting import SPLIT_OUTCOMES
from jobledger.engine.leases.recovery import FailedJob
from jobledger.engine.settle.writing import Change
from jobledger.engine.store import running
from jobledger.errors import LedgerError, Suspended
from jobledger.logging import fields_of
from jobledger.relay.error_text import describe_error, printable
from jobledger.relay.execution import Execution
from jobledger.relay.failure_log import log_own_error, log_safely
from jobledger.values import UnknownField

STOPPED = Change(Ended(Outcome.STOPPED))
SUSPENDED = Change(Ended(Outcome.SUSPENDED))
_MESSAGE = "%s, attempt %d: %s: %s"


def record_failure(
    execution: Execution,
    error: BaseException,
    lost_connection: bool = False,
    by_handler: bool = False,
) -> BaseException:
    """Set the run's outcome and log it. Returns the error, or a TimeoutError if it timed out."""
    error = judge_failure(execution, error, lost_connection, by_handler)
    report_failure(execution, error)
    return error


def judge_failure(
    execution: Execution,
    error: BaseException,
    lost_connection: bool = False,
    by_handler: bool = False,
) -> BaseException:
    """The first half of `record_failure`: it sets the ends, and reports nothing."""
    if execution.is_suspended:
        return _suspend(execution, error)
    outcome, min_wait, own_wait = _judge(execution, error, lost_connection, by_handler)
    text = ""
    if outcome is Outcome.TIMED_OUT:
        text = execution.spec.rules.policy.timeout_error
        if execution.location:
            text = printable(f"{text}\n\nThe handler was at:\n{execution.location}")
        cause, error = error, TimeoutError(text)
        error.__cause__ = cause if by_handler else None
    elif outcome in ERROR_OUTCOMES:
        text = describe_error(error)
    end = Change(Ended(outcome, own_wait=own_wait), error=text, min_wait=min_wait)
    # Mark the wait for a retry to reopen, but only if no step followed it. Otherwise the retry
    # could take another branch than those steps did.
    if (step := execution.latest_step) and step in map(wait_of, members_of(error)):
        end = end._replace(failed_wait=json.dumps(step))
    _set_ends(execution, end)
    return error


def _suspend(execution: Execution, error: BaseException) -> BaseException:
    execution.end_all(SUSPENDED)
    if all(isinstance(member, Suspended) for member in members_of(error)):
        return error
    execution.context.failure_log.add(
        f"{execution.spec.name}: Suspended was caught",
        "%s is suspended, and nothing that it did after its wait is kept; let Suspended pass. %s",
        *(str(execution), describe_error(error)),
    )
    return Suspended("the handler caught it")


def _set_ends(execution: Execution, end: Change) -> None:
    if len(execution.claims) > 1 and cast(Ended, end.given).outcome in SPLIT_OUTCOMES:
        execution.must_split, end = True, STOPPED._replace(error=end.error)
    execution.failed_alone = ()
    execution.end_all(end)


def report_failure(execution: Execution, error: BaseException) -> None:
    ended, text = cast(Ended, execution.ends[0].given), execution.ends[0].error
    if execution.must_split:
        execution.end_all(STOPPED)
        contextvars.copy_context().run(_report_split, execution, text or "it raised Retry", error)
    elif text or (ended.outcome is Outcome.SNOOZED and not ended.own_wait):
        text = text or "it runs again after the task's backoff"
        contextvars.copy_context().run(_report, execution, ended, text, error)


def record_death(execution: Execution, reason: str) -> None:
    """For a run whose child process has died."""
    _set_ends(execution, Change(Ended(Outcome.DIED), error=reason))
    report_failure(execution, LedgerError(reason))


def report_lost(job: FailedJob) -> None:
    """For a job that recovery has failed. Its own relay is dead, and has reported nothing."""
    name, error = f"job {job.job_id} ({job.task})", LedgerError(job.error)
    fields = fields_of(job.job_id, job.task, job.attempt, job.context)
    try:
        sentry.capture(error, job.task, job.job_id)
    except Exception as problem:
        log_safely(logging.ERROR, "%s: its error cannot be sent to Sentry", (name,), problem)
    args = name, job.attempt, Outcome.CRASHED, job.error.partition("\n\n")[0]
    log_safely(logging.ERROR, _MESSAGE, args, error, fields)


def report_overdue(execution: Execution) -> None:
    """Log a thread that is past its timeout. It may never return, and so never log an error."""
    if execution.location and not execution.spec.is_async:
        context = contextvars.Context()
        context.run(running.set, execution)
        context.run(
            execution.context.failure_log.add,
            f"{execution.spec.name}: past its timeout",
            "%s is past its timeout, and goes on until its handler returns. That is at:\n%s",
            *(str(execution), printable(execution.location)),
        )


def _judge(execution: Execution, error: BaseException, lost: bool, by_handler: bool) -> Judgement:
    facts = execution.started, execution.stop, execution.saw_stop, lost
    try:
        # A newer relay may know the field, whatever the task says of its own errors.
        applies = by_handler and not isinstance(error, UnknownField)
        return outcome_of(error, *facts, execution.spec.rules.retry_on if applies else None)
    except BaseException as problem:
        log_own_error(execution, "its error cannot be read, and counts as a plain one", problem)
        return outcome_of(Exception(), *facts)


def _report_split(execution: Execution, text: str, error: BaseException) -> None:
    running.set(execution)
    execution.context.failure_log.add(
        f"{execution.spec.name}: a call was split: {type(error).__name__}",
        *("%s: the call failed, and is split to find the cause: %s", str(execution), text),
    )


def _report(execution: Execution, ended: Ended, text: str, error: BaseException) -> None:
    """Log a warning or, if the job fails with this run, an error."""
    running.set(execution)  # The parent of a child process is in no run.
    claim, context, outcome = execution.claims[0], execution.context, ended.outcome
    cause = f"{execution.spec.name}: {outcome}: {type(error).__name__}"
    args = str(execution), claim.attempt, outcome
    situation = claim.situation(execution.spec.rules.policy, context.incarnation)
    if situation.decide(ended).job.state is not TaskState.FAILED:
        context.failure_log.add(cause, _MESSAGE, *args, text)
        return
    try:
        sentry.capture(error, execution.spec.name, claim.job_id)
    except BaseException as problem:
        log_own_error(execution, "its error cannot be sent to Sentry", problem)
    summary = text.partition("\n\n")[0]
    context.failure_log.add(
        f"{cause}, on a last attempt", _MESSAGE, *args, summary, level=logging.ERROR, error=error
    )
