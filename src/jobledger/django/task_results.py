"""A job, as Django's TaskResult."""

import builtins
import re
from datetime import datetime
from typing import Any

from django.conf import settings
from django.utils import timezone
from pydantic_core import from_json

from jobledger import errors
from jobledger.db.operation import Operation, Query
from jobledger.django.framework import base

Status = base.TaskResultStatus

_READ_JOB = """
select row_to_json(j)::text from (
    select task, queue, priority, state, args, result, error, accepted_at, settled_at, (
        select coalesce(json_agg(r order by generation), '[]') from {schema}.runs r
        where job_id = jobs.id and outcome is distinct from 'released') as runs
    from {schema}.jobs where id = %s) j"""
# The outcomes that count against a job.
_ERRORS = ("failed", "fatal", "timed_out", "died")


def read_job(job_id: int) -> Operation[dict[str, Any] | None]:
    rows = yield Query(_READ_JOB, (job_id,))
    return from_json(rows[0][0]) if rows else None


def as_django_time(moment: datetime | str | None) -> datetime | None:
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    return moment if moment is None or settings.USE_TZ else timezone.make_naive(moment)


def new_result(
    task: Any, job_id: int, stored: dict[str, Any], enqueued_at: Any, runs: list[dict[str, Any]]
) -> Any:
    """The TaskResult of a job that has not settled. `stored` is the job's arguments."""
    ended = [run for run in runs if run["outcome"]]
    # Django counts attempts by `worker_ids`. A run that resumes after a wait is no new attempt.
    attempts = [run for run in ended if run["outcome"] != "suspended" or run is runs[-1]]
    return base.TaskResult(
        task=task,
        id=str(job_id),
        status=Status.READY if len(ended) == len(runs) else Status.RUNNING,
        enqueued_at=as_django_time(enqueued_at),
        started_at=as_django_time(runs[0]["started_at"]) if runs else None,
        last_attempted_at=as_django_time(runs[-1]["started_at"]) if runs else None,
        finished_at=None,
        args=stored.get("args", []),
        kwargs=stored.get("kwargs", {}),
        backend=task.backend,
        errors=[
            _error_of(run["error"], run["outcome"]) for run in runs if run["outcome"] in _ERRORS
        ],
        worker_ids=[run["incarnation"] for run in attempts],
    )


def stored_result(task: Any, job_id: int, job: dict[str, Any]) -> Any:
    result = new_result(task, job_id, job["args"], job["accepted_at"], job["runs"])
    if job["state"] == "pending":
        return result
    last_outcome = job["runs"][-1]["outcome"] if job["runs"] else None
    if job["state"] == "cancelled" or (job["state"] == "failed" and last_outcome not in _ERRORS):
        kind = "JobCancelled" if job["state"] == "cancelled" else "JobFailed"
        text = job["error"] or job["state"]
        result.errors.append(
            base.TaskError(exception_class_path=f"jobledger.errors.{kind}", traceback=text)
        )
    status = Status.SUCCESSFUL if job["state"] == "done" else Status.FAILED
    finished_at = as_django_time(job["settled_at"])
    return update(result, status=status, finished_at=finished_at, _return_value=job["result"])


def update(result: Any, **fields: Any) -> Any:
    """A TaskResult is frozen, and this is how Django's own backends fill it in."""
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


def _error_of(text: str | None, outcome: str) -> Any:
    """The ledger stores an error as a summary that starts with its class, and then a traceback."""
    summary, found, rest = (text or outcome).partition("\n\nTraceback ")
    named = re.search(r"^([\w.<>]+)(?::|$)", summary, re.MULTILINE)
    path = "TimeoutError" if outcome == "timed_out" else named[1] if named else ""
    if "." not in path:
        homes = [home.__name__ for home in (builtins, errors) if hasattr(home, path)]
        path = f"{homes[0]}.{path}" if homes else "jobledger.errors.JobFailed"
    traceback = f"Traceback {rest}" if found else summary
    return base.TaskError(exception_class_path=path, traceback=traceback)
