"""Loading what the core needs to know of a job."""

import json
from collections.abc import Iterable
from itertools import repeat
from typing import Any, NamedTuple

from jobledger.core import decisions as core
from jobledger.core import lifecycle
from jobledger.core.decisions import Decision, Input, JobFacts, Stage
from jobledger.core.lifecycle import Observation, TaskState, Version
from jobledger.core.outcomes import StopCause
from jobledger.core.owner import Owner
from jobledger.core.retry import FailureCounts
from jobledger.db.operation import Operation, array, call
from jobledger.options import policy_from


class Situation(NamedTuple):
    """What the core needs to decide, and what must still be true when the decision is written."""

    # The table that the job is in: outbox, live_run or outcome.
    source: str
    job: JobFacts
    owner: Owner
    session: Observation | None
    revision: int | None = None
    incarnation: str | None = None
    # Why the live run's incarnation has ended, if it has.
    ended_by: str | None = None

    def decide(self, given: Input) -> Decision:
        return core.decide(self.job, self.owner, self.session, given)


class LoadedJob(NamedTuple):
    job_id: int
    # The sequence of its live run, if it is running.
    sequence: int | None
    situation: Situation


def earlier_session(generation: int) -> Observation | None:
    """The session of a job that is not running: none, or one that is gone."""
    return Observation(Version(generation, 0), lifecycle.AgentPhase.GONE) if generation else None


def load_situations(job_ids: Iterable[int]) -> Operation[list[LoadedJob]]:
    loaded: list[LoadedJob] = []
    for ids, sequences, *columns in (yield call("_load_situations", array(job_ids))):
        loaded += map(LoadedJob, ids, sequences, repeat(_situation(*columns)))
    return loaded


def _situation(*columns: Any) -> Situation:
    source, stage, state, revision, generation, counts, options, has_children, *run = columns
    incarnation, ended_by, stop, seq, agent, delivery, resource, recovery, mismatches, host = run
    policy, stop, stage = policy_from(options), stop and StopCause(stop), stage and Stage(stage)
    job = JobFacts(policy, TaskState(state), FailureCounts(*counts), stop, stage, has_children)
    if source != "live_run":
        return Situation(source, job, core.IDLE, earlier_session(generation), revision)
    session = Observation(
        Version(generation, seq),
        lifecycle.AgentPhase(agent),
        lifecycle.DeliveryPhase(delivery),
        lifecycle.ResourcePhase(resource),
        lifecycle.RecoveryPhase(recovery),
        mismatches,
        host=lifecycle.HostRef(**json.loads(host)) if host else None,
    )
    owner = core.STOPPING if stop else core.RUNNING
    return Situation(source, job, owner, session, revision, str(incarnation), ended_by)
