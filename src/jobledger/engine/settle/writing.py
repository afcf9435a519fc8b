"""Writing the core's decisions. Each write has a guard: it misses a job that has changed since."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from jobledger.core import decisions as core
from jobledger.core.decisions import Decision, Input
from jobledger.core.lifecycle import Observation
from jobledger.core.outcomes import Outcome
from jobledger.core.retry import Hold
from jobledger.db.operation import SEPARATOR, Operation, array, call
from jobledger.engine.needs import Needs
from jobledger.engine.settle.situations import LoadedJob, Situation, load_situations


class Change(NamedTuple):
    """An input for the core, and the data of one job that goes with it."""

    given: Input
    result: str = ""
    error: str = ""
    # The least time before its next run, in seconds.
    min_wait: float = 0.0
    merge_into: int | None = None
    # The jobs to accept if its run is done, as `_append_follow_ups` takes them.
    follow_ups: str = ""
    # The wait whose error fails the job, as JSON.
    failed_wait: str = ""


class AlikeRuns(NamedTuple):
    """Runs that share a situation and an input."""

    before: Situation
    job_ids: Sequence[int]
    sequences: Sequence[int]
    changes: Sequence[Change]


class RunRef(NamedTuple):
    job_id: int
    incarnation: str | None
    sequence: int | None


class LaneHead(NamedTuple):
    """A lane that has ready jobs, and the first of them."""

    task: str
    queue: str
    needs: int
    rank: int
    job_id: int


@dataclass
class WriteResult:
    """`missed` are the jobs that had changed or were locked: load them and decide again."""

    count: int = 0
    missed: list[int] = field(default_factory=list)
    lanes: list[LaneHead] = field(default_factory=list)

    def add(self, other: "WriteResult") -> None:
        self.count += other.count
        self.missed += other.missed
        self.lanes += other.lanes


def lane_heads(lanes: Iterable[Sequence[Any]] | None) -> list[LaneHead]:
    return [LaneHead(*lane) for lane in lanes or ()]


def session_fields(session: Observation) -> dict[str, Any]:
    phases = ("agent", "delivery", "resource", "recovery", "mismatches")
    fields = session.version._asdict() | {name: getattr(session, name) for name in phases}
    return fields | {"host": session.host and session.host._asdict()}


@lru_cache(maxsize=1024)
def encode_decision(before: Situation, decision: Decision, by_run: bool = False) -> str | None:
    """The decision as the SQL type `_decision`, or None if it changes nothing."""
    fields: dict[str, Any]
    match decision.action:
        case core.Requeue(earliest, latest, isolated, separated):
            needs = Needs.ISOLATION * isolated | Needs.SEPARATION * separated
            fields = {"target": "outbox", "earliest": earliest, "latest": latest, "needs": needs}
        case core.Settle(hold_key, reason):
            fields = {"target": "outcome", "hold_key": hold_key, "reason": reason}
        case Hold():
            fields = {"target": "outbox", "stage": "held"}
        case core.Merge():
            fields = {"target": "outbox", "stage": "merged"}
        case core.Suspend() | core.StopChildren():
            fields = {"target": "outbox", "stage": decision.job.stage}
        case action if (decision.job, decision.session) != (before.job, before.session):
            fields = {"target": "live_run", "ask_to_stop": isinstance(action, core.AskToStop)}
        case _:
            return None
    if decision.session is not None and decision.session != before.session:
        fields |= session_fields(decision.session)
    if decision.job.counts != before.job.counts or isinstance(decision.action, core.Requeue):
        fields |= decision.job.counts._asdict()
    fields |= {
        "source": before.source,
        "revision": before.revision,
        "incarnation": before.incarnation,
        "by_run": by_run,
        "state": decision.job.state,
        "stop": decision.job.stop or before.job.stop,
        "run_outcome": decision.outcome,
        "run_error": decision.run_error,
    }
    return json.dumps({name: value for name, value in fields.items() if value is not None})


def write_changes(
    before: Situation,
    job_ids: Sequence[int],
    sequences: Sequence[int | None],
    changes: Sequence[Change],
    *,
    by_run: bool = False,
    wait_for_locks: bool = False,
) -> Operation[WriteResult]:
    """Write one change for each of these jobs, which share a situation and an input.

    With `by_run`, nothing is written unless their incarnation is still alive.
    """
    parameters = _parameters(before, job_ids, sequences, changes, by_run, wait_for_locks)
    if parameters[0] is None:
        return WriteResult()
    ((missed, lanes),) = yield call("_write_decision", *parameters)
    return WriteResult(len(job_ids) - len(missed), missed, lane_heads(lanes))


def write_ends(groups: Sequence[AlikeRuns]) -> Operation[WriteResult]:
    """One statement for runs that end together, in whatever situations. It waits for locks."""
    if len(groups) == 1:
        return (yield from write_changes(*groups[0], by_run=True, wait_for_locks=True))
    job_ids = [job_id for group in groups for job_id in group.job_ids]
    encoded = json.dumps(
        [_parameters(*group, True, True)[:6] for group in groups], ensure_ascii=False
    )
    ((missed, lanes),) = yield call("_write_decisions", array(job_ids), encoded)
    return WriteResult(len(job_ids) - len(missed), missed, lane_heads(lanes))


def _parameters(
    before: Situation,
    job_ids: Sequence[int],
    sequences: Sequence[int | None],
    changes: Sequence[Change],
    by_run: bool,
    wait_for_locks: bool,
) -> tuple[Any, ...]:
    """The parameters of `_write_decision`. The first is None if the decision changes nothing."""
    decided = before.decide(changes[0].given)
    _, results, errors, min_waits, merge_targets, follow_ups, waits = zip(*changes, strict=True)
    return (
        encode_decision(before, decided, by_run),
        array(job_ids),
        array(sequences) if before.source == "live_run" else None,
        SEPARATOR.join(results) if any(results) else None,
        SEPARATOR.join(errors) if any(errors) else None,
        array(min_waits) if any(min_waits) else None,
        array(merge_targets) if any(merge_targets) else None,
        wait_for_locks,
        SEPARATOR.join(follow_ups) if decided.outcome is Outcome.DONE and any(follow_ups) else None,
        SEPARATOR.join(waits) if decided.outcome is Outcome.FATAL and any(waits) else None,
    )


def change_jobs(
    job_ids: Iterable[int], choose: Callable[[LoadedJob], Change | None], by_run: bool = False
) -> Operation[WriteResult]:
    """Load, decide and write once. `choose` gives each job its change, if it has one."""
    groups: defaultdict[tuple[int, Input], list[tuple[Any, ...]]] = defaultdict(list)
    for job in (yield from load_situations(job_ids)):
        if change := choose(job):
            groups[id(job.situation), change.given].append((*job, change))
    written = WriteResult()
    for members in groups.values():
        ids, sequences, situations, changes = zip(*members, strict=True)
        part = yield from write_changes(situations[0], ids, sequences, changes, by_run=by_run)
        written.add(part)
    return written


def change_runs(changes: Mapping[RunRef, Change]) -> Operation[WriteResult]:
    """Load, decide and write for these runs, except any that has ended or whose incarnation has."""

    def choose(job: LoadedJob) -> Change | None:
        now = job.situation
        run = RunRef(job.job_id, now.incarnation, job.sequence)
        return None if now.ended_by else changes.get(run)

    return change_jobs({run.job_id for run in changes}, choose, by_run=True)
