"""What each page reads. A page's template has the name of its function."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeAlias
from urllib.parse import urlencode

from jobledger.admin import Admin
from jobledger.errors import InvalidRequest, JobNotFound
from jobledger.web.dashboard.batches import batch
from jobledger.web.dashboard.charts import backlog_chart, throughput_chart
from jobledger.web.dashboard.rendering import local_path
from jobledger.web.dashboard.workflow import read_workflow

# The parameters of the path and the query.
Params: TypeAlias = Mapping[str, str]
Context: TypeAlias = dict[str, Any]
Page: TypeAlias = Callable[[Admin, Params], Context]

ROWS, FAULT_ROWS, FLEET_ROWS, ENDED_ROWS = 50, 100, 200, 20
# The minutes that the charts can cover.
SPANS = {"1h": 60, "6h": 360, "24h": 1440}
# What each repair is done to.
SUBJECTS = {
    "retry": "Job",
    "cancel": "Job",
    "release_key": "Key",
    "declare_dead": "Incarnation",
    "pause": "Queue",
    "resume": "Queue",
    **{f"{verb}_schedule": "Schedule" for verb in ("pause", "resume", "trigger", "delete")},
}
_TEXT_FILTERS = ("state", "task", "queue", "key", "event_id", "waiting_on")


def overview(admin: Admin, params: Params) -> Context:
    span, chosen = _one_of("span", params.get("span", "1h"), SPANS), params.get("queue")
    queues = [queue for queue in admin.queues() if chosen in (None, queue.name)]
    history = admin.history(SPANS[span], chosen)
    # A relay's sample may be a minute old, or missing when it matters most.
    history[-1] = history[-1]._replace(pending=sum(queue.pending for queue in queues))
    return {
        "spans": SPANS,
        "span": span,
        "chosen": chosen,
        "queues": queues,
        "history": history,
        "throughput": throughput_chart(history),
        "backlog": backlog_chart(history),
        "relays": admin.live_relays(),
        "fault_counts": admin.fault_counts(),
    }


def jobs(admin: Admin, params: Params) -> Context:
    wanted: dict[str, Any] = {name: params[name] for name in _TEXT_FILTERS if name in params}
    if "batch_id" in params:
        wanted["batch_id"] = _parse_id("the batch", params["batch_id"])
    if "parent_id" in params:
        wanted["parent_id"] = _parse_id("the parent", params["parent_id"])
    return {"wanted": wanted, **admin.job_page(params.get("after"), ROWS, **wanted)._asdict()}


def job(admin: Admin, params: Params) -> Context:
    detail = admin.job(_parse_id("a job ID", params["id"]))
    timeline = [
        (detail.job.accepted_at, "accepted", detail.job),
        *((run.started_at, "started", run) for run in detail.runs[-ROWS:]),
        *((step.recorded_at, "step", step) for step in detail.steps[-ROWS:]),
        *((event.at, "diagnostic", event) for event in detail.diagnostics[-ROWS:]),
        *((run.ended_at, "ended", run) for run in detail.runs[-ROWS:] if run.ended_at),
        *((repair.at, "repair", repair) for repair in detail.audit[-ROWS:]),
    ]
    timeline.sort(key=lambda entry: entry[0])
    longest = max(len(detail.runs), len(detail.steps), len(detail.diagnostics), len(detail.audit))
    workflow = read_workflow(admin, detail.job.id, params)
    return detail._asdict() | {"timeline": timeline, "cut": longest > ROWS, "workflow": workflow}


def faults(admin: Admin, params: Params) -> Context:
    return {"faults": admin.faults(FAULT_ROWS), "counts": admin.fault_counts()}


def keys(admin: Admin, params: Params) -> Context:
    return _paged(admin.keys(params.get("after"), ROWS + 1), "key")


def relays(admin: Admin, params: Params) -> Context:
    fleet = admin.incarnations(FLEET_ROWS, ENDED_ROWS)
    return {"fleet": fleet, "counts": admin.incarnation_counts()}


def batches(admin: Admin, params: Params) -> Context:
    return _paged(admin.batches(_parse_after(params), ROWS + 1), "id")


def schedules(admin: Admin, params: Params) -> Context:
    order = _one_of("order", params.get("order", "soonest"), ("soonest", "name"))
    prefix = params.get("prefix", "")
    page = admin.schedule_page(params.get("after"), ROWS, prefix, order == "soonest")
    return {"order": order, "prefix": prefix, **page._asdict()}


def audit(admin: Admin, params: Params) -> Context:
    return _paged(admin.audit(_parse_after(params), ROWS + 1), "id")


def confirm(admin: Admin, params: Params) -> Context:
    action, subject = parse_repair(params)
    return {
        "action": action,
        "noun": SUBJECTS[action],
        "subject": subject,
        "back": local_path(params.get("back", "")),
        "incarnation": admin.incarnation(subject) if action == "declare_dead" else None,
    }


PAGES: dict[str, Page] = {
    "/": overview,
    "/jobs": jobs,
    "/jobs/{id}": job,
    "/faults": faults,
    "/keys": keys,
    "/relays": relays,
    "/batches": batches,
    "/batches/{id}": batch,
    "/schedules": schedules,
    "/audit": audit,
    "/repairs/{action}": confirm,
}


def find(admin: Admin, text: str) -> str:
    """The path of the page for a job's ID, a key, an event ID or a task."""
    if not text:
        return "/jobs"
    with suppress(InvalidRequest, JobNotFound):  # Then it is not a job's ID.
        return f"/jobs/{admin.job(_parse_id('a job ID', text.removeprefix('#'))).job.id}"
    for name in ("key", "event_id", "task"):
        wanted: dict[str, Any] = {name: text}
        if admin.job_page(limit=1, **wanted).jobs:
            return f"/jobs?{urlencode(wanted)}"
    if any(total.task == text for total in admin.totals()):
        return f"/jobs?{urlencode({'task': text})}"
    raise JobNotFound(f"no job has {text!r} as its ID, key, event ID or task")


def parse_repair(params: Params) -> tuple[str, str]:
    action, subject = _one_of("the repair", params["action"], SUBJECTS), params.get("subject", "")
    if SUBJECTS[action] == "Job":
        _parse_id("a job ID", subject)
    return action, subject


def parse_shown_at(params: Params) -> datetime | None:
    """When the page with a repair's button was made."""
    try:
        return datetime.fromisoformat(params["shown_at"]) if "shown_at" in params else None
    except ValueError:
        raise InvalidRequest(f"shown_at must be an ISO time, not {params['shown_at']!r}") from None


def _one_of(what: str, text: str, choices: Collection[str]) -> str:
    if text not in choices:
        raise InvalidRequest(f"{what} must be one of {', '.join(choices)}, not {text!r}")
    return text


def _parse_id(what: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text):
        raise InvalidRequest(f"{what} must be a whole number above 0, not {text!r}")
    return int(text)


def _parse_after(params: Params) -> int | None:
    return _parse_id("after", params["after"]) if "after" in params else None


def _paged(rows: Sequence[object], field: str) -> Context:
    after = getattr(rows[ROWS - 1], field) if len(rows) > ROWS else None
    return {"rows": rows[:ROWS], "next": after}
