from datetime import UTC, datetime, timedelta

import pytest

from jobledger import InvalidRequest
from jobledger.features.schedules.schedule import check_timing
from jobledger.features.schedules.slots import Timing

BERLIN = "Europe/Berlin"
# Berlin's clocks change at 01:00 UTC on these days.
SPRING, AUTUMN = datetime(2027, 3, 28, tzinfo=UTC), datetime(2027, 10, 31, tzinfo=UTC)
HOUR = timedelta(hours=1)


def slots_between(slots, after, until):
    while (after := slots.next_after(after)) <= until:
        yield after


@pytest.mark.parametrize(
    ("cron", "day", "hours"),
    [
        ("30 2 * * *", SPRING, [1]),
        ("0,30 2,3 * * *", SPRING, [1, 1.5]),
        ("30 2 * * *", AUTUMN, [0.5]),
        ("0 30 2 * * *", SPRING, [1]),
        ("0 30 2 * * *", AUTUMN, [0.5]),
        ("*/30 2 * * *", SPRING, []),
        ("*/30 2 * * *", AUTUMN, [0, 0.5, 1, 1.5]),
        ("0 3 * * *", AUTUMN, [2]),
        ("30 * * * *", SPRING, [-0.5, 0.5, 1.5, 2.5]),
        ("30 * * * *", AUTUMN, [-0.5, 0.5, 1.5, 2.5]),
    ],
)
def test_clock_changes(cron, day, hours):
    found = slots_between(Timing(cron, None, BERLIN), day - HOUR, day + 3 * HOUR)
    assert list(found) == [day + n * HOUR for n in hours]


@pytest.mark.parametrize("cron", ["30 2 * * *", "0,45 1-3 * * *", "*/20 * * * *", "*/20 2 * * *"])
@pytest.mark.parametrize(
    ("zone", "change"),
    [
        (BERLIN, SPRING + HOUR),
        (BERLIN, AUTUMN + HOUR),
        # These clocks move by half an hour.
        ("Australia/Lord_Howe", datetime(2027, 4, 3, 15, tzinfo=UTC)),
    ],
)
def test_the_slots_are_the_same_whenever_one_looks(cron, zone, change):
    slots, start = Timing(cron, None, zone), change - 30 * HOUR
    every = list(slots_between(slots, start, change + 60 * HOUR))
    for minutes in range(-120, 180, 5):
        now = change + timedelta(minutes=minutes)
        assert slots.next_after(now) == min(slot for slot in every if slot > now)
        assert slots.last_between(start, now) == max(slot for slot in every if slot <= now)


def test_a_long_outage_has_one_slot():
    slots = Timing("* * * * * *", None, BERLIN)
    assert slots.last_between(SPRING, AUTUMN + timedelta(seconds=0.5)) == AUTUMN
    assert slots.last_between(AUTUMN, AUTUMN + timedelta(seconds=0.5)) is None


def first_slots(cron, tz="UTC"):
    timing, slots = check_timing(cron, None, tz), [SPRING]
    for _ in range(40):
        slots.append(timing.next_after(slots[-1]))
    return slots


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("@daily", "0 0 * * *"),
        (" @Midnight\n", "0 0 * * *"),
        ("@hourly", "0 * * * *"),
        ("@weekly", "0 0 * * sun"),
        ("@monthly", "0 0 1 * *"),
        ("@yearly", "0 0 1 1 *"),
        ("@annually", "0 0 1 1 *"),
        ("@every 15m", "*/15 * * * *"),
        ("@every 1h 60m", "0 */2 * * *"),
        ("0\t9 * * Monday-Friday", "0 9 * * 1-5"),
        ("0 9 * Sept,july tues,THURS", "0 9 * 7,9 2,4"),
        ("0 9, 17 * * *", "0 9,17 * * *"),
        ("0 9 * * sat-sun", "0 9 * * 0,6"),
        ("0 9 * * mon-sun", "0 9 * * *"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 22-4/2 1 nov-feb *", "0 22,0,2,4 1 11,12,1,2 *"),
        ("0 9 * * friL", "0 9 * * 5L"),
        ("0 9 * * mon#2 # the second Monday", "0 9 * * 1#2"),
        ('"0 9 * * *"', "0 9 * * *"),
        ("/20 * * * *", "*/20 * * * *"),
        ("0 9 ? * 1", "0 9 * * mon"),
        ("0 15 10 ? * MON#2", "15 10 * * 1#2"),
        ("0 0/5 14 L * ? *", "*/5 14 L * *"),
    ],
)
def test_cron_lines_as_people_write_them(written, plain):
    assert first_slots(written) == first_slots(plain)


@pytest.mark.parametrize("line", ["CRON_TZ=Europe/Berlin @daily", "TZ=Europe/Berlin 0 0 * * *"])
def test_a_line_may_name_its_zone(line):
    assert first_slots(line) == first_slots("0 0 * * *", BERLIN) != first_slots("0 0 * * *")


@pytest.mark.parametrize(
    ("cron", "every", "tz", "cause"),
    [
        ("@reboot", None, "UTC", "lifespan"),
        ("@fortnightly", None, "UTC", "@weekly"),
        ("@every 0s", None, "UTC", "above 0"),
        ("0 0 12 ? * 2", None, "UTC", "name the days"),
        ("0 12 * * ? *", None, "UTC", "no year"),
        ("0 0 12 * * ? 2030", None, "UTC", "no year"),
        ("0 3 * * * /bin/backup", None, "UTC", "no command"),
        ("0 25-2 * * *", None, "UTC", "bad hour"),
        ("# nothing", None, "UTC", "number of fields"),
        ("TZ=Asia/Tokyo @daily", None, BERLIN, "only one"),
        (None, None, "UTC", "either cron or every"),
        ("@daily", 60, "UTC", "either cron or every"),
        (None, 1.5, "UTC", "whole seconds"),
        (None, 0, "UTC", "above 0"),
        (None, "5m", "UTC", "seconds or a timedelta"),
        (None, 86400, BERLIN, "no time zone"),
    ],
)
def test_bad_timings_are_refused(cron, every, tz, cause):
    with pytest.raises(InvalidRequest, match=cause):
        check_timing(cron, every, tz)


def test_every_counts_from_the_epoch():
    timing = check_timing(None, timedelta(seconds=7), "UTC")
    slot = timing.next_after(SPRING)
    assert slot.timestamp() % 7 == 0 and 0 < (slot - SPRING).total_seconds() <= 7
    assert timing.next_after(slot) == slot + timedelta(seconds=7)
    assert timing.last_between(SPRING, slot + timedelta(days=7, seconds=6)) == slot + timedelta(7)
