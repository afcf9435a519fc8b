"""How the templates write values."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any

from markupsafe import Markup

from jobledger.plurals import count_of

# The most that is shown of one argument list, result or error.
SHOWN_CHARACTERS = 20_000

# Control characters, marks that reverse the text after them, and lone surrogates.
_UNSHOWABLE = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def escape_controls(value: object) -> object:
    if value is None:
        return ""
    if isinstance(value, str) and not isinstance(value, Markup):
        return _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], value)
    return value


def editable_json(value: object) -> str:
    """The whole value, written so that a text field sends it back unchanged."""
    text = json.dumps(value, ensure_ascii=False, indent=2)
    return _UNSHOWABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def format_seconds(seconds: float) -> str:
    """Round to two or three digits, in a suitable unit."""
    unit, size = next(
        (it for it in _UNITS if seconds >= 2 * it[1]), ("s", 1) if seconds >= 1 else ("ms", 0.001)
    )
    value = seconds / size
    return f"{round(value, 1):g} {unit}" if value < 10 else f"{value:,.0f} {unit}"


def _shorten(text: str) -> str:
    if len(text) <= SHOWN_CHARACTERS:
        return text
    half = SHOWN_CHARACTERS // 2
    gap = f"{len(text) - 2 * half:,} characters left out; `jobledger show ID --json` has them all"
    return f"{text[:half]}\n… {gap} …\n{text[-half:]}"


def _pretty(value: object) -> str:
    flat = json.dumps(value, ensure_ascii=False)
    if len(flat) < SHOWN_CHARACTERS:
        return _shorten(json.dumps(value, ensure_ascii=False, indent=2))
    return _shorten(flat)


def _span(length: timedelta) -> str:
    seconds = abs(length.total_seconds())
    for unit, size in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds // size:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def _ago(at: datetime, now: datetime) -> str:
    if abs(now - at) < timedelta(seconds=1):
        return "now"
    return f"{_span(now - at)} ago" if at < now else f"in {_span(now - at)}"


def _label_cells(row: Markup, headings: Sequence[str]) -> Markup:
    """On a phone a row is a card, in which each cell shows its own heading."""
    before, *cells = row.split(Markup("<td"))
    return before + Markup().join(
        Markup('<td data-label="{}"{}').format(heading.lstrip("#_"), cell)
        for heading, cell in zip(headings, cells, strict=True)
    )


FILTERS: dict[str, Callable[..., Any]] = {
    "ago": _ago,
    "count_of": count_of,
    "first_line": lambda text: (text or "").partition("\n")[0],
    "flat": lambda value: json.dumps(value, ensure_ascii=False),
    "label_cells": _label_cells,
    "number": "{:,}".format,
    "pretty": _pretty,
    "seconds": format_seconds,
    "sentence": lambda text: text[:1].upper() + text[1:1000],
    "shorten": _shorten,
    "span": _span,
    "utc": lambda at: f"{at:%Y-%m-%d %H:%M:%S} UTC",
    "words": lambda word: word.replace("_", " "),
}
