"""Settings and limits that production databases have."""

from datetime import UTC, datetime

import psycopg
import pytest
from sqlalchemy import create_engine, event, make_url, text

from jobledger import Ledger, current_run
from jobledger.relay.connections import MAX_CONNECTIONS
from tests.waiting import wait_until


@pytest.fixture
def open_ledger():
    ledgers = []

    def open_ledger(source):
        ledgers.append(Ledger(source))
        ledgers[-1].migrate()
        return ledgers[-1]

    yield open_ledger
    for ledger in ledgers:
        ledger.close()


@pytest.fixture
def superuser(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def backends(superuser, managed_url):
    """The process IDs of the connections of the ledger's role."""
    query = "select pid from pg_stat_activity where usename = %s"
    return lambda: {pid for (pid,) in superuser.execute(query, [make_url(managed_url).username])}


def test_a_publication_of_all_tables(open_ledger, new_database):
    ledger = open_ledger(url := new_database())

    @ledger.task(global_rate=1000)
    def limited(): ...

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("create publication everything for all tables")
        without_identity = """select relname from pg_class c
            where relnamespace = 'jobledger'::regnamespace and relkind = 'r' and relreplident = 'd'
                and not exists (select from pg_index where indrelid = c.oid and indisprimary)"""
        # That one never has a row.
        assert connection.execute(without_identity).fetchall() == [("_access",)]
    with ledger.relay() as relay:
        assert limited.submit().result(20) is None
        assert limited.using(delay=60).submit().cancel() == "cancelled"
        assert not relay.failures


def test_another_date_style(open_ledger, new_database):
    ledger = open_ledger(new_database(DateStyle="SQL, DMY"))

    @ledger.task
    def tick(): ...

    ledger.schedule("tick", tick.request(), cron="* * * * * *")
    began, job = datetime.now(UTC), tick.submit()
    assert abs(job.snapshot().accepted_at - began).total_seconds() < 60
    with ledger.relay() as relay:
        wait_until(lambda: len(ledger.admin.jobs(state="done")) >= 2)
        assert not relay.failures
        assert ledger.admin.incarnations()[0].started_at >= began


def test_a_password_that_the_engine_rotates(open_ledger, managed_url, superuser, backends):
    url = make_url(managed_url)
    engine, password = create_engine(url.set(drivername="postgresql+psycopg")), url.password
    event.listen(engine, "do_connect", lambda *given: given[-1].update(password=password))
    ledger = open_ledger(engine)

    @ledger.task
    def query() -> int:
        return current_run().db.scalar(text("select 7"))

    with ledger.relay() as relay:
        assert query.submit().result(20) == 7
        password = "rotated"
        superuser.execute(f"alter role {url.username} password 'rotated'")
        for pid in backends():
            superuser.execute("select pg_terminate_backend(%s, 5000)", [pid])
        assert query.submit().result(20) == 7
        wait_until(lambda: relay.healthy)
    engine.dispose()


def test_a_refused_password_is_logged_and_unhealthy(
    open_ledger, managed_url, superuser, backends, caplog
):
    url = make_url(managed_url)
    with open_ledger(managed_url).relay(lease=1) as relay:
        superuser.execute(f"alter role {url.username} password 'another'")
        for pid in backends():
            superuser.execute("select pg_terminate_backend(%s)", [pid])
        wait_until(lambda: "password authentication failed" in caplog.text and not relay.healthy)
        superuser.execute(f"alter role {url.username} password '{url.password}'")
        wait_until(lambda: relay.healthy and "lease works again" in caplog.text)


def test_a_relay_idles_on_three_connections_and_works_on_them(
    open_ledger, managed_url, superuser, backends, tune
):
    tune(close_extra_connection_after=0.2, close_idle_connection_after=0.2)
    ledger, role = open_ledger(managed_url), make_url(managed_url).username

    @ledger.task
    async def noop(): ...

    def work_through():
        with psycopg.connect(
            superuser.info.dsn, password=superuser.info.password, dbname=role
        ) as tx:
            ledger.submit_many((noop.using(key=str(n % 50)).request() for n in range(2000)), tx=tx)
            tx.commit()
            pending = "select id from jobledger.jobs where state = 'pending' limit 1"
            wait_until(lambda: not tx.execute(pending).fetchall(), timeout=60)

    with ledger.relay() as relay:
        work_through()
        wait_until(lambda: len(backends()) <= 3)
        superuser.execute(f"alter role {role} connection limit 3")
        work_through()
        assert relay.healthy


def test_connections_stay_flat_while_a_table_is_locked(
    open_ledger, managed_url, superuser, backends, tune
):
    tune(lock_timeout=0.05, lasting_failure_after=3)
    ledger = open_ledger(managed_url)
    with ledger.relay() as relay, psycopg.connect(managed_url) as operator:
        tune(statement_timeout=0.3)  # Only now: it would end a slow start.
        operator.execute("lock table jobledger._outbox, jobledger._live_run, jobledger._outcome")
        counts = []

        def has_lasted():
            counts.append(len(backends()))
            return not relay.healthy

        wait_until(has_lasted)
        operator.rollback()
    # The lease's, the listener's, the operator's, and one with which the ledger was checked.
    assert max(counts) <= MAX_CONNECTIONS + 4


def test_the_clock_steps_back(ledger, sql, stranger):
    @ledger.task(global_rate=1)
    def limited(): ...

    silent = stranger("other")
    with ledger.relay(lease=1) as relay:
        limited.submit().result(20)
        sql("select _shift_clock(-3600)")
        limited.submit().result(20)
        lapses_in = "select expires_at - _read_clock() from incarnations where id = %s"
        assert sql(lapses_in, silent)[0][0].total_seconds() <= 600
        wait_until(lambda: relay.healthy)
