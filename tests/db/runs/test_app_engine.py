"""`run.db` behaves as the application's engine and sessions do, and keeps nothing between runs."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from sqlalchemy import JSON, Column, MetaData, Table, Text, event, literal, select, text
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    mapped_column,
    scoped_session,
    sessionmaker,
)
from sqlalchemy.orm import with_loader_criteria as only

from jobledger import InvalidRequest, JobFailed, Ledger, current_run, testing
from jobledger.db.runs.sessions import Sessions
from jobledger.db.watchdog import is_stale
from tests.fixtures.hosts import engine_at
from tests.waiting import wait_until

ENGINES = [("psycopg", False), ("psycopg2", False), ("psycopg", True), ("asyncpg", True)]


@pytest.fixture
def app(ledger):
    """Makes ledgers on the test's schema."""
    made = []

    def app(*source, **options):
        made.append(Ledger(*source, schema=ledger.schema, **options))
        return made[-1]

    yield app
    for each in made:
        each.close()


def in_every_place(ledger, work):
    """What `work(session)` returns in a thread, a coroutine, a step and a child process."""

    def blocking():
        return work(current_run().db)

    async def awaiting():
        return await current_run().async_db.run_sync(work)

    tasks = [
        ledger.task(name="blocking", max_attempts=1)(blocking),
        ledger.task(name="awaiting", max_attempts=1)(awaiting),
        ledger.task(name="step", max_attempts=1)(lambda: current_run().step("only", blocking)),
        ledger.task(name="child", max_attempts=1, isolation="process")(blocking),
    ]
    jobs = [task.submit() for task in tasks for _ in range(2)]
    ledger.relay(db_connections=1, concurrency=1).run(until_idle=True)
    results = [job.result(0) for job in jobs]
    assert results == results[:1] * len(jobs)
    return results[0]


@pytest.mark.parametrize(("driver", "is_async"), ENGINES)
def test_listeners_and_options_are_followed(app, postgres_url, schema, sql, driver, is_async):
    sql("create table notes (note text)")
    engine = engine_at(
        postgres_url,
        driver,
        is_async,
        isolation_level="REPEATABLE READ",
        json_serializer=lambda value: json.dumps(value, default=str),
        json_deserializer=lambda value: json.loads(value, parse_int=lambda n: int(n) + 1),
    ).execution_options(schema_translate_map={"tenant": schema})
    target = getattr(engine, "sync_engine", engine)

    @event.listens_for(target, "connect")
    def on_connect(connection, _):
        connection.autocommit = True
        cursor = connection.cursor()
        cursor.execute(f"set search_path to {schema}")
        cursor.execute("select set_config('app.region', 'eu', false)")
        connection.autocommit = False

    @event.listens_for(target, "begin")
    def on_begin(connection):
        connection.execute(text("select set_config('app.began', 'yes', true)"))

    @event.listens_for(target, "before_cursor_execute", retval=True)
    def on_statement(connection, cursor, statement, parameters, *_):
        return statement.replace("'old'", "'new'"), parameters

    mapped = Table("notes", MetaData(), Column("note", Text), schema="tenant")

    def work(db):
        db.execute(text("insert into notes values ('old')"))
        db.execute(mapped.insert().values(note="mapped"))
        settings = ("app.region", "app.began", "transaction_isolation")
        found = [db.scalar(text(f"select current_setting('{name}')")) for name in settings]
        db.execute(text("set search_path to public"))
        return [*found, db.scalar(select(literal([Decimal("1.5"), 1], JSON).cast(JSON)))]

    assert in_every_place(app(engine), work) == ["eu", "yes", "repeatable read", ["1.5", 2]]
    assert sql("select note, count(*) from notes group by 1 order by 1") == [
        ("mapped", 8),
        ("new", 8),
    ]


def test_psycopg2s_parameters_work_in_a_set(app, postgres_url):
    def work(db):
        db.execute(text("set local app.tenant = :tenant"), {"tenant": "o'hara"})
        return db.scalar(text("show app.tenant"))

    assert in_every_place(app(engine_at(postgres_url, "psycopg2")), work) == "o'hara"


def test_a_listener_that_needs_its_own_driver_is_refused_at_the_start(app, postgres_url):
    engine = engine_at(postgres_url, "asyncpg", True)

    @event.listens_for(engine.sync_engine, "connect")
    def register_codecs(connection, _):
        connection.run_async(lambda driver: driver.reload_schema_state())

    ledger = app(engine)
    ledger.task(name="any")(lambda: None)
    with pytest.raises(InvalidRequest, match="connect listener .*register_codecs fails"):
        ledger.relay().run(until_idle=True)


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    note: Mapped[str] = mapped_column(primary_key=True)


