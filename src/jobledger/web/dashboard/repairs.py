"""Repairs of one thing. Each has a function that reads its page, and one that carries it out.

A repair's URL names its subject and what the operator saw of it, such as a job's revision. They are
not in the form because a browser rewrites the line breaks in a field.
"""

import hashlib
import json
import secrets
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import unquote

from jobledger.admin import Admin
from jobledger.durations import parse_time
from jobledger.errors import InvalidRequest
from jobledger.web.dashboard.formats import editable_json
from jobledger.web.dashboard.params import (
    Context,
    Params,
    one_of,
    optional_id,
    parse_id,
    parse_object,
)
from jobledger.web.dashboard.rendering import local_path

# What each repair is done to.
SUBJECTS = {
    "retry": "Job",
    "cancel": "Job",
    "release_key": "Key",
    "declare_dead": "Incarnation",
    "pause": "Queue",
    "resume": "Queue",
    "pause_group": "Group",
    "resume_group": "Group",
    **{f"{verb}_schedule": "Schedule" for verb in ("pause", "resume", "trigger", "delete")},
}
MAX_TASKS = 10_000
_PAUSED_AS = {"task:": "Task", "deliver:": "Subscription"}
_SEEN = ("revision", "job_id", "renewed_at", "paused_at", "shown_at")
# The answers that mean that nothing has changed start with these.
_REFUSALS = ("already", "not_", "unchanged", "key_busy", "queue_full")


class Answer(NamedTuple):
    """The notice on the page that follows a repair."""

    text: str
    tone: str = "good"
    # The page to go to, if not the one that the operator came from.
    path: str | None = None


def confirm(admin: Admin, params: Params) -> Context:
    action, subject = _parse_repair(params)
    seen, incarnation, jobs = _parse_seen(params), None, []
    if action == "declare_dead" and (incarnation := admin.incarnation(subject)):
        # A live one keeps renewing its lease, so `renewed_at` would always be stale.
        if incarnation.status != "alive":
            seen.setdefault("renewed_at", incarnation.renewed_at)
    elif action == "release_key" and "job_id" in params:
        if jobs := admin.jobs(id=optional_id(params, "job_id")):
            seen.setdefault("revision", jobs[0].revision)
    elif action == "trigger_schedule":
        seen["shown_at"] = admin.now()
    noun, name = _name_subject(action, subject)
    return {
        "action": action,
        "subject": subject,
        "noun": noun,
        "name": name,
        "seen": seen | {"task": params.get("task")},
        "back": local_path(params.get("back", "")),
        "incarnation": incarnation,
        "jobs": jobs,
    }


def apply_repair(admin: Admin, params: Params) -> Answer:
    (action, subject), why = _parse_repair(params), params.get("why")
    if SUBJECTS[action] == "Group":
        answer = getattr(admin, action)(subject, task=params.get("task"), why=why)
    else:
        answer = admin.repair(action, subject, why=why, who=None, **_parse_seen(params))
    return _describe(*_name_subject(action, subject), answer)


def mend(admin: Admin, params: Params) -> Context:
    detail = admin.job(parse_id("a job ID", params["id"]))
    job, chosen = detail.job, unquote(params.get("from_step", ""))
    names = [step.name for step in detail.steps]
    return {
        "job": job,
        "steps": [chosen, *names] if chosen and chosen not in names else names,
        "chosen": chosen,
        "args": params.get("args", editable_json(job.args)),
        "revision": optional_id(params, "revision") or job.revision,
    }


def apply_mend(admin: Admin, params: Params) -> Answer:
    job = admin.job(parse_id("a job ID", params["id"])).job
    if "revision" not in params:
        raise InvalidRequest("mending a job takes the revision that you saw; use this form")
    args = parse_object("the arguments", params["args"]) if "args" in params else None
    answer = admin.retry_job(
        job.id,
        # As JSON, since Python takes 1 and true for equal.
        args=None if json.dumps(args) == json.dumps(job.args) else args,
        from_step=unquote(params.get("from_step", "")) or None,
        revision=optional_id(params, "revision"),
        why=params.get("why"),
    )
    if answer == "stale":
        raise InvalidRequest(f"job {job.id} has changed since you saw it, so nothing was done")
    return _describe("Job", str(job.id), answer)._replace(path=f"/jobs/{job.id}")


def submit(admin: Admin, params: Params) -> Context:
    tasks = sorted({task.name for task in admin.tasks(1)})
    return {"tasks": tasks, "nonce": params.get("nonce") or secrets.token_hex(12)}


def apply_submit(admin: Admin, params: Params) -> Answer:
    task, queue = params.get("task", "").strip(), params.get("queue")
    if "is_new" not in params:
        admin.check_names(task=task, queue=queue)
    # A form that is sent twice makes one job.
    digest = hashlib.sha256(json.dumps(params.multi_items()).encode()).hexdigest()[:24]
    job_id = admin.submit(
        task,
        parse_object("the arguments", params.get("args", "{}")),
        key=params.get("key"),
        event_id=params.get("event_id", f"dashboard:{digest}" if "nonce" in params else None),
        queue=queue,
        priority=_parse_number(params, "priority"),
        delay=_parse_number(params, "delay"),
        context=parse_object("the context", params["context"]) if "context" in params else None,
        group=params.get("group"),
        why=params.get("why"),
    )
    return Answer(f"Job {job_id}: submitted.", path=f"/jobs/{job_id}")


def limits(admin: Admin, params: Params) -> Context:
    group, task = params.get("group", ""), params.get("task")
    rows = [row for row in admin.groups(MAX_TASKS, group=group, task=task) if row.task == task]
    return {"group": group, "task": task, "row": rows[0] if rows else None}


def apply_limits(admin: Admin, params: Params) -> Answer:
    group, starts = params.get("group", ""), _parse_number(params, "starts")
    period = _parse_number(params, "period")
    answer = admin.limit_group(
        group,
        concurrency=_parse_number(params, "concurrency"),
        rate=None if starts is None else (starts, 1 if period is None else period),
        task=params.get("task"),
        why=params.get("why"),
    )
    return _describe("Group", group, answer)._replace(path=params.get("back", "/groups"))


def _parse_repair(params: Params) -> tuple[str, str]:
    action, subject = one_of("the repair", params["action"], SUBJECTS), params.get("subject", "")
    if SUBJECTS[action] == "Job":
        parse_id("a job ID", subject)
    return action, subject


def _parse_seen(params: Params) -> dict[str, int | datetime]:
    return {
        name: parse_time(params[name]) if name.endswith("_at") else parse_id(name, params[name])
        for name in _SEEN
        if name in params
    }


def _parse_number(params: Params, name: str) -> Any:
    """An int if it is whole. `Admin` refuses a fraction where it needs an int."""
    if name not in params:
        return None
    try:
        number = float(params[name])
    except ValueError:
        raise InvalidRequest(f"{name} must be a number, not {params[name]!r}") from None
    return int(number) if number.is_integer() else number


def _name_subject(action: str, subject: str) -> tuple[str, str]:
    for start, noun in _PAUSED_AS.items():
        if SUBJECTS[action] == "Queue" and subject.startswith(start):
            return noun, subject.removeprefix(start)
    return SUBJECTS[action], subject


def _describe(noun: str, name: str, answer: str) -> Answer:
    # The notice must fit in a cookie.
    subject = f"{noun} {name[:200]}"
    if answer == "stale":
        return Answer(f"{subject} has changed since you saw it, so nothing was done.", "warn")
    tone = "warn" if answer.startswith(_REFUSALS) else "good"
    return Answer(f"{subject}: {answer.replace('_', ' ')}.", tone)
