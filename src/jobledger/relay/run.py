"""One try at a job, as its handler sees it."""

import asyncio
import enum
import hashlib
import inspect
import threading
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from jobledger.checks import check_text
from jobledger.core.owner import Reason, RunId, ScheduledWake, UserRequested
from jobledger.core.step import Ended
from jobledger.errors import Fail, LedgerError, RunReplaced
from jobledger.relay.catalog import Catalog
from jobledger.spec import TaskSpec
from jobledger.store import streaming
from jobledger.store.claiming import Claim, claimed_situation
from jobledger.store.deciding import Opened, Situation
from jobledger.store.query import Operation, call
from jobledger.values import Codec, result_codec

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession
    from sqlalchemy.orm import Session

    from jobledger.store.run_engines import RunEngines
    from jobledger.store.run_transaction import RunTransaction

P = ParamSpec("P")
T = TypeVar("T")

running: ContextVar["Run | None"] = ContextVar("jobledger_run", default=None)
# The step that this code is inside, which has a transaction of its own.
_step: ContextVar["Scope | None"] = ContextVar("jobledger_step", default=None)


def current_run() -> "Run":
    """The run that this handler is."""
    run = running.get()
    if run is None:
        raise LedgerError(
            "current_run() works only in a handler that a relay runs; in a test, see "
            "jobledger.testing"
        )
    return run


class Stop(enum.StrEnum):
    """Why a run is asked to stop."""

    CANCEL = enum.auto()
    TIMEOUT = enum.auto()
    LEAVING = enum.auto()  # its relay is shutting down, is replaced, or cannot renew its lease


class Station:
    """What the runs of one incarnation share."""

    def __init__(self, catalog: Catalog, incarnation: str, db_connections: int) -> None:
        self.catalog, self.incarnation, self.db_connections = catalog, incarnation, db_connections
        self._making = threading.Lock()
        self.made_engines: RunEngines | None = None

    @property
    def engines(self) -> "RunEngines":
        # Late, so that a relay whose handlers never use run.db never imports SQLAlchemy.
        with self._making:
            if self.made_engines is None:
                from jobledger.store.run_engines import RunEngines

                database = self.catalog.database
                self.made_engines = RunEngines(database, self.incarnation, self.db_connections)
            return self.made_engines

    async def close(self) -> None:
        if self.made_engines:
            await self.made_engines.close()


class Scope:
    """A run, or a step of one: it opens at most one transaction."""

    depth = 0
    opened: "RunTransaction | None" = None
    closed = False


