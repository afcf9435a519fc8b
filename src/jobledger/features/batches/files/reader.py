"""A file's rows, checked, as the arguments and options of jobs."""

import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from hashlib import blake2b
from itertools import chain
from typing import IO, Any

from pydantic import ValidationError
from pydantic_core import from_json

from jobledger.checks import check_name, check_text
from jobledger.errors import InvalidRequest
from jobledger.features.batches.files.arguments import Rows, read_objects, read_table
from jobledger.features.batches.files.conventions import conclude
from jobledger.features.batches.files.fields import Fields
from jobledger.features.batches.files.json_rows import JsonReader
from jobledger.features.batches.files.mapping import ColumnMapping
from jobledger.features.batches.files.options import FileOptions, Problems
from jobledger.features.batches.files.table import Table
from jobledger.features.batches.files.text import read_text
from jobledger.values import Codec, Limits

_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.gz)?$", re.I).search
# It starts as JSON does, or one of its first lines does.
_JSON_START = re.compile(
    r'\s*(\{\s*(["\'}]|\w+:)|\[\s*[\[\]{"\d])|(.*\n){1,5}\s*\[?\s*\{\s*"(?!")'
).match
_MAX_NOTES = 20


class Reader:
    """With the task's `codec`, rows are converted and checked by its annotations."""

    def __init__(
        self, task: str, codec: Codec | None, limits: Limits, options: FileOptions, name: str
    ) -> None:
        self._limits, self._options, self._name = limits, options, name
        self._fields = Fields(codec) if codec else None
        self._mapping = ColumnMapping(task, self._fields, options, self._note)
        self._problems = Problems()
        self._exported_task: Any = None
        # What was skipped or left out.
        self.notes: list[str] = []
        # The last reading guessed wrongly, and what it gave must be thrown away.
        self.must_repeat = False

    def read(self, source: IO[bytes]) -> Iterator[Rows]:
        """Yield the rows until one is bad. Then read on to list more bad rows, and raise."""
        self._problems = problems = Problems()
        try:
            # An unnamed database is a temporary file, so a long input takes no more memory.
            with closing(sqlite3.connect("")) as events:
                events.execute("create table event (id primary key, line, digest) without rowid")
                for rows in self._read_rows(source):
                    self._check_limits(rows)
                    self._check_annotations(rows)
                    self._check_options(rows, events)
                    if not problems and rows.lines:
                        yield rows
                    elif problems.is_full and not any(c.guesses for c in self._conventions()):
                        break
        except InvalidRequest as error:
            raise problems.error(error) from None
        self.must_repeat = conclude(self._conventions(), problems)
        for convention in self._conventions():
            convention.guesses.clear()
        if problems and not self.must_repeat:
            raise problems.error()

    def _note(self, text: str) -> None:
        if len(self.notes) >= _MAX_NOTES and text not in self.notes:
            text = f"There are more notes than these {_MAX_NOTES}."
        if text not in self.notes:
            self.notes.append(text)

    def _conventions(self) -> list[Any]:
        return [c.convention for c in self._mapping.columns.values() if c and c.convention]

    def _read_rows(self, source: IO[bytes]) -> Iterator[Rows]:
        blocks, head = read_text(source, self._options.get("encoding")), ""
        while len(head.lstrip()) < 256 and (block := next(blocks, None)) is not None:
            head += block
        blocks, size = chain([head], blocks), self._limits.size
        if not self._options.get("separator") and (_JSON_NAME(self._name) or _JSON_START(head)):
            objects = JsonReader(size, self._problems).read(blocks)
            return read_objects(objects, self._mapping, self._problems)
        known = self._fields.by_name if self._fields else ()
        is_checked = self._fields is not None
        table = Table(blocks, known, is_checked, size, self._options, self._problems, self._note)
        return read_table(table, self._mapping, self._problems)

    def _check_limits(self, rows: Rows) -> None:
        limits, texts = self._limits, rows.arguments
        whole = "".join(texts)
        # Nearly always, all the rows together are within the limits of one.
        brackets = whole.count("{") + whole.count("[") - len(texts)
        is_small = 4 * len(whole) <= limits.size and "\\u0000" not in whole
        if is_small and (brackets < limits.depth or max(map(len, texts)) <= 2 * limits.depth):
            return
        for line, text in zip(rows.lines, texts, strict=True):
            try:
                limits.check("", text.encode())
            except InvalidRequest as error:
                self._problems.add(line, None, str(error).lstrip())

    def _check_annotations(self, rows: Rows) -> None:
        """Validate the arguments as a relay will."""
        if self._fields is None:
            return
        validate: Callable[[str], Any] = self._fields.validate
        for line, text in zip(rows.lines, rows.arguments, strict=True):
            try:
                validate(text)
            except ValidationError as error:
                for cause in error.errors(include_input=False, include_url=False):
                    why = "it needs a value" if cause["type"] == "missing" else cause["msg"]
                    column = self._mapping.name_of(cause["loc"])
                    why = why[:1].lower() + why[1:]
                    self._problems.add(line, column, why if column else f"is refused: {why}")
            except Exception as error:
                self._problems.add(line, None, f"made the task's validator raise {error!r}")

    def _check_options(self, rows: Rows, events: sqlite3.Connection) -> None:
        for line, task in zip(rows.lines, rows.options.pop("task", ()), strict=False):
            self._exported_task = self._exported_task or task
            if task and task != self._exported_task:
                cause = "the rows are of several tasks; export each by itself, with --task"
                self._problems.add(line, "task", cause)
        for option, values in rows.options.items():
            column = self._mapping.supplied.get(option, option)
            check = check_name if option == "group" else check_text
            for place, value in enumerate(values):
                value = str(value) if type(value) is int else value
                try:
                    is_none = value in (None, "") and option != "event_id"
                    values[place] = None if is_none else check("it", value or "")
                except InvalidRequest as error:
                    self._problems.add(rows.lines[place], column, str(error))
        if "event_id" in rows.options and not self._problems:
            self._check_event_ids(rows, events)

    def _check_event_ids(self, rows: Rows, events: sqlite3.Connection) -> None:
        keys = rows.options.get("key") or [None] * len(rows.lines)
        ids, column = rows.options["event_id"], self._mapping.supplied["event_id"]
        for line, event_id, key, text in zip(rows.lines, ids, keys, rows.arguments, strict=True):
            row = repr((key, sorted(from_json(text).items())))
            digest = blake2b(row.encode(), digest_size=8).digest()
            insert = "insert or ignore into event values (?, ?, ?)"
            if not events.execute(insert, (event_id, line, digest)).rowcount:
                other = "select line from event where id = ? and digest <> ?"
                for (first,) in events.execute(other, (event_id, digest)):
                    self._problems.add(line, column, f"line {first} has this ID, with other values")
