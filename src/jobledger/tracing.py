"""Carries a W3C trace context from a submit to its runs, and on to whatever they send.

OpenTelemetry is used only if the application has imported it. A process that has not still passes
a job's trace on. A stored trace is the `traceparent`, then a space and the `tracestate`, if any.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_STORED = re.compile(r"(00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2})(?: ([ -~]+))?")
# The length of `tracestate` that the W3C standard asks everyone to pass on.
MAX_STATE_LENGTH = 512
# OpenTelemetry's default limit on a span's links.
MAX_LINKS = 128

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
    """Return the current trace as the headers `traceparent` and `tracestate`, or else `{}`.

    Add them to an outgoing request, as in the `send` of your own destination.
    """
    return _headers(current_trace())


def _headers(trace: str | None) -> dict[str, str]:
    if trace is None or not (found := _STORED.fullmatch(trace)):
        return {}
    return {"traceparent": found[1]} | ({"tracestate": found[2]} if found[2] else {})


def _attributes(operation: str, destination: str | None) -> dict[str, Any]:
    return {
        "messaging.system": "jobledger",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
    } | ({"messaging.destination.name": destination} if destination else {})


def _note_error(span: Any, error: BaseException) -> None:
    """Only an error's type leaves the ledger: its text may quote a job's arguments."""
    kind = type(error)
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    span.set_attribute("error.type", module + kind.__qualname__)
    span.set_status(_api().StatusCode.ERROR)


def in_span() -> bool:
    if "opentelemetry.trace" in sys.modules and (api := _api()):
        return bool(api.get_current_span().get_span_context().is_valid)
    return False


@contextmanager
def send_span(options: Iterable[str], count: int) -> Iterator[Callable[[int], None]]:
    """The span of a submit. It yields a function that records the job's ID on the span."""
    api, tasks = _api(), {json.loads(each)["task"] for each in set(options)}
    task = tasks.pop() if len(tasks) == 1 else None
    attributes = _attributes("send", task)
    if count > 1:
        attributes["messaging.batch.message_count"] = count
    with api.get_tracer("jobledger").start_as_current_span(
        f"send {task}" if task else "send",
        kind=api.SpanKind.PRODUCER,
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield lambda job_id: span.set_attribute("messaging.message.id", str(job_id))
        except Exception as error:
            _note_error(span, error)
            raise


class RunSpan:
    """The span of a run. It stays current for the rest of the run's own contextvars context.

    `traces` has an entry for each job of the call. The span joins the first and links to them all.
    """

    def __init__(self, traces: Sequence[str | None], task: str, job_id: int, attempt: int) -> None:
        distinct = list(dict.fromkeys(filter(None, traces)))[:MAX_LINKS]
        _inherited.set(distinct[0])
        self._span = None
        if api := _api():
            from opentelemetry import context
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            extract = TraceContextTextMapPropagator().extract
            parent, *others = [extract(_headers(trace)) for trace in distinct]
            attributes = _attributes("process", task) | {
                "messaging.message.id": str(job_id),
                "jobledger.attempt": attempt,
            }
            if len(traces) > 1:
                attributes["messaging.batch.message_count"] = len(traces)
            senders = [api.get_current_span(each).get_span_context() for each in (parent, *others)]
            links = [api.Link(sender) for sender in senders if sender.is_valid]
            self._span = api.get_tracer("jobledger").start_span(
                f"process {task}", parent, api.SpanKind.CONSUMER, attributes, links
            )
            context.attach(api.set_span_in_context(self._span, parent))

    def end(self, outcome: str, error: BaseException | None) -> None:
        if self._span is not None:
            self._span.set_attribute("jobledger.outcome", str(outcome))
            if error is not None:
                _note_error(self._span, error)
            self._span.end()
