"""Drives the generators that enclose a run."""

import sys
from collections.abc import Generator
from typing import Any, TypeAlias

from jobledger.errors import LedgerError
from jobledger.relay.execution import Execution
from jobledger.relay.failure_log import log_own_error
from jobledger.sentry import active_sdk, sentry_scope

# The generators that wait at their yield, outermost first.
Entered: TypeAlias = list[Generator[Any, None, object]]

_RETURNED = object()


def enter(execution: Execution, entered: Entered) -> None:
    """Run each up to its yield. What one raises ends the run."""
    if "sentry_sdk" in sys.modules and (sdk := active_sdk()):
        claim = execution.claims[0]
        scope = sentry_scope(sdk, execution.spec.name, claim.job_id, claim.attempt)
        next(scope)
        entered.append(scope)
    for start in execution.context.middleware:
        generator = start(execution)
        if next(generator, _RETURNED) is _RETURNED:
            raise LedgerError(
                f"the middleware {_name(generator)} returned without a yield; to keep a job from "
                "running, raise Retry or Fail"
            )
        entered.append(generator)


async def enter_bridged(execution: Execution, entered: Entered) -> None:
    """`enter` in a greenlet, so that `run.db` before an async handler does not block the loop."""
    from sqlalchemy.util import greenlet_spawn

    execution.is_bridged = True
    try:
        await greenlet_spawn(enter, execution, entered)
    finally:
        execution.is_bridged = False


def leave(execution: Execution, entered: Entered, failure: BaseException | None) -> None:
    """Run each to its end. All of them see the same failure, whatever the others do with it."""
    trace = None if failure is None else failure.__traceback__
    while entered:
        generator = entered.pop()
        try:
            if failure is not None:
                generator.throw(failure)
            elif next(generator, _RETURNED) is _RETURNED:
                continue
            generator.close()
            raise LedgerError("a middleware must yield only once")
        except StopIteration:
            pass
        except BaseException as error:
            # A generator turns a StopIteration that passes through it into a RuntimeError.
            is_converted = isinstance(failure, StopIteration) and error.__cause__ is failure
            if error is not failure and not is_converted:
                what = f"the middleware {_name(generator)} failed after its yield"
                log_own_error(execution, what, error)
        if failure is not None:
            BaseException.with_traceback(failure, trace)


def _name(generator: object) -> str:
    return getattr(generator, "__name__", "")
