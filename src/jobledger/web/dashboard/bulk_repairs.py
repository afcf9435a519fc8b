"""Retrying or cancelling many jobs. The repair keeps to what its preview counted."""

from datetime import timedelta
from functools import partial
from typing import Any

from jobledger.admin import Admin
from jobledger.durations import parse_time
from jobledger.errors import InvalidRequest
from jobledger.web.dashboard.filters import as_query, parse_filters, read_query, states_to_repair
from jobledger.web.dashboard.formats import count_of
from jobledger.web.dashboard.params import Context, Params, one_of, optional_id, parse_id
from jobledger.web.dashboard.progress import Work
from jobledger.web.dashboard.rendering import local_path
from jobledger.web.dashboard.repairs import Answer

SAMPLE_ROWS, MAX_LISTED = 10, 1000
# A job comes into one of these by being accepted, settling or failing, each of which has a time.
_TIMED_STATES = {"pending", "failed", "cancelled", "retrying"}
_CHANGED = ("retried", "cancelled", "stopping")


class _MoreThanCounted(Exception):
    pass


def preview(admin: Admin, params: Params) -> Context:
    action, filters = _parse(params)
    fingerprint = filters.get("fingerprint")
    return {
        "action": action,
        "query": as_query(filters),
        "back": local_path(params.get("back", "/jobs")),
        "causes": admin.errors(fingerprint=fingerprint) if fingerprint else [],
        "work": Work(partial(_count, admin, action, filters)),
    }


def apply_preview(admin: Admin, params: Params) -> Work:
    action, filters = _parse(params)
    if not {"jobs", "last_id", "shown_at"} <= params.keys():
        raise InvalidRequest("a repair of many jobs follows its preview; open that first")
    filters["last_id"] = optional_id(params, "last_id")
    if "listed" in params:
        filters["id"] = [parse_id("a job ID", text) for text in params["listed"].split()]
    # A job that has failed since was not counted, unless every pending job was.
    if filters["state"] != ["pending"] or "fingerprint" in filters:
        until = parse_time(params["shown_at"]) + timedelta(microseconds=1)
        filters["until"] = min(until, filters.get("until", until))
    counted = optional_id(params, "jobs") or 0
    return Work(partial(_repair, admin, action, filters, counted, params.get("why")))


def _parse(params: Params) -> tuple[str, dict[str, Any]]:
    action, query = one_of("the repair", params["action"], ("retry", "cancel")), read_query(params)
    if not query:
        raise InvalidRequest("tick some jobs or choose a filter first")
    if not (states := states_to_repair(action, query)):
        raise InvalidRequest(f"{action} changes no job that is {' or '.join(query['state'])}")
    return action, parse_filters(query) | {"state": states}


def _can_drift(filters: dict[str, Any]) -> bool:
    """Whether other jobs can come to match with no time that says when."""
    is_timed = _TIMED_STATES.issuperset(filters["state"]) and "waiting_on" not in filters
    return not is_timed and "id" not in filters


def _count(admin: Admin, action: str, filters: dict[str, Any], work: Work) -> Context:
    shown_at = admin.now()
    jobs, last_id = admin.preview(action, on_search=work.on_search, **filters)
    ids = []
    if not jobs:
        admin.check_names(**filters)
    elif jobs <= MAX_LISTED and _can_drift(filters):
        ids = admin.job_ids(on_search=work.on_search, **filters)[:MAX_LISTED]
        jobs = len(ids)
    return {
        "seen": {"jobs": jobs, "last_id": last_id, "shown_at": shown_at},
        "ids": ids,
        "sample": admin.job_page(None, SAMPLE_ROWS, **filters).jobs if jobs else [],
    }


def _repair(
    admin: Admin, action: str, filters: dict[str, Any], counted: int, why: str | None, work: Work
) -> Answer:
    def check_count(found: int) -> None:
        # On a busy ledger, a few jobs are always about to commit as the preview counts.
        if found > counted + (0 if _can_drift(filters) else counted // 100):
            raise _MoreThanCounted

    repair = partial(admin.retry if action == "retry" else admin.cancel, **filters, why=why)
    try:
        answers = repair(
            on_search=work.on_search, on_count=check_count, on_progress=work.on_progress
        )
    except _MoreThanCounted:
        return Answer("More jobs match than you saw, so nothing was done. Look again.", "warn")
    said = [f"{count_of(answers[word], 'job')} {word}." for word in _CHANGED if answers[word]]
    if (missed := counted - sum(answers[word] for word in _CHANGED)) > 0:
        said.append(f"Left alone: {count_of(missed, 'job')} that had changed since the preview.")
    return Answer(" ".join(said) or "No job matched.", "warn" if missed > 0 else "good")
