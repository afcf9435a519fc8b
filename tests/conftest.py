import gc
import os
from contextlib import closing

import psycopg
import pytest
from psycopg.rows import namedtuple_row

from jobledger import Ledger
from jobledger.engine.settle.lookups import RELEASE
from jobledger.testing import postgres
from jobledger.tuning import tuning
from tests.schemas import Schemas, new_name

pytest_plugins = [
    f"tests.fixtures.{name}" for name in ("databases", "hosts", "keys", "operating", "relays")
]

# The tests start hundreds of interpreters, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Workers take a file at a time. These take longest, so they start first.
SLOWEST = (
    "chaos/test_harness",
    "engine/leases/test_deaths",
    "relay/test_connections",
    "django/test_project",
    "relay/workers/test_processes",
    "features/agents/test_leases",
    "upgrades/test_alembic",
    "relay/test_failover",
    "upgrades/test_from_0_1_0",
    # It bounds how late a job starts, so it must not run beside the crash harness.
    "upgrades/test_next_release",
)


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        rank = {f"tests/{name}.py": place for place, name in enumerate(SLOWEST)}
        items.sort(key=lambda item: rank.get(item.nodeid.partition("::")[0], len(rank)))


def pytest_collection_finish():
    # A full collection of all that is imported by now would stop every relay for up to a second.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log a lone surrogate, and a worker dies on a report that holds one."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture(scope="session")
def postgres_url():
    with postgres.postgres_url() as url:
        yield url


@pytest.fixture(scope="session")
def schemas(postgres_url):
    yield (schemas := Schemas(postgres_url))
    schemas.drop_spare()


@pytest.fixture
def schema(request, schemas, strict_sql):
    """The name of a schema that this test has to itself. It exists if the test uses `ledger`."""
    if request.node.get_closest_marker("new_schema"):
        schemas.drop_spare()
    name = schemas.take_migrated() if "ledger" in request.fixturenames else new_name()
    yield name
    schemas.give_back(name)


@pytest.fixture
def ledger(postgres_url, schema):
    with closing(Ledger(postgres_url, schema)) as ledger:
        yield ledger


@pytest.fixture
def connect(postgres_url, ledger):
    """Opens psycopg connections that have the ledger's schema as their search path."""
    opened = []

    def connect(**options):
        path = f"-c search_path={ledger.schema}"
        opened.append(psycopg.connect(postgres_url, options=path, **options))
        return opened[-1]

    yield connect
    for connection in opened:
        connection.close()


@pytest.fixture
def sql(connect):
    """Runs a statement as an operator would, and returns its rows."""
    connection = connect(autocommit=True, row_factory=namedtuple_row)

    def sql(statement, *params):
        cursor = connection.execute(RELEASE.versioned(statement), params or None)
        return cursor.fetchall() if cursor.description is not None else None

    return sql


@pytest.fixture
def tune(monkeypatch):
    """Sets fields of `tuning` for one test."""
    return lambda **values: [monkeypatch.setattr(tuning, *item) for item in values.items()]


@pytest.fixture
def drain(ledger):
    """Runs a relay until nothing is left to do."""
    return lambda: ledger.relay().run(until_idle=True)
