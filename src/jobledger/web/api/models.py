"""Request and reply bodies. Validation, OpenAPI and the JSON Schemas all come from these."""

from typing import Annotated, Any, Self, get_type_hints

import pydantic
from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from jobledger.checks import MAX_COUNT, MAX_KEY_BYTES, MAX_NAME_BYTES, MAX_SECONDS
from jobledger.core import lifecycle as core
from jobledger.core.outcomes import Outcome
from jobledger.core.owner import OnBusy
from jobledger.engine.submit.requests import MAX_PREREQUISITES
from jobledger.job import Snapshot

MAX_PER_REQUEST = 1000
MAX_HELD_RUNS = 100_000
MAX_WAIT = 60

# The whole numbers that every language's JSON parser reads exactly.
Count = Annotated[int, Field(ge=0, le=2**53 - 1)]
JobId = Annotated[int, Field(ge=1, le=2**53 - 1)]
Pid = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Seconds = Annotated[float, Field(ge=0, le=MAX_SECONDS)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_BYTES)]
Key = Annotated[str, Field(min_length=1, max_length=MAX_KEY_BYTES)]
# Operators see these in terminals, so they may have no control characters.
Label = Annotated[Name, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]


class Model(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", use_attribute_docstrings=True)


class Problem(Model):
    error: str
    """One word for programs."""
    message: str
    """The cause and the fix."""


class Submission(Model):
    task: Name
    args: dict[str, Any] | None = None
    key: Key | None = None
    on_busy: OnBusy | None = None
    event_id: Key | None = None
    delay: Seconds | None = None
    run_at: AwareDatetime | None = None
    wake: Key | None = None
    max_delay: Seconds | None = None
    priority: Annotated[int, Field(ge=-MAX_COUNT, le=MAX_COUNT)] | None = None
    queue: Name | None = None
    expires: Seconds | None = None
    context: dict[str, Any] | None = None
    group_name: Name | None = None
    depends_on: Annotated[list[JobId], Field(max_length=MAX_PREREQUISITES)] | None = None
    """The jobs that must be done before it starts."""


class SubmissionReply(Model):
    id: int
    duplicate: bool
    """The event ID was a replay, and this is the first job."""


class JobProgress(Model):
    done: int
    total: int | None
    generation: int


_JOB_FIELDS: dict[str, Any] = {name: (kind, ...) for name, kind in get_type_hints(Snapshot).items()}
# A named tuple would go out as an array.
_JOB_FIELDS["progress"] = (JobProgress | None, ...)
Job = pydantic.create_model("Job", __base__=Model, **_JOB_FIELDS)


class Cancellation(Model):
    why: str | None = None


class Signal(Model):
    signal: Key
    value: Any = None
    event_id: Key | None = None
    """With it, a replay adds nothing."""


class AddressedSignal(Signal):
    task: Name
    job_event_id: Key
    """The event ID with which the job was submitted."""


class Answer(Model):
    answer: str


class NewIncarnation(Model):
    """Where the agent runs, for operators."""

    host: Label | None = None
    pid: Pid | None = None


class Incarnation(Model):
    id: str
    lease: float
    """Seconds: the shortest of any task. A claim narrows that to the tasks asked for."""


class Claim(Model):
    tasks: Annotated[list[Name], Field(min_length=1, max_length=MAX_PER_REQUEST)]
    limit: Annotated[int, Field(ge=1, le=MAX_PER_REQUEST)] | None = 1
    wait: Annotated[float, Field(ge=0, le=MAX_WAIT)] | None = 0
    """How many seconds to wait for a first job."""
    queues: Annotated[list[Label], Field(min_length=1, max_length=MAX_PER_REQUEST)] | None = None
    """Take jobs only from these. Without it, from every queue."""
    claim_id: Label | None = None
    """New for each claim. Sent again, the claim gives the same runs, less those that have ended."""


class Run(Model):
    job_id: int
    sequence: int
    generation: int
    seq: int
    """The watermark. The run's first event carries a higher one."""
    task: str
    queue: str
    key: str | None
    wake: str | None
    attempt: int
    is_last_attempt: bool
    """Whether the job fails if this run does."""
    idempotency_key: str
    """The same on every try, and unique across databases."""
    context: dict[str, Any]
    group_name: str | None
    args: Any


class ClaimReply(Model):
    runs: list[Run]
    lease: float


def _sequence_of(run: Any) -> Any:
    """An agent may list a run by its sequence, or by the whole object that the claim returned."""
    if not isinstance(run, dict):
        return run
    if "sequence" not in run or not run.keys() <= Run.model_fields.keys():
        raise ValueError("pass the run's sequence, and report its phases as events")
    return run["sequence"]


HeldRun = Annotated[Count, BeforeValidator(_sequence_of)]


class Heartbeat(Model):
    runs: Annotated[list[HeldRun], Field(max_length=MAX_HELD_RUNS)] | None = None
    """The sequence of every run that the agent has. It may be left out if each claim has a
    `claim_id`."""


class HeartbeatReply(Model):
    stop: list[int]
    """The sequences of runs that were cancelled, timed out or are not this agent's."""
    lease: float


class Host(Model):
    machine: Label | None = None
    process: Pid | None = None
    handle: Label | None = None


class Observation(Model):
    """A session's facts, as its agent sees them."""

    # After a validator of ours, older pydantic would take only an enum's members, not their words.
    model_config = ConfigDict(strict=False)

    agent: core.AgentPhase
    delivery: core.DeliveryPhase
    resource: core.ResourcePhase
    recovery: core.RecoveryPhase
    host: Host | None = None

    def for_core(self) -> core.Observation:
        host = core.HostRef(**dict(self.host)) if self.host else None
        return core.Observation(**dict(self))._replace(host=host)


def _none_if_empty(body: Any) -> Any:
    return None if body == {} else body


class Event(Model):
    """One report about a run."""

    id: Label | None = None
    kind: core.EventKind
    generation: Count
    seq: Count
    body: Annotated[Observation | None, BeforeValidator(_none_if_empty)] = None
    """Read by `heartbeat` alone."""
    old_generation_dead: bool = False
    """Ignored: only an operator can declare an agent dead."""

    def for_core(self) -> core.LifecycleEvent:
        version = core.Version(self.generation, self.seq)
        body = self.body.for_core() if self.body else None
        return core.LifecycleEvent(self.kind, version, self.id, body)


class Events(Model):
    events: Annotated[list[Event], Field(max_length=MAX_PER_REQUEST)]


class Verdict(Model):
    """What became of an event."""

    kind: core.VerdictKind
    reason: core.IgnoredReason | core.RejectReason | None


class EventsReply(Model):
    verdicts: list[Verdict]


class Chunks(Model):
    chunks: Annotated[list[Any], Field(max_length=MAX_PER_REQUEST)]
    offset: Count | None = None
    """How many chunks the run sent before these. With it, a replay adds nothing."""
    step: Key | None = None
    """The step that emits them, so that readers keep them when a later run skips that step."""
    repeat: Annotated[int, Field(ge=0, le=MAX_COUNT)] | None = 0
    """Raise it when the run starts that step over."""


class ChunksReply(Model):
    offset: int
    """For the next request."""
    stop: bool


class Progress(Model):
    done: Count
    total: Count | None = None


class ProgressReply(Model):
    stop: bool


class Step(Model):
    """Without `result`, it only asks whether the step is recorded."""

    name: Key
    result: Any = None


class StepReply(Model):
    recorded: bool
    result: Any
    """The first that any run of the job recorded under this name."""
    stop: bool


class Finish(Model):
    """Has one of `result`, `error`, `retry` and `hand_back`."""

    result: Any = None
    error: str | None = None
    fatal: bool | None = False
    """With `error`: fail the job now, whatever attempts are left."""
    retry: bool | None = False
    """Run the job again after the task's backoff. It costs no attempt."""
    retry_after: Seconds | None = None
    """With `error`: the least wait before the next attempt. Otherwise it means `retry`, with this
    wait in place of the backoff."""
    hand_back: bool | None = False
    """The agent has stopped the run unfinished, as at a shutdown. It costs no attempt."""
    started: bool | None = True
    """With `hand_back`: false if no work was begun, so that no `on_crash` rule holds the job."""

    @property
    def asks_to_retry(self) -> bool:
        gives_only_a_wait = self.error is None and "result" not in self.model_fields_set
        return bool(self.retry) or (gives_only_a_wait and self.retry_after is not None)

    @model_validator(mode="after")
    def _check_one_end(self) -> Self:
        ends = {
            "result": self.result is not None,
            "error": self.error is not None,
            "retry": self.asks_to_retry,
            "hand_back": self.hand_back,
        }
        given = [name for name, is_given in ends.items() if is_given]
        if len(given) > 1:
            raise ValueError(f"pass {given[0]} or {given[1]}, not both")
        if not given and "result" not in self.model_fields_set:
            raise ValueError("pass result, which may be null, or error, retry or hand_back")
        if self.fatal and self.error is None:
            raise ValueError("fatal goes with error")
        if self.retry_after and given not in (["error"], ["retry"]):
            raise ValueError("retry_after goes with error or retry")
        if self.started is False and not self.hand_back:
            raise ValueError("started goes with hand_back")
        return self


class FinishReply(Model):
    job_id: int
    outcome: Outcome
    state: core.TaskState
    """The job's state when the run ended: `pending` if it runs again."""
