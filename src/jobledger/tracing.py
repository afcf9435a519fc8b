"""Carries a W3C trace context from a submit to its runs, and on to whatever they send.

OpenTelemetry is used only if the application has imported it. A process that has not still passes
a job's trace on. A stored trace is the `traceparent`, then a space and the `tracestate`, if any.
"""

import re
import sys
from contextvars import ContextVar
from typing import Any

_STORED = re.compile(r"(00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2})(?: ([ -~]+))?")
# What the standard asks everyone to pass on. Each job stores its own copy.
MAX_STATE_LENGTH = 512

_inherited: ContextVar[str | None] = ContextVar("jobledger_trace", default=None)


def _api() -> Any:
    api = sys.modules.get("opentelemetry.trace")
    # Another thread may be halfway through importing it.
    return api if hasattr(api, "use_span") else None


def current_trace() -> str | None:
    """The active span's context, or else the trace of the job that is running."""
    if "opentelemetry.trace" in sys.modules and (api := _api()):
        span = api.get_current_span().get_span_context()
        if span.is_valid:
            parent = f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
            state = span.trace_state.to_header()
            return f"{parent} {state}" if 0 < len(state) <= MAX_STATE_LENGTH else parent
    return _inherited.get()


def trace_headers() -> dict[str, str]:
    """`traceparent` and `tracestate` for an outgoing message; empty outside a trace."""
    return _headers(current_trace())


def _headers(trace: str | None) -> dict[str, str]:
    if trace is None or not (found := _STORED.fullmatch(trace)):
        return {}
    return {"traceparent": found[1]} | ({"tracestate": found[2]} if found[2] else {})


class RunSpan:
    """Makes a job's trace the current one for the rest of this context, which is the run's own."""

    def __init__(self, trace: str, task: str, job_id: int, attempt: int) -> None:
        _inherited.set(trace)
        self._span = None
        if api := _api():
            from opentelemetry import context
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            parent = TraceContextTextMapPropagator().extract(_headers(trace))
            attributes = {
                "messaging.system": "jobledger",
                "messaging.operation.type": "process",
                "messaging.destination.name": task,
                "messaging.message.id": str(job_id),
                "jobledger.attempt": attempt,
            }
            self._span = api.get_tracer("jobledger").start_span(
                f"process {task}", parent, api.SpanKind.CONSUMER, attributes
            )
            context.attach(api.set_span_in_context(self._span, parent))

    def end(self, outcome: str, error: BaseException | None) -> None:
        """Only an error's type leaves the ledger: its text may quote a job's arguments."""
        if self._span is not None:
            self._span.set_attribute("jobledger.outcome", str(outcome))
            if error is not None:
                self._span.set_attribute("error.type", type(error).__qualname__)
                self._span.set_status(_api().StatusCode.ERROR)
            self._span.end()