class Run(Scope):
    # Most runs never set these.
    stop: Stop | None = None
    noticed_stop = False
    started = False
    # Interrupts the handler. None when it cannot be, and while it commits.
    interrupt: Callable[[], object] | None = None
    _interrupted = False
    _shields = 0
    # How it ended, and its result or error. No `ended` means that it has settled its job itself.
    ended: Ended | None = None
    note = ""
    lanes: tuple[Opened, ...] = ()

    def __init__(self, station: Station, spec: TaskSpec, claim: Claim) -> None:
        self.station = station
        self.spec = spec
        self.claim = claim

    def __repr__(self) -> str:
        return f"Run(job_id={self.job_id}, generation={self.generation})"

    @property
    def id(self) -> RunId:
        return RunId(self.station.incarnation, self.claim.sequence)

    @property
    def job_id(self) -> int:
        return self.claim.job_id

    @property
    def key(self) -> str | None:
        return self.claim.key

    @property
    def generation(self) -> int:
        return self.claim.generation

    @property
    def attempt(self) -> int:
        """One more than the failures so far. Crashes and Retry do not count."""
        return self.situation.job.setbacks.failures + 1

    @property
    def idempotency_key(self) -> str:
        """The same on every try of this job, and on no other job's, in any database."""
        claim = self.claim
        source = f"{self.station.catalog.database.ledger_id} {claim.job_id} {claim.accepted:.4f}"
        return str(uuid.UUID(bytes=hashlib.sha256(source.encode()).digest()[:16], version=4))

    @property
    def reason(self) -> Reason:
        return UserRequested() if self.claim.wake is None else ScheduledWake(self.claim.wake)

    @property
    def stopping(self) -> bool:
        """True once the run is asked to stop. What it then returns is not used."""
        if self.stop is None:
            return False
        self.noticed_stop = True
        return True

    @property
    def db(self) -> "Session":
        """A session that commits with the job's result, or not at all. For `def` handlers."""
        return self.transaction(is_async=False).session

    @property
    def async_db(self) -> "AsyncSession":
        """The same, for `async def` handlers."""
        return self.transaction(is_async=True).async_session

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the function once for this job: a later run gets its recorded result instead.

        Inside it, `db` is the step's own session, which commits with the checkpoint.
        """
        if self.spec.is_async or inspect.iscoroutinefunction(function):
            raise Fail("step() blocks and cannot await; in an async def handler use astep()")
        codec = self._begin_step(name, function)
        recorded = self.station.catalog.database.run(self._read_checkpoint(name))
        if recorded is None:
            with self._step_scope() as scope:
                try:
                    recorded = codec.encode(function(*args, **kwargs))
                    self.transaction(False).commit(self._record_checkpoint(name, recorded))
                finally:
                    if scope.opened:
                        scope.opened.close()
        result: T = codec.decode(recorded)
        return result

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
        codec = self._begin_step(name, function)
        recorded = await self.station.catalog.database.arun(self._read_checkpoint(name))
        if recorded is None:
            with self._step_scope() as scope:
                try:
                    value = function(*args, **kwargs)
                    recorded = codec.encode(await value if inspect.isawaitable(value) else value)
                    with self.shielded():
                        await self.transaction(True).acommit(
                            self._record_checkpoint(name, recorded)
                        )
                finally:
                    if scope.opened:
                        with self.shielded():
                            await scope.opened.aclose()
        return codec.decode(recorded)

    def emit(self, chunk: Any) -> None:
        """Add a JSON value to the job's stream. It is visible at once, whatever the run's end."""
        self.station.catalog.database.run(self._append("chunk", chunk))

    async def aemit(self, chunk: Any) -> None:
        await self.station.catalog.database.arun(self._append("chunk", chunk))

    def progress(self, done: int, total: int | None = None) -> None:
        """Say how far the job has come."""
        self.station.catalog.database.run(self._append("progress", streaming.progress(done, total)))

    async def aprogress(self, done: int, total: int | None = None) -> None:
        progress = streaming.progress(done, total)
        await self.station.catalog.database.arun(self._append("progress", progress))

    def _append(self, kind: str, value: Any) -> Operation[None]:
        body = self.station.catalog.any_json.encode(value)
        if not (yield from streaming.append_chunks(*self.fence, kind, [body])):
            raise self.replaced()

    # The rest is for the relay.

    @property
    def situation(self) -> Situation:
        claim = self.claim
        return claimed_situation(
            self.spec.rules.policy,
            self.station.incarnation,
            claim.generation,
            claim.revision,
            tuple(claim.setbacks or ()),
        )

    @property
    def fence(self) -> tuple[int, str, int]:
        """The arguments of the SQL function `fence_run`."""
        return (self.claim.job_id, self.station.incarnation, self.claim.sequence)

    def replaced(self) -> RunReplaced:
        return RunReplaced(f"this run no longer owns job {self.job_id}; its writes are refused")

    def ask_to_stop(self, why: Stop) -> None:
        if self.stop is None or why is Stop.CANCEL:
            self.stop = why
        if self.interrupt and not self._shields and not self._interrupted:
            self._interrupted = self.noticed_stop = True
            self.interrupt()

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Put off an interruption until the block is over."""
        self._shields += 1
        try:
            yield
        finally:
            self._shields -= 1
            if self.stop is not None:
                asyncio.get_running_loop().call_soon(self.ask_to_stop, self.stop)

    def transaction(self, is_async: bool) -> "RunTransaction":
        scope = _step.get() or self
        if is_async != self.spec.is_async:
            raise Fail(
                "an async def handler must not block: use run.async_db, asubmit() and apublish()"
                if self.spec.is_async
                else "a def handler uses run.db, submit() and publish(), not their async twins"
            )
        if scope.closed:
            raise LedgerError("the run or step is over, so nothing more can commit with it")
        if scope.opened is None:
            scope.opened = self.station.engines.open_transaction(
                is_async,
                scope.depth,
                is_current=lambda: (_step.get() or self) is scope and not scope.closed,
                gave_up=lambda: self.stopping,
            )
        return scope.opened

    @property
    def _step_names(self) -> set[str]:
        names: set[str] = self.__dict__.setdefault("steps", set())
        return names

    def _begin_step(self, name: str, function: Callable[..., Any]) -> Codec:
        if check_text("a step's name", name) in self._step_names:
            raise Fail(f"step {name!r} comes twice in this run; give each call its own name")
        return result_codec(function, self.station.catalog.limits)

    @contextmanager
    def _step_scope(self) -> Iterator[Scope]:
        scope = Scope()
        scope.depth = (_step.get() or self).depth + 1
        token = _step.set(scope)
        try:
            yield scope
        finally:
            scope.closed = True
            _step.reset(token)

    def _read_checkpoint(self, name: str) -> Operation[str | None]:
        if self.generation == 1:
            return None
        recorded: str | None = (yield call("read_checkpoint", self.job_id, name))[0][0]
        if recorded is not None:
            self._step_names.add(name)
        return recorded

    def _record_checkpoint(self, name: str, result: str) -> Operation[None]:
        if not (yield call("record_checkpoint", *self.fence, name, result))[0][0]:
            raise self.replaced()
        self._step_names.add(name)
