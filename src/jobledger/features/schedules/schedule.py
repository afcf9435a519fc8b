"""A schedule's definition, checked as it is declared or put."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime, tzinfo
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from jobledger.checks import Duration, check_name, check_seconds, check_text
from jobledger.engine.store import Store
from jobledger.engine.submit.requests import Request, digest_of, encode_options, options_of
from jobledger.errors import InvalidRequest
from jobledger.features.schedules.cron import seconds_in, split_line
from jobledger.features.schedules.slots import Timing


class Definition(NamedTuple):
    """The fields are those of the SQL type `_definition`."""

    name: str
    # A summary of the request and the timing, for telling whether they have changed.
    definition: str
    task: str
    cron: str | None
    every: int | None
    tz: str
    options: str
    arguments: str

    @property
    def timing(self) -> Timing:
        return Timing(self.cron, self.every, self.tz)


def check_schedule_name(name: Any) -> str:
    return check_name("a schedule name", name)


def define(name: str, request: Request[Any], timing: Timing) -> Definition:
    options = options_of(request)
    if fixed := options.keys() & {"event_id", "run_at"}:
        raise InvalidRequest(f"each slot has its own {min(fixed)}; leave it out of the request")
    if "depends_on" in options:
        raise InvalidRequest("a slot waits for no other job; leave depends_on out of the request")
    text = f"{digest_of(request)} {timing.tz} {timing.cron or f'every {timing.every}'}"
    if context := options.get("context"):
        text += f" {json.dumps(context, sort_keys=True)}"
    stored = encode_options({"wake": check_schedule_name(name)} | options)
    return Definition(name, text, options["task"], *timing, stored, request.arguments)


class Placed(NamedTuple):
    """A schedule that was declared on a ledger from `on`, and so for that database alone."""

    store: Store
    definition: Definition


def add_schedule(store: Store, name: str, request: Request[Any], timing: Timing) -> None:
    new = define(name, request, timing)
    everywhere, placed = store.registry.of_type(Definition), store.registry.of_type(Placed)
    namesakes = [each for each in placed.values() if each.definition.name == name]
    if store is store.origin:
        clashes = bool(namesakes) or everywhere.setdefault(name, new).definition != new.definition
    else:
        earlier = [each.definition.definition for each in namesakes if each.store is store]
        clashes = name in everywhere or earlier not in ([], [new.definition])
        if not clashes and not earlier:
            placed[f"{name} ({len(namesakes) + 1})"] = Placed(store, new)
    if clashes:
        raise InvalidRequest(f"schedule {name!r} is declared twice; give one of them another name")


def declared_in(store: Store) -> Mapping[str, Definition]:
    here = {
        definition.name: definition
        for named, definition in list(store.registry.of_type(Placed).values())
        if named is store or named.database.has_address_of(store.database)
    }
    return store.registry.of_type(Definition) | here


def check_timing(cron: str | None, every: Duration | None, tz: str | ZoneInfo) -> Timing:
    zone = check_name("tz", str(tz) if isinstance(tz, tzinfo) else tz)
    if (cron is None) == (every is None):
        raise InvalidRequest("pass either cron or every, as in cron='0 3 * * *' or every=300")
    if cron is not None:
        cron, own_zone = split_line(check_text("cron", cron))
        if own_zone and zone not in ("UTC", own_zone):
            raise InvalidRequest(f"cron names the zone {own_zone!r} and tz {zone!r}; give only one")
        zone, every = own_zone or zone, seconds_in(cron)
    if every is None:
        timing = Timing(cron, None, zone)
        timing.next_after(datetime.now(UTC))
        return timing
    if not (seconds := check_seconds("every", every, positive=True)).is_integer():
        raise InvalidRequest(f"every must be whole seconds, not {every!r}")
    if zone != "UTC":
        raise InvalidRequest("every counts from the epoch, in no time zone; with tz, pass cron")
    return Timing(None, int(seconds), zone)
