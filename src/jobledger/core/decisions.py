"""The one function that decides what happens to a job.

`decide` is given a job's situation but no IDs; the write checks those. So one decision serves all
jobs in the same situation, and one statement writes it for all of them.
"""

from dataclasses import dataclass
from enum import StrEnum, auto
from functools import lru_cache
from typing import NamedTuple, assert_never

from jobledger.core.lifecycle import (
    AgentPhase,
    EventKind,
    LifecycleEvent,
    Observation,
    TaskState,
    Verdict,
    Version,
    apply,
)
from jobledger.core.outcomes import Outcome, StopCause
from jobledger.core.owner import (
    AskJobToStop,
    OnBusy,
    Owner,
    Phase,
    RejectBusy,
    ReportAbandoned,
    RequestCancel,
    RequestRun,
    RunId,
    WorkEnded,
    transition,
)
from jobledger.core.retry import (
    ISOLATE_AFTER_CRASHES,
    SEPARATE_AFTER_CRASHES,
    FailureCounts,
    GiveUp,
    Hold,
    Policy,
    Rerun,
    after_run,
)

# Stand-ins for the IDs that the owner core compares.
THIS_JOB, THIS_RUN = 1, RunId("this", 1)
IDLE = Owner()
RUNNING = Owner(Phase.RUNNING, THIS_JOB, THIS_RUN)
STOPPING = Owner(Phase.STOPPING, THIS_JOB, THIS_RUN)


class Stage(StrEnum):
    """What a job in the outbox waits for. engine/submit/tables.sql explains each."""

    READY = auto()
    TIMER = auto()
    WAITING = auto()
    HELD = auto()
    MERGED = auto()
    SUSPENDED = auto()
    STOPPING = auto()


class JobFacts(NamedTuple):
    policy: Policy = Policy()
    state: TaskState = TaskState.PENDING
    counts: FailureCounts = FailureCounts()
    stop: StopCause | None = None
    # None while it runs, and once it has settled.
    stage: Stage | None = None
    # Whether it is waiting for a child that is still pending.
    has_children: bool = False


class Command(StrEnum):
    """The inputs that carry no data."""

    CLAIM = auto()  # by a relay, whose worker starts at once
    CLAIM_OUTSIDE = auto()  # by an outside agent, which reports its own events
    CANCEL = auto()
    TIME_OUT = auto()
    MERGE = auto()  # a newer job of its key says `coalesce`
    SUPERSEDE = auto()  # a newer job of its key has the same wake tag
    REPLACE = auto()  # a newer job of its key says `replace`
    RETRY = auto()  # by an operator
    FAIL = auto()  # by an operator, of a job that is not running
    COMPLETE = auto()  # by the feature for which it is suspended
    CONFIRM = auto()  # its incarnation says that it has the run
    DISOWN = auto()  # its outside agent does not have the run
    MISS = auto()  # its relay does not have the run, as when a failover has lost its end


# What a request's `on_busy` does to the jobs ahead of it. `reject` is decided in SQL, at submit.
DISPLACES = {OnBusy.REPLACE: Command.REPLACE, OnBusy.COALESCE: Command.MERGE}


class Ended(NamedTuple):
    """The run is over. `attested` if an operator has declared its incarnation dead."""

    outcome: Outcome
    attested: bool = False
    # The handler gave a delay, as in `Retry(after=30)`, which replaces the backoff.
    own_wait: bool = False


@dataclass(frozen=True, slots=True)
class Observe:
    """An outside agent's lifecycle event."""

    event: LifecycleEvent
    seen: frozenset[str] = frozenset()


Input = Command | Ended | Observe


@dataclass(frozen=True, slots=True)
class Requeue:
    """Run the job again after a random delay within these bounds, in seconds.

    An `isolated` job runs in a child process. A `separated` job runs only while its relay has no
    other separated job.
    """

    earliest: float = 0.0
    latest: float = 0.0
    isolated: bool = False
    separated: bool = False


@dataclass(frozen=True, slots=True)
class AskToStop:
    """Ask the live run to stop."""


@dataclass(frozen=True, slots=True)
class Settle:
    """Give the job its final state. With `hold_key`, its key stays blocked until it is released."""

    hold_key: bool = False
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Merge:
    """The job will take the result of the one that it merges into."""


@dataclass(frozen=True, slots=True)
class Suspend:
    """The job leaves its worker, and keeps its key, until its wait is over."""