@pytest.mark.parametrize("is_async", [False, True])
def test_sessions_are_of_the_applications_kind(app, postgres_url, schema, sql, notes, is_async):
    sql("insert into notes values ('ours'), ('theirs')")
    engine = engine_at(postgres_url, is_async=is_async)
    engine = engine.execution_options(schema_translate_map={None: schema})
    blocking = sessionmaker(None if is_async else engine, info={"app": "shop"})
    maker = async_sessionmaker(engine, sync_session_class=blocking) if is_async else blocking

    @event.listens_for(blocking, "do_orm_execute")
    def filter_rows(state):
        state.statement = state.statement.options(only(Note, Note.note == "ours"))

    def work(db):
        return [db.info["app"], *(each.note for each in db.scalars(select(Note)))]

    ledger = app(sessionmaker=maker)
    assert in_every_place(ledger, work) == ["shop", "ours"]
    ledger.ref("blocking").submit()
    with engine_at(postgres_url).connect() as connection:
        connection = connection.execution_options(schema_translate_map={None: schema})
        assert [ran.result for ran in testing.drain(ledger, tx=connection)] == [["shop", "ours"]]


def test_threads_that_make_the_first_sessions_together_all_have_the_listeners():
    def count_listeners(sessions, barrier):
        barrier.wait()
        return len(sessions.blocking(None).dispatch.do_orm_execute)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            for _ in range(300):
                event.listen(maker := sessionmaker(), "do_orm_execute", lambda state: None)
                shared = [Sessions(maker)] * 4, [threading.Barrier(4)] * 4
                assert list(pool.map(count_listeners, *shared)) == [1] * 4
    finally:
        sys.setswitchinterval(interval)


def test_commit_listeners_surround_the_real_commit(app, postgres_url, notes, sql, caplog):
    maker, seen = sessionmaker(engine_at(postgres_url)), []
    insert = text(f"insert into {notes} values (:note)")
    event.listen(maker, "before_commit", lambda db: db.execute(insert, {"note": "last"}))

    @event.listens_for(maker, "after_commit")
    def after(db):
        seen.extend(sorted(sql("select note from notes")))
        raise ValueError("too late to matter")

    ledger = app(sessionmaker=maker)

    @ledger.task
    def write():
        current_run().db.execute(insert, {"note": "first"})

    job = write.submit()
    ledger.relay().run(until_idle=True)
    assert (job.snapshot().state, seen) == ("done", [("first",), ("last",)])
    assert "too late to matter" in caplog.text


def test_a_sessionmaker_that_cannot_be_followed_is_refused(app, postgres_url, managed_url):
    ours, other = engine_at(postgres_url), engine_at(managed_url)
    for maker, message in [
        (lambda: Session(ours), "must be a sessionmaker"),
        (sessionmaker(ours, binds={Note: other}), "several databases"),
        (sessionmaker(other), "connects with user=host_"),
    ]:
        ledger = app(ours, sessionmaker=maker)
        ledger.task(name="any")(lambda: None)
        with pytest.raises(InvalidRequest, match=message):
            ledger.relay().run(until_idle=True)


_STATE = """select current_setting('search_path'), current_user::text,
    coalesce(current_setting('app.tenant', true), ''), to_regclass('pg_temp.scratch')::text,
    (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()),
    (select count(*) from pg_listening_channels()),
    (select count(*) from pg_cursors where is_holdable),
    (select count(*) from pg_prepared_statements where from_sql)"""


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("prepares", [False, True])
def test_nothing_passes_from_one_run_to_the_next(ledger, fails, prepares):
    seen = []

    @ledger.task(max_attempts=1)
    def untidy():
        db = current_run().db
        seen.append(tuple(db.execute(text(_STATE)).one()))
        for statement in (
            "set search_path to acme",
            "set app.tenant to acme",
            "create temp table scratch ()",
            "select pg_advisory_lock(7)",
            "listen news",
            "declare kept cursor with hold for select 1",
            "prepare quick as select 1" if prepares else "select 1",
            "set role pg_monitor",
        ):
            db.execute(text(statement))
        assert not fails

    jobs = [untidy.submit() for _ in range(3)]
    ledger.relay(db_connections=1, concurrency=1).run(until_idle=True)
    assert {job.snapshot().state for job in jobs} == {"failed" if fails else "done"}
    assert seen == seen[:1] * 3


def test_a_deferred_trigger_sees_the_handlers_settings(ledger, sql, notes, drain):
    sql(f"""create function check_tenant() returns trigger language plpgsql as $$ begin
            assert current_setting('app.tenant') = new.note and current_user = 'pg_write_all_data';
            return null; end $$;
        create constraint trigger late after insert on {notes} initially deferred
        for each row execute function check_tenant()""")

    @ledger.task(max_attempts=1)
    def write(note: str):
        db = current_run().db
        db.execute(text("set local role pg_write_all_data; set local app.tenant to acme"))
        db.execute(text(f"insert into {notes} values (:note)"), {"note": note})

    jobs = write.submit("acme"), write.submit("other")
    drain()
    assert [job.snapshot().state for job in jobs] == ["done", "failed"]


