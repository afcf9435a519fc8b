"""Cron lines as people write them, put into the form that cronsim reads."""

import re
from functools import lru_cache

from jobledger.errors import InvalidRequest

NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_DAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_MONTHS = (
    *("", "january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
# The values of each field, from the seconds to the day of the week.
_VALUES = (range(60), range(60), range(24), range(1, 32), range(1, 13), range(7))
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def split_line(line: str) -> tuple[str, str | None]:
    """The expression, without quotes or a comment, and the time zone that leads the line."""
    text = " ".join(re.sub(r"(^|\s)#.*", "", line).split()).strip("'\"` ")
    if zoned := re.fullmatch(r"(?:CRON_)?TZ=(\S+) (.*)", text):
        return zoned[2], zoned[1].strip("'\"")
    return text, None


def seconds_in(expression: str) -> int | None:
    """The interval of `@every 1h30m`."""
    if not (found := re.fullmatch(r"@every((?: ?[0-9]{1,12}[dhms])+)", expression.lower())):
        return None
    return sum(int(n) * _SECONDS[unit] for n, unit in re.findall(r"(\d+)(\D)", found[1]))


@lru_cache(maxsize=4096)
def expand(expression: str) -> str:
    """The expression as six fields, with numbers in place of names. cronsim checks the rest."""
    text = expression.lower()
    if text.startswith("@") and text not in NICKNAMES:
        instead = "use @ledger.lifespan, or " if text == "@reboot" else ""
        raise InvalidRequest(
            f"cron {expression!r} cannot be read; {instead}write {', '.join(NICKNAMES)}, "
            "an interval such as '@every 1h30m', or five fields"
        )
    fields = re.sub(r" ?, ?", ",", NICKNAMES.get(text, text)).split()
    if len(fields) in (6, 7) and "?" in fields[3:6]:
        _refuse_numbered_days(expression, fields[5])
        if fields[6:] == ["*"]:  # Every year.
            del fields[6]
    if len(fields) == 5:
        fields.insert(0, "0")
    if len(fields) != 6:
        return text
    for day in (3, 5):
        fields[day] = "*" if fields[day] == "?" else fields[day]
    fields[4], fields[5] = _numbered(fields[4], _MONTHS), _numbered(fields[5], _DAYS)
    return " ".join(
        ",".join(_plain_term(term, values) for term in field.split(","))
        for field, values in zip(fields, _VALUES, strict=True)
    )


def _refuse_numbered_days(expression: str, days: str) -> None:
    if re.search(r"(?<![#/\d])\d", days):
        raise InvalidRequest(
            f"cron {expression!r} may count Sunday as 0 or, as Quartz does, as 1; name the days "
            "of the week, as in 'mon-fri'"
        )


def _numbered(field: str, names: tuple[str, ...]) -> str:
    """A name may be cut to three letters or more. A day may have an L after it."""

    def number(word: re.Match[str]) -> str:
        for given, rest in ((word[0], ""), (word[0].removesuffix("l"), "l")):
            for place, name in enumerate(names):
                if name.startswith(given):
                    return f"{place}{rest}"
        return word[0]

    return re.sub(r"[a-z]{3,}", number, field)


def _plain_term(term: str, values: range) -> str:
    """Reads `/5` as `*/5`, and spells out a range that wraps round, such as fri-mon or 22-2."""
    if term.startswith("/"):
        return f"*{term}"
    if not (span := re.fullmatch(r"([0-9]{1,2})-([0-9]{1,2})(?:/([1-9][0-9]?))?", term)):
        return term
    first, last = int(span[1]), int(span[2])
    # Sunday is 7 as well as 0.
    is_sunday = first == 7 == len(values)
    if first <= last or last not in values or not (first in values or is_sunday):
        return term
    wrapped = [*range(first, values.stop), *range(values.start, last + 1)]
    return ",".join(map(str, wrapped[:: int(span[3] or 1)]))