@dataclass(frozen=True, slots=True)
class StopChildren:
    """The job is cancelled once its children have ended. They are cancelled first."""


class Decision(NamedTuple):
    """The next situation, and the action that gets there."""

    job: JobFacts
    owner: Owner
    session: Observation | None
    action: Requeue | AskToStop | Settle | Hold | Merge | Suspend | StopChildren | None = None
    # Set when a run has ended.
    outcome: Outcome | None = None
    # Set when the run's own result or error is discarded: this is stored as its error instead. An
    # error that starts with this text is kept, since it only adds where the handler was.
    run_error: str | None = None
    # Set for an `Observe`.
    verdict: Verdict | None = None


@lru_cache(maxsize=4096)
def decide(job: JobFacts, owner: Owner, session: Observation | None, given: Input) -> Decision:
    """What this input does to the job. `session` is its latest run's, or None if it never ran."""
    now = Decision(job, owner, session)
    if job.state is not TaskState.PENDING:
        reopens = given is Command.RETRY and job.state is not TaskState.DONE
        return _start_afresh(now) if reopens else now
    running, held = owner.job_id == THIS_JOB, job.stage is Stage.HELD
    match given:
        case Command.CLAIM | Command.CLAIM_OUTSIDE:
            return _claim(now, local=given is Command.CLAIM)
        case Ended():
            return _end(now, given)
        case Command.CANCEL:
            return _cancel(now, running)
        case Command.TIME_OUT:
            return _stop(now, StopCause.TIMEOUT) if running else now
        case Command.MERGE:
            merges = session is None and job.stage is not Stage.MERGED
            return now._replace(action=Merge()) if merges else now
        case Command.SUPERSEDE:
            # A newer timer replaces only a job that has never run.
            return _cancel(now, running) if session is None else now
        case Command.REPLACE:
            # A held job may still be running somewhere.
            return now if held else _cancel(now, running)
        case Command.RETRY:
            in_backoff = job.stage is Stage.TIMER and session is not None
            return _start_afresh(now) if held or in_backoff else now
        case Command.FAIL:
            return now if running else _settle(now, TaskState.FAILED, job.policy.hold_on_failure)
        case Command.COMPLETE:
            return _settle(now, TaskState.DONE) if job.stage is Stage.SUSPENDED else now
        case Command.CONFIRM:
            return _reconcile(now, EventKind.RECONCILE_OK) if running else now
        case Command.DISOWN:
            return _reconcile(now, EventKind.RECONCILE_MISMATCH) if running else now
        case Command.MISS:
            # A relay would have seen the job's process die, so the job is not to blame.
            kind = EventKind.RECONCILE_MISMATCH
            return _reconcile(now, kind, Outcome.INTERRUPTED) if running else now
        case Observe():
            return _observe(now, given) if running else now
        case _:
            assert_never(given)


def _claim(now: Decision, local: bool) -> Decision:
    owner, (effect,) = transition(now.owner, RequestRun(THIS_JOB, THIS_RUN))
    if isinstance(effect, RejectBusy):
        return now
    session = Observation()
    if now.session is not None:
        version = Version(now.session.version.generation + 1, 0)
        adoption = apply(now.session, LifecycleEvent(EventKind.ADOPT_NEW_GENERATION, version))
        if adoption.reason is not None:
            return now
        session = adoption.observation
    if local:
        session = _fold(session, EventKind.RESOURCE_ATTACH, EventKind.READY, EventKind.TURN_STARTED)
    return Decision(now.job._replace(stage=None), owner, session)


def _cancel(now: Decision, running: bool) -> Decision:
    if running:
        return _stop(now, StopCause.CANCEL)
    if not now.job.has_children:
        return _settle(now, TaskState.CANCELLED)
    if now.job.stage is Stage.STOPPING:
        return now
    return now._replace(job=now.job._replace(stage=Stage.STOPPING), action=StopChildren())


def _stop(now: Decision, cause: StopCause) -> Decision:
    owner, effects = transition(now.owner, RequestCancel(THIS_JOB))
    # A cancel outranks a timeout, so that the job is not tried again.
    job = now.job if now.job.stop is StopCause.CANCEL else now.job._replace(stop=cause)
    asked = AskJobToStop(THIS_RUN) in effects
    return Decision(job, owner, now.session, AskToStop() if asked else None)


