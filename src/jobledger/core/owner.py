"""The rules of a key: one run at a time, and no new run until the last has really ended.

engine/admit/ implements these rules in SQL, and a differential test compares the two.
"""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple


class Phase(StrEnum):
    IDLE = auto()
    RUNNING = auto()
    STOPPING = auto()


class OnBusy(StrEnum):
    """What a new job does when its key already has a due, pending job.

    `queue` waits for its turn, and `reject` raises `Busy`. `replace` cancels the earlier jobs.
    `coalesce` takes over the task's jobs that have not started, which then share its result.
    """

    QUEUE = auto()
    REJECT = auto()
    REPLACE = auto()
    COALESCE = auto()


class RunId(NamedTuple):
    incarnation: str
    sequence: int


class Owner(NamedTuple):
    phase: Phase = Phase.IDLE
    job_id: int | None = None
    run_id: RunId | None = None


@dataclass(frozen=True, slots=True)
class UserRequested:
    """The value of `run.reason` for a job that was submitted without `wake`."""


@dataclass(frozen=True, slots=True)
class ScheduledWake:
    """The value of `run.reason` for a job that was submitted with `wake=tag`. For example:

    `current_run().reason == ScheduledWake("reminder")`
    """

    tag: str


Reason = UserRequested | ScheduledWake


@dataclass(frozen=True, slots=True)
class RequestRun:
    job_id: int
    run_id: RunId
    reason: Reason = UserRequested()
    on_busy: OnBusy = OnBusy.QUEUE


@dataclass(frozen=True, slots=True)
class RequestCancel:
    job_id: int


@dataclass(frozen=True, slots=True)
class WorkEnded:
    """The run is over: it reported, failed to start, or its worker died."""

    run_id: RunId
    outcome: str


@dataclass(frozen=True, slots=True)
class StartJob:
    job_id: int
    run_id: RunId
    reason: Reason


@dataclass(frozen=True, slots=True)
class RejectBusy:
    request: RequestRun


@dataclass(frozen=True, slots=True)
class AskJobToStop:
    run_id: RunId


@dataclass(frozen=True, slots=True)
class ReportFinished:
    run_id: RunId
    outcome: str


@dataclass(frozen=True, slots=True)
class ReportAbandoned:
    """The run's result is not used. Its outside work may still have happened."""

    run_id: RunId


OwnerEvent = RequestRun | RequestCancel | WorkEnded
OwnerEffect = StartJob | RejectBusy | AskJobToStop | ReportFinished | ReportAbandoned


def transition(owner: Owner, event: OwnerEvent) -> tuple[Owner, tuple[OwnerEffect, ...]]:
    """The next owner, and the effects to carry out in order."""
    match owner, event:
        case Owner(Phase.IDLE), RequestRun(job_id, run_id, reason):
            return Owner(Phase.RUNNING, job_id, run_id), (StartJob(job_id, run_id, reason),)
        case _, RequestRun() as request:
            return owner, (RejectBusy(request),)
        case Owner(Phase.RUNNING, active, RunId() as run_id), RequestCancel(job_id) if (
            job_id == active
        ):
            return owner._replace(phase=Phase.STOPPING), (AskJobToStop(run_id),)
        case Owner(Phase.RUNNING), WorkEnded(run_id, outcome) if run_id == owner.run_id:
            return Owner(), (ReportFinished(run_id, outcome),)
        case Owner(Phase.STOPPING), WorkEnded(run_id) if run_id == owner.run_id:
            return Owner(), (ReportAbandoned(run_id),)
    return owner, ()
