"""The ledger: where an application declares its tasks and reaches its jobs."""

import copy
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, Self, TypeVar, Unpack, overload
from zoneinfo import ZoneInfo

from jobledger.admin import Admin, retention
from jobledger.checks import MAX_ID, Duration, check_count, check_name, check_seconds
from jobledger.db.address import Source
from jobledger.db.database import Database
from jobledger.db.own_threads import in_own_thread
from jobledger.delivery import Destination
from jobledger.engine.admit import admission
from jobledger.engine.groups import lines
from jobledger.engine.settle.lookups import RELEASE
from jobledger.engine.store import UNSET, Feature, Store
from jobledger.engine.submit.context import carry
from jobledger.engine.submit.requests import Request, collect
from jobledger.engine.wait import review
from jobledger.errors import InvalidRequest
from jobledger.features.batches import operations as batches
from jobledger.features.batches.batch import Batch
from jobledger.features.bulk.declaring import bulk_rules, bulk_spec, check_bulk
from jobledger.features.messages import routing
from jobledger.features.messages.subscriptions import message_request, subscription_spec
from jobledger.features.schedules import scheduler
from jobledger.features.schedules.schedule import add_schedule, check_timing
from jobledger.job import Job, asubmit, submit
from jobledger.options import TaskOptions, rules_from
from jobledger.queue import Queue
from jobledger.registry import ExternalSpec, Registry, check_task_name, task_spec
from jobledger.relay.lifespans import add_lifespan
from jobledger.run import Run, add_middleware
from jobledger.schedules import Schedules
from jobledger.task import BulkTask, BulkTaskDecorator, Results, Task, TaskRef
from jobledger.values import Limits

if TYPE_CHECKING:
    from sqlalchemy import URL

    from jobledger.relay.relay import Relay

    AnyContextManager = AbstractContextManager[Any] | AbstractAsyncContextManager[Any]

# Everything that gives relays background work. A feature's SQL needs no such entry.
FEATURES: list[Feature] = [
    part.background_work
    for part in (routing, admission, review, lines, batches, scheduler, retention)
]

P = ParamSpec("P")
R = TypeVar("R")
Row = TypeVar("Row")
L = TypeVar("L", bound=Callable[[], "Iterator[Any] | AsyncIterator[Any] | AnyContextManager"])
Middleware = TypeVar("Middleware", bound=Callable[[Run], Iterator[None]])


class TaskDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R, R]: ...


def _name_of(function: Any, name: str | None) -> str:
    if not callable(function):
        raise InvalidRequest(f"a task is a function; to name one, pass name={function!r}")
    return check_task_name(function.__name__ if name is None else name)


