"""Checks the filters of a search, and converts them to the SQL type `_job_filter`."""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from difflib import get_close_matches
from typing import Any, NamedTuple, TypeAlias, TypedDict

from jobledger.checks import MAX_ID, check_count, check_id, check_text, check_time, check_word
from jobledger.errors import InvalidRequest
from jobledger.features.messages.subscriptions import TOPIC

Texts: TypeAlias = str | Iterable[str] | None
Ids: TypeAlias = int | Iterable[int] | None
Values: TypeAlias = Mapping[str, str | int | float | bool | None] | None

SETTLED = ("done", "failed", "cancelled")
# The columns of the view `queues` for pending jobs.
STAGES = ("ready", "running", "scheduled", "backoff", "waiting", "held")
STATES = ("pending", *SETTLED, *STAGES, "retrying")
# Each start of `waiting_on`, and the stage of the jobs that show it. "" stands for several.
PHRASES = {
    "ready": "ready",
    "running": "running",
    "not due": "scheduled",
    "backoff": "backoff",
    "merged": "waiting",
    "sleeping": "scheduled",
    "signal": "waiting",
    "children": "waiting",
    "depends on": "waiting",
    "batch": "waiting",
    "held": "held",
    "unrouted": "held",
    **dict.fromkeys(("stopping", "behind", "paused", "limit", "unserved"), ""),
}
# A job whose timer is due shows as ready, but keeps its stage until a relay moves it.
_ALSO = {"ready": ("scheduled", "backoff", "waiting")}
_TIMES = ("since", "until", "accepted_since", "accepted_until")
_VALUES = ("args", "context", "has")
_COUNTED = {"state", "task", "queue", "batch_id", "fingerprint"}
MAX_CHOICES = 1000
# The task under which `totals` counts the topics that have no row of their own.
OTHER_TOPICS = f"{TOPIC}(other)"


class JobFilters(TypedDict, total=False):
    """The filters of a search or a repair. A job must match all that are given.

    A list matches any of its values, and None matches every job. `state` is "pending", "done",
    "failed", "cancelled", "retrying", or a column of `queues` such as "running". `since` and
    `until` are about when a job settled or, while it is pending, when it last failed or else was
    accepted. `args`, `context` and `has` (either of them) take values by name, at any depth.
    `last_id` leaves out jobs with a higher ID.

        admin.jobs(task="charge", state=["failed", "retrying"], args={"customer": 7})
    """

    id: Ids
    state: Texts
    task: Texts
    queue: Texts
    key: Texts
    event_id: Texts
    group: Texts
    fingerprint: Texts
    waiting_on: Texts
    batch_id: Ids
    parent_id: Ids
    audit_id: Ids
    since: datetime | None
    until: datetime | None
    accepted_since: datetime | None
    accepted_until: datetime | None
    args: Values
    context: Values
    has: Values
    last_id: int | None


class CheckedFilters(NamedTuple):
    """The filters that were given, with each name or ID as a list."""

    given: dict[str, Any]
    # Only jobs with a lower ID match.
    below: int

    @property
    def reads_values(self) -> bool:
        return any(name in self.given for name in _VALUES)

    @property
    def is_indexed(self) -> bool:
        """Whether an index finds the matches, so that a page never takes long."""
        phrases = self.given.get("waiting_on", ())
        may_be_settled = not phrases and set(self.given.get("state", SETTLED)) & set(SETTLED)
        if self.reads_values or "accepted_until" in self.given:
            return False
        return all(map(_stage_of, phrases)) and not ("group" in self.given and may_be_settled)

    @property
    def is_counted(self) -> bool:
        """Whether the stored sums give the number of matches, with no search."""
        if self.below < MAX_ID or self.given.keys() - _COUNTED:
            return False
        if any(task.startswith(TOPIC) for task in self.given.get("task", ())):
            return False  # The topic may be summed under OTHER_TOPICS.
        states = set(self.given.get("state", ()))
        by_error = "fingerprint" in self.given or ("retrying" in states and "pending" not in states)
        return not by_error or not ("batch_id" in self.given or states & set(STAGES))

    def as_json(self) -> str:
        states = set(self.given.get("state", STATES))
        stages = None if states & {"pending", "retrying"} else states & set(STAGES)
        if phrases := self.given.get("waiting_on"):
            states -= set(SETTLED)
            if stages is None and all(named := {_stage_of(phrase) for phrase in phrases}):
                stages = named.union(*(_ALSO.get(stage, ()) for stage in named))
        fields: dict[str, Any] = self.given | {
            "stages": None if stages is None else sorted(stages),
            "settled_states": sorted(states & set(SETTLED)),
            "needs_run": states - set(SETTLED) == {"retrying"},
        }
        for name in fields.keys() & _VALUES:
            fields[name] = [_json_path(*item) for item in fields[name].items()]
        return json.dumps(fields, default=datetime.isoformat)

    def __str__(self) -> str:
        """For the audit. It leaves out the values of arguments, which some roles may not read."""
        return " ".join(
            f"{name}={value.isoformat() if name in _TIMES else ','.join(map(str, value))}"
            for name, value in self.given.items()
        )[:1000]


