"""The methods of `Ledger` that declare things. None of them reaches the database."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, Unpack, overload
from zoneinfo import ZoneInfo

from jobledger.checks import Duration, check_name, check_seconds
from jobledger.delivery import Destination
from jobledger.engine.store import Store
from jobledger.engine.submit.context import carry
from jobledger.engine.submit.requests import Request
from jobledger.errors import InvalidRequest
from jobledger.features.bulk.declaring import bulk_rules, bulk_spec, check_bulk
from jobledger.features.messages.subscriptions import subscription_spec
from jobledger.features.schedules.schedule import add_schedule, check_timing
from jobledger.options import TaskOptions, rules_from
from jobledger.registry import ExternalSpec, Registry, check_task_name, task_spec
from jobledger.relay.lifespans import add_lifespan
from jobledger.run import Run, add_middleware
from jobledger.task import BulkTask, BulkTaskDecorator, Results, Task, TaskRef

if TYPE_CHECKING:
    AnyContextManager = AbstractContextManager[Any] | AbstractAsyncContextManager[Any]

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


class Declarations:
    """The base class of `Ledger`."""

    _registry: Registry
    _own_store: Store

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
        """Declare a `def` or `async def` function as a task, and return its `Task`.

            @ledger.task(max_attempts=5, timeout=30)
            def charge(order_id: int) -> str: ...

        A job runs at least once. Its arguments and result are stored as JSON, converted by the
        function's annotations. Durations are seconds or a timedelta. The options are:

        - `name`: the name that jobs store. By default, the function's.
        - `queue` ("default"), `priority` (0; higher goes first): the defaults for its jobs.
        - `expires`: cancel a job that has not started this long after it fell due.
        - `max_attempts` (10): the job fails after this many failed runs.
        - `backoff`: the waits between attempts, as a `Backoff` or as the first wait.
        - `retry_on`: the exception classes that are retried. Any other fails the job at once.
        - `timeout`: a longer run is asked to stop, and uses an attempt.
        - `stop_grace` (10): how long a run may take to stop, once it is asked.
        - `isolation="process"`: run each job in a child process, which can be killed.
        - `on_crash`: "rerun" a job whose relay died, or "hold" it for an operator. The default is
          "rerun", unless `max_attempts` is 1.
        - `on_failure`: when a job fails, its key's later jobs "continue" (the default), or with
          "hold" wait for an operator.
        - `global_concurrency`: the most runs at once, over all relays.
        - `global_rate`: the most starts a second, or `(starts, period)`, over all relays.
        - `group_concurrency`, `group_rate`: the same two limits, for each group.

        Raises InvalidRequest for a bad option, or a name that is already declared.
        """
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
        """Declare a function that handles many jobs in one call, and return its `BulkTask`.

            @ledger.bulk_task(size=500)
            def index(rows: list[Row]) -> None: ...

            index.submit(Row(id=7))

        Each job is one row. A call gets up to `size` rows, and waits up to `linger` seconds to
        collect them. The function returns None, or a list with a result or an exception for each
        row. If it raises, its jobs are split into smaller calls until the bad one fails alone.

        The other options are those of `task`, but for `on_crash="hold"`.
        """
        rules, bounds = bulk_rules(options), check_bulk(size, linger)

        def declare(function: Callable[..., Any]) -> BulkTask[Any, Any, Any]:
            spec = bulk_spec(
                _name_of(function, name), rules, function, self._registry.limits, *bounds
            )
            self._registry.add(spec)
            return BulkTask(self._own_store, spec)

        return declare if function is None else declare(function)

    def middleware(self, function: Middleware, /) -> Middleware:
        """Declare a generator that encloses every run, of `def` and `async def` handlers alike.

            @ledger.middleware
            def report(run):
                with timer(run.task):
                    yield

        The `yield` raises whatever ended the run. An error before the `yield` ends the run as the
        handler's own would; an error after it is only logged. The first middleware declared is the
        outermost. Declare it before a relay starts.
        """
        add_middleware(self._registry, function)
        return function

    def external_task(
        self, name: str, *, lease: Duration = 15, **options: Unpack[TaskOptions]
    ) -> TaskRef[..., Any]:
        """Declare a task that outside programs (agents) claim over HTTP, and return its `TaskRef`.

        An agent that sends no heartbeat for `lease` seconds loses its jobs. The other options are
        those of `task`, but for `isolation` and `retry_on`.
        """
        if options.get("isolation"):
            raise InvalidRequest("an external task runs in its agent; leave out isolation")
        if options.get("retry_on") is not None:
            raise InvalidRequest("an agent says itself which errors are fatal; leave out retry_on")
        seconds = check_seconds("lease", lease, positive=True)
        self._registry.add(ExternalSpec(check_task_name(name), rules_from(options), seconds))
        return self.ref(name)

    def carry(self, variable: ContextVar[Any], type: Any = Any) -> None:
        """Pass a ContextVar's value from the code that submits a job to the job's handler.

            tenant = ContextVar("tenant")
            ledger.carry(tenant)

        The value is stored in the job's context, under the variable's name. Give its `type` unless
        its values are plain JSON. Call this before a relay starts.
        """
        self._registry.note_setup("a carried variable")
        carry(self._registry, variable, type)

    def include(self, module: str) -> None:
        """Import a module now, and have each child process import it before its task's module.

        Use it for set-up that tasks with `isolation="process"` need, such as logging.
        """
        self._registry.include(module)

    def ref(self, name: str) -> TaskRef[..., Any]:
        """Return a `TaskRef` that submits a task by its name, without importing its function.

            ledger.ref("charge").submit(order_id=42)

        Pass the arguments by name. The relay checks them when it runs the job.
        """
        if spec := self._registry.find(check_task_name(name)):
            return TaskRef(self._own_store, {"task": name, **spec.rules.submit_options}, None)
        return TaskRef(self._own_store, {"task": name}, None)

    def schedule(
        self,
        name: str,
        request: Request[Any],
        *,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str | ZoneInfo = "UTC",
    ) -> None:
        """Declare a schedule: relays submit the request once at each of its times.

            ledger.schedule("digest", digest.request(), cron="30 6 * * *", tz="Europe/Berlin")

        Give either `cron`, which is read in the time zone `tz`, or `every`, in whole seconds. A bad
        timing raises InvalidRequest. The schedule fires on each of the ledger's databases, or only
        on this one if the ledger was made by `on`. To make schedules while the application runs,
        see `schedules`.
        """
        add_schedule(self._own_store, name, request, check_timing(cron, every, tz))

    def subscribe(
        self,
        name: str,
        topic: str,
        destination: Destination | Task[..., Any, Any] | BulkTask[Any, Any, Any],
        *,
        task: TaskRef[..., Any] | str | None = None,
    ) -> None:
        """Declare a subscription, which delivers matching messages to a task or a `Destination`.

            ledger.subscribe("receipts", "order.*", send_receipt)

        In the pattern `topic`, `*` matches one word and `#` one or more. The subscription starts
        when a relay first serves it. Each delivery is a job of the task `deliver:NAME`. With
        `task`, a subscription to reports such as `job.failed` gets only those about that task.
        """
        only = task.name if isinstance(task, TaskRef) else task and check_name("task", task)
        target = destination._spec if isinstance(destination, Task | BulkTask) else destination
        self._registry.add(subscription_spec(self._registry, name, topic, target, only))

    def lifespan(self, function: L, /) -> L:
        """Declare a generator, plain or async, that opens and closes what handlers share.

            @ledger.lifespan
            async def http_client():
                async with aiohttp.ClientSession() as clients["http"]:
                    yield

        Each relay and each child process runs it up to the `yield` before its first job, and runs
        the rest when it stops. Declare it before a relay starts.
        """
        add_lifespan(self._registry, function)
        return function