class Ledger:
    """Connects at first use: to `url` (a URL or a SQLAlchemy engine), or else to JOBLEDGER_URL.

    `run.db` behaves as that engine does, and is a session of the `sessionmaker`'s kind.
    """

    def __init__(
        self,
        url: "Source | None" = None,
        schema: str = "jobledger",
        require_tx: bool = False,
        *,
        sessionmaker: Any = None,
        max_value_bytes: int = Limits().size,
        max_value_depth: int = Limits().depth,
    ) -> None:
        limits = Limits(
            check_count("max_value_bytes", max_value_bytes, most=64 * 1024 * 1024),
            check_count("max_value_depth", max_value_depth, most=190),
        )
        factory = getattr(sessionmaker, "session_factory", sessionmaker)
        url = url or getattr(factory, "kw", {}).get("bind")
        database = Database(url, schema, RELEASE, sessionmaker)
        self._registry = Registry(limits)
        self._own_store = Store(self._registry, database, require_tx, FEATURES)

    @property
    def _store(self) -> Store:
        return self._own_store.here()

    @property
    def _database(self) -> Database:
        return self._store.database

    @property
    def schema(self) -> str:
        return self._database.schema

    @property
    def url(self) -> "URL":
        """Its database, for SQLAlchemy's `create_engine`. An embedded one is started."""
        return self._database.address.for_sqlalchemy()

    @property
    def admin(self) -> Admin:
        """Queries and repairs for operators. Provisional."""
        return Admin(self._store)

    def configure(self, url: Source) -> None:
        """Set the database, or change it."""
        self._own_store.configure(url)

    def on(self, url: Source, *, sessionmaker: Any = None) -> Self:
        """The same declarations on another database, with its own connections and handles.

        In a handler, the first ledger and its tasks mean the database of the running job.
        """
        if not url or not isinstance(url, Hashable):
            raise InvalidRequest("on takes the URL of a database, or its SQLAlchemy engine")
        other = copy.copy(self)
        other._own_store = self._own_store.on(url, sessionmaker)
        return other

    def migrate(self) -> None:
        """Create or upgrade the schema. Safe to repeat, and from several processes at once."""
        self._database.migrate()

    async def amigrate(self) -> None:
        await in_own_thread(self.migrate)

    def close(self) -> None:
        """Close idle connections, and those of `on`'s ledgers. Any use opens new ones."""
        for store in (self._own_store, *self._own_store.others.values()):
            store.database.close()

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, R, R]: ...
    @overload
    def task(
        self, /, *, name: str | None = None, **options: Unpack[TaskOptions]
    ) -> TaskDecorator: ...
    def task(
        self, function: Any = None, /, *, name: str | None = None, **options: Unpack[TaskOptions]
    ) -> Any:
        """Declare a function, `def` or `async def`, as a task."""
        rules = rules_from(options)

        def declare(function: Callable[..., Any]) -> Task[..., Any, Any]:
            spec = task_spec(_name_of(function, name), rules, function, self._registry.limits)
            self._registry.add(spec)
            return Task(self._own_store, spec)

        return declare if function is None else declare(function)

    @overload
    def bulk_task(
        self, function: Callable[[list[Row]], Coroutine[Any, Any, None]], /
    ) -> BulkTask[Row, None, Coroutine[Any, Any, None]]: ...
    @overload
    def bulk_task(
        self, function: Callable[[list[Row]], Coroutine[Any, Any, Results[R]]], /
    ) -> BulkTask[Row, R, Coroutine[Any, Any, Results[R]]]: ...
    @overload
    def bulk_task(
        self, function: Callable[[list[Row]], Coroutine[Any, Any, Results[R] | None]], /
    ) -> BulkTask[Row, R | None, Coroutine[Any, Any, Results[R] | None]]: ...
    @overload
    def bulk_task(self, function: Callable[[list[Row]], None], /) -> BulkTask[Row, None, None]: ...
    @overload
    def bulk_task(
        self, function: Callable[[list[Row]], Results[R]], /
    ) -> BulkTask[Row, R, Results[R]]: ...
    @overload
    def bulk_task(
        self, function: Callable[[list[Row]], Results[R] | None], /
    ) -> BulkTask[Row, R | None, Results[R] | None]: ...
    @overload
    def bulk_task(
        self,
        /,
        *,
        name: str | None = None,
        size: int = 500,
        linger: Duration = 0.05,
        **options: Unpack[TaskOptions],
    ) -> BulkTaskDecorator: ...
    def bulk_task(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        size: int = 500,
        linger: Duration = 0.05,
        **options: Unpack[TaskOptions],
    ) -> Any:
        """Declare a function of a list of rows as a task. One call serves up to `size` jobs, and
        waits up to `linger` for them."""
        rules, bounds = bulk_rules(options), check_bulk(size, linger)

        def declare(function: Callable[..., Any]) -> BulkTask[Any, Any, Any]:
            spec = bulk_spec(
                _name_of(function, name), rules, function, self._registry.limits, *bounds
            )
            self._registry.add(spec)
            return BulkTask(self._own_store, spec)

        return declare if function is None else declare(function)

    def middleware(self, function: Middleware, /) -> Middleware:
        """Enclose every run in this generator. Its `yield` raises whatever ended the run."""
        add_middleware(self._registry, function)
        return function

    def external_task(
        self, name: str, *, lease: Duration = 15, **options: Unpack[TaskOptions]
    ) -> TaskRef[..., Any]:
        """Declare a task that outside agents claim over HTTP, each under a lease of this length."""
        if options.get("isolation"):
            raise InvalidRequest("an external task runs in its agent; leave out isolation")
        if options.get("retry_on") is not None:
            raise InvalidRequest("an agent says itself which errors are fatal; leave out retry_on")
        seconds = check_seconds("lease", lease, positive=True)
        self._registry.add(ExternalSpec(check_task_name(name), rules_from(options), seconds))
        return self.ref(name)

    def carry(self, variable: ContextVar[Any], type: Any = Any) -> None:
        """Read this variable into each job's context at its submit, and set it for its handler.

        Give its `type` unless its values are plain JSON.
        """
        self._registry.note_setup("a carried variable")
        carry(self._registry, variable, type)

    def include(self, module: str) -> None:
        """Import this module, and have child processes import it before their tasks' modules."""
        self._registry.include(module)

    def ref(self, name: str) -> TaskRef[..., Any]:
        """A task by its name alone, to submit it without importing it."""
        if spec := self._registry.find(check_task_name(name)):
            return TaskRef(self._own_store, {"task": name, **spec.rules.submit_options}, None)
        return TaskRef(self._own_store, {"task": name}, None)

    def submit_many(self, requests: Iterable[Request[R]], *, tx: Any = UNSET) -> list[Job[R]]:
        """Accept all of the requests or none, and return their jobs in order."""
        return submit(self._store, collect(requests), tx)

    async def asubmit_many(
        self, requests: Iterable[Request[R]], *, tx: Any = UNSET
    ) -> list[Job[R]]:
        return await asubmit(self._store, collect(requests), tx)

    def job(self, id: int) -> Job[Any]:
        return Job(self._store, check_count("a job ID", id, most=MAX_ID))

    def queue(self, name: str, *, max_pending: int | None = None) -> Queue:
        """A queue. With `max_pending`, a submit that would take it past that raises QueueFull."""
        check_name("a queue name", name)
        if max_pending is not None:
            self._registry.bounds[name] = check_count("max_pending", max_pending)
        return Queue(self._database, name)

    def batch(self, name: str) -> Batch:
        """The batch of this name, the same in every process."""
        return Batch(self._store, name)

    def schedule(
        self,
        name: str,
        request: Request[Any],
        *,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str | ZoneInfo = "UTC",
    ) -> None:
        """Have this ledger's relays submit the request once for each slot of `cron`, or `every` so
        many seconds. It fires on every database, unless this ledger is from `on`."""
        add_schedule(self._own_store, name, request, check_timing(cron, every, tz))

    @property
    def schedules(self) -> Schedules:
        """Puts, lists, pauses and triggers schedules while the application runs."""
        return Schedules(self._store)

    def publish(
        self,
        topic: str,
        payload: Any,
        *,
        key: str | None = None,
        event_id: str | None = None,
        context: Mapping[str, Any] | None = UNSET,
        group: str | None = UNSET,
        tx: Any = UNSET,
    ) -> Job[None]:
        """Publish a message. Its job is done once it has been routed to a subscription."""
        request = message_request(self._registry, topic, payload, key, event_id, context, group)
        return submit(self._store, [request], tx)[0]

    async def apublish(
        self,
        topic: str,
        payload: Any,
        *,
        key: str | None = None,
        event_id: str | None = None,
        context: Mapping[str, Any] | None = UNSET,
        group: str | None = UNSET,
        tx: Any = UNSET,
    ) -> Job[None]:
        request = message_request(self._registry, topic, payload, key, event_id, context, group)
        return (await asubmit(self._store, [request], tx))[0]

    def subscribe(
        self,
        name: str,
        topic: str,
        destination: Destination | Task[..., Any, Any] | BulkTask[Any, Any, Any],
        *,
        task: TaskRef[..., Any] | str | None = None,
    ) -> None:
        """Deliver each message whose topic matches, from when a relay first serves this.

        With `task`, a subscription to reports such as `job.failed` gets only that task's.
        """
        only = task.name if isinstance(task, TaskRef) else task and check_name("task", task)
        target = destination._spec if isinstance(destination, Task | BulkTask) else destination
        self._registry.add(subscription_spec(self._registry, name, topic, target, only))

    def lifespan(self, function: L, /) -> L:
        """Declare a generator, plain or async, that encloses each relay and each child process."""
        add_lifespan(self._registry, function)
        return function

    def relay(
        self,
        *,
        queues: Iterable[str] | None = None,
        concurrency: int | None = None,
        lease: Duration = 15,
        grace: Duration = 20,
        db_connections: int = 10,
        max_jobs_per_child: int | None = None,
        max_memory_per_child: int | str | None = None,
    ) -> "Relay":
        """A relay for this ledger's tasks: `run()` it, or enter it with `with` or `async with`."""
        from jobledger.relay.relay import Relay, settings_from

        limits = max_jobs_per_child, max_memory_per_child
        settings = settings_from(queues, concurrency, lease, grace, db_connections, *limits)
        return Relay(self._own_store, settings)
