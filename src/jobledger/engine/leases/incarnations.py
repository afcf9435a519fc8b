"""Opening and closing an incarnation, and comparing its runs with the database's."""

import json
from collections.abc import Container, Iterable
from typing import NamedTuple

from jobledger.core.decisions import Command
from jobledger.db.operation import Operation, array, call
from jobledger.engine.needs import ALL_NEEDS
from jobledger.engine.settle.writing import Change, RunRef
from jobledger.registry import TaskSpec

_CONFIRM = Change(Command.CONFIRM)
_DISOWN = Change(Command.DISOWN, error="its agent no longer had it")
_MISS = Change(Command.MISS, error="its relay no longer had it, as after a failover")


class Description(NamedTuple):
    """What an incarnation says of itself. `kind` is relay, server or agent."""

    kind: str
    host: str | None
    pid: int | None
    lease: float
    tasks: Iterable[TaskSpec] = ()
    queues: list[str] | None = None


class StoredRun(NamedTuple):
    sequence: int
    job_id: int
    stopping: bool
    mismatches: int


def open_incarnation(incarnation: str, me: Description) -> Operation[None]:
    tasks = json.dumps({spec.name: spec.stored for spec in me.tasks})
    process = incarnation, me.kind, me.host, me.pid
    yield call("_open_incarnation", *process, tasks, me.queues, me.lease, ALL_NEEDS)


def add_tasks(incarnation: str, tasks: Iterable[TaskSpec]) -> Operation[None]:
    yield call("_add_served_tasks", incarnation, json.dumps({t.name: t.stored for t in tasks}))


def close_incarnation(incarnation: str) -> Operation[None]:
    yield call("_end_incarnations", array([incarnation]), "left")
    # A thread whose run was handed back may hold locks that its successor needs.
    yield call("_end_backends", [incarnation], None)
    yield call("_clear_incarnations")


def list_live_runs(incarnation: str, below_sequence: int) -> Operation[list[StoredRun]]:
    return [StoredRun(*row) for row in (yield call("_list_live_runs", incarnation, below_sequence))]


def reconcile(
    incarnation: str, stored: Iterable[StoredRun], held: Container[int], is_relay: bool = False
) -> dict[RunRef, Change]:
    """The changes that compare the database's runs with `held`, the sequences in memory.

    The lifecycle core counts the mismatches, and ends a run that is missing several times in a row.
    """
    missing = _MISS if is_relay else _DISOWN
    return {
        RunRef(run.job_id, incarnation, run.sequence): _CONFIRM if run.sequence in held else missing
        for run in stored
        if run.mismatches or run.sequence not in held
    }
