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
    """Return the `Run` of the handler that calls this. Outside a handler, raises LedgerError.

    current_run().db.add(Receipt(order_id=42))
    """
    if (handler := running.get()) is None:
        raise LedgerError(
            "current_run() works only in a handler that a relay runs; in a test, see "
            "jobledger.testing"
        )
    # Made at first use, since most handlers never ask. A `StandInRun` sets itself as the handle.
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
    # To use the transaction before an async handler, middleware must run in a greenlet. That takes
    # as long as a whole job, so it is done only if the code names one of these. If it reaches the
    # transaction in another way, `Execution.transaction` fails the run and names the fix.
    if names_used_by(function) & {"db", "submit", "submit_many", "publish"}:
        registry.middleware_writes = True


def derive_key(idempotency_key: str, name: str) -> str:
    digest = hashlib.sha256(f"{idempotency_key} {check_text('a name', name)}".encode()).digest()
    return str(uuid.UUID(bytes=digest[:16], version=4))


class RunJob(NamedTuple):
    """One job in `run.jobs`. Its fields mean what those of a `Run` do, and `id` is the job's ID."""

    id: int
    idempotency_key: str
    key: str | None = None
    attempt: int = 1

    def idempotency_key_for(self, name: str) -> str:
        """Return a separate idempotency key for each name, for several outside calls."""
        return derive_key(self.idempotency_key, name)


class Run(Waits):
    """One try at a job, as its handler sees it. `current_run()` returns it.

    A call of a bulk task serves many jobs. There, the members that are about a single job raise
    Fail; use `jobs` instead.
    """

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
        """Identifies this run: its relay's `incarnation`, and its `sequence` in that relay."""
        return RunId(self._execution.context.incarnation, self._job("id").sequence)

    @property
    def job_id(self) -> int:
        """The job's ID, as `ledger.job` takes it."""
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
        """The name of the job's queue."""
        return self._execution.claims[0].queue

    @property
    def args(self) -> dict[str, Any]:
        """A new copy of the job's arguments, by name and in their annotated types."""
        self._job("args")
        return self._execution.arguments()

    @property
    def key(self) -> str | None:
        """The key that the job was submitted with, if any."""
        return self._job("key").key

    @property
    def group(self) -> str | None:
        """The job's group, which the jobs and messages that it submits inherit."""
        return self._execution.claims[0].group

    @property
    def context(self) -> dict[str, Any]:
        """A copy of the job's context, as plain JSON values. Jobs that it submits inherit them."""
        return from_json(self._execution.claims[0].context or "{}")  # type: ignore[no-any-return]

    @property
    def generation(self) -> int:
        """This run's number among all of the job's runs, from 1. Unlike `attempt`, each counts."""
        return self._job("generation").generation

    @property
    def attempt(self) -> int:
        """One more than the job's failed attempts so far. Crashes and waits are not failures."""
        return self._job("attempt").attempt

    @property
    def is_last_attempt(self) -> bool:
        """Whether `attempt` has reached `max_attempts`, so that an error now fails the job."""
        return (
            self._job("is_last_attempt").attempt >= self._execution.spec.rules.policy.max_attempts
        )

    @property
    def idempotency_key(self) -> str:
        """A UUID, as text, that is the same on every run of this job and unique to the job.

        Pass it to an outside service, such as a payment API, so that a retry does not repeat the
        work.
        """
        ledger_id = self._execution.context.store.database.ledger_id
        return self._job("idempotency_key").idempotency_key(ledger_id)

    def idempotency_key_for(self, name: str) -> str:
        """Return a separate idempotency key for each name, for several outside calls."""
        return derive_key(self.idempotency_key, name)

    @property
    def reason(self) -> Reason:
        """Why it runs: `ScheduledWake(tag)` for a timer or schedule, else `UserRequested()`."""
        wake = self._job("reason").wake
        return UserRequested() if wake is None else ScheduledWake(wake)

    @property
    def stopping(self) -> bool:
        """True once a cancel, a timeout or a shutdown has asked the run to stop.

        A thread cannot be interrupted, so a `def` handler should check this in long loops, and
        return. Its result is then dropped, and its writes on `db` are rolled back.
        """
        return self._execution.sees_stop()

    @property
    def db(self) -> "Session":
        """A SQLAlchemy session whose writes commit with the job's result, or not at all.

        So they are made exactly once, however often the job runs. Do not commit it yourself. An
        `async def` handler uses `async_db`.
        """
        return self._execution.transaction(is_async=False).session

    @property
    def async_db(self) -> "AsyncSession":
        """The AsyncSession of an `async def` handler. Like `db`, it commits with the result."""
        return self._execution.transaction(is_async=True).async_session

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function(*args, **kwargs)`, record its result under `name`, and return the result.

            receipt = run.step("charge", charge_card, order_id)

        A later run of the job gets the recorded result, and does not call the function again. If
        the function raises, or the relay dies before the record is written, it is called again.

        Each step of a job needs its own name. The result is stored as JSON, converted by the
        function's return annotation. Inside the function, `db` is the step's own session, which
        commits with the record. An `async def` handler uses `astep`.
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
        """Call a function, plain or async, and record its result. The async twin of `step`."""
        self._job("step")
        self._open_steps.append(step := Step(self._execution, name, function, self._steps))
        try:
            return await step.acall(args, kwargs)
        finally:
            self._open_steps.remove(step)

    def emit(self, chunk: Any) -> None:
        """Add a JSON value to the job's output, which `job.stream()` reads.

        Readers see it at once, and it stays even if the run then fails.
        """
        self._job("emit")
        self._execution.record(streams.chunk_record(self._execution, self._open_steps, chunk))

    async def aemit(self, chunk: Any) -> None:
        """Add a JSON value to the job's output. The async twin of `emit`."""
        self._job("emit")
        record = streams.chunk_record(self._execution, self._open_steps, chunk)
        await self._execution.arecord(record)

    def progress(self, done: int, total: int | None = None) -> None:
        """Record that `done` of `total` items are finished, for snapshots and the dashboard."""
        self._job("progress")
        self._execution.record(streams.progress_record(self._execution, done, total))

    async def aprogress(self, done: int, total: int | None = None) -> None:
        """Record how many items are finished. The async twin of `progress`."""
        self._job("progress")
        await self._execution.arecord(streams.progress_record(self._execution, done, total))
