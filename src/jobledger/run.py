"""One try at a job, as its handler sees it."""

import hashlib
import inspect
import uuid
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar, cast, overload

from pydantic_core import from_json

from jobledger.checks import check_text
from jobledger.core.owner import Reason, RunId, ScheduledWake, UserRequested
from jobledger.engine.store import running
from jobledger.errors import Fail, InvalidRequest, LedgerError
from jobledger.features.steps.checkpoints import Checkpoints
from jobledger.features.steps.step import Step
from jobledger.features.steps.waits.methods import Waits
from jobledger.features.streams import streams
from jobledger.registry import Registry, names_used_by
from jobledger.relay.execution import Execution
from jobledger.signatures import signature_of

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession
    from sqlalchemy.orm import Session

P = ParamSpec("P")
T = TypeVar("T")


def current_run() -> "Run":
    """The run of the handler that calls this."""
    if (handler := running.get()) is None:
        raise LedgerError(
            "current_run() works only in a handler that a relay runs; in a test, see "
            "jobledger.testing"
        )
    # Made at first use, since most handlers never ask. A stand-in is its own handle.
    state = vars(handler)
    run: Run = state.get("handle") or state.setdefault("handle", Run(cast(Execution, handler)))
    return run


def add_middleware(registry: Registry, function: Callable[["Run"], Any]) -> None:
    if not inspect.isgeneratorfunction(function):
        raise InvalidRequest(
            "a middleware is a plain generator, for async handlers too: `def name(run):` with one "
            "`yield`, and with neither `async` nor @contextmanager"
        )
    try:
        signature_of(function).bind(None)
    except TypeError:
        raise InvalidRequest("a middleware takes one argument, the run") from None

    def start(execution: Execution) -> Any:
        if execution.handle is None:
            execution.handle = Run(execution)
        return function(execution.handle)

    registry.note_setup("a middleware")
    registry.middleware.append(start)
    registry.middleware_names.append(getattr(function, "__name__", "with no name"))
    # Only such a one needs a greenlet before an async handler, which takes as long as a whole job.
    if names_used_by(function) & {"db", "submit", "submit_many", "publish"}:
        registry.middleware_writes = True


def derive_key(idempotency_key: str, name: str) -> str:
    digest = hashlib.sha256(f"{idempotency_key} {check_text('a name', name)}".encode()).digest()
    return str(uuid.UUID(bytes=digest[:16], version=4))


class RunJob(NamedTuple):
    """One of the jobs that a call of a handler serves."""

    id: int
    idempotency_key: str
    key: str | None = None
    attempt: int = 1

    def idempotency_key_for(self, name: str) -> str:
        """Such a key for one of several outside calls: each name gives another."""
        return derive_key(self.idempotency_key, name)


class Run(Waits):
    """What `current_run()` returns."""

    __slots__ = ("_jobs", "_open_steps")

    def __init__(self, execution: Execution) -> None:
        self._execution, self._job = execution, execution.only_claim
        self._jobs: tuple[RunJob, ...] | None = None
        self._steps = Checkpoints(execution)
        self._open_steps: list[Step] = []

    def __repr__(self) -> str:
        if self._execution.is_bulk:
            return f"Run({self._execution})"
        return f"Run(job_id={self.job_id}, generation={self.generation})"

    @property
    def id(self) -> RunId:
        return RunId(self._execution.context.incarnation, self._job("id").sequence)

    @property
    def job_id(self) -> int:
        return self._job("job_id").job_id

    @property
    def jobs(self) -> tuple[RunJob, ...]:
        """In a bulk task, the job of each row, in their order. In any other task, its one job."""
        if self._jobs is None:
            ledger_id = self._execution.context.store.database.ledger_id
            self._jobs = tuple(
                RunJob(claim.job_id, claim.idempotency_key(ledger_id), claim.key, claim.attempt)
                for claim in self._execution.served_claims()
            )
        return self._jobs

    @property
    def task(self) -> str:
        """The task's name. A delivery's is `deliver:` and the subscription's name."""
        return self._execution.spec.name

    @property
    def queue(self) -> str:
        return self._execution.claims[0].queue

    @property
    def args(self) -> dict[str, Any]:
        """A new copy of the job's arguments, by name and in their annotated types."""
        self._job("args")
        return self._execution.arguments()

    @property
    def key(self) -> str | None:
        return self._job("key").key

    @property
    def group(self) -> str | None:
        """The job's group, which the jobs and messages that it submits inherit."""
        return self._execution.claims[0].group

    @property
    def context(self) -> dict[str, Any]:
        """The job's context, as plain JSON values. Changing it changes nothing."""
        return from_json(self._execution.claims[0].context or "{}")  # type: ignore[no-any-return]

    @property
    def generation(self) -> int:
        return self._job("generation").generation

    @property
    def attempt(self) -> int:
        """One more than the failures so far. Crashes and Retry do not count."""
        return self._job("attempt").attempt

    @property
    def is_last_attempt(self) -> bool:
        """Whether the job fails if this run does."""
        return (
            self._job("is_last_attempt").attempt >= self._execution.spec.rules.policy.max_attempts
        )

    @property
    def idempotency_key(self) -> str:
        """The same on every try of this job, and on no other job's, in any database."""
        ledger_id = self._execution.context.store.database.ledger_id
        return self._job("idempotency_key").idempotency_key(ledger_id)

    def idempotency_key_for(self, name: str) -> str:
        """Such a key for one of several outside calls: each name gives another."""
        return derive_key(self.idempotency_key, name)

    @property
    def reason(self) -> Reason:
        wake = self._job("reason").wake
        return UserRequested() if wake is None else ScheduledWake(wake)

    @property
    def stopping(self) -> bool:
        """True once the run is asked to stop. What it then returns is not used."""
        return self._execution.sees_stop()

    @property
    def db(self) -> "Session":
        """A session that commits with the job's result, or not at all. For `def` handlers."""
        return self._execution.transaction(is_async=False).session

    @property
    def async_db(self) -> "AsyncSession":
        """The same, for `async def` handlers."""
        return self._execution.transaction(is_async=True).async_session

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the function once for this job: a later run gets its recorded result instead.

        Inside it, `db` is the step's own session, which commits with the checkpoint.
        """
        self._job("step")
        if self._execution.spec.is_async or inspect.iscoroutinefunction(function):
            raise Fail("step() blocks and cannot await; in an async def handler use astep()")
        self._open_steps.append(step := Step(self._execution, name, function, self._steps))
        try:
            return cast(T, step.call(args, kwargs))
        finally:
            self._open_steps.remove(step)

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def astep(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def astep(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._job("step")
        self._open_steps.append(step := Step(self._execution, name, function, self._steps))
        try:
            return await step.acall(args, kwargs)
        finally:
            self._open_steps.remove(step)

    def emit(self, chunk: Any) -> None:
        """Add a JSON value to the job's stream. It is visible at once, whatever the run's end."""
        self._job("emit")
        self._execution.record(streams.chunk_record(self._execution, self._open_steps, chunk))

    async def aemit(self, chunk: Any) -> None:
        self._job("emit")
        record = streams.chunk_record(self._execution, self._open_steps, chunk)
        await self._execution.arecord(record)

    def progress(self, done: int, total: int | None = None) -> None:
        """Say how far the job has come."""
        self._job("progress")
        self._execution.record(streams.progress_record(self._execution, done, total))

    async def aprogress(self, done: int, total: int | None = None) -> None:
        self._job("progress")
        await self._execution.arecord(streams.progress_record(self._execution, done, total))
