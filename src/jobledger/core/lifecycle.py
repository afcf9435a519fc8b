"""What is known of a run's agent (its session), and how each event changes that.

`apply` is the only way to change an observation. It drops late and repeated events, applies the
rule for the event's kind, and checks that the result is legal.
"""

from collections.abc import Container
from enum import StrEnum, auto
from typing import NamedTuple, assert_never


class AgentPhase(StrEnum):
    """What does the work. A generation is live until its agent is gone."""

    BOOTING = auto()
    READY = auto()
    RUNNING = auto()
    IDLE = auto()
    GONE = auto()


class DeliveryPhase(StrEnum):
    """A run's completion on its way to the ledger. The settling commit is the receipt."""

    NONE = auto()
    PENDING = auto()
    RETRYING = auto()
    ACCEPTED = auto()
    EXHAUSTED = auto()


class ResourcePhase(StrEnum):
    """The slot, process or pane that hosts the agent."""

    DETACHED = auto()
    ATTACHED = auto()
    CLOSING = auto()
    CLOSED = auto()


class RecoveryPhase(StrEnum):
    """What a session still has to finish, or is stuck on, after its agent's turn."""

    NONE = auto()
    IDLE_WAITING = auto()
    IDLE_FAULT = auto()
    DRAINING = auto()


class TaskState(StrEnum):
    """A job's state: `pending` while it waits or runs, then `done`, `failed` or `cancelled`.

    Each member is a string, so `job.snapshot().state == "done"` works.
    """

    PENDING = auto()
    DONE = auto()
    FAILED = auto()
    CANCELLED = auto()


class Lifecycle(StrEnum):
    """A session in one word. See `project`."""

    CREATED = auto()
    WORKING = auto()
    IDLE = auto()
    EXITED = auto()


class EventKind(StrEnum):
    CREATED = auto()
    READY = auto()
    TURN_STARTED = auto()
    TURN_ENDED = auto()
    COMPLETE = auto()
    INTENT_PENDING = auto()
    INTENT_RETRY = auto()
    INTENT_RECEIPT = auto()
    INTENT_EXHAUSTED = auto()
    RESOURCE_ATTACH = auto()
    RESOURCE_CLOSE_REQUESTED = auto()
    RESOURCE_CLOSED = auto()
    AGENT_GONE = auto()
    CANCEL = auto()
    FAIL = auto()
    RECONCILE_MISMATCH = auto()
    RECONCILE_OK = auto()
    HEARTBEAT = auto()
    ADOPT_NEW_GENERATION = auto()
    SUPERSEDE = auto()


class VerdictKind(StrEnum):
    APPLIED = auto()
    IGNORED = auto()
    REJECTED = auto()


class IgnoredReason(StrEnum):
    STALE_GENERATION = auto()
    DUPLICATE_EVENT = auto()
    STALE_OR_DUPLICATE_SEQ = auto()
    GENERATION_FINISHED = auto()
    NO_OP = auto()


class RejectReason(StrEnum):
    UNADOPTED_GENERATION = auto()
    UNDEFINED_TRANSITION = auto()
    DUPLICATE_LIVE_GENERATION = auto()
    OLD_GENERATION_LIVE = auto()
    ILLEGAL_OBSERVATION = auto()


class Version(NamedTuple):
    """An event's place in its session. A session keeps the newest as its watermark."""

    generation: int
    seq: int


class HostRef(NamedTuple):
    """Where an agent lives. `handle` is opaque, such as the name of a pane."""

    machine: str | None = None
    process: int | None = None
    handle: str | None = None


class Observation(NamedTuple):
    """All that is known of a session. The defaults are a new one."""

    version: Version = Version(1, 0)
    agent: AgentPhase = AgentPhase.BOOTING
    delivery: DeliveryPhase = DeliveryPhase.NONE
    resource: ResourcePhase = ResourcePhase.DETACHED
    recovery: RecoveryPhase = RecoveryPhase.NONE
    mismatches: int = 0
    isolate_after: int = 1
    terminate_after: int = 3
    host: HostRef | None = None


class LifecycleEvent(NamedTuple):
    """One report. Only `heartbeat` and `supersede` read the body."""

    kind: EventKind
    version: Version
    id: str | None = None
    body: Observation | None = None
    old_generation_dead: bool = False


class Verdict(NamedTuple):
    """What became of an event, and the observation to keep."""

    kind: VerdictKind
    reason: IgnoredReason | RejectReason | None
    observation: Observation


_OPENS_GENERATION = (EventKind.ADOPT_NEW_GENERATION, EventKind.SUPERSEDE)
_IN_FLIGHT = (DeliveryPhase.PENDING, DeliveryPhase.RETRYING)


