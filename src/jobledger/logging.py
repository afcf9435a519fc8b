"""Puts the running job's ID, task, attempt and context on log records."""

import json
import logging
from collections.abc import MutableMapping
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json

from jobledger.engine.store import running
from jobledger.errors import InvalidRequest

__all__ = ["JobFilter", "JsonFormatter", "add_job", "job_fields", "log_to_stderr"]

_NO_JOB = dict.fromkeys(("job_id", "task", "attempt", "context"))
# What every record has. Its other attributes came from `extra` or from a filter.
_STANDARD = {*vars(logging.LogRecord("", 0, "", 0, "", (), None)), "message", "asctime"}


def fields_of(job_id: int, task: str, attempt: int, context: str | None) -> dict[str, Any]:
    try:
        values = from_json(context or "{}")
    except ValueError:  # SQL accepts more than this parser does, and logging must not raise.
        values = context
    return {"job_id": job_id, "task": task, "attempt": attempt, "context": values}


def job_fields() -> dict[str, Any]:
    """Return the running job's `job_id`, `task`, `attempt` and `context`; outside a run, `{}`."""
    handler = running.get()
    return {} if handler is None else handler.log_fields()


class JobFilter(logging.Filter):
    """Adds `job_id`, `task`, `attempt` and `context` to log records. Outside a run they are None.

    handler.addFilter(JobFilter())
    handler.setFormatter(logging.Formatter("job %(job_id)s: %(message)s"))
    """

    def filter(self, record: logging.LogRecord) -> bool:
        for name, value in (job_fields() or _NO_JOB).items():
            vars(record).setdefault(name, value)
        return True


def add_job(logger: Any, method: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    """A structlog processor that adds `job_fields()` to each event."""
    for name, value in job_fields().items():
        event.setdefault(name, value)
    return event


class JsonFormatter(logging.Formatter):
    """Writes a record as one line of JSON, with its job's fields and whatever `extra` gave it."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            line["stack"] = record.stack_info
        for name, value in (job_fields() | vars(record)).items():
            if name not in _STANDARD and not (value is None and name in _NO_JOB):
                line.setdefault(name, value)
        try:
            return json.dumps(line, default=str, allow_nan=False)
        except (TypeError, ValueError):
            return json.dumps({name: _storable(value) for name, value in line.items()}, default=str)


def _storable(value: Any) -> Any:
    """The value, or its repr if JSON cannot express it: NaN, a cycle, or a key such as a tuple."""
    try:
        json.dumps(value, default=str, allow_nan=False)
    except (TypeError, ValueError):
        return repr(value)
    return value


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        source = record.name
        # The records of that logger name their job already.
        if source != "jobledger.run" and (fields := job_fields()):
            source += " [job {job_id} ({task}), attempt {attempt}]".format_map(fields)
        return f"{self.formatTime(record)} {record.levelname} {source}: {record.message}"


def log_to_stderr(level: str | int = "INFO", format: str = "text") -> None:
    """Log to stderr as `jobledger relay` does, with the running job named in each record.

    `format` is "text" or "json". If the root logger has a handler already, that one stays.
    """
    if format not in ("text", "json"):
        raise InvalidRequest(f"a log format is 'text' or 'json', not {format!r}")
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if format == "json" else _TextFormatter())
    logging.basicConfig(level=level, handlers=[handler])
    if format == "json":
        logging.captureWarnings(True)
