"""The fault proxy does what the fault tests rely on."""

import select
import time

import psycopg
import pytest
from sqlalchemy import make_url

from tests.chaos.proxy import Proxy


@pytest.fixture
def proxy(postgres_url):
    with Proxy(make_url(postgres_url).port or 5432) as proxy:
        yield proxy


@pytest.fixture
def connection(proxy, postgres_url):
    with psycopg.connect(proxy.reroute(postgres_url), autocommit=True) as connection:
        yield connection


def hears(connection, within):
    return bool(select.select([connection], [], [], within)[0])


def test_a_cut_ends_current_connections_only(proxy, connection, postgres_url):
    proxy.cut()
    with pytest.raises(psycopg.OperationalError):
        connection.execute("SELECT 1")
    with psycopg.connect(proxy.reroute(postgres_url)) as fresh:
        assert len(fresh.execute("SELECT repeat('x', 1000000)").fetchone()[0]) == 1_000_000


def test_a_stall_holds_traffic_until_healed(proxy, connection):
    proxy.stall()
    connection.pgconn.send_query(b"SELECT 1")
    assert not hears(connection, 0.2)
    proxy.heal()
    assert hears(connection, 20)
    assert connection.pgconn.get_result().get_value(0, 0) == b"1"
    connection.close()


def test_a_black_hole_hides_even_a_close(proxy, connection, postgres_url):
    proxy.black_hole()
    with psycopg.connect(proxy.reroute(postgres_url)) as fresh:
        ended = fresh.execute(
            "SELECT pg_terminate_backend(%s, 20000)", [connection.info.backend_pid]
        )
        assert ended.fetchone() == (True,)
    assert not hears(connection, 0.2)


def test_a_dropped_reply_was_still_committed(proxy, connection, postgres_url):
    dropped = proxy.drop_next_reply(b"CREATE TABLE proxied")
    connection.execute("SELECT 1")
    assert not dropped.is_set()
    with pytest.raises(psycopg.OperationalError):
        connection.execute("CREATE TABLE proxied AS SELECT 5 AS value")
    assert dropped.wait(20)
    with psycopg.connect(proxy.reroute(postgres_url)) as fresh:
        assert fresh.execute("SELECT value FROM proxied").fetchone() == (5,)
        fresh.execute("DROP TABLE proxied")


def test_latency_is_added_each_way(proxy, connection):
    proxy.latency = 0.05
    start = time.monotonic()
    connection.execute("SELECT 1")
    assert time.monotonic() - start >= 0.1
