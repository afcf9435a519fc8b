"""Dates and times as people write them: 31/01/2027, 1/31/2027 3:05 PM, 31 Jan 2027."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time
from typing import Any

from jobledger.features.batches.files.conventions import Convention
from jobledger.features.batches.files.numbers import TO_ASCII
from jobledger.features.batches.files.options import BadCell

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
_TIME = re.compile(
    r"(?:^|[T\s,]+|\s+at\s+)(\d\d?)(:\d\d(?::\d\d(?:[.,]\d+)?)?)\s*(?:([ap])\.?m\.?)?"
    r"\s*(Z|UTC|GMT)?\s*([-+]\d\d(?::?\d\d)?)?$",
    re.I | re.A,
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+", re.I)
_PARTS = re.compile(r"(\d{1,4}|[a-z]{3,9})[-/., ]+(\d\d?|[a-z]{3,9})[-/., ]+(\d{1,4})\.?", re.A)
_ALL_DATES = re.compile(r"(?:\d{4}-\d\d-\d\d\n)*+", re.A).fullmatch
_ALL_MOMENTS = re.compile(r"(?:\d{4}-\d\d-\d\d(?:[T ]\d\d:[\d:.Z+-]+)?\n)*+", re.A).fullmatch


class Dates:
    """Reads the cells of a column of this `kind`. A `pattern` is one for `strptime`."""

    def __init__(self, kind: str, convention: Convention, pattern: str | None) -> None:
        self._kind, self._convention, self._pattern = kind, convention, pattern

    def read_plain(self, cells: list[str]) -> list[Any] | None:
        """The fast path. None unless every cell is in ISO 8601."""
        text = "\n".join(cells) + "\n"
        with suppress(ValueError):
            if self._kind == "date" and not self._pattern and _ALL_DATES(text):
                return list(map(date.fromisoformat, cells))
            if self._kind == "date-time" and not self._pattern and _ALL_MOMENTS(text):
                return list(map(datetime.fromisoformat, cells))
        return None

    def read(self, line: int, cell: str) -> Any:
        if len(cell) > 100:
            return cell
        text = cell.translate(TO_ASCII)
        clock = _TIME.search(text)
        try:
            if self._kind == "time":
                return _read_time(clock) if clock and not clock.start() else cell
            if (moment := self._read_whole(text)) is None:
                day = self._read_date(line, text[: clock.start()] if clock else text)
                if day is None:
                    return cell
                moment = datetime.combine(day, _read_time(clock) if clock else time())
        except ValueError:
            raise BadCell("there is no such date or time") from None
        if self._kind == "date" and moment.time() != time():
            raise BadCell("it has a time of day, and the task takes only a date")
        return moment.date() if self._kind == "date" else moment

    def _read_whole(self, text: str) -> datetime | None:
        if moment := self._read_pattern(text):
            return moment
        if re.fullmatch(r"[12]\d{7}(T\d{4,6}Z?)?", text):
            return datetime.fromisoformat(text)
        if re.fullmatch(r"\d{9,10}(\.\d+)?|\d{12,13}", text):
            seconds = float(text)
            return datetime.fromtimestamp(seconds / 1000 if seconds > 1e11 else seconds, UTC)
        if re.fullmatch(r"-?\d+([.,]\d+)?", text):
            raise BadCell(
                "it is a number, such as a spreadsheet keeps for a date; format the column as "
                "dates there and save it again, or pass --date-format"
            )
        return None

    def _read_pattern(self, text: str) -> datetime | None:
        with suppress(ValueError, re.error):
            return datetime.strptime(text, self._pattern) if self._pattern else None  # noqa: DTZ007
        return None

    def _read_date(self, line: int, text: str) -> date | None:
        """None if it is not a date in a known form. The task's validators then judge the cell."""
        if moment := self._read_pattern(text):
            return moment.date()
        plain = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", _WEEKDAY.sub("", text).lower())
        if not (parts := _PARTS.fullmatch(plain)):
            return None
        first, second, third = parts.groups()
        if len(first) == 4 and first.isdigit():
            return date(int(first), _read_month(second), int(third))
        if self._pattern:
            raise BadCell(f"it is not written as --date-format {self._pattern!r} says")
        if len(third) != 4:
            raise BadCell(
                f"{text!r} does not give its century; pass its layout, as in --date-format "
                "%d/%m/%y, where 69 to 99 are in the 1900s"
            )
        if first.isalpha() or second.isalpha():
            is_day_first = second.isalpha()
        else:
            is_day_first = self._find_order(line, text, int(first), int(second)) == "day-first"
        day, month = (first, second) if is_day_first else (second, first)
        return date(int(third), _read_month(month), int(day))

    def _find_order(self, line: int, text: str, first: int, second: int) -> str:
        if first == second or min(first, second) > 12:
            return "day-first"
        if max(first, second) > 12:
            self._convention.show(way := "day-first" if first > 12 else "month-first")
            return way
        # No country writes the month first with points.
        return self._convention.choose(line, text, "day-first" if "." in text else None)


def _read_month(text: str) -> int:
    if text.isdigit():
        return int(text)
    for number, name in enumerate(_MONTHS, 1):
        if name.startswith(text):
            return number
    raise BadCell("its month is not in English; write the month's number")


def _read_time(clock: re.Match[str]) -> time:
    hours, rest, half, utc, offset = clock.groups("")
    if half and not 1 <= int(hours) <= 12:
        raise ValueError(hours)
    hour = int(hours) % 12 + 12 * (half.lower() == "p") if half else int(hours)
    return time.fromisoformat(f"{hour:02}{rest}{offset or ('Z' if utc else '')}")
