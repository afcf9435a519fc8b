"""The rows of CSV or TSV, as columns of text."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from jobledger.errors import InvalidRequest
from jobledger.features.batches.export_format import is_export
from jobledger.features.batches.files.layout import find_layout, split_rows
from jobledger.features.batches.files.options import FileOptions, Problems

_SAMPLE_LINES, _SAMPLE_CHARS = 100, 1024 * 1024
_IS_TOTAL = re.compile(
    r"((grand|sub) ?)?(totals?|sum|summe|gesamt|totaal|totale):?", re.I
).fullmatch
_IS_AMOUNT = re.compile(r"[\W\d]*").fullmatch
_IS_UNIT = re.compile(r"[$€£¥%]|\[[^\d]{1,9}\]|\([^\d]{1,9}\)").fullmatch


class Cells(NamedTuple):
    lines: Sequence[int]
    columns: list[list[str]]


class Table:
    """A table, with its header found. `is_checked` says that a task's annotations will check each
    row, so a short row can be filled with empty cells."""

    def __init__(
        self,
        blocks: Iterator[str],
        known: Collection[str],
        is_checked: bool,
        max_size: int,
        options: FileOptions,
        problems: Problems,
        note: Callable[[str], None],
    ) -> None:
        self._is_checked, self._max_size, self._options = is_checked, max_size, options
        self._problems, self._note = problems, note
        # How many characters have been read, and whether the last line lacks its line break.
        self._chars, self._is_unended = 0, False
        self._may_be_cut = not options.get("allow_unended", True)
        # This limit is shared by the whole process, so never lower it.
        csv.field_size_limit(max(csv.field_size_limit(), max_size))
        lines, sample = chain.from_iterable(self._split_lines(blocks)), []
        for line in islice(lines, (options.get("header_line") or 0) + _SAMPLE_LINES):
            sample.append(line)
            if self._chars > _SAMPLE_CHARS and len(sample) > (options.get("header_line") or 5):
                break
        layout = find_layout(sample, known, options)
        self.names = [name.strip("\ufeff") for name in layout.names] if layout else []
        self.separator = layout.separator if layout else ","
        self.header_line, self._above = (layout.first_line, layout.last_line) if layout else (0, 0)
        self.is_export = is_export(self.names)
        if self.is_export and not is_checked:
            note("This export's numbers, booleans and lists are read as text; --app converts them.")
        above = "".join(sample[: max(self.header_line - 1, 0)])
        if above.strip(f"{self.separator} \r\n"):
            note(f"The header is on line {self.header_line}; what is above it was skipped.")
        self._lines = chain(sample[self._above :], lines)

    def read(self) -> Iterator[Cells]:
        total: tuple[int, list[str]] | None = None
        for lines, rows in self._read_rows():
            if lines and lines[0] == self._above + 1 and _is_units(rows[0]):
                self._note(f"The units on line {lines[0]} were skipped.")
                del lines[0], rows[0]
            if not (cells := self._to_columns(lines, rows)).lines:
                continue
            if self._is_unended and cells.lines[-1] == lines[-1] and self._may_be_cut:
                cause = "has no line break after it, so the pipe may have been cut in its last cell"
                self._problems.add(
                    lines[-1], None, f"{cause}; if it is whole, pass --allow-unended"
                )
            if total:
                yield Cells([total[0]], [[cell] for cell in total[1]])
            total = None
            if _is_total(last := [column[-1] for column in cells.columns]):
                total = cells.lines[-1], last
                cells = Cells(cells.lines[:-1], [column[:-1] for column in cells.columns])
            if cells.lines:
                yield cells
        match total and self._options.get("total_row"), total:
            case "keep", (line, last):
                yield Cells([line], [[cell] for cell in last])
            case "skip", (line, _):
                self._note(f"The total on line {line} was skipped.")
            case _, (line, _):
                cause = "looks like a total of the rows above; pass --total-row skip, or keep"
                self._problems.add(line, None, cause)

    def _split_lines(self, blocks: Iterator[str]) -> Iterator[list[str]]:
        rest, count = "", 0
        for block in blocks:
            lines = io.StringIO(rest + block, newline="").readlines()
            rest = lines.pop() if lines and not lines[-1].endswith(("\n", "\r")) else ""
            self._chars, count = self._chars + len(block), count + len(lines)
            if len(rest) > self._max_size:
                raise InvalidRequest(
                    f"line {count + 1} is over {self._max_size:,} bytes; store large data elsewhere"
                )
            yield lines
        if rest:
            self._is_unended = True
            yield [rest]

    def _read_rows(self) -> Iterator[tuple[list[int], list[list[str]]]]:
        """About a block's rows at a time, with the line on which each starts."""
        reader = split_rows(
            self._lines if self.is_export else self._unpadded(), self.separator, True
        )
        lines: list[int] = []
        rows: list[list[str]] = []
        first = line = self._row_line = self._above + 1
        chars = self._chars
        try:
            for row in reader:
                lines.append(line)
                rows.append(row)
                line = self._row_line = first + reader.line_num
                if self._chars != chars:
                    yield lines, rows
                    lines, rows, chars = [], [], self._chars
        except csv.Error as error:
            yield lines, rows
            raise InvalidRequest(
                f"line {line} has a quote that is not closed, or not doubled, or a cell of over "
                f'{self._max_size:,} bytes ({error}); write a quote in a cell as ""'
            ) from None
        yield lines, rows

    def _unpadded(self) -> Iterator[str]:
        """The lines, without spaces after closing quotes. Only a strict `csv.reader` reports an
        unclosed quote, and it refuses those spaces."""
        ends = f"{re.escape(self.separator)}\r\n"
        quoted = re.compile(rf'((?:^|[{ends}]) *"(?:[^"]|"")*+") *(?=[{ends}]|\Z)')
        for number, line in enumerate(self._lines, self._above + 1):
            if '" ' in line:
                # A line that does not start a row continues a quoted cell.
                opening = '"' * (number != self._row_line)
                line = quoted.sub(r"\1", opening + line)[len(opening) :]
            yield line

    def _to_columns(self, lines: list[int], rows: list[list[str]]) -> Cells:
        width = len(self.names)
        if width == 1 or set(map(len, rows)) != {width} or not all(r[0].strip() for r in rows):
            kept = [
                (line, row)
                for line, row in zip(lines, rows, strict=True)
                if self._fit(line, row, is_cut=self._is_unended and line == lines[-1])
            ]
            lines, rows = [line for line, _ in kept], [row for _, row in kept]
        # An export's cells are exact, so their spaces and line breaks are kept.
        columns = [
            list(column if self.is_export else map(str.strip, column))
            for column in zip(*rows, strict=True)
        ]
        for place, column in enumerate(columns):
            if not self.is_export and "\r" in "".join(column):
                columns[place] = [re.sub("\r\n?", "\n", cell) for cell in column]
        # Files that were joined have the header again.
        for place in reversed(range(len(lines)) if self._has_header_again(columns) else ()):
            if [column[place].strip("\ufeff") for column in columns] == self.names:
                self._note(f"The header again, on line {lines.pop(place)}, was skipped.")
                for column in columns:
                    del column[place]
        return Cells(lines, columns)

    def _has_header_again(self, columns: list[list[str]]) -> bool:
        return len(columns) > 1 and self.names[-1] in columns[-1]

    def _fit(self, line: int, row: list[str], is_cut: bool) -> bool:
        """Give the row the header's width. False if it is empty or cannot be read."""
        width, size = len(self.names), len(row)
        if "".join(row).strip() in ("", "\x1a") or (size == 1 and row[0].strip() == "```"):
            return False
        if size > width and "".join(row[width:]).strip():
            cause = f"put quotes around a cell that holds {self.separator!r}"
        elif size < width and is_cut:
            cause = "the input seems to be cut short"
        elif size < width and not self._is_checked and any(self.names[size:]):
            cause = "give each row a cell for each column"
        else:
            row[:] = (row + [""] * width)[:width]
            return True
        has = f"has {size} cell{'s' * (size != 1)}, and the header has {width}"
        self._problems.add(line, None, f"{has}; {cause}")
        return False


def _is_units(row: list[str]) -> bool:
    filled = [cell.strip() for cell in row if cell.strip()]
    return 0 < len(filled) < len(row) and all(map(_IS_UNIT, filled))


def _is_total(row: list[str]) -> bool:
    label, *amounts = [cell for cell in row if cell] or [""]
    return bool(_IS_TOTAL(label) and amounts and all(map(_IS_AMOUNT, amounts)))
