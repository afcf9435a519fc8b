"""A backend for `django.tasks`. Each of its tasks is a task of the ledger, named by its path."""

import json
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import make_dataclass
from datetime import UTC, datetime, timedelta
from traceback import format_exception
from types import ModuleType, SimpleNamespace
from typing import Any, cast

from django.apps import apps
from django.core.checks import Error
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils import timezone

from jobledger.checks import MAX_ID
from jobledger.core.decisions import Ended
from jobledger.core.lifecycle import TaskState
from jobledger.django import framework, task_results
from jobledger.django.framework import base, signals
from jobledger.django.project import ledger
from jobledger.django.task_results import Status
from jobledger.engine.store import running
from jobledger.errors import Fail, InvalidRequest
from jobledger.options import TaskOptions, rules_from
from jobledger.relay.execution import Execution
from jobledger.run import Run, current_run

# Django has its own options for the queue and the priority.
_OPTIONS = [name for name in TaskOptions.__annotations__ if name not in ("queue", "priority")]
# As with Django's own backends, the first error fails a task. After a crash it runs again.
_DEFAULTS = {"max_attempts": 1, "on_crash": "rerun"}

# Lets `@task(...)` take the ledger's options.
LedgerTask: Any = make_dataclass(
    "LedgerTask",
    [(name, Any, None) for name in _OPTIONS],
    bases=(base.Task,),
    namespace={"__module__": __name__},
    frozen=True,
    kw_only=True,
)

# For each function's path: Django's task, and the ledger's.
_declared: dict[str, tuple[Any, Any]] = {}
_running_result: ContextVar[Any] = ContextVar("jobledger_task_result", default=None)


class LedgerBackend(framework.BaseTaskBackend):
    """A backend for `django.tasks`. `enqueue` joins the open `atomic`; `manage.py relay` runs it.

    Its OPTIONS are defaults for the ledger's task options.

        TASKS = {"default": {"BACKEND": "jobledger.django.LedgerBackend"}}
    """

    task_class = LedgerTask
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def validate_task(self, task: Any) -> None:
        """Check the task and declare it on the ledger. Django calls this for each new task."""
        checked = task
        if isinstance(task.run_after, timedelta):
            # Django documents a timedelta here, but its own check takes only a datetime.
            names = "func", "priority", "queue_name", "takes_context"
            checked = SimpleNamespace(run_after=None, **{n: getattr(task, n) for n in names})
        super().validate_task(checked)
        if task.module_path not in _declared:
            try:
                _declare(task, self.options)
            except InvalidRequest as error:
                raise framework.InvalidTask(f"{task.module_path}: {error}") from None

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        """Submit a job, in the open `atomic` if there is one, and return its TaskResult."""
        self.validate_task(task)
        now, run_after = datetime.now(UTC), task.run_after
        stored = json.loads(json.dumps(framework.normalize_json({"args": args, "kwargs": kwargs})))
        stored["backend"] = self.alias
        options = {"queue": task.queue_name, "priority": int(task.priority)}
        if isinstance(run_after, timedelta):
            options["delay"], stored["run_after"] = max(run_after, timedelta()), now + run_after
        elif run_after is not None:
            aware = run_after if timezone.is_aware(run_after) else timezone.make_aware(run_after)
            options["run_at"] = stored["run_after"] = aware
        job = _declared[task.module_path][1].using(**options).submit(**stored)
        result = task_results.new_result(task, job.id, stored, now, [])
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        """Return the TaskResult of the job with this ID. Raises TaskResultDoesNotExist."""
        text, job = str(result_id), None
        if text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= MAX_ID:
            # In the open transaction, if any, so that it finds a job that was just enqueued.
            connection = connections[DEFAULT_DB_ALIAS]
            tx = connection if connection.in_atomic_block else None
            job = ledger._database.run(task_results.read_job(int(text)), tx)
        if job is None or job["task"] not in _declared:
            raise framework.exceptions.TaskResultDoesNotExist(result_id)
        task = _task_for(job["task"], job["queue"], job["priority"], job["args"])
        return task_results.stored_result(task, int(text), job)

    def check(self, **kwargs: Any) -> list[Any]:
        """Report, as system checks, that the app is not installed or that OPTIONS are wrong."""
        if not apps.is_installed("jobledger.django"):
            hint = "Add 'jobledger.django' to INSTALLED_APPS."
            message = f"Nothing would run the tasks of TASKS[{self.alias!r}]."
            return [Error(message, hint=hint, id="jobledger.E002")]
        try:
            rules_from(self.options)
        except InvalidRequest as error:
            return [Error(f"TASKS[{self.alias!r}]['OPTIONS']: {error}", id="jobledger.E003")]
        return []


