"""Working out the slots of due schedules, and firing them. One that cannot fire delays no other."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from pydantic_core import from_json, to_json

from jobledger.clock import monotonic
from jobledger.db.connection import is_timeout
from jobledger.db.operation import Operation, call, run_call
from jobledger.errors import DatabaseUnavailable, InvalidRequest, LedgerError
from jobledger.features.schedules.slots import Timing
from jobledger.relay.refusals import raise_if_general
from jobledger.service import Stalled

log = logging.getLogger("jobledger.relay")

MAX_ROWS, MAX_BYTES = 1000, 8 * 1024 * 1024
# Seconds for working out slots, and for halving after a refusal. The rest stays due for the next
# call.
MAX_PLANNING, MAX_SPLITTING = 0.1, 1.0
# Longer than the wait before a refused schedule is tried again.
REPORT_REFUSAL_FOR = 10.0


class Plan(NamedTuple):
    name: str
    guard: str | None
    # None if it only needs its next slot stored.
    slot: datetime | None
    following: datetime


def in_utc(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone(UTC)


def fire_slots(plans: Sequence[Plan]) -> Operation[tuple[int, dict[str, list[str]]]]:
    """Returns how many schedules moved on to their next slot and, for each full queue, the names of
    those that could not."""
    planned = to_json([plan._asdict() for plan in plans]).decode()
    ((handled, put_off),) = yield call("_fire_schedules", planned)
    return handled, put_off


class Firer:
    """Fires due schedules for one relay, and remembers the last refusal."""

    def __init__(self) -> None:
        self._refusal, self._refused_at = "", float("-inf")

    def fire_due(self, names: Collection[str] | None = None) -> Operation[list[str]]:
        """Fire the declared schedules with these names or, with None, those that were put. Returns
        the names of those that it took up, or none if it could neither fire nor postpone any."""
        chosen = None if names is None else json.dumps(list(names))
        at, rows = from_json(
            (yield from run_call("_find_due_schedules", chosen, MAX_ROWS, MAX_BYTES))
        )
        now, plans, taken = in_utc(at), [], []
        unreadable: defaultdict[str, list[str]] = defaultdict(list)
        # Schedules that fall due together mostly share their timing.
        find_slots, deadline = cache(_find_slots), monotonic() + MAX_PLANNING
        for name, guard, cron, every, tz, next_slot, after in rows:
            try:
                slots = find_slots(Timing(cron, every, tz), next_slot or after, not next_slot, now)
                plans.append(Plan(name, guard, *slots))
            except InvalidRequest as error:
                unreadable[str(error)].append(name)
            taken.append(name)
            if monotonic() > deadline:
                break
        handled = 0
        for reason, alike in unreadable.items():
            handled += yield from _postpone(alike, reason)
            self._note_refusal(alike[0], reason)
        if plans:
            handled += yield from self._fire_apart(plans, monotonic() + MAX_SPLITTING)
        return taken if handled else []

    def report(self) -> Operation[None]:
        """Fails while a schedule is being refused, so that the relay's health shows it."""
        if monotonic() < self._refused_at + REPORT_REFUSAL_FOR:
            raise Stalled(self._refusal)
        yield from ()

    def _note_refusal(self, name: str, reason: str) -> None:
        self._refusal, self._refused_at = f"schedule {name!r} cannot fire: {reason}", monotonic()

    def _fire_apart(self, plans: Sequence[Plan], deadline: float) -> Operation[int]:
        """Fire them. If the database refuses or makes them wait, halve them until the cause is
        alone, and postpone that one."""
        try:
            handled, put_off = yield from fire_slots(plans)
        except LedgerError as error:
            # As when a caller's open transaction is racing for the key.
            had_to_wait = isinstance(error, DatabaseUnavailable) and is_timeout(error)
            if not had_to_wait:
                raise_if_general(error)
            if half := len(plans) // 2:
                handled = yield from self._fire_apart(plans[:half], deadline)
                if monotonic() < deadline:
                    handled += yield from self._fire_apart(plans[half:], deadline)
                return handled
            if not had_to_wait:
                self._note_refusal(plans[0].name, str(error))
            reason = "it waits for another transaction's lock" if had_to_wait else str(error)
            return (yield from _postpone([plans[0].name], reason))
        for queue, names in put_off.items():
            handled += yield from _postpone(names, f"queue {queue!r} holds its max_pending jobs")
        return handled


def _find_slots(
    timing: Timing, start: str, is_only_a_bound: bool, now: datetime
) -> tuple[datetime | None, datetime]:
    """The latest slot that is due, if any, and the next. `start` is the earliest slot that has not
    fired or, with `is_only_a_bound`, a time before that slot."""
    first = timing.next_after(in_utc(start)) if is_only_a_bound else in_utc(start)
    if first > now:
        return None, first
    if (following := timing.next_after(first)) > now:
        return first, following
    return timing.last_between(first, now), timing.next_after(now)


def _postpone(names: list[str], reason: str) -> Operation[int]:
    if newly := (yield from run_call("_postpone_schedules", json.dumps(names), reason)):
        more = f" and {len(newly) - 1} more" if newly[1:] else ""
        log.warning("schedule %r%s cannot fire yet: %s", newly[0], more, reason)
    return len(names)