def test_serializable_runs_settle_side_by_side(app, postgres_url, notes, sql):
    ledger = app(engine_at(postgres_url, isolation_level="SERIALIZABLE"))

    @ledger.task(backoff=0.01)
    def write(n: int):
        current_run().db.execute(text(f"insert into {notes} values (:n)"), {"n": str(n)})

    ledger.submit_many(write.using(key=f"k{n % 10}").request(n) for n in range(200))
    ledger.relay().run(until_idle=True)
    assert sql("select state, count(*) from jobs group by 1") == [("done", 200)]
    assert sql("select count(*) from notes") == [(200,)]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("writes_again", [False, True])
def test_idling_past_the_servers_limit_costs_an_attempt(
    app, postgres_url, outcomes, is_async, writes_again
):
    limit = {"options": "-c idle_in_transaction_session_timeout=400"}
    ledger = app(engine_at(postgres_url, connect_args=limit))

    def idle(db):
        db.execute(text("select 1"))
        wait_until(lambda: is_stale(db.connection().connection.driver_connection))
        if writes_again:
            db.execute(text("select 1"))

    def blocking():
        idle(current_run().db)

    async def awaiting():
        await current_run().async_db.run_sync(idle)

    job = ledger.task(max_attempts=2, backoff=0)(awaiting if is_async else blocking).submit()
    ledger.relay().run(until_idle=True)
    assert outcomes(job) == ["failed", "failed"]
    with pytest.raises(JobFailed, match="idle-in-transaction timeout"):
        job.result(0)


def test_a_scoped_session_gives_its_engine_and_its_listeners(app, engine_for, monkeypatch):
    monkeypatch.delenv("JOBLEDGER_URL", raising=False)
    scoped = scoped_session(sessionmaker(engine_for()))
    event.listen(scoped, "after_begin", lambda *given: given[2].execute(text("set local a.b = 1")))
    ledger = app(sessionmaker=scoped)
    job = ledger.task(name="read")(lambda: current_run().db.scalar(text("show a.b"))).submit()
    testing.drain(ledger)
    assert job.result(0) == "1"


@pytest.mark.parametrize("by", ["argument", "option", "connect", "checkout"])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_autocommit_engine_commits_nothing_early(app, postgres_url, notes, sql, by, is_async):
    level = {"isolation_level": "AUTOCOMMIT"}
    engine = engine_at(postgres_url, **level if by == "argument" else {})
    if by == "option":
        engine = engine.execution_options(**level)
    elif by != "argument":
        event.listen(engine, by, lambda connection, *_: setattr(connection, "autocommit", True))

    def write(db):
        db.execute(text(f"insert into {notes} values ('early')"))
        raise ValueError("after the write")

    def blocking():
        write(current_run().db)

    async def awaiting():
        await current_run().async_db.run_sync(write)

    ledger = app(engine)
    job = ledger.task(max_attempts=1)(awaiting if is_async else blocking).submit()
    ledger.relay().run(until_idle=True)
    with pytest.raises(JobFailed, match="after the write"):
        job.result(0)
    assert sql("select note from notes") == []


@pytest.mark.parametrize("by", ["listener", "subclass"])
def test_what_a_session_adds_as_it_commits_is_stored(app, postgres_url, schema, notes, sql, by):
    class Audited(Session):
        def commit(self):
            self.add(Note(note="audit"))
            super().commit()

    def audit(db, _):
        if any(each.note == "first" for each in db.new):
            db.add(Note(note="audit"))

    engine = engine_at(postgres_url).execution_options(schema_translate_map={None: schema})
    maker = sessionmaker(engine, class_=Audited if by == "subclass" else Session)
    if by == "listener":
        event.listen(maker, "after_flush", audit)
    ledger = app(sessionmaker=maker)
    ledger.task(name="add")(lambda: current_run().db.add(Note(note="first"))).submit()
    ledger.relay().run(until_idle=True)
    assert sql("select note from notes order by 1") == [("audit",), ("first",)]


def test_every_run_has_the_user_and_settings_of_a_connect_listener(app, postgres_url, schema, sql):
    sql("""create function enter() returns text language sql
        return set_config('app.region', 'eu', false)""")
    engine = engine_at(postgres_url)

    @event.listens_for(engine, "connect")
    def on_connect(connection, _):
        connection.cursor().execute(f"select {schema}.enter()")
        connection.cursor().execute("set session authorization pg_monitor")
        connection.commit()

    def work(db):
        return list(db.execute(text("select current_user, current_setting('app.region')")).one())

    assert in_every_place(app(engine), work) == ["pg_monitor", "eu"]


def test_an_unused_session_settles_at_read_committed(app, postgres_url, sql):
    sql("""create function note_level() returns trigger language plpgsql as $$ begin
            new.result := to_json(current_setting('transaction_isolation')); return new; end $$;
        create trigger noted before insert on _outcome
        for each row execute function note_level()""")
    strict = {"options": "-c default_transaction_isolation=serializable"}
    ledger = app(engine_at(postgres_url, isolation_level="READ COMMITTED", connect_args=strict))
    job = ledger.task(name="unused")(lambda: current_run().db.info.clear()).submit()
    ledger.relay().run(until_idle=True)
    assert job.result(0) == "read committed"
