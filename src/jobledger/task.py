"""Tasks, and references to tasks that live elsewhere."""

import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, Unpack, overload

from jobledger.engine.results.results import find_by_event
from jobledger.engine.store import UNSET, Store
from jobledger.engine.submit.requests import Request, SubmitOptions, encode_options, with_options
from jobledger.errors import InvalidRequest
from jobledger.features.batches.identity import mark_defaults
from jobledger.job import Job, asubmit, submit
from jobledger.registry import TaskSpec
from jobledger.signatures import Signature

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
Row = TypeVar("Row")
Returned = TypeVar("Returned", covariant=True)
T = TypeVar("T")
Results: TypeAlias = Sequence[T | BaseException]


class AnyLedger(Protocol):
    _own_store: Store


class TaskRef(Generic[P, R]):
    """Submits jobs of one task. `task.using(...)` and `ledger.ref(name)` each return one."""

    # Whether `using(ledger=...)` chose the database. That choice also applies inside a handler.
    _has_ledger = False

    def __init__(
        self, store: Store, options: dict[str, Any], signature: Signature | None, tx: Any = UNSET
    ) -> None:
        self._own_store, self._options, self._signature, self._tx = store, options, signature, tx
        self._encoded = encode_options(options)

    @property
    def _store(self) -> Store:
        return self._own_store.here(self._has_ledger)

    @property
    def name(self) -> str:
        """The task's name, which its jobs store."""
        return str(self._options["task"])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def using(
        self, *, tx: Any = UNSET, ledger: AnyLedger = UNSET, **options: Unpack[SubmitOptions]
    ) -> "TaskRef[P, R]":
        """Return a copy that submits with these options. The original is not changed.

            charge.using(tx=db, key="account:7", event_id="order:42").submit(42)

        - `tx`: your open SQLAlchemy session or connection, or psycopg connection. The job exists
          only if that commits. `tx=None` commits the job at once, even in a handler.
        - `event_id`: makes the submit safe to repeat. A repeat returns the first job.
        - `key`: jobs with the same key run one at a time, in order.
        - `on_busy`: what to do if the key has a job already: "queue" behind it (the default),
          "reject" this one, "replace" the earlier ones, or "coalesce" with those not yet started.
        - `delay`, `run_at`: the earliest start, as a duration or a datetime with a time zone.
        - `wake`: tags the job as a timer, which cancels the key's earlier timer with that tag.
          `max_delay` limits how long setting it again can put it off.
        - `queue`, `priority`, `expires`: replace the task's own.
        - `context`: a small dict that the handler reads as `run.context`.
        - `group`: whom the job is for, such as a tenant. Groups take turns at the workers.
        - `depends_on`: jobs, or their IDs, that must be done before this one starts.
        - `ledger`: the database to submit to, as made by `Ledger.on`.

        Durations are seconds or a timedelta. Raises InvalidRequest for a bad option.
        """
        store = self._own_store if ledger is UNSET else self._store_of(ledger)
        merged = with_options(self._options, options) if options else self._options
        ref: TaskRef[P, R] = TaskRef(
            store, merged, self._signature, self._tx if tx is UNSET else tx
        )
        ref._has_ledger = self._has_ledger or ledger is not UNSET
        return ref

    def _store_of(self, ledger: AnyLedger) -> Store:
        store: Store | None = getattr(ledger, "_own_store", None)
        if store is None or store.origin is not self._own_store.origin:
            raise InvalidRequest(
                f"ledger must be the one that declares {self.name}, or be made from it by "
                f"ledger.on(url); this is {'another' if store else 'a'} {type(ledger).__name__}"
            )
        return store

    def request(self, /, *args: P.args, **kwargs: P.kwargs) -> Request[R]:
        """Check the arguments and return a `Request`, without submitting it.

        Pass it to `ledger.submit_many`, a batch, a schedule, `run.call` or `run.gather`. Raises
        InvalidRequest if the arguments do not fit the function.
        """
        if self._tx is not UNSET:
            raise InvalidRequest(
                "a request carries no tx; pass it to submit_many(requests, tx=...)"
            )
        if self._has_ledger:
            raise InvalidRequest(
                "a request carries no ledger; pass it to that ledger's submit_many, batch or "
                "schedule"
            )
        request: Request[R]
        if (signature := self._signature) is None:
            request = Request(self._encoded, self._encode(args, kwargs))
            return mark_defaults(request, kwargs) if "{" in request.arguments[1:] else request
        request = Request(self._encoded, signature.encode(args, kwargs))
        if signature.arguments.has_defaults:
            return mark_defaults(request, signature.as_given(args, kwargs, request.arguments))
        return request

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Submit a job that calls the task with these arguments, and return its `Job`.

            job = charge.using(tx=db).submit(order_id=42)

        The job commits with the `tx` given to `using`. With no `tx`, it commits with the result of
        the handler that submits it or, outside a handler, at once.

        These errors store nothing, and leave the transaction usable:

        - InvalidRequest: the arguments do not fit the function, or cannot be stored as JSON.
        - EventConflict: the event ID was used with other arguments or another key.
        - Busy: the key has a job already, under `on_busy="reject"`.
        - QueueFull: the queue is at its `max_pending`.

        After DatabaseUnavailable the job may or may not exist. An event ID makes it safe to repeat.
        """
        request: Request[R] = Request(self._encoded, self._encode(args, kwargs))
        return submit(self._store, [request], self._tx)[0]

    async def asubmit(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Submit a job and return its `Job`. The async twin of `submit`, for an async `tx`."""
        request: Request[R] = Request(self._encoded, self._encode(args, kwargs))
        return (await asubmit(self._store, [request], self._tx))[0]

    def find(self, *, event_id: str) -> Job[R]:
        """Return this task's job that was submitted with the event ID, or raise JobNotFound."""
        tx = None if self._tx is UNSET else self._tx
        return Job(self._store, *self._store.database.run(find_by_event(self.name, event_id), tx))

    async def afind(self, *, event_id: str) -> Job[R]:
        """Return the job that was submitted with the event ID. The async twin of `find`."""
        tx, finding = None if self._tx is UNSET else self._tx, find_by_event(self.name, event_id)
        return Job(self._store, *await self._store.database.arun(finding, tx))

    def _encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        signature = self._signature
        if signature is not None:
            return signature.encode(args, kwargs)
        if args:
            raise InvalidRequest(
                f"pass the arguments of {self.name} by name: only its name is known"
            )
        return self._store.registry.any_json.encode(kwargs, ordered=True)


