"""The relay's record of one call of a handler. The handler itself sees only a `Run`."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from jobledger.core.outcomes import StopCause
from jobledger.db.operation import Operation
from jobledger.engine.claim.claims import Claim
from jobledger.engine.record.records import NotWritten, Record, write_records
from jobledger.engine.settle.writing import Change, LaneHead, RunRef
from jobledger.engine.store import Store
from jobledger.engine.submit.accept import accept_encoded
from jobledger.errors import Fail, InvalidRequest, LedgerError, RunReplaced, Suspended
from jobledger.logging import fields_of
from jobledger.registry import TaskSpec
from jobledger.relay.blocking import CanBlock
from jobledger.relay.run_context import RunContext
from jobledger.tracing import RunSpan
from jobledger.values import UnknownField

if TYPE_CHECKING:
    from jobledger.db.runs.transaction import SessionTransaction

MIN_CANCEL_GAP = 1.0


class Scope:
    """An execution or one of its steps. Each commits by itself, in at most one transaction."""

    # The scopes that it is inside.
    outer: tuple["Scope", ...] = ()
    # For a step: its name, and the label of its chunks once it has emitted one.
    name: str | None = None
    origin: str | None = None
    opened: "SessionTransaction | None" = None
    closed = False
    # How each claim's run ended, for an execution.
    ends: Sequence[Change] = ()
    # The jobs that it submitted before it had a transaction, until they are stored or dropped.
    follow_ups: list[str] | None = None
    follow_up_characters = 0

    @property
    def is_ending(self) -> bool:
        return self.closed or bool(self.ends)


inner_scope: ContextVar[Scope | None] = ContextVar("jobledger_scope", default=None)


class Execution(Scope, CanBlock):
    """One call of a handler, for one claimed job or, in a bulk task, for several."""

    # Most executions never set these, so they are not set in `__init__`.
    started = False
    stop: StopCause | None = None
    saw_stop = False
    # A wait has ended the run, whatever the handler does next.
    is_suspended = False
    open_wait: Record | None = None
    # The step or wait that it began last.
    latest_step: str | None = None
    # Whether this is the copy in a process that the handler forked.
    in_fork = False
    # Interrupts the handler. None when it cannot be interrupted, and while it commits.
    interrupt: Callable[[], object] | None = None
    # The loop on which `interrupt` must be called, if any.
    loop: asyncio.AbstractEventLoop | None = None
    _interrupted = False
    _shields = 0
    # Its `Run`, once someone has asked for that.
    handle: Any = None
    # Called once the outcome is fixed, if some middleware has yet to finish.
    on_ended: Callable[["Execution"], None] | None = None
    span: RunSpan | None = None
    # True while middleware runs in a greenlet, where `run.db` works for an async handler too.
    is_bridged = False
    # For a task with a timeout: a function that gives the handler's stack, and its answer at the
    # timeout.
    locate: Callable[[], str] | None = None
    location = ""
    # Whether its own transaction has settled its jobs, and the lanes where that made jobs ready.
    committed = False
    lanes: Sequence[LaneHead] = ()
    # The rest is for calls that can serve several jobs.
    is_bulk = False
    # The call failed, and any of its jobs may be the cause. None of them loses an attempt yet.
    must_split = False
    # How many times its jobs have been split into smaller calls.
    splits = 0
    # Until this time it may wait for a worker without being handed back to the outbox.
    kept_until = 0.0
    # The jobs that failed while the call did not, each as an execution of its own with its error.
    failed_alone: Sequence[tuple["Execution", BaseException]] = ()

    def __init__(self, context: RunContext, spec: TaskSpec, claims: Sequence[Claim]) -> None:
        self.context = context
        self.spec = spec
        self.claims = claims

    def __str__(self) -> str:
        return f"job {', '.join(str(claim.job_id) for claim in self.claims)} ({self.spec.name})"

    def log_fields(self) -> dict[str, Any]:
        claim = self.claims[0]
        return fields_of(claim.job_id, self.spec.name, claim.attempt, claim.context)

    def arguments(self) -> dict[str, Any]:
        try:
            return self.spec.decode(self.claims[0].args)  # type: ignore[no-any-return]
        except UnknownField:
            raise  # In a rolling deploy, a newer relay can take the next attempt.
        except InvalidRequest as error:
            raise Fail(error) from None

    def record_results(self, value: Any) -> None:
        """If `is_bulk`: set the ends from what the handler returned."""
        raise NotImplementedError

    def served_claims(self) -> Sequence[Claim]:
        """The claims whose arguments the handler is given."""
        return self.claims

    def only_claim(self, member: str) -> Claim:
        """The claim behind a member of `Run` that is about one job. A bulk call raises instead."""
        return self.claims[0]

    def run_ref(self, claim: Claim) -> RunRef:
        return RunRef(claim.job_id, self.context.incarnation, claim.sequence)

    def end_all(self, change: Change) -> None:
        self.ends = [change] * len(self.claims)

    @property
    def has_key(self) -> bool:
        return self.claims[0].key is not None

    @property
    def is_exclusive(self) -> bool:
        """Whether it has a key or a limit, so that no other run may replace it until it ends."""
        return self.is_limited or self.has_key

    @property
    def is_limited(self) -> bool:
        """Whether it counts against a limit of its task or its group."""
        return self.spec.rules.limited or bool(self.claims[0].group_limited)

    def passed_on(self, store: Store) -> dict[str, Any]:
        claim = self.claims[0]
        options: dict[str, Any] = {"parent_id": claim.job_id} if self.belongs_to(store) else {}
        if claim.suppress_reports:
            options["suppress_reports"] = True
        if claim.context is not None:
            options["context"] = from_json(claim.context)
        if claim.group is not None:
            options["group"] = claim.group
        return options

    @property
    def store(self) -> Store:
        return self.context.store

    def belongs_to(self, store: Store) -> bool:
        return self.context.store is store

    def loop_from_thread(self) -> asyncio.AbstractEventLoop | None:
        """An async handler's loop, if the caller is on another thread and so may wait for it."""
        if not self.spec.is_async or self.closed:
            return None
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self.loop:
                return None
        return self.loop

    @property
    def write_lock(self) -> "threading.RLock":
        """Threads that have a copy of the handler's context take turns on its session."""
        lock: threading.RLock = vars(self).setdefault("_write_lock", threading.RLock())
        return lock

    def replaced_error(self) -> RunReplaced:
        return RunReplaced(
            f"this run no longer owns job {self.claims[0].job_id}; its writes are refused"
        )

    def over_error(self) -> LedgerError:
        return LedgerError(
            "the run or step is over, so nothing more can commit with it; a submit with "
            "tx=None commits by itself"
        )

    def check_not_suspended(self) -> None:
        if self.is_suspended:
            raise Suspended("the run has ended at a wait, and can commit nothing more")

    def new_record(self, function: str, values: Sequence[str], is_repeatable: bool) -> Record:
        self.check_not_suspended()
        claim, incarnation = self.claims[0], self.context.incarnation
        return Record(function, is_repeatable, incarnation, claim.job_id, claim.sequence, values)

    def record(self, record: Record) -> Any:
        """Write the record if the run still owns its job. Returns its answer once committed."""
        return self._checked(self.context.recorder.write(record, self.sees_stop))

    async def arecord(self, record: Record) -> Any:
        return self._checked(await self.context.recorder.awrite(record, self.sees_stop))

    def fence(self, record: Record) -> Operation[None]:
        """Write the record as a transaction's last statement. Raises if the run lost its job."""
        self._checked((yield from write_records([record], wait_for_locks=True))[0])

    def _checked(self, answer: Any) -> Any:
        if answer is NotWritten.REPLACED:
            raise self.replaced_error()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def sees_stop(self) -> bool:
        self.saw_stop = self.stop is not None
        return self.saw_stop

    def ask_to_stop(self, cause: StopCause) -> None:
        """From any thread."""
        is_first = self.stop is None
        if cause is StopCause.TIMEOUT and self.locate:
            self.location = self.locate()
        if self.stop in (None, StopCause.SHUTDOWN) or cause is StopCause.CANCEL:
            self.stop = cause
        if self.loop is None:
            self._interrupt()
        elif is_first and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self._interrupt)

    def _interrupt(self) -> None:
        if self.interrupt and not self._shields and not self._interrupted:
            self._interrupted = self.saw_stop = True
            self.interrupt()
            if self.loop:
                grace = max(self.spec.rules.stop_grace, MIN_CANCEL_GAP)
                self.loop.call_later(grace, _cancel_again, weakref.ref(self))

    def shielded(self) -> "Shield":
        return Shield(self)

    def transaction(self, is_async: bool) -> "SessionTransaction":
        """The transaction of the current step, or else of the run. It is opened at first use."""
        scope = inner_scope.get() or self
        if scope.closed or self.context.is_forked:
            raise self.over_error()
        if is_async != self.spec.is_async and not self.is_bridged:
            fix = "an async def handler must not block: use run.async_db, asubmit() and apublish()"
            if is_async:
                fix = "a def handler uses run.db, submit() and publish(), not their async twins"
            elif self.context.middleware:
                fix += ". A middleware can write if `run.db` appears in the generator's own body"
            raise Fail(fix)
        if scope.opened is None:
            scope.opened = self.context.transactions.open_transaction(
                self.spec.is_async,
                [outer.opened for outer in scope.outer],
                is_current=lambda: (inner_scope.get() or self) is scope and not scope.closed,
                gave_up=self.sees_stop,
            )
            if scope.follow_ups:
                options = f"[{','.join(scope.follow_ups)}]"
                scope.opened.begin_with(accept_encoded(self.context.store, options, None, True))
        return scope.opened


def _cancel_again(reference: "weakref.ref[Execution]") -> None:
    """A library can swallow a cancellation, as `asyncio.wait_for` does on Python 3.11."""
    if execution := reference():
        execution._interrupted = False
        execution._interrupt()


def new_execution(context: RunContext, spec: TaskSpec, claims: Sequence[Claim]) -> Execution:
    kind = spec.bulk.execution if spec.bulk else Execution
    return kind(context, spec, claims)


class Shield:
    """Puts off an execution's interruption until the `with` block is over."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution

    def __enter__(self) -> None:
        self._execution._shields += 1

    def __exit__(self, *_: object) -> None:
        execution = self._execution
        execution._shields -= 1
        if execution.stop is not None:
            asyncio.get_running_loop().call_soon(execution._interrupt)
