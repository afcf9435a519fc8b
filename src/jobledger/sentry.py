"""Gives each run its own Sentry scope, if the application has set sentry-sdk up."""

import sys
from collections.abc import Generator
from typing import Any


def active_sdk() -> Any:
    sdk: Any = sys.modules.get("sentry_sdk")
    # Another thread may be halfway through importing it.
    return sdk if hasattr(sdk, "is_initialized") and sdk.is_initialized() else None


def sentry_scope(sdk: Any, task: str, job_id: int, attempt: int) -> Generator[None, None, None]:
    """Encloses a run as a middleware does. Without it, all runs would share the relay's scope."""
    with sdk.isolation_scope() as scope:
        scope.clear_breadcrumbs()
        scope.set_new_propagation_context()
        scope.set_tag("task", task)
        scope.set_tag("job_id", str(job_id))
        scope.set_extra("attempt", attempt)
        yield


def capture(error: BaseException, task: str, job_id: int) -> None:
    """Send the error to Sentry. From version 3, the SDK no longer does that for a log record.

    Earlier versions drop a second event for the same exception, so none is sent twice.
    """
    if sdk := active_sdk():
        # The parent of a child process reports its death from outside the run's scope.
        sdk.capture_exception(error, tags={"task": task, "job_id": str(job_id)})


def flush() -> None:
    if sdk := active_sdk():
        sdk.flush()
