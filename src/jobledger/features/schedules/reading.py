"""Reading schedules."""

import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from jobledger.checks import check_count, check_name
from jobledger.db.operation import Operation, Query
from jobledger.errors import InvalidRequest
from jobledger.features.schedules.firing import in_utc
from jobledger.features.schedules.schedule import Definition
from jobledger.features.schedules.slots import Timing

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


class Schedule(NamedTuple):
    """A schedule's definition and present state, from `ledger.schedules`. Times are in UTC.

    name, task: Its name, and the task that it submits.
    cron, every, tz: Its timing. Either `cron` is set, or `every`, in seconds.
    declared: True if it is declared in code, and False if it was put at run time.
    next_slot: When it fires next. None while it is paused.
    last_slot, last_job_id: Its latest slot and that slot's job, or None if it was skipped.
    seen_at: When a relay that declares it last checked it.
    error: Why `next_slot` is late, if it is.
    args, context, options: Its request's arguments, context and other options, as JSON.
    """

    name: str
    task: str
    cron: str | None
    every: int | None
    tz: str
    declared: bool
    paused: bool
    next_slot: datetime | None
    last_slot: datetime | None
    last_job_id: int | None
    seen_at: datetime | None
    error: str | None
    options: dict[str, Any] | None
    args: dict[str, Any] | None
    context: dict[str, Any] | None

    @property
    def timing(self) -> str:
        """The timing in words, as in "every 15 min" or "@daily, Asia/Tokyo"."""
        if not (every := self.every):
            return str(self.cron) if self.tz == "UTC" else f"{self.cron}, {self.tz}"
        return next(f"every {every // size} {unit}" for unit, size in _UNITS if every % size == 0)

    def state_at(self, now: datetime) -> str:
        """The state at the time `now`: "active", "paused", "late" or "unserved".

        It is "late" if a slot cannot fire, or is 20 seconds overdue. It is "unserved" if it is
        declared in code, but no relay has declared it for a minute.
        """
        if self.paused:
            return "paused"
        if self.declared and not (self.seen_at and now - self.seen_at < timedelta(minutes=1)):
            return "unserved"
        is_overdue = self.next_slot and now - self.next_slot > timedelta(seconds=20)
        return "late" if self.error or is_overdue else "active"

    def next_slots(self, count: int = 3) -> list[datetime]:
        """The next `count` times at which it fires, from `next_slot`. Empty while it is paused."""
        check_count("count", count, most=10_000)
        slots, timing = [self.next_slot] if self.next_slot else [], _timing_of(self)
        with suppress(InvalidRequest):  # A relay that cannot read it either says so, in `error`.
            while 0 < len(slots) < count:
                slots.append(timing.next_after(slots[-1]))
        return slots


class SchedulePage(NamedTuple):
    """One page of schedules. Pass `next` as `after` for the following page; it is None on the
    last."""

    schedules: list[Schedule]
    next: str | None


_SELECT = """
select coalesce(json_agg(r), '[]')::text from (
    select name, task, cron, every, tz, declared, paused_at is not null as paused, next_slot,
        last_slot, last_job_id, seen_at, error, options, greatest(since, last_slot) as bound, {more}
    from {{schema}}.schedules where {where} order by {order} limit %s::text::integer) r"""
_PAYLOADS, _NO_PAYLOADS = "args, context", "null as args, null as context"
# The upper bound sorts after every name that has the prefix.
_HAS_PREFIX = "name between %s::text and %s::text || repeat(chr(1114111), 50)"
# A schedule's place in the order of next slots, in microseconds since the epoch. Those with none
# come last.
_PLACE = "coalesce(extract(epoch from next_slot) * 1000000, 1e18)::bigint"


def read_schedule(name: str) -> Operation[Schedule | None]:
    rows = yield from _read("name = %s::text", [name], 1, _PAYLOADS)
    return _from_row(rows[0]) if rows else None


def read_by_name(prefix: str, after: str, limit: int) -> Operation[list[Schedule]]:
    where, params = f"{_HAS_PREFIX} and name > %s::text", [prefix, prefix, after]
    return list(map(_from_row, (yield from _read(where, params, limit, _PAYLOADS))))


def read_page(prefix: str, after: str | None, limit: int, soonest: bool) -> Operation[SchedulePage]:
    """A page without arguments or contexts. The cursor `after` is a `_PLACE`, a space and a
    name."""
    place, _, name = (after or "0 ").partition(" ")
    if not (place.isascii() and place.isdigit() and int(place[:20]) <= 10**18):
        raise InvalidRequest(f"after must be the `next` of an earlier page, not {after!r}")
    params = [prefix, prefix, name and check_name("after", name)]
    if soonest:
        where, order = f"(%s::text::bigint, %s::text) < ({_PLACE}, name)", f"{_PLACE}, name"
        params.insert(2, place)
    else:
        where, order = "name > %s::text", "name"
    more = f"{_NO_PAYLOADS}, {_PLACE} as place"
    rows = yield from _read(f"{_HAS_PREFIX} and {where}", params, limit + 1, more, order)
    following = "{place} {name}".format_map(rows[limit - 1]) if rows[limit:] else None
    return SchedulePage(list(map(_from_row, rows[:limit])), following)


def not_yet_stored(definition: Definition) -> Schedule:
    """The `Schedule` of a declaration that no relay has stored yet."""
    options = json.loads(definition.options)
    context = options.pop("context", None)
    return Schedule(
        *(definition.name, options.pop("task"), *definition.timing, True, False),
        *(definition.timing.next_after(datetime.now(UTC)), None, None, None, None),
        *(options, json.loads(definition.arguments), context),
    )


def _read(
    where: str, params: list[str], limit: int, more: str, order: str = "name"
) -> Operation[list[dict[str, Any]]]:
    # Parameters and the result are text, which every driver that a caller may use treats alike.
    select = _SELECT.format(more=more, where=where, order=order)
    ((text,),) = yield Query(select, (*params, str(limit)))
    rows: list[dict[str, Any]] = json.loads(text)
    return rows


def _from_row(row: dict[str, Any]) -> Schedule:
    times = {
        name: row[name] and in_utc(row[name]) for name in ("next_slot", "last_slot", "seen_at")
    }
    schedule = Schedule._make((row | times)[name] for name in Schedule._fields)
    if schedule.next_slot is None and not schedule.paused:
        with suppress(InvalidRequest):  # As in `next_slots`.
            first = _timing_of(schedule).next_after(in_utc(row["bound"]))
            return schedule._replace(next_slot=first)
    return schedule


def _timing_of(schedule: Schedule) -> Timing:
    return Timing(schedule.cron, schedule.every, schedule.tz)
