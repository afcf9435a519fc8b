"""What an application has declared. It knows no database."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Coroutine, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from jobledger.checks import check_name
from jobledger.core.retry import FREE_AGENT_CRASHES
from jobledger.errors import InvalidRequest
from jobledger.options import Rules, stored_options
from jobledger.signatures import Signature
from jobledger.values import Codec, Limits

T = TypeVar("T")

# The names of the jobs that are messages and deliveries start with these.
RESERVED_PREFIXES = ("topic:", "deliver:")


class Bulk(NamedTuple):
    """One call serves up to `size` jobs, and waits up to `linger` seconds for them."""

    size: int
    linger: float
    # The type that a job's arguments are decoded to.
    row: Any
    # The kind of `Execution` for its calls.
    execution: type[Any]


@dataclass(frozen=True, eq=False)
class TaskSpec:
    """A task that relays run."""

    name: str
    rules: Rules
    function: Callable[..., Any]
    signature: Signature
    # From a job's JSON to the function's keyword arguments, or to a bulk task's row.
    decode: Callable[[str], Any]
    is_async: bool
    # The module that a child process imports to get this task. None for a script's task.
    module: str | None
    # The next four are for tasks that features declare, such as subscriptions: more options to
    # store, whether it has its own pool of workers, that pool's size, and a clean-up for when the
    # relay stops.
    extra_options: Mapping[str, Any] = field(default_factory=dict)
    has_own_pool: bool = False
    slots: int | None = None
    close: Callable[[], Coroutine[Any, Any, None]] | None = None
    # It only passes messages to a `Destination`.
    sends: bool = False
    bulk: Bulk | None = None

    @property
    def stored(self) -> dict[str, Any]:
        return stored_options(self.rules, **self.extra_options)


@dataclass(frozen=True)
class ExternalSpec:
    """A task that outside agents run."""

    name: str
    rules: Rules
    lease: float

    @property
    def stored(self) -> dict[str, Any]:
        return stored_options(
            self.rules, external=True, lease=self.lease, free_crashes=FREE_AGENT_CRASHES
        )


class Registry:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.tasks: dict[str, TaskSpec] = {}
        self.external: dict[str, ExternalSpec] = {}
        # Each queue's `max_pending`.
        self.bounds: dict[str, int] = {}
        # Each makes the generator that encloses an execution. Outermost first.
        self.middleware: list[Callable[[Any], Generator[Any, None, object]]] = []
        self.middleware_names: list[str] = []
        # Whether any middleware's code mentions the run's transaction; see `add_middleware`.
        self.middleware_writes = False
        self._by_type: dict[type, dict[str, Any]] = {}
        # The modules that a child process imports besides its task's. None stands for a script.
        self.setup_modules: list[str | None] = []
        # The modules given to `ledger.include`. A child process imports them first.
        self.included: list[str] = []
        # The process ID of each relay that runs, so that a fork does not count its parent's.
        self._relays: list[int] = []

    @cached_property
    def any_json(self) -> Codec:
        return Codec("the value", Any, self.limits)

    def add(self, spec: TaskSpec | ExternalSpec) -> None:
        if self.find(spec.name):
            raise InvalidRequest(f"{spec.name!r} is declared twice; give one of them another name")
        if isinstance(spec, ExternalSpec):
            self.external[spec.name] = spec
        else:
            if spec.rules.isolated and self.needs_fork(spec):
                self._refuse_if_served(f"the isolated task {spec.name}")
            self.tasks[spec.name] = spec

    def find(self, name: str) -> TaskSpec | ExternalSpec | None:
        return self.tasks.get(name) or self.external.get(name)

    @contextmanager
    def served(self) -> Iterator[None]:
        """Marks the registry as in use by a relay of this process, for the block."""
        self._relays.append(pid := os.getpid())
        try:
            yield
        finally:
            self._relays.remove(pid)

    def _refuse_if_served(self, what: str) -> None:
        if os.getpid() in self._relays:
            raise InvalidRequest(
                f"a relay that is running cannot take up {what}; declare it, or import its "
                "module, before the relay starts"
            )

    def count(self) -> int:
        return len(self.tasks) + len(self.external) + sum(map(len, self._by_type.values()))

    def names(self) -> set[str]:
        """The names of all tasks, and of the features' declarations."""
        return {*self.tasks, *self.external}.union(*self._by_type.values())

    def note_setup(self, what: str) -> None:
        """Have child processes import the module that is declaring `what`, such as a middleware."""
        self._refuse_if_served(what)
        if (module := importing_module()) not in self.setup_modules:
            self.setup_modules.append(module)

    def include(self, module: str) -> None:
        if check_name("a module's name", module) == "__main__":
            raise InvalidRequest("a child process cannot import a script; include a module")
        self._refuse_if_served(f"the module {module}")
        importlib.import_module(module)
        if module not in self.included:
            self.included.append(module)

    def needs_fork(self, spec: TaskSpec) -> bool:
        """Whether its child process must be a fork: a script declared the task or its set-up."""
        return spec.module is None or None in self.setup_modules

    def of_type(self, kind: type[T]) -> dict[str, T]:
        """Where a feature keeps its own declarations, by name."""
        return self._by_type.setdefault(kind, {})

    def check_arguments(self, task: str, arguments: str) -> str:
        """Raises if the arguments do not fit the task. A task that is not declared here passes."""
        if spec := self.tasks.get(task):
            spec.decode(arguments)
        return arguments

    def result_codec(self, task: str, result: str) -> Codec:
        """The codec of the task's return annotation, or plain JSON for a task not declared here."""
        spec = self.tasks.get(task)
        return spec.signature.result if spec and result != "null" else self.any_json

    def decode_result(self, task: str, result: str | None) -> Any:
        return self.result_codec(task, result or "null").decode(result or "null")


def check_task_name(name: Any) -> str:
    if check_name("a task name", name).startswith(RESERVED_PREFIXES):
        raise InvalidRequest(
            f"task names that start with {' or '.join(RESERVED_PREFIXES)} are reserved"
        )
    return str(name)


def task_spec(name: str, rules: Rules, function: Callable[..., Any], limits: Limits) -> TaskSpec:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidRequest(f"{name} is a generator; use current_run().emit() to stream")
    signature = Signature(name, function, limits)

    def decode(args: str) -> Any:
        return signature.arguments.decode(args)

    handler, is_async = signature.handler()
    return TaskSpec(name, rules, handler, signature, decode, is_async, importing_module())


def names_used_by(function: Any) -> set[str]:
    """The globals and attributes in the code of a function, and of those that it wraps."""
    code = getattr(function, "__code__", None)
    inner = getattr(function, "func" if isinstance(function, partial) else "__wrapped__", None)
    return set(code.co_names if code else ()) | (names_used_by(inner) if inner else set())


def importing_module() -> str | None:
    """The module whose top level is running, unless it is a script."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    name = frame.f_globals.get("__name__") if frame else None
    return name if name != "__main__" and name in sys.modules else None
