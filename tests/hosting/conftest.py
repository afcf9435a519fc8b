import uuid

import psycopg
import pytest
from sqlalchemy import NullPool, create_engine, make_url
from sqlalchemy.ext.asyncio import create_async_engine


def engine_at(url, driver="psycopg", is_async=False, **options):
    url = make_url(url).set(drivername=f"postgresql+{driver}")
    make = create_async_engine if is_async else create_engine
    return make(url, **{"poolclass": NullPool} | options)


@pytest.fixture
def notes(sql, schema):
    """The name of an application's table, with one text column."""
    sql("create table notes (note text unique)")
    return f"{schema}.notes"


@pytest.fixture
def django_connection(postgres_url):
    """Django's own connection to the test database, as `django.db.connection`."""
    import django
    from django.conf import settings
    from django.db import connection

    if not settings.configured:
        url = make_url(postgres_url)
        database = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": url.database,
            "USER": url.username,
            "PASSWORD": url.password or "",
            "HOST": url.host,
            "PORT": url.port,
        }
        settings.configure(DATABASES={"default": database}, USE_TZ=True)
        django.setup()
    yield connection
    connection.close()


@pytest.fixture
def managed_url(postgres_url):
    """A new database, as its owner: a role that is no superuser, as on managed Postgres."""
    name = f"host_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute(f"create role {name} login password '{name}'")
        admin.execute(f"create database {name} owner {name}")
        url = make_url(postgres_url).set(username=name, password=name, database=name)
        yield url.render_as_string(hide_password=False)
        admin.execute(f"drop database {name} with (force)")
        admin.execute(f"drop role {name}")
