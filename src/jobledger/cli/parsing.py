"""Reading durations, times, lists and values as people write them and commands print them."""

import json
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any

import click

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
    """In seconds. It needs a unit."""
    spelt = _CLOCK.sub(r"\1h \2m \3s", text.strip())
    parts = _PART.findall(spelt)
    # Elsewhere, M is often a month.
    known = all(unit.lower() in _UNITS and unit != "M" for _, unit in parts)
    if not parts or not known or _PART.sub("", spelt):
        raise click.BadParameter(
            f"{text!r} is not a duration such as 90s, 15m, 1h30m, 30 days or 2w"
        )
    return sum(float(number) * _UNITS[unit.lower()] for number, unit in parts)


def parse_seconds(text: str | float) -> float:
    """A duration, or a bare number of seconds."""
    try:
        return float(text)
    except ValueError:
        return parse_age(str(text))


def parse_time(text: str) -> datetime:
    spelt = re.sub(r" *(UTC|GMT)$", "Z", text.strip().upper())
    try:
        moment = datetime.fromisoformat(spelt)
    except ValueError:
        try:
            age = parse_age(re.sub(r"(?i)^now$", "0s", re.sub(r"(?i) +ago$", "", text.strip())))
            return datetime.now(UTC) - timedelta(seconds=age)
        except (click.BadParameter, OverflowError):
            raise click.BadParameter(
                f"{text!r} is neither an age such as 2h nor a time such as '2030-01-31 09:00'"
            ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def split_names(context: object, option: object, given: Iterable[str]) -> tuple[str, ...]:
    """The callback of an option that is repeated, or lists names. `\\,` is a comma in a name."""
    names = (name for text in given for name in re.split(r"(?<!\\), *", text))
    return tuple(name.replace("\\,", ",") for name in names)


def parse_pair(text: str) -> tuple[str, str]:
    name, found, value = text.partition("=")
    if not name or not found:
        raise click.BadParameter(f"{text!r} is not NAME=VALUE, such as customer=7")
    return name, value


def parse_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None
    raise click.BadParameter("""it must be a JSON object, such as '{"id": 1}'""")