class Task(TaskRef[P, R], Generic[P, R, Returned]):
    """A function that relays can run, as declared by `@ledger.task`.

    `task.submit(...)` makes a job. `task(...)` calls the plain function here, and makes none.
    """

    def __init__(self, store: Store, spec: TaskSpec) -> None:
        super().__init__(store, {"task": spec.name, **spec.rules.submit_options}, spec.signature)
        self._spec = spec
        self._function: Callable[P, Returned] = spec.signature.function
        functools.update_wrapper(self, self._function, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Returned:
        return self._function(*args, **kwargs)


class BulkTask(TaskRef[[Row], R], Generic[Row, R, Returned]):
    """A function that handles many jobs in one call, as declared by `@ledger.bulk_task`.

    `task.submit(row)` makes one job. `task(rows)` calls the plain function here, and makes none.
    """

    def __init__(self, store: Store, spec: TaskSpec) -> None:
        super().__init__(store, {"task": spec.name, **spec.rules.submit_options}, spec.signature)
        self._spec = spec
        self._function: Callable[[list[Row]], Returned] = spec.signature.function
        functools.update_wrapper(self, self._function, updated=())

    def __call__(self, rows: list[Row], /) -> Returned:
        return self._function(rows)


class BulkTaskDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[list[Row]], Coroutine[Any, Any, None]], /
    ) -> BulkTask[Row, None, Coroutine[Any, Any, None]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Row]], Coroutine[Any, Any, Results[T]]], /
    ) -> BulkTask[Row, T, Coroutine[Any, Any, Results[T]]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Row]], Coroutine[Any, Any, Results[T] | None]], /
    ) -> BulkTask[Row, T | None, Coroutine[Any, Any, Results[T] | None]]: ...
    @overload
    def __call__(self, function: Callable[[list[Row]], None], /) -> BulkTask[Row, None, None]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Row]], Results[T]], /
    ) -> BulkTask[Row, T, Results[T]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Row]], Results[T] | None], /
    ) -> BulkTask[Row, T | None, Results[T] | None]: ...
