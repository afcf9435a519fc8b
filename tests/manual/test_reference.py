"""The reference against the code. A member must stand in the section of its own class."""

import inspect
import json
import re
import tomllib
from importlib import import_module

import click
import pytest

import jobledger
from jobledger import admin, delivery
from jobledger.cli import main
from jobledger.core.retry import Outcome
from jobledger.engine.submit.requests import SubmitOptions
from jobledger.options import TaskOptions
from tests.manual.pages import DOCS, ROOT, prose, section

PYTHON = DOCS / "reference/python.md"
COMMANDS = DOCS / "reference/commands.md"
SQL = DOCS / "reference/sql.md"
LIMITS = DOCS / "reference/limits.md"

CLASSES = {
    "Ledger": [*jobledger.Ledger.__mro__[:-1], jobledger.Backoff],
    "Task and TaskRef": [jobledger.Task, jobledger.BulkTask, jobledger.TaskRef],
    "Job": [jobledger.Job, jobledger.Snapshot, jobledger.Chunk, jobledger.Progress],
    "Run": [*jobledger.Run.__mro__[:-1], jobledger.RunJob, jobledger.ScheduledWake],
    "Batch": [jobledger.Batch, jobledger.BatchSnapshot, jobledger.Member],
    "Schedules": [jobledger.Schedules, jobledger.Schedule],
    "Queue": [jobledger.Queue],
    "Relay": [jobledger.Relay],
    "jobledger.delivery": [delivery.Destination, delivery.Message],
}


def missing(names, text):
    """The names that begin no code span of the text."""
    return [name for name in names if not re.search(rf"`{re.escape(name)}[`( ]", text)]


def is_twin(name, siblings):
    return name[0] == "a" and name[1:].rstrip("_") in siblings


def signature_of(name, function):
    """How the reference spells the call, up to any `*args` or `**options`."""
    parts = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            return f"`{name}({', '.join(parts)}"
        if isinstance(default, str | int | None):
            shown = json.dumps(default) if isinstance(default, str) else default
            parts.append(f"{parameter.name}={shown}")
        elif parameter.name != "self":
            parts.append(parameter.name + "=" * (parameter.kind is parameter.KEYWORD_ONLY))
    return f"`{name}({', '.join(parts)})`"


@pytest.mark.parametrize("package", ["", ".delivery", ".web", ".testing", ".alembic", ".logging"])
def test_every_exported_name(package):
    name = f"jobledger{package}"
    text = section(PYTHON, name) if package else prose(PYTHON)
    exported = {each: getattr(import_module(name), each) for each in import_module(name).__all__}
    assert missing(exported, text) == []
    for each, value in exported.items():
        if inspect.isfunction(value) and not is_twin(each, exported):
            assert signature_of(each, value) in text


@pytest.mark.parametrize("heading", CLASSES)
def test_every_member_with_its_parameters_and_defaults(heading):
    text = section(PYTHON, heading)
    for cls in CLASSES[heading]:
        members = {n: m for n, m in vars(cls).items() if n[0] != "_"}
        assert missing(members, text) == []
        for name, member in members.items():
            if inspect.isfunction(member) and not is_twin(name, members):
                assert signature_of(name, member) in text


def test_every_admin_method_and_type():
    text = prose(DOCS / "reference/admin.md")
    types = {name: value for name, value in vars(admin).items() if inspect.isclass(value)}
    assert missing([*types, *admin.JobFilters.__annotations__], text) == []
    for cls in admin.Admin, admin.Recovery:
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if name[0] != "_":
                assert method.__doc__, name
                assert signature_of(name, method) in text


@pytest.mark.parametrize(
    "cls",
    [
        jobledger.Ledger,
        delivery.Webhook,
        delivery.RedisStream,
        delivery.Amqp,
        delivery.Celery,
        delivery.Kafka,
    ],
)
def test_every_constructor(cls):
    assert signature_of(cls.__name__, cls) in prose(PYTHON)


def test_every_option():
    assert missing(TaskOptions.__annotations__, section(PYTHON, "Ledger")) == []
    assert missing(TaskOptions.__annotations__, section(DOCS / "guides/tasks.md", "Options")) == []
    assert missing(SubmitOptions.__annotations__, section(PYTHON, "Task and TaskRef")) == []


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_command_with_its_options(name):
    filters = re.search("FILTERS are.*", prose(COMMANDS))[0]
    text = re.search(rf"(?m)^\| `{name}[` ].*", prose(COMMANDS))[0].replace("FILTERS", filters)
    command = main.get_command(None, name)
    commands = command.commands.values() if isinstance(command, click.Group) else [command]
    parameters = [parameter for each in commands for parameter in each.params]
    options = {p.opts[0] for p in parameters if isinstance(p, click.Option)}
    assert options - {"--url", "--schema", "--json"} == set(re.findall(r"`(--[\w-]+)`", text))


def test_every_view_column_and_sql_function(sql):
    """The public ones are those that have a comment."""
    views = sql("""
        select relname, array_agg(attname::text order by attnum)
        from pg_class c join pg_attribute on attrelid = c.oid
        where relnamespace = current_schema()::regnamespace and relkind = 'v'
            and obj_description(c.oid, 'pg_class') is not null
        group by relname""")
    text = section(SQL, "Views")
    listed = re.findall(r"^\| `(\w+)` \| [^|]+ \| (.+) \|$", text, re.M)
    assert {view: re.findall(r"`(\w+)`", columns) for view, columns in listed} == dict(views)
    assert missing(Outcome, text) == []

    functions = sql("""
        select format('%s(%s)', proname, array_to_string(proargnames[:pronargs], ', ')) from pg_proc
        where pronamespace = current_schema()::regnamespace
            and (obj_description(oid, 'pg_proc') is not null or proname = 'bound_queue')""")
    listed = re.findall(r"`(\w+\(.*?\))`", section(SQL, "Functions"))
    assert set(listed) == {function for (function,) in functions}


def test_every_variable_and_extra():
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    assert missing(set(re.findall(r"JOBLEDGER_\w+", source)), section(LIMITS, "Environment")) == []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert missing(project["optional-dependencies"], section(LIMITS, "Extras")) == []
