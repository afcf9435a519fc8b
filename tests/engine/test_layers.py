"""The layers hold in SQL too, which import-linter cannot read."""

import re

import pytest

from jobledger.db.release import PACKAGE
from jobledger.engine.settle.lookups import RELEASE

# A prefix of a task's name, on either side of a test of a prefix or a pattern.
PREFIX_TEST = re.compile(
    r"(?:starts_with\s*\([^;']*|\bi?like\s+|\bsimilar\s+to\s+|[~@]\*?\s*)'\^?\(?(?:topic|deliver):"
    r"|\b(?:left|substr|substring)\s*\([^;']*\)\s*(?:=|<>|in\s*\()\s*'(?:topic|deliver):",
    re.IGNORECASE,
)


def files(*folders):
    return sorted(path for folder in folders for path in (PACKAGE / folder).rglob("*.sql"))


def code(path):
    return re.sub(r"(?m)(?:^|\s)--.*$", "", path.read_text())


def declared_in(*folders):
    creates = r"(?m)^create (?:type|table|function|view) (\w+)"
    return {name for path in files(*folders) for name in re.findall(creates, code(path))}


def names_used(sql):
    """Every private name. A public one such as `jobs` is also a word, so only its uses count."""
    statements = re.sub(r"'[^']*'", "''", sql)
    public = re.findall(r"\b(?:from|join|into|update)\s+(\w+)|\b(\w+)\(", statements)
    return {*re.findall(r"\b_\w+", sql), *(table or function for table, function in public)}


def relative(path):
    return str(path.relative_to(PACKAGE))


def test_these_checks_see_every_table_and_routine():
    installed = {each.name for each in RELEASE.tables + RELEASE.routines if each.name}
    generated = {"_core_decision", "_core_lifecycle"}
    declared = declared_in("db", "engine", "relay", "features", "admin") | generated
    assert set(map(RELEASE.versioned, declared)) == installed


@pytest.mark.parametrize("path", files("db", "engine"), ids=relative)
def test_the_engine_names_nothing_of_a_feature_or_of_admin(path):
    assert names_used(code(path)) & declared_in("relay", "features", "admin") == set()


@pytest.mark.parametrize("path", files("."), ids=relative)
def test_no_sql_tells_a_jobs_kind_by_its_tasks_prefix(path):
    assert PREFIX_TEST.findall(code(path)) == []


@pytest.mark.parametrize(
    "sql", ["select from _subscription", "left join jobs j on true", "perform publish('a')"]
)
def test_a_use_of_a_higher_layer_is_found(sql):
    assert len(names_used(sql) & declared_in("features", "admin")) == 1


@pytest.mark.parametrize(
    "sql",
    [
        "starts_with(j.task, 'topic:')",
        "task not like 'deliver:%'",
        "task ~ '^topic:'",
        "task ^@ 'deliver:'",
        "left(task, 6) = 'topic:'",
    ],
)
def test_a_test_of_a_prefix_is_found(sql):
    assert PREFIX_TEST.search(sql)


def test_no_window_excludes_rows():
    """Postgres computes such a frame again for each row, so its cost is quadratic."""
    excludes = re.compile(r"\bexclude\s+(?:current|group|ties)\b")
    assert [relative(path) for path in files(".") if excludes.search(code(path))] == []
