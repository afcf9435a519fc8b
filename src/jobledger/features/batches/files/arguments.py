"""Each row's arguments as JSON, from a table or from JSON."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from jobledger.errors import InvalidRequest
from jobledger.features.batches import export_format
from jobledger.features.batches.files.columns import ABSENT, Column
from jobledger.features.batches.files.json_rows import Objects
from jobledger.features.batches.files.mapping import ColumnMapping, find_name, join_columns
from jobledger.features.batches.files.options import Problems
from jobledger.features.batches.files.table import Table

_LOOKS_LIKE_JSON = re.compile(r"[\[{]|(-?\d[\d.e+-]*|true|false)$").match


class Rows(NamedTuple):
    lines: Sequence[int]
    arguments: list[str]
    # For each job option that the file supplies, its value in each row. An export also gives
    # "task".
    options: dict[str, list[Any]]


def read_table(table: Table, mapping: ColumnMapping, problems: Problems) -> Iterator[Rows]:
    if not table.names:
        return
    columns, supplied = _match_columns(table, mapping), _match_options(table, mapping)
    # A column with no name is an error only if it has a value.
    unnamed = [n for n, name in enumerate(table.names) if not name]
    unnamed = [n for n in unnamed if not mapping.is_ignored(str(n + 1))]
    options: dict[str, list[Any]]
    for lines, cells in table.read():
        for place in unnamed:
            for line, cell in zip(lines, cells[place], strict=True):
                # A first column with no name numbers the rows, as pandas and R write them.
                if cell and not (place == 0 and cell.isdigit()):
                    raise InvalidRequest(
                        f"line {line} has a value in column {place + 1}, which has no name on line "
                        f"{table.header_line}; name it, or pass --ignore-column {place + 1}. If "
                        "that is not the header, pass --header-line"
                    )
        if table.is_export:
            values = {
                column.field.path: _read_exported(column, lines, cells[n], mapping, problems)
                for n, column in columns.items()
            }
            options = {o: _exported_texts(table.names[n], cells[n]) for o, n in supplied.items()}
        else:
            values = {
                column.field.path: column.read_all(lines, cells[n], problems)
                for n, column in columns.items()
            }
            options = {option: cells[n] for option, n in supplied.items()}
        rows = join_columns(values, len(lines), mapping.fields)
        arguments = list(map(bytes.decode, map(to_json, rows)))
        yield Rows(lines, arguments, options)


def _read_exported(
    column: Column,
    lines: Sequence[int],
    cells: list[str],
    mapping: ColumnMapping,
    problems: Problems,
) -> list[Any]:
    exact = export_format.SPECIAL_VALUES | {"": ABSENT}
    texts = ["" if cell in exact else export_format.unguard(cell) for cell in cells]
    if column.field.is_mixed and any(map(_LOOKS_LIKE_JSON, texts)):
        mapping.note(
            f"The column {column.name!r} is read as text, which its annotation allows, even if the "
            "job had a number, a boolean or a list. An export as JSON Lines keeps those."
        )
    return list(map(exact.get, cells, column.read_all(lines, texts, problems)))


def _exported_texts(name: str, cells: list[str]) -> list[str | None]:
    is_argument = export_format.argument_of(name) is not None
    special = export_format.SPECIAL_VALUES if is_argument else {}
    return [special.get(cell, export_format.unguard(cell)) for cell in cells]


def _match_columns(table: Table, mapping: ColumnMapping) -> dict[int, Column]:
    names = [export_format.argument_of(n) if table.is_export else n for n in table.names]
    named = {place: name for place, name in enumerate(names) if name}
    columns: dict[int, Column] = {}
    # An export writes its numbers in one way, whichever separator it has.
    separator = "," if table.is_export and table.separator == "\t" else table.separator
    for place, name in named.items():
        if not (column := mapping.column(name, named.values(), separator, table.is_export)):
            continue
        for other, earlier in columns.items():
            if all(a == b for a, b in zip(column.field.path, earlier.field.path, strict=False)):
                raise InvalidRequest(
                    f"columns {other + 1} and {place + 1} on line {table.header_line} both give "
                    f"{'.'.join(column.field.path)!r}; rename one of them"
                )
        columns[place] = column
    paths = {column.field.path for column in columns.values()}
    if mapping.fields and (missing := mapping.fields.missing(paths)):
        raise InvalidRequest(
            f"line {table.header_line} has no column for {', '.join(map(repr, missing))}, which "
            f"{mapping.task} needs; it has {_list(table.names)}. If that is not the header, pass "
            "--header-line or --separator"
        )
    return columns


def _match_options(table: Table, mapping: ColumnMapping) -> dict[str, int]:
    carried = {name: name for name in export_format.CARRIED if name in table.names}
    places = {}
    for option, wanted in ((carried if table.is_export else {}) | mapping.supplied).items():
        if (name := find_name(wanted, table.names)) is None:
            raise InvalidRequest(f"there is no column {wanted!r}; there are {_list(table.names)}")
        places[option] = table.names.index(name)
    return places


def _list(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30] if name)


def read_objects(
    blocks: Iterator[Objects], mapping: ColumnMapping, problems: Problems
) -> Iterator[Rows]:
    is_export = None
    for lines, texts, values in blocks:
        if values and is_export is None:
            is_export = export_format.is_export(values[0]) and type(values[0].get("args")) is dict
        options: dict[str, list[Any]] = {}
        rows = values
        if is_export:
            options = {name: [row.get(name) for row in values] for name in export_format.CARRIED}
            values = [row.get("args") for row in rows]  # type: ignore[misc]
            for place, line in enumerate(lines):
                if type(values[place]) is not dict:
                    problems.add(line, "args", "it must be an object, as in the rows above")
                    values[place] = {}
            texts = [to_json(value).decode() for value in values]
        for option, name in mapping.supplied.items():
            pairs = zip(lines, values, rows, strict=True)
            options[option] = [_find_value(name, *each, problems) for each in pairs]
        if mapping.is_needed:
            for place, value in enumerate(values):
                if (changed := _convert(lines[place], value, mapping, problems)) is not None:
                    texts[place] = to_json(changed).decode()
        yield Rows(lines, texts, options)


def _find_value(
    wanted: str, line: int, arguments: dict[str, Any], row: dict[str, Any], problems: Problems
) -> Any:
    for place in (arguments, row):
        if (name := wanted if wanted in place else find_name(wanted, place)) is not None:
            return place[name]
    problems.add(line, wanted, "it is missing; write null for none")
    return None


def _convert(line: int, row: dict[str, Any], mapping: ColumnMapping, problems: Problems) -> Any:
    """The row with its names and values as the task takes them, or None if they are already."""
    converted: dict[str, Any] = {}
    is_changed = False
    for name, given in row.items():
        if (column := mapping.column(name, row)) is None:
            is_changed = True
            continue
        value, (*models, last) = given, column.field.path
        if type(given) is str and column.field.kind != "text" and given not in column.field.choices:
            value = column.read(line, given, problems)
        elif type(given) is float and column.field.kind == "integer" and given.is_integer():
            value = int(given) if abs(given) < 2**53 else given
        is_changed |= value is not given or last != name or bool(models)
        place = converted
        for model in models:
            place = place.setdefault(model, {}) if type(place) is dict else place
        if type(place) is not dict or last in place:
            problems.add(line, name, f"the row gives {last!r} twice")
        elif value is not ABSENT:
            place[last] = value
    return converted if is_changed else None
