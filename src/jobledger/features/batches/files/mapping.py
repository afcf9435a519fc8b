"""Which column gives which argument, and which gives a job's key, event ID or group."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from jobledger.errors import InvalidRequest
from jobledger.features.batches.files.columns import ABSENT, Column
from jobledger.features.batches.files.fields import Field, Fields
from jobledger.features.batches.files.options import FileOptions, fold

Path = tuple[str, ...]


class ColumnMapping:
    """It is kept for a second reading of the file, with the conventions that its columns have
    shown."""

    def __init__(
        self, task: str, fields: Fields | None, options: FileOptions, note: Callable[[str], None]
    ) -> None:
        self.task, self.fields, self._options, self.note = task, fields, options, note
        self.columns: dict[str, Column | None] = {}
        self._ignored = {fold(name) for name in options.get("ignore_columns") or ()}
        # The options of a job that columns supply.
        named = {
            "key": options.get("key_column"),
            "event_id": options.get("event_id_column"),
            "group": options.get("group_column"),
        }
        self.supplied = {option: name for option, name in named.items() if name}

    @property
    def is_needed(self) -> bool:
        """Whether rows of JSON must be converted, and cannot be stored as they were written."""
        return bool(self.fields or self.supplied or self._ignored)

    def is_ignored(self, name: str) -> bool:
        return fold(name) in self._ignored

    def column(
        self, name: str, beside: Iterable[str], separator: str = ",", is_exact: bool = True
    ) -> Column | None:
        """The column of this name, or None if it gives no argument. `beside` has all of the row's
        names. If the task does not list the name, `is_exact` keeps it as it is written."""
        if name not in self.columns:
            field = self._find_field(name, beside, is_exact)
            self.columns[name] = field and Column(name, field, separator, self._options)
        return self.columns[name]

    def name_of(self, location: Sequence[Any]) -> str | None:
        """The column that a validation error is about."""
        for size in range(len(location), 0, -1):
            for column in filter(None, self.columns.values()):
                if column.field.path == tuple(location[:size]):
                    return column.name
        return ".".join(map(str, location)) or None

    def _find_field(self, name: str, beside: Iterable[str], is_exact: bool) -> Field | None:
        if self.is_ignored(name):
            return None
        if self.fields and (field := self.fields.find(name)):
            return field
        if not self.fields or self.fields.takes_others:
            return Field((name if is_exact else _as_parameter(name),))
        if fold(name) not in map(fold, self.supplied.values()):
            given = set(map(self.fields.find, beside))
            absent = [known for known, field in self.fields.by_name.items() if field not in given]
            if near := _meant_by(name, absent):
                raise InvalidRequest(
                    f"{self.task} takes no {name!r}; did you mean "
                    f"{'.'.join(self.fields.by_name[near].path)!r}? Rename the column, or pass "
                    "it to --ignore-column"
                )
            self.note(f"The column {name!r} was left out: {self.task} takes no such argument.")
        return None


def _meant_by(name: str, parameters: list[str]) -> str | None:
    """The parameter that a column's name misspells, shortens (Qty) or adds a unit to."""
    folded = fold(name)
    without_unit = fold(re.sub(r"[(\[].*", "", name))
    for parameter in parameters:
        # An abbreviation keeps the first letter, and some of the others in their order.
        letters = iter(parameter)
        is_short_for = folded[:1] == parameter[:1] and all(each in letters for each in folded)
        if parameter == without_unit or (is_short_for and len(folded) >= 3):
            return parameter
    return next(iter(get_close_matches(folded, parameters, 1, 0.8)), None)


def _as_parameter(name: str) -> str:
    """Turn "Customer ID" into customer_id. A name such as customerId stays as it is."""
    words = re.sub(r"[\s-]+", "_", name := unicodedata.normalize("NFKC", name))
    return words if words == name and re.search("[a-z][A-Z]", name) else words.lower()


def find_name(wanted: str, names: Iterable[str]) -> str | None:
    names = list(names)
    return wanted if wanted in names else next((n for n in names if fold(n) == fold(wanted)), None)


def join_columns(
    values: dict[Path, list[Any]], size: int, fields: Fields | None, within: Path = ()
) -> list[Any]:
    """An object for each of `size` rows, from the values of each field."""
    depth, inner = len(within), {}
    for path, column in values.items():
        if path[:depth] == within and (name := path[depth]) not in inner:
            is_leaf = len(path) == depth + 1
            inner[name] = (
                column if is_leaf else join_columns(values, size, fields, path[: depth + 1])
            )
    names = list(inner)
    rows = [dict(zip(names, row, strict=False)) for row in zip(*inner.values(), strict=True)]
    for name, column in inner.items():
        if ABSENT in column:
            for row in rows:
                if row[name] is ABSENT:
                    del row[name]
    model = fields.by_path[within] if fields and within else None
    if model and (model.takes_none or not model.is_required):
        empty = None if model.is_required else ABSENT
        return [row if any(v not in (None, "") for v in row.values()) else empty for row in rows]
    return rows if inner else [{} for _ in range(size)]