def apply(
    observation: Observation, event: LifecycleEvent, seen: Container[str] = frozenset()
) -> Verdict:
    """Apply one event, or say why not. `seen` has the event IDs stored for this generation."""
    outcome = _gate(observation, event, seen) or _rule(observation, event)
    if isinstance(outcome, IgnoredReason):
        return Verdict(VerdictKind.IGNORED, outcome, observation)
    if isinstance(outcome, RejectReason):
        return Verdict(VerdictKind.REJECTED, outcome, observation)
    if not is_legal(outcome):
        return Verdict(VerdictKind.REJECTED, RejectReason.ILLEGAL_OBSERVATION, observation)
    # Even a no-op moves the watermark, or a delayed older event could undo what it confirmed.
    advanced = outcome._replace(version=event.version)
    if outcome == observation and event.kind not in _OPENS_GENERATION:
        return Verdict(VerdictKind.IGNORED, IgnoredReason.NO_OP, advanced)
    return Verdict(VerdictKind.APPLIED, None, advanced)


def judge_late(
    event: LifecycleEvent, seen: Container[str], ended: int, latest: int, latest_is_live: bool
) -> IgnoredReason | RejectReason:
    """Why an event is refused after its sender's run has ended.

    `ended` is that run's generation, and `latest` is the job's newest.
    """
    if ended < latest <= event.version.generation:
        live = RejectReason.DUPLICATE_LIVE_GENERATION
        return live if latest_is_live else RejectReason.UNADOPTED_GENERATION
    # Gate it as a kind that opens no generation, so that it cannot reopen the session.
    gone = Observation(Version(latest, -1), AgentPhase.GONE)
    refusal = _gate(gone, event._replace(kind=EventKind.CANCEL), seen)
    return refusal or IgnoredReason.GENERATION_FINISHED


def is_legal(observation: Observation) -> bool:
    """Whether these facts can all be true at once."""
    _, agent, delivery, _, recovery, _, isolate_after, terminate_after, _ = observation
    if recovery in (RecoveryPhase.IDLE_WAITING, RecoveryPhase.IDLE_FAULT):
        if agent != AgentPhase.IDLE:
            return False
    elif recovery == RecoveryPhase.DRAINING and agent not in (AgentPhase.IDLE, AgentPhase.RUNNING):
        return False
    if delivery == DeliveryPhase.ACCEPTED and agent == AgentPhase.BOOTING:
        return False
    if delivery == DeliveryPhase.EXHAUSTED and agent == AgentPhase.READY:
        return False
    return isolate_after >= 1 and terminate_after >= 1


def project(observation: Observation, task_state: TaskState) -> Lifecycle:
    """The session in one word: derived on every read, never stored."""
    agent, delivery = observation.agent, observation.delivery
    if agent == AgentPhase.GONE or (
        task_state == TaskState.DONE and delivery == DeliveryPhase.ACCEPTED
    ):
        return Lifecycle.EXITED
    if (
        task_state != TaskState.PENDING
        or delivery in (*_IN_FLIGHT, DeliveryPhase.EXHAUSTED)
        or observation.recovery != RecoveryPhase.NONE
        or agent == AgentPhase.RUNNING
    ):
        return Lifecycle.WORKING
    return Lifecycle.CREATED if agent == AgentPhase.BOOTING else Lifecycle.IDLE


def _gate(
    now: Observation, event: LifecycleEvent, seen: Container[str]
) -> IgnoredReason | RejectReason | None:
    """Why the event may change nothing, not even the watermark; None if it passes."""
    opens = event.kind in _OPENS_GENERATION
    live = now.agent != AgentPhase.GONE
    if event.version.generation < now.version.generation:
        return IgnoredReason.STALE_GENERATION
    if event.version.generation == now.version.generation:
        if event.id is not None and event.id in seen:
            return IgnoredReason.DUPLICATE_EVENT
        if event.version.seq <= now.version.seq:
            return IgnoredReason.STALE_OR_DUPLICATE_SEQ
        if opens:
            return RejectReason.UNDEFINED_TRANSITION
    elif not opens:
        return RejectReason.UNADOPTED_GENERATION
    if event.kind == EventKind.ADOPT_NEW_GENERATION and live:
        return RejectReason.DUPLICATE_LIVE_GENERATION
    if event.kind == EventKind.SUPERSEDE and not event.old_generation_dead:
        return RejectReason.OLD_GENERATION_LIVE
    if not live and not opens and event.kind != EventKind.HEARTBEAT:
        return IgnoredReason.GENERATION_FINISHED
    return None


