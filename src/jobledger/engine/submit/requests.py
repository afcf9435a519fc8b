"""A request: a job that is checked and encoded, but not yet accepted."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, Generic, Literal, Protocol, TypedDict, TypeVar

from pydantic_core import from_json, to_json

from jobledger.checks import (
    Duration,
    check_id,
    check_moment,
    check_name,
    check_seconds,
    check_text,
    check_word,
)
from jobledger.core.owner import OnBusy
from jobledger.db.operation import SEPARATOR
from jobledger.engine.store import Store, running
from jobledger.engine.submit.context import check_context, check_context_size, read_variables
from jobledger.errors import InvalidRequest
from jobledger.options import check_priority
from jobledger.tracing import current_trace

R = TypeVar("R", covariant=True)

# The limits of one atomic submit. A batch has none.
MAX_REQUESTS = 1_000_000
MAX_BYTES = 256 * 1024 * 1024
MAX_PREREQUISITES = 10_000

_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


class HasId(Protocol):
    """A job, or a snapshot of one."""

    @property
    def id(self) -> int: ...


class SubmitOptions(TypedDict, total=False):
    """The options of `task.using(...)`. A duration is a number of seconds or a `timedelta`.

    - `key`: jobs with the same key run one at a time, in order
    - `on_busy`: if the key has a job already: "queue", "reject", "replace" or "coalesce"
    - `event_id`: a repeat of the submit with this ID returns the first job
    - `delay`: start no sooner than this long from now
    - `run_at`: start no sooner than this time, which needs a time zone
    - `wake`: a tag: the job replaces the key's unstarted jobs that have the same tag
    - `max_delay`: the longest that new jobs with the same `wake` tag can postpone a start
    - `priority`: higher starts first
    - `queue`: a queue other than the task's
    - `expires`: cancel the job if it has not started this long after it fell due
    - `context`: small JSON that the handler reads as `run.context`
    - `group`: a name such as a tenant's; groups take turns
    - `depends_on`: jobs, or their IDs, that must be done before this one starts
    """

    key: str | None
    on_busy: Literal["queue", "reject", "replace", "coalesce"] | OnBusy
    event_id: str | None
    delay: Duration | None
    run_at: datetime | None
    wake: str | None
    max_delay: Duration | None
    priority: int
    queue: str | None
    expires: Duration | None
    context: Mapping[str, Any] | None
    group: str | None
    depends_on: Iterable[HasId | int] | None


class Request(Generic[R]):
    """A job that is ready to be submitted. Make one with `task.request(...)`; that stores nothing.

    Pass it to `ledger.submit_many`, `batch.add`, `run.call`, `run.gather` or a schedule. `options`
    (which include the task's name) and `arguments` are JSON text.

        requests = [charge.request(order_id) for order_id in order_ids]
        jobs = ledger.submit_many(requests)
    """

    __slots__ = ("arguments", "options")

    def __init__(self, options: str, arguments: str) -> None:
        self.options = options
        self.arguments = arguments

    def __repr__(self) -> str:
        return f"Request({self.options})"


def check_request(request: object) -> Request[Any]:
    if not isinstance(request, Request):
        raise InvalidRequest(
            f"expected a request, as made by task.request(...), not {type(request).__name__}"
        )
    return request


def options_of(request: Request[Any]) -> dict[str, Any]:
    options: dict[str, Any] = from_json(check_request(request).options)
    return options


def digest_of(request: Request[Any]) -> str:
    """A hash of the task, options and arguments. The order of keys and the context do not count."""
    options, arguments = from_json(f"[{request.options},{request.arguments}]")
    options.pop("context", None)
    options.pop("depends_on_ledgers", None)
    text = _sorted_json([options, arguments])
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _prerequisites(value: Any) -> dict[str, Any]:
    """The options for `depends_on`: the jobs' IDs, and the ledgers that the handles came from."""
    if not isinstance(value, Iterable) or isinstance(value, str | bytes):
        raise InvalidRequest(f"depends_on must be a list of jobs or their IDs, not {value!r}")
    listed = list(islice(value, MAX_PREREQUISITES + 1))
    if len(listed) > MAX_PREREQUISITES:
        raise InvalidRequest(
            f"a job depends on at most {MAX_PREREQUISITES:,}; for more, use a batch"
        )
    ids = set(map(_prerequisite_id, listed))
    stores = {job._store for job in listed if hasattr(job, "_store")}
    ledgers = set(map(_ledger_of, stores))
    return {"depends_on": sorted(ids), "depends_on_ledgers": sorted(ledgers)}


def _prerequisite_id(job: Any) -> int:
    # The `id` of anything else, such as a batch or a model's row, would name some unrelated job.
    if hasattr(job, "id") and not (hasattr(job, "snapshot") or hasattr(job, "waiting_on")):
        raise InvalidRequest(
            f"depends_on takes jobs, their snapshots or their IDs, not a {type(job).__name__}"
        )
    getattr(job, "_receipt", None)  # Raises if `configure` has since named another database.
    return check_id("a job in depends_on", getattr(job, "id", job))


def _ledger_of(store: Store) -> str:
    if not store.database.ledger_id:
        store.database.check()  # Only the database can say which ledger it is.
    return f"{store.database.ledger_id} {store.database.identity.name}"


def _check_same_ledger(store: Store, options: str) -> None:
    if set(from_json(options).get("depends_on_ledgers", ())) - {_ledger_of(store)}:
        raise InvalidRequest(
            "depends_on has a job of another database, where its ID means something else; a job "
            "can depend only on those of its own ledger"
        )


def _check_event_id(what: str, value: Any) -> str:
    if check_text(what, value).startswith("schedule:"):
        raise InvalidRequest("event IDs that start with schedule: are reserved; choose another")
    return str(value)


_CHECKS: dict[str, Any] = {
    "key": check_text,
    "event_id": _check_event_id,
    "wake": check_text,
    "queue": check_name,
    "group": check_name,
    "delay": check_seconds,
    "max_delay": lambda what, value: check_seconds(what, value, positive=True),
    "run_at": check_moment,
    "depends_on": lambda what, value: _prerequisites(value),
    "priority": check_priority,
    "expires": lambda what, value: check_seconds(what, value, positive=True),
    "context": check_context,
    "on_busy": lambda what, value: check_word(what, value, *OnBusy),
}
# What None means for the options that a job would otherwise inherit.
_CLEARED = {"expires": "infinity", "context": None, "group": None}


def with_options(base: dict[str, Any], options: SubmitOptions) -> dict[str, Any]:
    merged = base.copy()
    for name, value in options.items():
        if name not in _CHECKS:
            raise InvalidRequest(f"there is no option {name!r}; there are tx, {', '.join(_CHECKS)}")
        if name == "context" and value is not None and merged.get(name):
            merged[name] = merged[name] | check_context(name, value)
        elif name == "depends_on":
            merged |= _CHECKS[name](name, () if value is None else value)
        elif value is not None:
            merged[name] = _CHECKS[name](name, value)
        elif name in _CLEARED:
            merged[name] = _CLEARED[name]
        elif name != "queue":
            merged.pop(name, None)
    if merged.get("on_busy") == "queue":
        del merged["on_busy"]
    if "on_busy" in merged and "key" not in merged:
        raise InvalidRequest("on_busy needs a key: pass key=... with it")
    if not merged.get("depends_on", True):
        del merged["depends_on"], merged["depends_on_ledgers"]
    if "depends_on" in merged and "wake" in merged:
        raise InvalidRequest("pass depends_on or wake, not both")
    if "delay" in merged and "run_at" in merged:
        raise InvalidRequest("pass delay or run_at, not both")
    if "max_delay" in merged:
        _check_debounce(merged)
    return merged


def _check_debounce(options: dict[str, Any]) -> None:
    if not (options.keys() >= {"key", "wake"} and options.keys() & {"delay", "run_at"}):
        raise InvalidRequest(
            "max_delay bounds a timer that is set again: pass key, wake and delay with it"
        )
    if options["max_delay"] < options.get("delay", 0):
        raise InvalidRequest("max_delay must be at least delay")


def encode_options(options: dict[str, Any]) -> str:
    return to_json(options).decode()


def collect(requests: Iterable[Request[R]]) -> list[Request[R]]:
    """The requests as a list. Raises as soon as they pass a limit, without reading the rest."""
    listed, size = [], 0
    for request in islice(requests, MAX_REQUESTS + 1):
        listed.append(request if type(request) is Request else check_request(request))
        if (size := size + len(request.arguments)) > MAX_BYTES:
            raise _too_large()
    if len(listed) > MAX_REQUESTS:
        raise InvalidRequest(f"one submit takes {MAX_REQUESTS:,} requests; use ledger.batch()")
    return listed


def _too_large() -> InvalidRequest:
    return InvalidRequest(f"one submit takes {MAX_BYTES >> 20} MiB; use ledger.batch()")


def encode_requests(
    store: Store, requests: Sequence[Request[Any]], **inherited: Any
) -> tuple[str, str]:
    """The two texts that `_parse_requests` takes. `inherited` is added to the options of each."""
    try:
        arguments = SEPARATOR.join([request.arguments for request in requests])
    except AttributeError:
        raise InvalidRequest("expected requests, as made by task.request(...)") from None
    options = complete_options(store, requests, **inherited)
    text = options[0] if options.count(options[0]) == len(options) else f"[{','.join(options)}]"
    if len(text) + len(arguments) > MAX_BYTES:
        raise _too_large()
    return text, arguments


def complete_options(store: Store, requests: Sequence[Request[Any]], **inherited: Any) -> list[str]:
    """Each request's options, with what it takes from the code that submits it."""
    context = read_variables(store.registry)
    if (handler := running.get()) is not None:
        inherited |= handler.passed_on(store)
        context = inherited.pop("context", {}) | context
    if (trace := current_trace()) is not None:
        inherited["trace"] = trace
    options = [request.options for request in requests]
    completed = {own: _complete_options(own, inherited, context) for own in set(options)}
    for own in completed:
        if '"depends_on_ledgers":' in own:
            _check_same_ledger(store, own)
    return [completed[own] for own in options]


def _complete_options(own: str, inherited: dict[str, Any], context: dict[str, Any]) -> str:
    if not context and '"context":' not in own:
        return f"{encode_options(inherited)[:-1]},{own[1:]}" if inherited else own
    options = inherited | from_json(own)
    if (given := options.pop("context", {})) is not None and (
        kept := {name: value for name, value in (context | given).items() if value is not None}
    ):
        check_context_size(encode_options(kept))
        options["context"] = kept
    return encode_options(options)
