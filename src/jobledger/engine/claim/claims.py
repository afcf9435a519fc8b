"""Finding ready jobs and starting their runs."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from jobledger.core.decisions import IDLE, Command, JobFacts, decide
from jobledger.core.lifecycle import Observation
from jobledger.core.retry import FailureCounts, Policy
from jobledger.db.operation import Operation, call
from jobledger.engine.settle.situations import Situation, earlier_session
from jobledger.engine.settle.writing import LaneHead, lane_heads, session_fields
from jobledger.registry import ExternalSpec, TaskSpec

MAX_ASSIGNED = 5000
# A claim stops taking jobs once their arguments are this large.
MAX_CLAIM_BYTES = 4 * 1024 * 1024


class Survey(NamedTuple):
    """All the work that relays have to do just now."""

    lanes: list[LaneHead]
    # The task and the queue of each lane that is paused.
    paused: set[tuple[str, str]]
    # For each kind of notice or other work that is due, its oldest item, as in "job 7".
    due_work: dict[str, str]
    seconds_to_timer: float | None
    # The sequences of this relay's runs that have been asked to stop.
    stops: list[int]
    seconds_taken: float


class Peek(NamedTuple):
    """The next jobs of a lane."""

    ranks: list[int]
    first_job: int


class Claim(NamedTuple):
    """A job that was just claimed: one row of `_claim_jobs`."""

    job_id: int
    sequence: int
    # Its place among the lanes that were asked for.
    lane: int
    rank: int
    generation: int
    revision: int
    # The fields of FailureCounts; None on a first run.
    counts: list[int] | None
    args: str
    accepted: float
    key: str | None
    wake: str | None
    suppress_reports: bool
    trace: str | None
    bytes_so_far: int
    queue: str
    # As JSON.
    context: str | None
    group: str | None
    group_limited: bool | None

    @property
    def attempt(self) -> int:
        return FailureCounts(*self.counts or ()).failures + 1

    def idempotency_key(self, ledger_id: str) -> str:
        # The time tells apart two jobs that get the same ID after a database was copied or
        # restored.
        digest = hashlib.sha256(f"{ledger_id} {self.job_id} {self.accepted:.4f}".encode()).digest()
        return str(uuid.UUID(bytes=digest[:16], version=4))

    def situation(self, policy: Policy, incarnation: str) -> Situation:
        """The job's situation just after a relay's claim."""
        counts = tuple(self.counts or ())
        return _claimed_situation(policy, incarnation, self.generation, self.revision, counts)


def any_group_limited(claims: Iterable[Claim]) -> bool:
    return any(map(attrgetter("group_limited"), claims))


def survey_outbox(incarnation: str | None) -> Operation[Survey]:
    (((lanes, paused, *rest),),) = yield call("_survey_outbox", incarnation)
    return Survey(lane_heads(lanes), {(task, queue) for task, queue in paused or ()}, *rest)


def assign_queues(
    survey: Survey, tasks: Mapping[str, TaskSpec | ExternalSpec]
) -> Operation[list[LaneHead]]:
    """Move jobs that have no queue yet into their task's. Returns the lanes that had such jobs."""
    unassigned = [lane for lane in survey.lanes if not lane.queue and lane.task in tasks]
    for lane in unassigned:
        yield call(
            "_assign_queue", lane.task, lane.needs, tasks[lane.task].rules.queue, MAX_ASSIGNED
        )
    return unassigned


def peek_lanes(lanes: list[dict[str, Any]], max_rows: int) -> Operation[list[Peek]]:
    rows = yield call("_peek_lanes", json.dumps(lanes), max_rows)
    return [Peek(*row) for row in rows]


def claim_jobs(
    incarnation: str, first_sequence: int, lanes: list[dict[str, Any]], max_bytes: int
) -> Operation[list[Claim]]:
    session = first_session(Command.CLAIM)
    rows = yield call(
        "_claim_jobs", incarnation, first_sequence, json.dumps(lanes), session, max_bytes
    )
    new = tuple.__new__
    return [new(Claim, row) for row in rows]


@cache
def first_session(command: Command) -> str:
    """The session of a new run, as JSON. It is the same for all, so it is known before a claim."""
    session = decide(JobFacts(), IDLE, None, command).session or Observation()
    return json.dumps(session_fields(session))


@lru_cache(maxsize=4096)
def _claimed_situation(
    policy: Policy, incarnation: str, generation: int, revision: int, counts: tuple[int, ...]
) -> Situation:
    job = JobFacts(policy, counts=FailureCounts(*counts))
    claimed = decide(job, IDLE, earlier_session(generation - 1), Command.CLAIM)
    return Situation("live_run", claimed.job, claimed.owner, claimed.session, revision, incarnation)
