"""Calls a handler, and records in its execution how it ended."""

import asyncio
import inspect
import sys
from typing import Any, cast

from jobledger.core.decisions import Ended
from jobledger.core.outcomes import Outcome, StopCause
from jobledger.db.operation import Operation
from jobledger.engine.claim.claims import Claim
from jobledger.engine.settle.writing import AlikeRuns, Change, write_ends
from jobledger.engine.store import running
from jobledger.engine.submit.context import set_variables
from jobledger.errors import Fail, InvalidRequest, LedgerError
from jobledger.relay import middleware
from jobledger.relay.error_text import drop_tracebacks
from jobledger.relay.execution import Execution
from jobledger.relay.failure_log import log_own_error
from jobledger.relay.failures import record_failure, report_failure
from jobledger.relay.forks import end_fork
from jobledger.relay.location import locator
from jobledger.tracing import RunSpan

DONE = Ended(Outcome.DONE)
RELEASED = Change(Ended(Outcome.RELEASED))
_NO_RESULT = (Change(DONE),)


class Stopped(Exception):
    """The run was asked to stop, so what its handler returned is not used."""


def execute(execution: Execution) -> BaseException | None:
    """Run a `def` handler, in a context of its own. Returns what ended it, unless it returned."""
    failure = None
    entered: middleware.Entered | None = None
    try:
        if _begin(execution):
            entered = []
            middleware.enter(execution, entered)
        _record_result(execution, execution.spec.function(**execution.arguments()))
        if execution.opened:
            execution.opened.commit(_settle(execution))
            execution.committed = True
    except BaseException as error:
        failure = error
    if execution.in_fork:
        end_fork(failure)
    execution.closed, lost = True, False
    if execution.opened:
        try:
            lost = execution.opened.close()
        except BaseException as error:
            log_own_error(execution, "its session could not be closed", error)
    if failure is not None or entered or execution.handle or execution.span or execution.is_bulk:
        return _end(execution, entered, failure, lost)
    return None


async def aexecute(execution: Execution) -> BaseException | None:
    """The same for an `async def` handler, in a task of its own."""
    failure = None
    entered: middleware.Entered | None = None
    if execution.loop is None:
        execution.loop = asyncio.get_running_loop()
    try:
        try:
            if _begin(execution):
                entered = []
                if execution.context.store.registry.middleware_writes:
                    await middleware.enter_bridged(execution, entered)
                else:
                    middleware.enter(execution, entered)
            called = execution.spec.function(**execution.arguments())
            host = execution.context.store.host
            value = await (host.enclose(called) if host else called)
        finally:
            execution.interrupt = None
        _record_result(execution, value)
        if execution.opened:
            # A thread or a task that the handler left behind may be in the middle of a submit.
            async with execution.opened.turn:
                await execution.opened.acommit(_settle(execution))
                execution.committed = True
    except BaseException as error:
        failure = error
    if execution.in_fork:
        end_fork(failure)
    execution.closed, lost = True, False
    if execution.opened:
        try:
            async with execution.opened.turn:
                lost = await execution.opened.aclose()
        except BaseException as error:
            log_own_error(execution, "its session could not be closed", error)
    if failure is not None or entered or execution.handle or execution.span or execution.is_bulk:
        return _end(execution, entered, failure, lost)
    return None


def _begin(execution: Execution) -> bool:
    """Set the run's context variables and span. Returns whether middleware or Sentry may apply."""
    running.set(execution)
    if execution.stop is not None:
        raise Stopped
    execution.started = True
    spec, claim = execution.spec, execution.claims[0]
    if spec.rules.policy.timeout:
        execution.locate = locator(spec.is_async)
    if claim.trace is not None or (execution.is_bulk and _has_trace(execution)):
        try:
            traces = [each.trace for each in execution.claims]
            execution.span = RunSpan(traces, spec.name, claim.job_id, claim.attempt)
        except Exception as error:
            log_own_error(execution, "it runs without a span", error)
    if claim.context is not None:
        try:
            set_variables(execution.context.store.registry, claim.context)
        except InvalidRequest as error:
            raise Fail(error) from None
    return True if execution.context.middleware else "sentry_sdk" in sys.modules


def _has_trace(execution: Execution) -> bool:
    return any(claim.trace for claim in execution.claims)


def _end(
    execution: Execution,
    entered: middleware.Entered | None,
    failure: BaseException | None,
    lost: bool,
) -> BaseException | None:
    # The outcome is fixed, and logged, before any middleware goes on.
    if failure is not None:
        failure = record_failure(execution, failure, lost, by_handler=True)
    for alone, error in execution.failed_alone:
        report_failure(alone, error)
        if not execution.context.is_drain:
            drop_tracebacks(error)
    if entered:
        if execution.on_ended:
            execution.on_ended(execution)
        middleware.leave(execution, entered, failure)
    if execution.span:
        try:
            end = execution.ends[0]
            shown = failure if end.error or execution.must_split else None
            execution.span.end(cast(Ended, end.given).outcome, shown)
        except Exception as error:
            log_own_error(execution, "its span is lost", error)
    if failure is not None and not execution.context.is_drain:
        drop_tracebacks(failure)
    if execution.handle:
        del execution.handle  # They refer to each other, which would keep the job's arguments.
    return failure


def _record_result(execution: Execution, value: Any) -> None:
    # Keep the result of a handler that never noticed a shutdown: it has done the whole job.
    if execution.stop is not None and (
        execution.stop is not StopCause.SHUTDOWN or execution.saw_stop
    ):
        raise Stopped("the run was asked to stop")
    if execution.is_suspended:
        raise LedgerError("the handler returned")
    if value is None and not execution.is_bulk:
        execution.ends = _NO_RESULT
    elif inspect.iscoroutine(value):
        value.close()
        raise Fail(
            f"{execution.spec.name} returned a coroutine; make its outermost wrapper async def"
        )
    elif execution.is_bulk:
        execution.record_results(value)
    else:
        try:
            execution.ends = (Change(DONE, execution.spec.signature.result.encode(value)),)
        except InvalidRequest as error:
            raise Fail(error) from None
    if execution.follow_ups and not execution.opened:
        execution.ends = (execution.ends[0]._replace(follow_ups=",".join(execution.follow_ups)),)


def _settle(execution: Execution) -> Operation[None]:
    """Settles the jobs in the run's own transaction. Raises if the run no longer owns them."""
    alike: dict[object, list[tuple[Claim, Change]]] = {}
    for claim, end in zip(execution.claims, execution.ends, strict=True):
        shared = end.given, claim.generation, claim.revision, claim.counts and tuple(claim.counts)
        alike.setdefault(shared, []).append((claim, end))
    groups = [
        AlikeRuns(
            runs[0][0].situation(execution.spec.rules.policy, execution.context.incarnation),
            [claim.job_id for claim, _ in runs],
            [claim.sequence for claim, _ in runs],
            [end for _, end in runs],
        )
        for runs in alike.values()
    ]
    written = yield from write_ends(groups)
    if written.missed:
        raise execution.replaced_error()
    execution.lanes = written.lanes
