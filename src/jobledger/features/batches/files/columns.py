"""Converting a column's text to what its field takes, in a form that JSON can store."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from jobledger.features.batches.files.conventions import Convention
from jobledger.features.batches.files.dates import Dates
from jobledger.features.batches.files.fields import Field
from jobledger.features.batches.files.numbers import Numbers
from jobledger.features.batches.files.options import BadCell, FileOptions, Problems

# Stands for an argument that the row does not give.
ABSENT: Any = object()

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "on", "1", "wahr", "vrai", "verdadero"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "off", "0", "falsch", "faux", "falso"), False)


class Column:
    def __init__(self, name: str, field: Field, separator: str, options: FileOptions) -> None:
        self.name, self.field = name, field
        self.convention: Convention | None = None
        self._reader: Numbers | Dates | None = None
        if field.kind in ("integer", "number", "amount", "decimal"):
            self.convention = Convention(name, "--decimal", (".", ","), options.get("decimal"))
            self._reader = Numbers(field.kind, self.convention, separator)
        elif field.kind in ("date", "date-time", "time"):
            told = options.get("date_format")
            order, pattern = (None, told) if told and "%" in told else (told, None)
            self.convention = Convention(name, "--date-format", ("day-first", "month-first"), order)
            self._reader = Dates(field.kind, self.convention, pattern)
        self._words: dict[str, Any] = _BOOLEANS if field.kind == "boolean" else {}
        if field.kind == "choice":
            folded = [str(choice).casefold() for choice in field.choices]
            pairs = zip(folded, field.choices, strict=True)
            self._words = {word: choice for word, choice in pairs if folded.count(word) == 1}
            self._words |= {str(choice): choice for choice in field.choices}
        # What an empty cell gives.
        self._empty: Any = ABSENT
        if field.is_required and (field.takes_none or field.kind == "text"):
            self._empty = None if field.takes_none else ""

    def read_all(self, lines: Sequence[int], cells: list[str], problems: Problems) -> list[Any]:
        if self.field.kind == "text":
            empty = self._empty
            return cells if empty == "" or all(cells) else [cell or empty for cell in cells]
        filled = cells if all(cells) else list(filter(None, cells))
        if self._reader and (values := self._reader.read_plain(filled)) is not None:
            if filled is cells:
                return values
            each = iter(values)
            return [next(each) if cell else self._empty for cell in cells]
        # Read each distinct cell once. A bad one is read each time, so that each of its lines is
        # reported.
        known: dict[str, Any] = {}
        values = []
        for line, cell in zip(lines, cells, strict=True):
            if (value := known.get(cell, ABSENT)) is ABSENT:
                value = known[cell] = self.read(line, cell, problems)
            values.append(value)
        return values

    def read(self, line: int, cell: str, problems: Problems) -> Any:
        if cell and cell in self._words:  # First, since a choice may start or end with a space.
            return self._words[cell]
        if not (cell := cell.strip()):
            return self._empty
        try:
            if self._reader:
                return self._reader.read(line, cell)
        except BadCell as error:
            problems.add(line, self.name, str(error))
            return ABSENT
        if self.field.kind == "json" and cell.startswith(("{", "[")):
            try:
                return from_json(cell, allow_inf_nan=False)
            except ValueError as error:
                problems.add(line, self.name, f"it is not JSON: {str(error).partition(' at ')[0]}")
                return ABSENT
        return self._words.get(cell, self._words.get(cell.casefold(), cell))
