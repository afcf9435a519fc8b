"""Reading durations and times as people write them and commands print them."""

import re
from datetime import UTC, datetime, timedelta

from jobledger.errors import InvalidRequest

_UNITS = {
    spelling: seconds
    for spellings, seconds in {
        "ms millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w wk week weeks": 7 * 86400,
    }.items()
    for spelling in spellings.split()
}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) *([A-Za-z]+),? *")
_CLOCK = re.compile(r"([0-9]{1,9}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)$")


def parse_age(text: str) -> float:
    """Seconds, from text such as "90s", "1h30m" or "01:30:00". A bare number is refused."""
    spelt = _CLOCK.sub(r"\1h \2m \3s", text.strip())
    parts = _PART.findall(spelt)
    # "M" is refused, since other tools read it as months.
    known = all(unit.lower() in _UNITS and unit != "M" for _, unit in parts)
    if not parts or not known or _PART.sub("", spelt):
        raise InvalidRequest(f"{text!r} is not a duration such as 90s, 15m, 1h30m, 30 days or 2w")
    return sum(float(number) * _UNITS[unit.lower()] for number, unit in parts)


def parse_time(text: str) -> datetime:
    spelt = re.sub(r" *(UTC|GMT)$", "Z", text.strip().upper())
    try:
        moment = datetime.fromisoformat(spelt)
    except ValueError:
        try:
            age = parse_age(re.sub(r"(?i)^now$", "0s", re.sub(r"(?i) +ago$", "", text.strip())))
            return datetime.now(UTC) - timedelta(seconds=age)
        except (InvalidRequest, OverflowError):
            raise InvalidRequest(
                f"{text!r} is neither an age such as 2h nor a time such as '2030-01-31 09:00'"
            ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
