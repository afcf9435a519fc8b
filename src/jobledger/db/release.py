"""This release's SQL, gathered from every .sql file in the package.

A `tables.sql` declares tables. Any other file holds routines: types, functions and views. Each
statement starts at column 0. A routine whose name starts with `_` is private, and is installed with
the release's hash after its name, so that two releases can run side by side. Files may use:

    @entry       on a function that is called from outside
    @compresses  on a function that calls `_prefer_lz4`
    @busy        on a table whose rows turn over quickly
    @on(HOOK)    on a function or a table, to register it for a hook
    @each(HOOK)  to repeat a line for each that is registered, with its name in this place
    @release     for the hash
    grant ... to submit, follow, signal, read, repair;   to say what `grant_access` gives
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from graphlib import TopologicalSorter
from itertools import product
from pathlib import Path
from typing import NamedTuple

# The newest revision in migrations/.
REVISION = "0002"

PACKAGE = Path(__file__).parent.parent

_MARKS = {
    # It runs with its owner's rights, so that no role needs rights on the tables. Its plans use
    # indexes whatever the statistics say: a queue is often empty when it is analysed, and full
    # later.
    "@entry": 'security definer set search_path = "{schema}", pg_temp '
    "set plan_cache_mode = force_generic_plan set jit = off set enable_seqscan = off "
    "set enable_bitmapscan = off",
    "@compresses": "set default_toast_compression = pglz",
    "@busy": "autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000, "
    "autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false",
}
_GRANT = r"grant (.+ on(?: function)?) (.+) to (.+);"


class Statement(NamedTuple):
    # What it creates, as in "function"; or else its first word.
    kind: str
    name: str
    sql: str


class Release:
    """The tables and routines of this version. `generate` gives the SQL that is not in files."""

    def __init__(self, generate: Callable[[], Iterable[str]]) -> None:
        self._generate = generate

    @cached_property
    def hash(self) -> str:
        source = "".join(statement.sql for statement in self._tables + self._statements)
        return hashlib.sha256(source.encode()).hexdigest()[:8]

    @cached_property
    def tables(self) -> list[Statement]:
        """In an order in which they can be created."""
        statements = _link_hooks(self._tables)
        return sorted(statements, key=lambda s: (s.kind != "type", s.kind != "table"))

    @cached_property
    def table_names(self) -> list[str]:
        return [s.name for s in self._tables if s.kind == "table"]

    @cached_property
    def routines(self) -> list[Statement]:
        """As they are installed, each after those that it depends on. Comments come last."""
        statements = _link_hooks(self._tables + self._statements)[len(self._tables) :]
        ordered = _in_dependency_order([s for s in statements if s.name])
        return [
            Statement(
                kind, self.versioned(name), self.versioned(sql).replace("@release", self.hash)
            )
            for kind, name, sql in ordered + [s for s in statements if s.kind == "comment"]
        ]

    @cached_property
    def grants(self) -> list[dict[str, str]]:
        """What each access gives."""
        source = self.versioned("".join(s.sql for s in self._statements if s.kind == "grant"))
        return [
            {"access": access, "privilege": privilege, "name": name}
            for privilege, names, accesses in re.findall(_GRANT, source)
            for access, name in product(accesses.split(", "), names.split(", "))
        ]

    @cached_property
    def _tables(self) -> list[Statement]:
        return _split(_read(PACKAGE.rglob("tables.sql")))

    @cached_property
    def _statements(self) -> list[Statement]:
        files = _read(path for path in PACKAGE.rglob("*.sql") if path.name != "tables.sql")
        return _split("\n".join([files, *self._generate()]))

    @cached_property
    def _private_names(self) -> set[str]:
        return {s.name for s in self._statements if s.name.startswith("_")}

    def versioned(self, sql: str) -> str:
        """The SQL with each private routine's name as it is installed."""
        names, suffix = self._private_names, f"_{self.hash}"
        return re.sub(r"\b_\w+", lambda name: name[0] + suffix * (name[0] in names), sql)


class Schema(NamedTuple):
    """Where a release's SQL is installed."""

    name: str
    release: Release

    @lru_cache(maxsize=1024)  # noqa: B019
    def render(self, sql: str) -> str:
        """A query's SQL as the server must get it."""
        return self.release.versioned(sql).replace("{schema}", f'"{self.name}"')


def _read(paths: Iterable[Path]) -> str:
    source = "\n".join(path.read_text("utf-8") for path in sorted(paths))
    for mark, meaning in _MARKS.items():
        source = source.replace(mark, meaning)
    return re.sub(r"(?m)^--.*\n", "", source)


def _split(source: str) -> list[Statement]:
    statements = []
    for sql in re.split(r"(?m)^(?=(?:create|alter|insert|comment|grant) )", source)[1:]:
        created = re.match(r"create (type|table|function|view) (\w+)", sql)
        kind, name = created.groups() if created else (sql.split()[0], "")
        statements.append(Statement(kind, name, sql))
    return statements


def _link_hooks(statements: list[Statement]) -> list[Statement]:
    def repeat(line: re.Match[str]) -> str:
        before, hook, after = line.groups()
        return "".join(before + s.name + after for s in statements if f"@on({hook})" in s.sql)

    return [
        s._replace(
            sql=re.sub(r"@on\(\w+\)", "", re.sub(r"(?m)^(.*)@each\((\w+)\)(.*\n)", repeat, s.sql))
        )
        for s in statements
    ]


def _in_dependency_order(routines: list[Statement]) -> list[Statement]:
    by_name = {routine.name: routine for routine in routines}
    order: TopologicalSorter[Statement] = TopologicalSorter()
    for routine in routines:
        names = re.findall(r"(?<![\w'])(_\w+|(?<=from )\w+|(?<=join )\w+)", routine.sql)
        needed = [by_name[name] for name in names if name in by_name and name != routine.name]
        # A PL/pgSQL function needs only its types to exist; it finds the rest when it runs.
        is_late_bound = "language plpgsql" in routine.sql
        order.add(
            routine, *(other for other in needed if other.kind == "type" or not is_late_bound)
        )
    return list(order.static_order())
