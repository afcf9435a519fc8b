"""The options for reading a file, and the list of its bad rows."""

import codecs
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal, TypedDict

from jobledger.checks import check_count, check_text, check_word
from jobledger.errors import InvalidRequest

MAX_PROBLEMS = 20


class FileOptions(TypedDict, total=False):
    """How `Batch.add_file` reads a file. Most files need none of these.

    key_column, event_id_column, group_column: The column that gives each job that option.
    ignore_columns: Columns that are not arguments. One with no name goes by its number.
    encoding: For text that is not Unicode, as in "cp1252".
    separator: The character between cells, if it is not a comma, semicolon, bar or tab.
    header_line: The number of the line that has the columns' names, from 1.
    total_row: Whether to "skip" or "keep" a last row that looks like a total.
    allow_unended: Accept a piped table whose last row has no line break.
    decimal: The decimal mark, "." or ",", if the numbers do not show it.
    date_format: "day-first", "month-first", or a `strptime` layout such as "%d/%m/%y".
    """

    key_column: str | None
    event_id_column: str | None
    group_column: str | None
    ignore_columns: Sequence[str] | None
    encoding: str | None
    separator: str | None
    header_line: int | None
    total_row: Literal["skip", "keep"] | None
    allow_unended: bool | None
    decimal: Literal[".", ","] | None
    date_format: str | None


def check_options(options: FileOptions) -> None:
    for name, value in options.items():
        check_word("an option for a file", name, *FileOptions.__annotations__)
        if value is None:
            continue
        if name == "ignore_columns":
            if not isinstance(value, list | tuple) or not all(isinstance(v, str) for v in value):
                raise InvalidRequest(f"{name} must be a list of names, not {value!r}")
        elif name == "header_line":
            check_count(name, value, most=1000)
        elif name == "total_row":
            check_word(name, value, "skip", "keep")
        elif name == "allow_unended":
            if not isinstance(value, bool):
                raise InvalidRequest(f"{name} must be True or False, not {value!r}")
        elif name == "decimal":
            check_word(name, value, ".", ",")
        else:
            check_text(name, value)
    if (separator := options.get("separator")) and (len(separator) > 1 or separator in '"\r\n'):
        raise InvalidRequest(f"the separator must be one character, such as ';', not {separator!r}")
    if (dates := options.get("date_format")) and "%" not in dates:
        check_word("a date format with no %", dates, "day-first", "month-first")
    if encoding := options.get("encoding"):
        try:
            "".encode(encoding), codecs.getincrementaldecoder(encoding)
        except LookupError:
            raise InvalidRequest(f"{encoding!r} is not an encoding, such as cp1252") from None


def fold(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


class BadCell(Exception):
    """Why a cell cannot be read. The message follows "line 3, column 'due': ", and leaves out the
    value, which may be secret."""


class Problems:
    """The first bad rows of a file."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, str | None], str] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    @property
    def is_full(self) -> bool:
        return len(self._found) > MAX_PROBLEMS

    def add(self, line: int, column: str | None, cause: str) -> None:
        """Only a cell's first cause is kept."""
        place = f"line {line} " if column is None else f"line {line}, column {column!r}: "
        self._found.setdefault((line, column), place + cause)
        if len(self._found) > 50 * MAX_PROBLEMS:
            self._found = dict(self._in_order()[: MAX_PROBLEMS + 1])

    def error(self, last: InvalidRequest | None = None) -> InvalidRequest:
        """The error that lists them. `last` is the one that ended the reading, if any."""
        causes = [cause for _, cause in self._in_order()[:MAX_PROBLEMS]]
        causes += ["and more"] if self.is_full else [str(last)] if last else []
        if len(causes) == 1:
            return InvalidRequest(causes[0])
        return InvalidRequest("\n  ".join(["the input has bad rows:", *causes]))

    def _in_order(self) -> list[tuple[tuple[int, str | None], str]]:
        return sorted(self._found.items(), key=lambda item: item[0][0])