def _end(now: Decision, ended: Ended) -> Decision:
    owner, effects = transition(now.owner, WorkEnded(THIS_RUN, ended.outcome))
    if not effects or now.session is None:
        return now
    job, outcome = now.job._replace(stop=None), ended.outcome
    closed = Decision(job, owner, _close(now.session, ended), outcome=outcome)
    # A run that is only presumed dead may still be working.
    may_overlap = outcome is Outcome.CRASHED and job.policy.hold_on_crash
    # Whatever a run reports after it was asked to stop is not used.
    if isinstance(effects[0], ReportAbandoned):
        if now.job.stop is StopCause.CANCEL:
            abandoned = closed._replace(outcome=Outcome.ABANDONED, run_error="")
            if may_overlap:
                return _settle(abandoned, TaskState.CANCELLED, hold_key=True)
            return _cancel(abandoned, running=False)
        if not may_overlap:
            outcome = Outcome.TIMED_OUT
            closed = closed._replace(outcome=outcome, run_error=job.policy.timeout_error)
    if outcome is Outcome.DONE:
        return _settle(closed, TaskState.DONE)
    if outcome is Outcome.SUSPENDED:
        # The job has made progress, so its crashes and snoozes so far are forgotten.
        counts = FailureCounts(job.counts.failures)
        suspended = job._replace(stage=Stage.SUSPENDED, counts=counts)
        return closed._replace(job=suspended, action=Suspend())
    own_wait = ended.own_wait and outcome is ended.outcome
    counts, then = after_run(job.policy, job.counts, outcome, own_wait)
    closed = closed._replace(job=job._replace(counts=counts))
    match then:
        case Rerun(earliest, latest):
            isolated = counts.crashes >= ISOLATE_AFTER_CRASHES
            separated = counts.crashes >= SEPARATE_AFTER_CRASHES and job.policy.free_crashes is None
            return closed._replace(action=Requeue(earliest, latest, isolated, separated))
        case GiveUp(reason):
            return _settle(closed, TaskState.FAILED, job.policy.hold_on_failure, reason)
        case Hold():
            return closed._replace(job=closed.job._replace(stage=Stage.HELD), action=then)


def _close(session: Observation, ended: Ended) -> Observation:
    """The session after the events that end its run."""
    if ended.attested:
        version = Version(session.version.generation + 1, 0)
        supersede = LifecycleEvent(EventKind.SUPERSEDE, version, old_generation_dead=True)
        return apply(session, supersede).observation
    if ended.outcome in (Outcome.CRASHED, Outcome.DIED) or session.agent is AgentPhase.GONE:
        return _fold(session, EventKind.AGENT_GONE)
    if ended.outcome is not Outcome.RELEASED:
        session = _fold(session, EventKind.TURN_ENDED, EventKind.COMPLETE, EventKind.INTENT_RECEIPT)
    return _fold(session, EventKind.RESOURCE_CLOSED, EventKind.AGENT_GONE)


def _observe(now: Decision, given: Observe) -> Decision:
    if now.session is None:
        return now
    verdict = apply(now.session, given.event, given.seen)
    return _end_if_gone(now, verdict.observation)._replace(verdict=verdict)


def _reconcile(now: Decision, kind: EventKind, outcome: Outcome = Outcome.DIED) -> Decision:
    """Apply an event that the ledger made. Only agents number events, so the version stays."""
    if now.session is None:
        return now
    session = _fold(now.session, kind)._replace(version=now.session.version)
    return _end_if_gone(now, session, outcome)


def _end_if_gone(now: Decision, session: Observation, outcome: Outcome = Outcome.DIED) -> Decision:
    now = now._replace(session=session)
    return _end(now, Ended(outcome)) if session.agent is AgentPhase.GONE else now


def _settle(
    now: Decision, state: TaskState, hold_key: bool = False, reason: str | None = None
) -> Decision:
    job = now.job._replace(state=state, stage=None)
    return now._replace(job=job, action=Settle(hold_key, reason))


def _start_afresh(now: Decision) -> Decision:
    return now._replace(job=JobFacts(now.job.policy), action=Requeue())


def _fold(session: Observation, *kinds: EventKind) -> Observation:
    for kind in kinds:
        generation, seq = session.version
        session = apply(session, LifecycleEvent(kind, Version(generation, seq + 1))).observation
    return session