def declare_tasks_in(modules: Iterable[ModuleType]) -> None:
    """Declare other backends' tasks too, since `using(backend=...)` can send any task here."""
    for module in modules:
        for value in list(vars(module).values()):
            if issubclass(type(value), base.Task) and value.module_path not in _declared:
                _declare(value, {})


def _declare(task: Any, defaults: dict[str, Any]) -> None:
    def handler(
        args: list[Any] = [],  # noqa: B006
        kwargs: dict[str, Any] = {},  # noqa: B006
        backend: str | None = None,
        run_after: datetime | None = None,
    ) -> Any:
        return _run({"args": args, "kwargs": kwargs, "backend": backend, "run_after": run_after})

    own = {name: value for name in _OPTIONS if (value := getattr(task, name, None)) is not None}
    options: Any = _DEFAULTS | defaults | own
    options |= {"queue": task.queue_name, "priority": int(task.priority)}
    _declared[task.module_path] = task, ledger.task(name=task.module_path, **options)(handler)


def _task_for(path: str, queue: str, priority: int, stored: dict[str, Any]) -> Any:
    task = _declared[path][0]
    enqueued_as = {
        "backend": stored.get("backend") or task.backend,
        "queue_name": queue,
        "priority": priority,
        "run_after": task_results.as_django_time(stored.get("run_after")),
    }
    is_same = all(getattr(task, name) == value for name, value in enqueued_as.items())
    return task if is_same else task.using(**enqueued_as)


def _run(stored: dict[str, Any]) -> Any:
    """The handler of every task. Django awaits an async one, whose queries run on this thread."""
    run, claim = current_run(), cast(Execution, running.get()).claims[0]
    task = _task_for(run.task, run.queue, -claim.rank, stored)
    runs = [{"outcome": None, "started_at": datetime.now(UTC)}]
    if run.generation > 1 and (job := ledger._database.run(task_results.read_job(run.job_id))):
        runs = job["runs"]
    enqueued_at = datetime.fromtimestamp(claim.accepted, UTC)
    result = task_results.new_result(task, run.job_id, stored, enqueued_at, runs)
    result.worker_ids.append(run.id.incarnation)
    _running_result.set(result)
    signals.task_started.send(type(task.get_backend()), task_result=result)
    context = [base.TaskContext(task_result=result)] if task.takes_context else []
    returned = task.call(*context, *result.args, **result.kwargs)
    try:
        value = json.loads(json.dumps(framework.normalize_json(returned)))
    except (TypeError, ValueError) as error:
        raise Fail(f"{run.task} returned what is not JSON: {error}") from error
    task_results.update(result, _return_value=value)
    return value


@ledger.middleware
def django_task_finished(run: Run) -> Iterator[None]:
    """Send `task_finished` after the commit, or after the error that has failed the job."""
    try:
        yield
    except BaseException as error:
        if (result := _running_result.get()) and _has_failed(cast(Execution, running.get())):
            path = f"{type(error).__module__}.{type(error).__qualname__}"
            traceback = "".join(format_exception(error))
            result.errors.append(base.TaskError(exception_class_path=path, traceback=traceback))
            _send_finished(result, Status.FAILED)
        raise
    if result := _running_result.get():
        _send_finished(result, Status.SUCCESSFUL)


def _has_failed(execution: Execution) -> bool:
    policy, incarnation = execution.spec.rules.policy, execution.context.incarnation
    situation = execution.claims[0].situation(policy, incarnation)
    return situation.decide(cast(Ended, execution.ends[0].given)).job.state is TaskState.FAILED


def _send_finished(result: Any, status: Any) -> None:
    task_results.update(result, status=status, finished_at=timezone.now())
    signals.task_finished.send(type(result.task.get_backend()), task_result=result)
