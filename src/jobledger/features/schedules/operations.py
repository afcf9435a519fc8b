"""What `ledger.schedules` does. It includes the declared schedules that no relay has stored yet."""

from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic_core import from_json, to_json

from jobledger.checks import check_audit, check_count, check_name
from jobledger.db.operation import Operation, run_call
from jobledger.engine.store import Store
from jobledger.engine.submit.accept import Receipt, read_acceptance
from jobledger.engine.submit.requests import (
    Request,
    check_request,
    complete_options,
    encode_options,
)
from jobledger.errors import InvalidRequest, JobNotFound
from jobledger.features.schedules import reading
from jobledger.features.schedules.reading import Schedule
from jobledger.features.schedules.schedule import (
    Definition,
    check_schedule_name,
    declared_in,
    define,
)
from jobledger.features.schedules.slots import Timing

PAGE = 1000
# Inherited options that concern one submit, and so must not be stored for every slot.
_NOT_KEPT = ("parent_id", "trace", "suppress_reports")
# If this host's clock is further ahead of the database's than this, a relay finds the first slot.
_CLOCK_MARGIN = timedelta(seconds=0.25)


def define_put(store: Store, name: str, request: Request[Any], timing: Timing) -> Definition:
    """The request takes its context and its group as a submit here would."""
    if check_schedule_name(name) in declared_in(store):
        raise _is_declared(name)
    (completed,) = complete_options(store, [check_request(request)])
    options = {each: value for each, value in from_json(completed).items() if each not in _NOT_KEPT}
    # A request from `ref` is unchecked, and would fail in every slot.
    store.registry.check_arguments(options["task"], request.arguments)
    return define(name, Request(encode_options(options), request.arguments), timing)


def put(definition: Definition, why: str | None, who: str | None) -> Operation[str]:
    answer = yield from _store(definition, False, *check_audit(why, who))
    if answer == "declared":
        raise _is_declared(definition.name)
    return answer


def get(store: Store, name: str) -> Operation[Schedule | None]:
    stored = yield from reading.read_schedule(check_schedule_name(name))
    declared = declared_in(store).get(name)
    return stored or (declared and reading.not_yet_stored(declared))


def list_schedules(
    store: Store, prefix: str, after: str | None, limit: int | None
) -> Operation[list[Schedule]]:
    prefix, after = check_prefix(prefix), "" if after is None else check_name("after", after)
    most = float("inf") if limit is None else check_count("limit", limit)
    found: dict[str, Schedule] = {}
    while len(found) < most:
        size = int(min(PAGE, most - len(found)))
        page = yield from reading.read_by_name(prefix, next(reversed(found), after), size)
        found |= {schedule.name: schedule for schedule in page}
        if len(page) < size:
            break
    for name, declared in declared_in(store).items():
        if name.startswith(prefix) and name > after and name not in found:
            found[name] = reading.not_yet_stored(declared)
    return [found[name] for name in sorted(found)[:limit]]


def check_prefix(prefix: str) -> str:
    return prefix if prefix == "" else check_name("prefix", prefix)


def delete(store: Store, name: str, why: str | None, who: str | None) -> Operation[str]:
    if check_schedule_name(name) in declared_in(store):
        stored = yield from reading.read_schedule(name)
        if stored is None or stored.declared:
            raise _is_declared(name)
    answer: str = yield from run_call("delete_schedule", name, *check_audit(why, who))
    if answer == "still_declared":
        raise _is_declared(name)
    return answer


def pause(store: Store, name: str, why: str | None, who: str | None) -> Operation[str]:
    return _change(store, "pause_schedule", name, *check_audit(why, who))


def resume(store: Store, name: str, why: str | None, who: str | None) -> Operation[str]:
    return _change(store, "resume_schedule", name, *check_audit(why, who))


def trigger(
    store: Store, name: str, why: str | None, who: str | None, in_callers: bool
) -> Operation[tuple[list[int], Receipt]]:
    mode = "caller" if in_callers else "notify"
    answer = yield from _change(store, "_trigger_schedule", name, mode, *check_audit(why, who))
    return read_acceptance(store, answer, notifies=True)


def _change(store: Store, function: str, name: str, *params: str | None) -> Operation[str]:
    answer = yield from run_call(function, check_schedule_name(name), *params)
    if answer in (None, "not_found") and (declared := declared_in(store).get(name)):
        yield from _store(declared, True, None, None)
        answer = yield from run_call(function, name, *params)
    if answer in (None, "not_found"):
        raise JobNotFound(f"no schedule {name!r} has been put, or declared by a relay")
    return str(answer)


def _store(
    definition: Definition, is_declared: bool, why: str | None, who: str | None
) -> Operation[str]:
    start = datetime.now(UTC) - _CLOCK_MARGIN
    first = definition.timing.next_after(start)
    asked = {"is_declared": is_declared, "counted_from": start, "first_slot": first}
    return run_call("_put_schedule", to_json(definition._asdict() | asked).decode(), why, who)


def _is_declared(name: str) -> InvalidRequest:
    return InvalidRequest(
        f"schedule {name!r} is declared in code, so change it there, or pause it. To free its "
        "name, remove the declaration, and delete it a minute after its last relay has stopped"
    )
