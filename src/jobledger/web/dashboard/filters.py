"""The filters of a list of jobs: as a URL and a form have them, and as `Admin` takes them."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypeAlias

from jobledger.durations import parse_time
from jobledger.errors import InvalidRequest
from jobledger.web.dashboard.params import Params, parse_id

Query: TypeAlias = dict[str, list[str]]

LABELS = {
    "state": "State",
    "task": "Task",
    "queue": "Queue",
    "has": "Argument or context",
    "args": "Argument",
    "context": "Context",
    "key": "Key",
    "event_id": "Event ID",
    "group": "Group",
    "waiting_on": "Waiting on",
    "fingerprint": "Cause",
    "batch_id": "Batch ID",
    "parent_id": "Started by job",
    "audit_id": "Repair",
    "id": "Job ID",
    "since": "Ended or failed since",
    "until": "Ended or failed before",
    "accepted_since": "Accepted since",
    "accepted_until": "Accepted before",
}
VALUES = ("has", "args", "context")
_IDS = ("batch_id", "parent_id", "audit_id", "id")
_TIMES = ("since", "until", "accepted_since", "accepted_until")

# For each repair: the states of the jobs that it can change, and those that it takes by default.
_CHANGES = {
    "retry": ("failed", "cancelled", "retrying", "backoff", "held"),
    "cancel": (
        *("pending", "ready", "running", "scheduled"),
        *("backoff", "waiting", "held", "retrying"),
    ),
}
_USUAL = {"retry": ["failed", "retrying"], "cancel": ["pending"]}


def read_query(params: Params) -> Query:
    query = {name: params.getlist(name) for name in LABELS if name in params}
    if "state" in query:
        query["state"] = ",".join(query["state"]).lower().replace(" ", "").split(",")
    return query


def parse_filters(query: Query) -> dict[str, Any]:
    filters: dict[str, Any] = {}
    for name, texts in query.items():
        if name in _IDS:
            filters[name] = [parse_id(LABELS[name], text) for text in texts]
        elif name in _TIMES:
            filters[name] = parse_time(texts[-1])
        else:
            filters[name] = _parse_pairs(texts) if name in VALUES else texts
    return filters


def as_query(filters: Mapping[str, Any]) -> Query:
    """The reverse of `parse_filters`. An age such as "2h" comes back as a fixed time."""
    return {name: _as_texts(value) for name, value in filters.items()}


def states_to_repair(action: str, query: Query) -> list[str]:
    """The query's states that the repair can change. Empty if there is none."""
    if "state" not in query:
        is_chosen = query.keys() & {"id", "audit_id", "waiting_on"}
        return list(_CHANGES[action]) if is_chosen and action == "retry" else _USUAL[action]
    states = ("retrying" if (action, s) == ("retry", "pending") else s for s in query["state"])
    return [state for state in dict.fromkeys(states) if state in _CHANGES[action]]


def _parse_pairs(texts: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, found, value = map(str.strip, text.partition("="))
        if not name or not found:
            raise InvalidRequest(f"write a name and its value, as in customer=7, not {text!r}")
        if pairs.setdefault(name, value) != value:
            raise InvalidRequest(f"a job must match every value, so give {name} only once")
    return pairs


def _as_texts(value: Any) -> list[str]:
    if isinstance(value, datetime):
        return [value.isoformat(" ")]
    if isinstance(value, dict):
        return [f"{name}={each}" for name, each in value.items()]
    return [str(each) for each in (value if isinstance(value, list) else [value])]
