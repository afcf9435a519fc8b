"""Writing jobs to a file, as JSON Lines, CSV or TSV. Memory does not grow with their number."""

import csv
import gzip
import io
import json
import marshal
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from itertools import chain
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeAlias

from pydantic_core import from_json, to_json

from jobledger.checks import check_word
from jobledger.db.database import Database
from jobledger.db.operation import array, call, rows_of
from jobledger.errors import InvalidRequest
from jobledger.features.batches.export_format import (
    AFTER,
    BEFORE,
    SPECIAL_CELLS,
    column_of,
    guard,
    needs_guard,
)

File: TypeAlias = str | os.PathLike[str] | IO[bytes]
Format: TypeAlias = Literal["jsonl", "csv", "tsv"]
OnProgress: TypeAlias = Callable[[int, int | None], None]

_SEPARATORS = {"csv": ",", "tsv": "\t"}
# Excel's limit. It also stops an export in which every job has other argument names.
_MAX_COLUMNS = 16_384 - len(BEFORE + AFTER)
_PAGE_IDS = 2000


class Page(NamedTuple):
    last_id: int | None
    jobs: int
    lines: str


def read_members(database: Database, batch: str, state: str | None) -> Iterator[Page]:
    after: int | None = 0
    while after is not None:
        page = Page(*database.run(rows_of(call("_export_members", batch, after, state)))[0])
        yield page
        after = page.last_id


def read_jobs(database: Database, ids: Iterable[list[int]]) -> Iterator[Page]:
    for many in ids:
        start = 0
        while some := many[start : start + _PAGE_IDS]:
            query = call("_export_jobs", array(some), None)
            page = Page(*database.run(rows_of(query))[0])
            yield page
            start += some.index(page.last_id or 0) + 1


def export(
    pages: Iterator[Page], to: File, format: Format | None, on_progress: OnProgress | None
) -> int:
    """Returns how many jobs it wrote."""
    is_path = isinstance(to, str | os.PathLike)
    name = str(to if is_path else getattr(to, "name", "")).lower()
    ending = re.search(r"\.([ct]sv)(\.gz)?$", name)
    chosen = check_word(
        "format", format or (ending[1] if ending else "jsonl"), "jsonl", *_SEPARATORS
    )
    count = 0

    def read_page() -> Page | None:
        return next(pages, None)

    def counted() -> Iterator[str]:
        nonlocal count
        # The database makes the next page while this one is written.
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(copy_context().run, read_page)
            while page := coming.result():
                coming = reader.submit(copy_context().run, read_page)
                count += page.jobs
                yield page.lines
                if on_progress:
                    on_progress(count, None)

    with _opened(to) as file:
        if chosen == "jsonl":
            for lines in counted():
                file.write(lines.encode())
        else:
            _write_table(counted(), file, _SEPARATORS[chosen])
    return count


@contextmanager
def _opened(to: File) -> Iterator[Any]:
    """Open the file to write to. A path is replaced only when the export is complete."""
    if not isinstance(to, str | os.PathLike):
        if isinstance(to, io.TextIOBase) or not hasattr(to, "write"):
            raise InvalidRequest("expected a path, or a file that was opened with 'wb'")
        yield to
        return
    path = Path(to)
    if path.exists() and not path.is_file():  # Such as a pipe or a device.
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        with ExitStack() as stack:
            file = stack.enter_context(partial.open("wb"))
            if target.exists():
                partial.chmod(target.stat().st_mode)
            if path.suffix.lower() == ".gz":
                yield stack.enter_context(gzip.GzipFile(path.name, "wb", 1, file))
            else:
                yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _write_table(pages: Iterator[str], file: IO[bytes], separator: str) -> None:
    """The header needs every row's arguments, so the rows wait in a temporary file."""
    names: dict[str, None] = {}
    with tempfile.TemporaryFile() as spool:
        for lines in filter(None, pages):
            jobs = _parse(lines)
            # A message's payload need not be an object.
            given = [a if type(a := job["args"]) is dict else {"args": a} for job in jobs]
            names |= dict.fromkeys(chain.from_iterable(given))
            if len(names) > _MAX_COLUMNS:
                raise InvalidRequest(
                    f"the jobs have over {_MAX_COLUMNS:,} different arguments; export JSON Lines"
                )
            columns = [
                *(_as_cells([job[name] for job in jobs], separator) for name in BEFORE),
                *(_argument_cells(given, name, separator) for name in names),
                *(_as_cells([job[name] for job in jobs], separator) for name in AFTER),
            ]
            rows = zip(*columns, strict=True)
            marshal.dump((len(names), _join(map(separator.join, rows))), spool)
        header = [*BEFORE, *map(column_of, names), *AFTER]
        # Without a BOM, Excel reads UTF-8 as another encoding.
        file.write("\ufeff".encode() + _join([separator.join(_quote(header, separator))]))
        end = spool.tell()
        spool.seek(0)
        while spool.tell() < end:
            width, page = marshal.load(spool)
            file.write(page if width == len(names) else _widen(page, width, len(names), separator))


def _parse(lines: str) -> list[dict[str, Any]]:
    text = "[" + lines[:-1].replace("\n", ",") + "]"
    try:
        jobs: list[dict[str, Any]] = from_json(text, cache_strings="keys")
    except ValueError:  # From SQL, a job may have a number that is too long for this.
        jobs = json.loads(text, parse_int=str)
    return jobs


def _argument_cells(given: list[dict[str, Any]], name: str, separator: str) -> list[str]:
    values = [arguments.get(name) for arguments in given]
    cells = list(_as_cells(values, separator))
    for special, cell in SPECIAL_CELLS.items():
        if special in values:
            for place, value in enumerate(values):
                if value == special and name in given[place]:
                    cells[place] = cell
    return cells


def _as_cells(values: list[Any], separator: str) -> list[str]:
    """Numbers get no apostrophe: even with a minus, a number is not a formula."""
    kinds = set(map(type, values))
    if kinds <= {int, float}:
        return _quote(list(map(repr, values)), separator)
    if kinds == {type(None)}:
        return [""] * len(values)
    cells = values if kinds == {str} else list(map(_as_text, values))
    if needs_guard(cells):
        pairs = zip(values, cells, strict=True)
        cells = [cell if type(value) in (int, float) else guard(cell) for value, cell in pairs]
    return _quote(cells, separator)


def _as_text(value: Any) -> str:
    return value if type(value) is str else "" if value is None else to_json(value).decode()


def _quote(cells: list[str], separator: str) -> list[str]:
    """Quote as `csv.writer` does, but several times as fast."""
    marks = separator, '"', "\n", "\r"
    whole = "".join(cells)
    if not any(mark in whole for mark in marks):
        return cells
    needs = re.compile(f"[{''.join(marks)}]").search
    return ['"' + cell.replace('"', '""') + '"' if needs(cell) else cell for cell in cells]


def _join(rows: Iterable[str]) -> bytes:
    return ("\r\n".join(rows) + "\r\n").encode()


def _widen(page: bytes, width: int, wider: int, separator: str) -> bytes:
    """Give the page's rows an empty cell for each argument that only later pages have."""
    csv.field_size_limit(max(csv.field_size_limit(), len(page)))
    rows = csv.reader(io.StringIO(page.decode(), newline=""), delimiter=separator)
    at, empty = len(BEFORE) + width, [""] * (wider - width)
    return _join(separator.join(_quote(row[:at] + empty + row[at:], separator)) for row in rows)
