"""The format of an exported table, which an import also reads: its columns, its cells for null and
empty text, and the apostrophes that keep a spreadsheet from running text as a formula."""

import re
from collections.abc import Collection

# The columns before the arguments, and after them.
BEFORE = ("job_id", "task", "state")
AFTER = ("result", "error", "key", "event_id", "group")
# The other columns that an import uses. With its event ID, a row would only return the old job.
CARRIED = ("task", "key", "group")

# An empty cell means that the job was not given the argument, so these values need other cells.
SPECIAL_CELLS = {None: "null", "": "'", "null": "'null"}
SPECIAL_VALUES = {cell: value for value, cell in SPECIAL_CELLS.items()}

_PREFIX = "args."
# A formula can start at the start of a cell. A spreadsheet that expects another separator misses
# the quotes, so one can also start after a semicolon, a tab or a line break. Text that starts with
# an apostrophe gets a second one, so that `unguard` restores it exactly.
_FIRST = r"[\s\0=+\-@＝＋－＠']"
_BREAKS = ";\t\r\n"
_LATER = r"""(?:['"]|[^\S\t\r\n])*[=+\-@]"""
_FORMULA = re.compile(rf"^(?={_FIRST})|(?<=[{_BREAKS}])(?={_LATER})")
_GUARD = re.compile(rf"^'(?={_FIRST})|(?<=[{_BREAKS}])'(?={_LATER})")
_SUSPECT = re.compile(rf"\0{_FIRST}")


def is_export(names: Collection[str]) -> bool:
    return all(name in names for name in (*BEFORE, "result", "error", "event_id"))


def column_of(argument: str) -> str:
    is_taken = argument in BEFORE or argument in AFTER or argument.startswith(_PREFIX)
    return guard(_PREFIX + argument if is_taken or not argument else argument)


def argument_of(column: str) -> str | None:
    return None if column in BEFORE or column in AFTER else unguard(column).removeprefix(_PREFIX)


def guard(text: str) -> str:
    return _FORMULA.sub("'", text)


def needs_guard(texts: list[str]) -> bool:
    """False only if `guard` would change none of them."""
    whole = "\0" + "\0".join(filter(None, texts))
    return any(mark in whole for mark in _BREAKS) or _SUSPECT.search(whole) is not None


def unguard(cell: str) -> str:
    return _GUARD.sub("", cell) if "'" in cell else cell
