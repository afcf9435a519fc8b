"""Moving the ledger's clock forward."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from itertools import groupby
from operator import attrgetter
from typing import Any

from jobledger.checks import Duration, check_seconds
from jobledger.db.greenlets import in_greenlet
from jobledger.db.operation import Operation, Query, run_call
from jobledger.errors import InvalidRequest
from jobledger.features.schedules.firing import Plan, fire_slots
from jobledger.features.schedules.schedule import Definition, declared_in
from jobledger.features.schedules.scheduler import IN_FORCE, declare_schedules
from jobledger.features.schedules.slots import Timing
from jobledger.ledger import Ledger
from jobledger.testing.ledgers import use_transaction

MAX_SLOTS = 10_000

_READ_CLOCK = Query("select date_part('epoch', {schema}._read_clock())")
_LIST_COMING = """select name, declared, cron, every, tz from {schema}.schedules
    where paused_at is null and coalesce(next_slot <= %s, true)"""


def advance(ledger: Ledger, by: Duration, *, tx: Any = None) -> None:
    """Move the ledger's clock forward by seconds or a timedelta. Python's clock does not move.

        advance(ledger, timedelta(days=1))
        drain(ledger)

    Delays, backoff and waits pass, and each schedule submits a job for each time that is passed.
    With `tx`, it happens in that transaction. Raises InvalidRequest if that is over 10,000 jobs.
    """
    _advance(ledger, by, tx, can_await=False)


async def aadvance(ledger: Ledger, by: Duration, *, tx: Any = None) -> None:
    """Move the ledger's clock forward. The async twin of `advance`."""
    await in_greenlet(_advance, ledger, by, tx, can_await=True)


def _advance(ledger: Ledger, by: Duration, tx: Any, can_await: bool) -> None:
    with use_transaction(ledger, tx, can_await):
        ledger._database.run(_move_clock(check_seconds("by", by), declared_in(ledger._store)))


def _move_clock(seconds: float, declared: Mapping[str, Definition]) -> Operation[None]:
    """Also submits the job of each slot that is passed."""
    standings = yield from declare_schedules(declared)
    in_force = {name for name, standing, _ in standings if standing == IN_FORCE}
    now = datetime.fromtimestamp((yield _READ_CLOCK)[0][0], UTC)
    until = now + timedelta(seconds=seconds)
    passed: list[Plan] = []
    for name, is_declared, *stored in (yield Query(_LIST_COMING, (until,))):
        if is_declared and name not in in_force:
            continue
        timing = Timing(*stored)
        slot = timing.next_after(now)
        while slot <= until:
            passed.append(Plan(name, None, slot, slot := timing.next_after(slot)))
            if len(passed) > MAX_SLOTS:
                raise InvalidRequest(f"that passes over {MAX_SLOTS:,} slots; advance by less")
    yield from run_call("_shift_clock", seconds)
    for _, together in groupby(sorted(passed, key=attrgetter("slot", "name")), attrgetter("slot")):
        yield from fire_slots(list(together))
