"""When a schedule fires. Every instant in and out is in UTC.

A cron expression with a fixed hour and minute follows the wall clock: a time that the spring change
skips fires as the gap ends, and a time that the autumn change repeats fires the first time. One
whose hour or minute starts with `*` follows elapsed time through both.
"""

from datetime import UTC, datetime, timedelta
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from jobledger.errors import InvalidRequest
from jobledger.features.schedules.cron import expand

_EPOCH = datetime.fromtimestamp(0, UTC)
# ZoneInfo itself keeps only eight, and reads the others' files again.
_zone = cache(ZoneInfo)


class Timing(NamedTuple):
    """As it is stored: `cron`, or else `every` in seconds."""

    cron: str | None
    every: int | None
    tz: str

    def next_after(self, instant: datetime) -> datetime:
        """Raises InvalidRequest if the expression or the zone cannot be read here."""
        if self.every:
            step = timedelta(seconds=self.every)
            return _EPOCH + ((instant - _EPOCH) // step + 1) * step
        try:
            slot = _CronSlots(expand(self.cron or ""), _find_zone(self.tz)).next_after(instant)
        except CronSimError as error:
            raise InvalidRequest(
                f"cron {self.cron!r} cannot be read ({str(error).lower()}); write minute, hour, "
                "day of month, month and day of week, such as '30 3 * * mon-fri', with no year "
                "and no command"
            ) from None
        if slot is None:
            raise InvalidRequest(f"cron {self.cron!r} matches no date; check its days and months")
        return slot

    def last_between(self, after: datetime, until: datetime) -> datetime | None:
        """The latest slot in (after, until]. It searches by halving, since a long outage has
        millions."""
        latest = None
        while (slot := self.next_after(after)) <= until:
            latest = after = slot
            middle = after + (until - after) / 2
            if (later := self.next_after(middle)) <= until:
                latest = after = later
            else:
                until = middle
        return latest


def _find_zone(key: str) -> ZoneInfo:
    try:
        return _zone(key)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidRequest(
            f"there is no time zone {key!r}; use an IANA name, such as 'Europe/Berlin'"
        ) from None


class _CronSlots(NamedTuple):
    cron: str
    zone: ZoneInfo

    def next_after(self, instant: datetime) -> datetime | None:
        # cronsim is given wall times only: with a zone it repeats or misses slots at some changes.
        local = instant.astimezone(self.zone).replace(tzinfo=None)
        first, second = self._readings(local)
        # In the first round of a repeated hour, earlier wall times are still to come.
        start = local - (second - first) if instant == first else local
        follows_wall = not any(field.startswith("*") for field in self.cron.split()[-5:-3])
        soonest = None
        for wall in CronSim(self.cron, start):
            first, second = self._readings(wall)
            while follows_wall and first > second:
                wall = wall.replace(second=0) + timedelta(minutes=1)
                first, second = self._readings(wall)
            if first > second:
                continue
            if first > instant:
                return min(first, soonest or first)
            if second > instant and not follows_wall:
                soonest = soonest or second
        return soonest

    def _readings(self, wall: datetime) -> tuple[datetime, datetime]:
        """The two instants that a wall time can mean. They are equal, except that the first is
        earlier if the time repeats, and later if it is skipped."""
        local = wall.replace(tzinfo=self.zone, fold=0)
        return local.astimezone(UTC), local.replace(fold=1).astimezone(UTC)
