"""A durable job ledger with a transactional outbox, on PostgreSQL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jobledger.errors import (
    Busy,
    DatabaseUnavailable,
    EventConflict,
    Fail,
    InvalidRequest,
    JobCancelled,
    JobFailed,
    JobNotFound,
    LedgerError,
    QueueFull,
    ResultTimeout,
    Retry,
    RunReplaced,
    SchemaError,
)

if TYPE_CHECKING:
    from jobledger.core.owner import ScheduledWake, UserRequested
    from jobledger.core.retry import Backoff
    from jobledger.job import Job, Snapshot
    from jobledger.ledger import Ledger
    from jobledger.queue import Queue
    from jobledger.relay.relay import Relay
    from jobledger.relay.run import Run, current_run
    from jobledger.submission import Request
    from jobledger.task import Task, TaskRef

__all__ = [
    "Backoff",
    "Busy",
    "DatabaseUnavailable",
    "EventConflict",
    "Fail",
    "InvalidRequest",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobNotFound",
    "Ledger",
    "LedgerError",
    "Queue",
    "QueueFull",
    "Relay",
    "Request",
    "ResultTimeout",
    "Retry",
    "Run",
    "RunReplaced",
    "ScheduledWake",
    "SchemaError",
    "Snapshot",
    "Task",
    "TaskRef",
    "UserRequested",
    "current_run",
]

# Imported at first use, so that the command line starts quickly.
_HOMES = {
    "Backoff": "core.retry",
    "Job": "job",
    "Ledger": "ledger",
    "Queue": "queue",
    "Relay": "relay.relay",
    "Request": "submission",
    "Run": "relay.run",
    "ScheduledWake": "core.owner",
    "Snapshot": "job",
    "Task": "task",
    "TaskRef": "task",
    "UserRequested": "core.owner",
    "current_run": "relay.run",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'jobledger' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"jobledger.{_HOMES[name]}"), name)
        return value
