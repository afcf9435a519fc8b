"""A run for a handler that a test calls as a plain function."""

import asyncio
import inspect
import threading
import uuid
from collections.abc import Callable, Sequence
from contextvars import Token
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

from jobledger.core.owner import Reason, RunId, UserRequested
from jobledger.engine.store import running
from jobledger.errors import Fail, LedgerError
from jobledger.run import RunJob, derive_key


@dataclass(kw_only=True, eq=False)
class StandInRun:
    """Inside its `with`, it is `current_run()`. It needs no ledger, and records what it is told.

    `session` is the handler's `db` or `async_db`, and takes its submits. A step whose name is in
    `steps` is not called. For a bulk task that reads `jobs`, give one for each row.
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
    emitted: list[Any] = field(default_factory=list)
    progressed: list[tuple[int, int | None]] = field(default_factory=list)
    group: str | None = None
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock, init=False, repr=False)
    write_lock: "threading.RLock" = field(default_factory=threading.RLock, init=False, repr=False)
    _finished_steps: set[str] = field(default_factory=set, init=False, repr=False)
    _token: Token[Any] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.jobs = self.jobs or (
            RunJob(self.job_id, self.idempotency_key, self.key, self.attempt),
        )

    def __enter__(self) -> Self:
        self._finished_steps.clear()
        self.handle = self
        self._token = running.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        running.reset(self._token)

    @property
    def db(self) -> Any:
        if self.session is None:
            raise LedgerError("the handler writes or submits; pass StandInRun(session=...)")
        return self.session

    async_db = db

    def idempotency_key_for(self, name: str) -> str:
        return derive_key(self.idempotency_key, name)

    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_new(name):
            self.steps[name] = function(*args, **kwargs)
        self._finished_steps.add(name)
        return self.steps[name]

    async def astep(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_new(name):
            value = function(*args, **kwargs)
            self.steps[name] = await value if inspect.isawaitable(value) else value
        self._finished_steps.add(name)
        return self.steps[name]

    def _is_new(self, name: str) -> bool:
        if name in self._finished_steps:
            raise Fail(f"step {name!r} comes twice in this run; give each call its own name")
        return name not in self.steps

    def emit(self, chunk: Any) -> None:
        self.emitted.append(chunk)

    async def aemit(self, chunk: Any) -> None:
        self.emit(chunk)

    def progress(self, done: int, total: int | None = None) -> None:
        self.progressed.append((done, total))

    async def aprogress(self, done: int, total: int | None = None) -> None:
        self.progress(done, total)

    # What a submit asks of the run that it joins.

    def passed_on(self, store: object) -> dict[str, Any]:
        return {"context": self.context} | ({"group": self.group} if self.group else {})

    def log_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("job_id", "task", "attempt", "context")}

    def loop_from_thread(self) -> None:
        return None

    @property
    def store(self) -> None:
        return None

    def belongs_to(self, store: object) -> bool:
        return True

    def transaction(self, is_async: bool) -> Any:
        return SimpleNamespace(session=self.db, async_session=self.db, turn=self._turn)