def _rule(now: Observation, event: LifecycleEvent) -> Observation | RejectReason:
    """The facts after the event, still at the old version. A case that falls through is a no-op."""
    idle = now.agent == AgentPhase.IDLE
    match event.kind:
        case EventKind.CREATED:
            if now.agent != AgentPhase.BOOTING:
                return now._replace(
                    agent=AgentPhase.BOOTING,
                    delivery=DeliveryPhase.NONE,
                    recovery=RecoveryPhase.NONE,
                )
        case EventKind.READY:
            return _clear(now, RecoveryPhase.DRAINING)._replace(agent=AgentPhase.READY)
        case EventKind.TURN_STARTED:
            return now._replace(agent=AgentPhase.RUNNING, recovery=RecoveryPhase.NONE)
        case EventKind.TURN_ENDED:
            recovery = now.recovery
            if recovery not in (RecoveryPhase.DRAINING, RecoveryPhase.IDLE_FAULT):
                waiting = now.delivery in _IN_FLIGHT
                recovery = RecoveryPhase.IDLE_WAITING if waiting else RecoveryPhase.NONE
            return now._replace(agent=AgentPhase.IDLE, recovery=recovery)
        case EventKind.COMPLETE:
            recovery = RecoveryPhase.DRAINING if idle else now.recovery
            return now._replace(delivery=DeliveryPhase.PENDING, recovery=recovery)

        case EventKind.INTENT_PENDING:
            if now.delivery != DeliveryPhase.ACCEPTED:
                return now._replace(delivery=DeliveryPhase.PENDING)
        case EventKind.INTENT_RETRY:
            if now.delivery == DeliveryPhase.PENDING:
                retrying = now._replace(delivery=DeliveryPhase.RETRYING)
                return _clear(retrying, RecoveryPhase.IDLE_WAITING)
        case EventKind.INTENT_RECEIPT:
            if now.delivery in _IN_FLIGHT:
                return now._replace(delivery=DeliveryPhase.ACCEPTED, recovery=RecoveryPhase.NONE)
        case EventKind.INTENT_EXHAUSTED:
            if now.delivery in _IN_FLIGHT:
                waiting = now.recovery == RecoveryPhase.IDLE_WAITING
                recovery = RecoveryPhase.IDLE_FAULT if waiting else now.recovery
                return now._replace(delivery=DeliveryPhase.EXHAUSTED, recovery=recovery)

        case EventKind.RESOURCE_ATTACH:
            if now.resource in (ResourcePhase.CLOSING, ResourcePhase.CLOSED):
                return RejectReason.UNDEFINED_TRANSITION
            return now._replace(resource=ResourcePhase.ATTACHED)
        case EventKind.RESOURCE_CLOSE_REQUESTED:
            return _start_closing(now)
        case EventKind.RESOURCE_CLOSED:
            if now.resource in (ResourcePhase.ATTACHED, ResourcePhase.CLOSING):
                return _die(now)._replace(resource=ResourcePhase.CLOSED)

        case EventKind.AGENT_GONE:
            return _die(now)
        case EventKind.CANCEL:
            pass  # The ledger owns the result.
        case EventKind.FAIL:
            if idle:
                return now._replace(recovery=RecoveryPhase.IDLE_FAULT)
        case EventKind.RECONCILE_MISMATCH:
            counted = now._replace(mismatches=now.mismatches + 1)
            if counted.mismatches >= now.terminate_after:
                return _die(counted)
            if counted.mismatches >= now.isolate_after and idle:
                return counted._replace(recovery=RecoveryPhase.IDLE_FAULT)
            return counted
        case EventKind.RECONCILE_OK:
            return _clear(now, RecoveryPhase.IDLE_FAULT)._replace(mismatches=0)

        case EventKind.HEARTBEAT:
            if event.body is not None:
                if now.agent == AgentPhase.GONE and event.body.agent != AgentPhase.GONE:
                    return RejectReason.ILLEGAL_OBSERVATION
                return _take_facts(now, event.body)
        case EventKind.ADOPT_NEW_GENERATION:
            return _take_facts(now, Observation())._replace(mismatches=0)
        case EventKind.SUPERSEDE:
            successor = _die(now) if event.body is None else _take_facts(now, event.body)
            return successor._replace(mismatches=0)
        case _:
            assert_never(event.kind)
    return now


def _clear(now: Observation, recovery: RecoveryPhase) -> Observation:
    return now._replace(recovery=RecoveryPhase.NONE) if now.recovery == recovery else now


def _start_closing(now: Observation) -> Observation:
    attached = now.resource == ResourcePhase.ATTACHED
    return now._replace(resource=ResourcePhase.CLOSING) if attached else now


def _die(now: Observation) -> Observation:
    return _start_closing(now)._replace(agent=AgentPhase.GONE, recovery=RecoveryPhase.NONE)


def _take_facts(now: Observation, body: Observation) -> Observation:
    """A body gives the phases and the host; never the version, the count or the policy."""
    return now._replace(
        agent=body.agent,
        delivery=body.delivery,
        resource=body.resource,
        recovery=body.recovery,
        host=body.host,
    )
