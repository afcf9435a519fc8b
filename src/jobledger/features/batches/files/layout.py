"""Finding a table's separator and its header, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from jobledger.errors import InvalidRequest
from jobledger.features.batches.files.options import FileOptions, fold

_SEPARATORS = ",;\t|"
# A number, a date or an email address. A row that has one is unlikely to be the header.
_IS_DATA = re.compile(r"[-+(]?\d[\d\s.,:/T)-]*|\S+@\S+\.\w+").fullmatch


class Layout(NamedTuple):
    separator: str
    # The lines on which the header starts and ends.
    first_line: int
    last_line: int
    names: list[str]


class _Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


def split_rows(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=strict)


def find_layout(lines: list[str], known: Collection[str], options: FileOptions) -> Layout | None:
    """`known` has the task's argument names, after `fold`. Returns None if the lines are blank."""
    separators = options.get("separator") or _SEPARATORS
    if told := re.match(r'"?sep=(.)', lines[0] if lines else ""):
        separators, lines = options.get("separator") or told[1], ["\n", *lines[1:]]
    best: tuple[tuple[Any, ...], Layout] | None = None
    for separator in separators:
        rows = _read_sample(lines, separator)
        if not rows:
            return None
        if (place := _find_header(rows, known, options.get("header_line"))) is None:
            continue
        header = rows[place]
        width = len(header.cells)
        alike = sum(len(row.cells) == width for row in rows[place:])
        score = (
            _count_known(header, known),
            width > 1,
            alike,
            not any(map(_IS_DATA, header.cells)),
            width,
        )
        if best is None or score > best[0]:
            best = score, Layout(separator, *header)
    if best is None:
        raise InvalidRequest(f"line {options.get('header_line')} has no names of columns")
    (matches, *_, has_names, _), layout = best
    if not (matches or has_names or options.get("header_line")):
        raise InvalidRequest(
            f"line {layout.first_line} looks like data, and not like the names of columns; put the "
            "names of the arguments above it, or say where they are with --header-line"
        )
    return layout


def _read_sample(lines: list[str], separator: str) -> list[_Row]:
    """The rows of these lines, except empty ones and code fences."""
    reader, rows, line = split_rows(lines, separator), [], 1
    # The error is reported later, when the rows are read with the chosen separator.
    with suppress(csv.Error):
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]) and not cells[0].startswith("```"):
                rows.append(_Row(line, reader.line_num, cells))
            line = reader.line_num + 1
    return rows


def _count_known(row: _Row, known: Collection[str]) -> int:
    return len({fold(cell) for cell in row.cells if cell}.intersection(known))


def _find_header(rows: list[_Row], known: Collection[str], line: int | None) -> int | None:
    if line is not None:
        return next((n for n, row in enumerate(rows) if row.first_line == line), None)
    counts = [_count_known(row, known) for row in rows]
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    used = len({n for row in rows if len(row.cells) == width for n in _filled(row)})
    first = next((n for n in range(len(rows)) if not _is_title(rows, n, used)), 0)
    return counts.index(max(counts)) if max(counts) > counts[first] else first


def _filled(row: _Row) -> list[int]:
    return [n for n, cell in enumerate(row.cells) if cell]


def _is_title(rows: list[_Row], place: int, used: int) -> bool:
    """Whether the row is a title above the table, which has values in `used` columns."""
    row, below = rows[place], rows[place + 1 : place + 2]
    first, filled = row.cells[0], _filled(row)
    if not below:
        return False
    if first.endswith(":") and len(filled) <= 2:
        return True
    if first.startswith("#") and len(filled) == 1:
        return True
    if any(map(_IS_DATA, below[0].cells)) and below[0].first_line == row.last_line + 1:
        # A row right above data is the header, unless that "data" is a detail of the title, such as
        # "Date,2027".
        return len(_filled(below[0])) <= 2 < used
    is_apart = below[0].first_line > row.last_line + 1
    if used == 1:
        return is_apart and " " in first and below[0].cells[0].isidentifier()
    return filled == [0] or (len(filled) <= used / 2 and used > 2)
