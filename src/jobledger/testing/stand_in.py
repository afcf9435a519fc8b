"""A run for a handler that a test calls as a plain function."""

import asyncio
import inspect
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, Token
from copy import copy
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

from jobledger.core.owner import Reason, RunId, UserRequested
from jobledger.core.waits import RunFacts, refusal_of
from jobledger.engine.store import running
from jobledger.engine.submit.requests import Request, check_request
from jobledger.errors import Fail, InvalidRequest, LedgerError, Suspended, WaitTimeout
from jobledger.run import RunJob, derive_key
from jobledger.values import Limits, cached_codec

_inner_step: ContextVar[str | None] = ContextVar("jobledger_stand_in_step", default=None)


def _raised_if_error(answer: Any) -> Any:
    if isinstance(answer, BaseException):
        raise answer
    return answer


@dataclass(kw_only=True, eq=False)
class StandInRun:
    """Acts as `current_run()` in its `with` block, so a test can call a handler with no database.

        with StandInRun(attempt=3) as run:
            remind(7)
        assert run.emitted == ["sent"]

    Fields named like those of `Run` are what the handler sees. Its methods mirror those of `Run`,
    but no child runs and no time passes. You can also give:

    - `session`: the handler's `db` or `async_db`, which also takes its submits.
    - `steps`: results by name, for steps, `call` and `gather`. A step that is in it is not called,
      and other steps are added. If a wait's result is an exception, it is raised.
    - `signals`: for each signal, a list of the values that `receive` takes.
    - `jobs`: for a bulk task, a `RunJob` for each row.

    It records what the handler did in `emitted`, `progressed`, `slept` and `children`.
    """

    session: Any = None
    job_id: int = 1
    task: str = "task"
    args: dict[str, Any] = field(default_factory=dict)
    queue: str = "default"
    key: str | None = None
    attempt: int = 1
    is_last_attempt: bool = False
    generation: int = 1
    reason: Reason = field(default_factory=UserRequested)
    stopping: bool = False
    context: dict[str, Any] = field(default_factory=dict)
    idempotency_key: str = field(default_factory=lambda: str(uuid.uuid4()))
    id: RunId = field(default_factory=lambda: RunId(str(uuid.uuid4()), 1))
    jobs: Sequence[RunJob] = ()
    steps: dict[str, Any] = field(default_factory=dict)
    signals: dict[str, list[Any]] = field(default_factory=dict)
    slept: dict[str, Any] = field(default_factory=dict)
    children: dict[str, list[Request[Any]]] = field(default_factory=dict)
    emitted: list[Any] = field(default_factory=list)
    progressed: list[tuple[int, int | None]] = field(default_factory=list)
    group: str | None = None
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock, init=False, repr=False)
    write_lock: "threading.RLock" = field(default_factory=threading.RLock, init=False, repr=False)
    _finished_steps: set[str] = field(default_factory=set, init=False, repr=False)
    # The outermost steps that have begun and have no result, and whether each has raised.
    _has_raised: dict[str, bool] = field(default_factory=dict, init=False, repr=False)
    _token: Token[Any] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # `receive` takes from the lists, which a test may share with others.
        self.signals = {name: copy(values) for name, values in self.signals.items()}
        self.jobs = self.jobs or (
            RunJob(self.job_id, self.idempotency_key, self.key, self.attempt),
        )

    def __enter__(self) -> Self:
        self._finished_steps.clear()
        self._has_raised.clear()
        self.handle = self
        self._token = running.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        running.reset(self._token)

    @property
    def db(self) -> Any:
        """The `session` that the test gave. Raises LedgerError if there is none."""
        if self.session is None:
            raise LedgerError("the handler writes or submits; pass StandInRun(session=...)")
        return self.session

    async_db = db

    def idempotency_key_for(self, name: str) -> str:
        """Return a separate idempotency key for each name, as a real run does."""
        return derive_key(self.idempotency_key, name)

    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return `steps[name]`. If that is missing, call the function and store its result."""
        with self._in_step(name):
            if name not in self.steps:
                self.steps[name] = function(*args, **kwargs)
        return self.steps[name]

    async def astep(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """The async twin of `step`."""
        with self._in_step(name):
            if name not in self.steps:
                value = function(*args, **kwargs)
                self.steps[name] = await value if inspect.isawaitable(value) else value
        return self.steps[name]

    @contextmanager
    def _in_step(self, name: str) -> Iterator[None]:
        if name in self._finished_steps:
            raise Fail(f"step {name!r} comes twice in this run; give each call its own name")
        if _inner_step.get() is None:
            self._has_raised[name] = False
        token = _inner_step.set(name)
        try:
            yield
        except BaseException:
            if name in self._has_raised:
                self._has_raised[name] = True
            raise
        finally:
            _inner_step.reset(token)
        self._has_raised.pop(name, None)
        self._finished_steps.add(name)

    def _wait(self, name: str, answer: Callable[[], Any]) -> Any:
        """Refuses a wait where a relay would, except that it cannot detect an earlier write."""
        beside = next((each for each, raised in self._has_raised.items() if not raised), None)
        facts = RunFacts(_inner_step.get(), beside, next(iter(self._has_raised), None))
        if refusal := refusal_of(name, facts):
            raise Fail(refusal)
        return self.step(name, answer)

    def sleep(self, name: str, until: Any, /) -> None:
        """Record `until` in `slept[name]`, and return at once."""
        self._wait(name, lambda: None)
        self.slept[name] = until

    async def asleep(self, name: str, until: Any, /) -> None:
        """The async twin of `sleep`."""
        self.sleep(name, until)

    def receive(
        self, name: str, signal: str | None = None, *, timeout: Any = None, returns: Any = Any
    ) -> Any:
        """Return the signal's next value from `signals`.

        If none is left, raises WaitTimeout if there is a `timeout`, and otherwise Suspended.
        """
        signal = name if signal is None else signal

        def take() -> Any:
            values = self.signals.get(signal, [])
            if not isinstance(values, list):
                raise InvalidRequest(f"signals[{signal!r}] must be a list of the values sent")
            if values:
                return values.pop(0)
            if timeout is None:
                raise Suspended(f"the job waits at {name!r}; pass signals={{{signal!r}: [...]}}")
            return WaitTimeout(f"the signal {signal!r} did not come in time")

        value = _raised_if_error(self._wait(name, take))
        codec = cached_codec("the value of a signal", returns, Limits())
        return codec.decode(cached_codec("the value", Any, Limits()).encode(value))

    async def areceive(
        self, name: str, signal: str | None = None, *, timeout: Any = None, returns: Any = Any
    ) -> Any:
        """The async twin of `receive`."""
        return self.receive(name, signal, timeout=timeout, returns=returns)

    def call(self, name: str, request: Request[Any], /) -> Any:
        """Record the request in `children`, and return `steps[name]` or else raise Suspended."""
        return _raised_if_error(self._answer_for(name, [request]))

    async def acall(self, name: str, request: Request[Any], /) -> Any:
        """The async twin of `call`."""
        return self.call(name, request)

    def gather(
        self, name: str, requests: Iterable[Request[Any]], /, *, return_exceptions: bool = False
    ) -> list[Any]:
        """As `call`, for several children. `steps[name]` must be a list with a result for each."""
        ends, count = self._answer_for(name, requests), len(self.children[name])
        if not isinstance(ends, list) or len(ends) != count:
            raise InvalidRequest(
                f"steps[{name!r}] must list an answer for each of {count} children"
            )
        return list(ends if return_exceptions else map(_raised_if_error, ends))

    async def agather(
        self, name: str, requests: Iterable[Request[Any]], /, *, return_exceptions: bool = False
    ) -> list[Any]:
        """The async twin of `gather`."""
        return self.gather(name, requests, return_exceptions=return_exceptions)

    def _answer_for(self, name: str, requests: Iterable[Request[Any]]) -> Any:
        self.children[name] = list(map(check_request, requests))

        def lack_answer() -> list[Any]:
            if self.children[name]:
                raise Suspended(f"the job waits at {name!r}; pass steps={{{name!r}: ...}}")
            return []

        return self._wait(name, lack_answer)

    def emit(self, chunk: Any) -> None:
        """Append the chunk to `emitted`."""
        self.emitted.append(chunk)

    async def aemit(self, chunk: Any) -> None:
        """The async twin of `emit`."""
        self.emit(chunk)

    def progress(self, done: int, total: int | None = None) -> None:
        """Append `(done, total)` to `progressed`."""
        self.progressed.append((done, total))

    async def aprogress(self, done: int, total: int | None = None) -> None:
        """The async twin of `progress`."""
        self.progress(done, total)

    # The rest implements `RunningHandler`, which submits and log records use.

    def passed_on(self, store: object) -> dict[str, Any]:
        """For the ledger's own use: the options that submitted jobs inherit."""
        return {"context": self.context} | ({"group": self.group} if self.group else {})

    def log_fields(self) -> dict[str, Any]:
        """For the ledger's own use: what log records say about this run."""
        return {name: getattr(self, name) for name in ("job_id", "task", "attempt", "context")}

    def blocked(
        self, database: object, subject: int | str, timeout: Any
    ) -> AbstractContextManager[Any]:
        """For the ledger's own use: wraps a wait such as `job.result()`, and does nothing."""
        return nullcontext(timeout)

    def loop_from_thread(self) -> None:
        """For the ledger's own use: a stand-in has no event loop."""
        return None

    @property
    def store(self) -> None:
        """For the ledger's own use: a stand-in has no database."""
        return None

    def belongs_to(self, store: object) -> bool:
        """For the ledger's own use: submits to any ledger join this run."""
        return True

    def transaction(self, is_async: bool) -> Any:
        """For the ledger's own use: submits are made in the test's `session`."""
        return SimpleNamespace(session=self.db, async_session=self.db, turn=self._turn)