def check_filters(filters: Mapping[str, Any]) -> CheckedFilters:
    """A misspelt filter is refused, since it would match every job."""
    given: dict[str, Any] = {}
    for name, value in filters.items():
        check_word("a filter", name, *JobFilters.__annotations__)
        if value is None or name == "last_id":
            continue
        if name in _TIMES:
            given[name] = check_time(name, value)
        elif name not in _VALUES:
            many = isinstance(value, Iterable) and not isinstance(value, str | bytes)
            given[name] = list(
                dict.fromkeys(_check_one(name, v) for v in (value if many else [value]))
            )
            check_count(f"the number of values of {name}", len(given[name]), 0, MAX_CHOICES)
        elif checked := _check_values(name, value):
            given[name] = checked
    if "since" in given and "until" in given and given["since"] > given["until"]:
        raise InvalidRequest("since is later than until; swap them")
    last_id = filters.get("last_id")
    return CheckedFilters(
        given, MAX_ID if last_id is None else check_count("last_id", last_id, 0, MAX_ID - 1) + 1
    )


def unknown_name_error(what: str, name: str, known: Collection[str]) -> InvalidRequest:
    folded = {each.casefold(): each for each in sorted(known)}
    if nearest := get_close_matches(name.casefold(), folded, 1):
        hint = f"did you mean {folded[nearest[0]]!r}?"
    elif known:
        hint = (
            f"there are {', '.join(list(folded.values())[:20])}{' and more' * (len(folded) > 20)}"
        )
    else:
        hint = "there is none yet"
    return InvalidRequest(f"there is no {what} {name!r}; {hint}")


def _check_one(name: str, value: Any) -> Any:
    if name in ("id", "batch_id", "parent_id", "audit_id"):
        return check_id(name, value)
    text = check_text(name, value, 1024)
    word = text.strip().lower()
    if name == "state":
        if (state := word.replace("canceled", "cancelled")) not in STATES:
            raise unknown_name_error("state", text, STATES)
        return state
    if name == "waiting_on":
        for phrase in PHRASES:
            spelt = word[: len(phrase)].replace("_", " ").replace("-", " ")
            if spelt and phrase.startswith(spelt):
                # What follows may be a name, whose case matters.
                return spelt + text.strip()[len(spelt) :]
        raise unknown_name_error("reason to wait", text, PHRASES)
    return word if name == "fingerprint" else text


def _stage_of(text: str) -> str:
    stages = {stage for phrase, stage in PHRASES.items() if phrase.startswith(text[: len(phrase)])}
    return stages.pop() if len(stages) == 1 else ""


def _check_values(what: str, values: Any) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise InvalidRequest(f"{what} must be a dict such as {{'customer': 7}}, not {values!r}")
    for name, value in values.items():
        check_text(f"a name in {what}", name)
        if isinstance(value, str):
            check_text(f"{what}[{name!r}]", value or " ", 8192)
        elif not isinstance(value, int | None) and not (
            isinstance(value, float) and math.isfinite(value)
        ):
            raise InvalidRequest(
                f"{what}[{name!r}] must be a str, a number, a bool or None; "
                "name a nested value as in 'order.id'"
            )
    return dict(values)


def _json_path(name: str, value: Any) -> str:
    """A JSON path that finds the name at any depth. It matches both 7 and "7"."""
    literals = {_literal(value), _literal(value if isinstance(value, str) else _literal(value))}
    with suppress(ValueError):
        parsed = json.loads(value) if isinstance(value, str) else value
        if isinstance(parsed, int | float | None) and _literal(parsed) == value:
            literals.add(value)
    members = {_literal(name), ".".join(map(_literal, name.split(".")))}
    tests = (f"@.{member} == {literal}" for member in members for literal in literals)
    return f"$.** ? ({' || '.join(sorted(tests))})"


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
