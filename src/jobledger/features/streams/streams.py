"""A job's stream: what its runs emit, and how far they have come."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from pydantic_core import to_json

from jobledger.checks import MAX_ID, check_count
from jobledger.engine.record.records import Record
from jobledger.engine.store import running
from jobledger.relay.execution import Execution, Scope, inner_scope


class Progress(NamedTuple):
    """What a job last passed to `run.progress`: `done` out of `total`, which may be None.

    `generation` is the number of the run that reported it.
    """

    done: int
    total: int | None
    generation: int


def chunk_record(execution: Execution, open_steps: Sequence[Scope], chunk: Any) -> Record:
    encoded = execution.context.store.registry.any_json.encode(chunk)
    # A thread without the handler's context, such as a library's callback, counts as part of the
    # newest open step.
    steps = [inner_scope.get()] if running.get() is execution else open_steps[-1:]
    origin = _origin_of(execution, step) if steps and (step := steps[0]) else ""
    return execution.new_record("_record_chunks", (encoded, origin), is_repeatable=False)


def _origin_of(execution: Execution, step: Scope) -> str:
    """The step's [name, repeat], as JSON. Each call of a step gets its number at its first
    chunk."""
    if step.origin is None:
        with vars(execution).setdefault("_origin_lock", threading.Lock()):
            repeats = vars(execution).setdefault("_repeats", defaultdict(count))[step.name]
            step.origin = step.origin or to_json([step.name, next(repeats)]).decode()
    return step.origin


def progress_record(execution: Execution, done: int, total: int | None) -> Record:
    values = (
        str(check_count("done", done, 0, MAX_ID)),
        "" if total is None else str(check_count("total", total, 0, MAX_ID)),
    )
    return execution.new_record("_record_progress", values, is_repeatable=True)
