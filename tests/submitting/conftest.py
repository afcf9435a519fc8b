import os
import subprocess
import sys
import textwrap
import uuid

import psycopg
import pytest
from sqlalchemy import create_engine, make_url


@pytest.fixture
def add(ledger):
    @ledger.task
    def add(a: int, b: int = 0) -> int:
        return a + b

    return add


@pytest.fixture
def stored(sql):
    """The arguments of every committed job, in order."""
    return lambda: [row.args for row in sql("select args from jobs order by id")]


@pytest.fixture
def url_for(postgres_url):
    return lambda driver: make_url(postgres_url).set(drivername=f"postgresql+{driver}")


@pytest.fixture
def engine_for(url_for):
    engines = []

    def engine_for(driver="psycopg", **options):
        engines.append(create_engine(url_for(driver), **options))
        return engines[-1]

    yield engine_for
    for engine in engines:
        engine.dispose()


@pytest.fixture
def new_database(postgres_url):
    """Makes a database with these defaults, and returns its URL."""
    name = f"test_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(postgres_url, autocommit=True) as admin:

        def new_database(encoding="UTF8", **defaults):
            admin.execute(
                f"create database {name} template template0 encoding {encoding} locale 'C'"
            )
            for setting, value in defaults.items():
                admin.execute(f"alter database {name} set {setting} = '{value}'")
            return make_url(postgres_url).set(database=name).render_as_string(hide_password=False)

        yield new_database
        admin.execute(f"drop database if exists {name} with (force)")


@pytest.fixture
def python(postgres_url, schema):
    """Runs a program with every warning on, and returns what it printed. It must not complain."""

    def python(program, **environment):
        environment = {"JOBLEDGER_URL": postgres_url, "SCHEMA": schema, **environment}
        done = subprocess.run(
            [sys.executable, "-X", "dev", "-c", textwrap.dedent(program)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=80,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return python
