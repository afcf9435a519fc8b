import asyncio
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from psycopg.rows import dict_row
from sqlalchemy import select, text, update
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from jobledger import (
    Fail,
    InvalidRequest,
    JobNotFound,
    LedgerError,
    Retry,
    ScheduledWake,
    current_run,
)
from jobledger.testing import (
    aadvance,
    aassert_submitted,
    adrain,
    advance,
    ainside,
    assert_submitted,
    drain,
    inside,
    submitted,
)
from tests.fixtures.hosts import engine_at


@pytest.fixture
def db(postgres_url, notes):
    with Session(engine_at(postgres_url)) as session:
        yield session


@pytest.fixture
def first(ledger, notes):
    """A def task that submits an async one, which fails once and publishes to a subscriber."""
    add, count = text(f"insert into {notes} values (:n)"), text(f"select count(*) from {notes}")

    @ledger.task
    def first(note: str) -> int:
        run = current_run()
        run.emit("begun")
        run.step("early", lambda: current_run().db.execute(add, {"n": "step"}).rowcount)
        run.db.execute(add, {"n": note})
        second.using(key="k").submit()
        return run.db.scalar(count)

    @ledger.task(backoff=60)
    async def second() -> list[str]:
        run = current_run()
        await run.async_db.execute(add, {"n": "second"})
        if run.attempt == 1:
            raise ValueError("not yet")
        await ledger.apublish("noted", {"n": 7}, key="k")
        return list(await run.async_db.scalars(text(f"select note from {notes} order by 1")))

    @ledger.task
    def listener(n: int) -> int:
        return n

    ledger.subscribe("listening", "noted", listener)
    return first


NOTE = "100% o'clock \\ é"
BEFORE = [("first", "done", 3), ("second", "failed", None)]
AFTER = [("second", "done", [NOTE, "mine", "second", "step"]), ("deliver:listening", "done", 7)]


def told(runs):
    return [(ran.task, ran.outcome, ran.result) for ran in runs]


def left_behind(sql):
    return sql(
        "select 1 from jobs union all select 1 from notes union all select 1 from incarnations"
    )


@pytest.fixture(params=["session", "psycopg2", "psycopg", "django"])
def holding(request, postgres_url):
    """Opens a transaction that rolls back, and gives it with a way to run SQL in it."""

    @contextmanager
    def holding():
        if request.param == "session":
            with Session(engine_at(postgres_url)) as tx:
                yield tx, lambda statement: tx.execute(text(statement))
        elif request.param == "psycopg2":
            with engine_at(postgres_url, "psycopg2").connect() as tx:
                yield tx, tx.exec_driver_sql
        elif request.param == "psycopg":
            with psycopg.connect(postgres_url, row_factory=dict_row) as tx:
                yield tx, tx.execute
                tx.rollback()
        else:
            from django.db import transaction

            tx = request.getfixturevalue("django_connection")
            with transaction.atomic():
                yield tx, tx.cursor().execute
                transaction.set_rollback(True)

    return holding


def test_drain_works_in_the_transaction_and_rolls_back(ledger, first, holding, notes, sql):
    with holding() as (tx, execute):
        execute(f"insert into {notes} values ('mine')")
        job = first.using(tx=tx).submit(NOTE)
        assert told(drain(ledger, tx=tx, raise_errors=False)) == BEFORE
        assert drain(ledger, tx=tx) == []
        advance(ledger, 120, tx=tx)
        assert told(drain(ledger, tx=tx)) == AFTER
        assert_submitted(ledger, "topic:noted", {"n": 7}, key="k", state="done", tx=tx)
        with inside(ledger, tx):
            with pytest.raises(JobNotFound):
                ledger.job(10**9).cancel()
            assert (job.result(), job.snapshot().args) == (3, {"note": NOTE})
            assert [chunk.value for chunk in job.stream()] == ["begun"]
        assert left_behind(sql) == []
    assert left_behind(sql) == []


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "bare"])
def test_adrain_works_in_the_transaction(ledger, first, notes, sql, postgres_url, driver):
    async def main():
        mine = f"insert into {notes} values ('mine')"
        if driver == "bare":
            tx = await psycopg.AsyncConnection.connect(postgres_url)
        else:
            tx, mine = AsyncSession(engine_at(postgres_url, driver, True)), text(mine)
        try:
            await tx.execute(mine)
            job = await first.using(tx=tx).asubmit(NOTE)
            with pytest.raises(InvalidRequest, match="adrain"):
                drain(ledger, tx=tx)
            assert told(await adrain(ledger, tx=tx, raise_errors=False)) == BEFORE
            await aadvance(ledger, 120, tx=tx)
            assert told(await adrain(ledger, tx=tx)) == AFTER
            await aassert_submitted(ledger, first, {"note": NOTE}, state="done", tx=tx)
            async with ainside(ledger, tx):
                assert await job.aresult() == 3
        finally:
            await tx.close()

    asyncio.run(main())
    assert left_behind(sql) == []


@pytest.mark.parametrize("awaited", [False, True])
def test_with_no_transaction_everything_commits(ledger, first, sql, awaited):
    def run(**options):
        return asyncio.run(adrain(ledger, **options)) if awaited else drain(ledger, **options)

    sql("insert into notes values ('mine')")
    job = first.submit(NOTE)
    assert told(run(raise_errors=False)) == BEFORE
    advance(ledger, 120)
    assert told(run()) == AFTER
    assert job.result(0) == 3
    assert len(sql("select 1 from notes")) == 4
    assert sql("select 1 from faults") == []


def test_an_error_is_recorded_then_raised_and_spares_the_transaction(ledger, db, notes):
    @ledger.task(max_attempts=1)
    def clumsy(statement: str):
        current_run().db.execute(text(f"insert into {notes} values ('lost')"))
        current_run().db.commit()
        current_run().db.execute(text(statement))

    db.execute(text(f"insert into {notes} values ('mine')"))
    for statement, error in [("select 1/0", "division by zero"), ("commit", "run.step")]:
        clumsy.using(tx=db).submit(statement)
        with pytest.raises(Exception, match=error):
            drain(ledger, tx=db)
    assert_submitted(ledger, clumsy, state="failed", times=2, tx=db)
    assert db.scalars(text(f"select note from {notes}")).all() == ["mine"]


def test_a_handler_sees_added_objects_and_the_test_sees_its_changes(ledger, db, schema):
    class Base(DeclarativeBase):
        pass

    class Order(Base):
        __tablename__, __table_args__ = "orders", {"schema": schema}
        id: Mapped[int] = mapped_column(primary_key=True)
        state: Mapped[str]

    @ledger.task
    def pay():
        current_run().db.get(Order, 1).state = "paid"

    Base.metadata.create_all(db.connection())
    pay.using(tx=db).submit()
    db.add(order := Order(id=1, state="new"))
    drain(ledger, tx=db)
    assert order.state == "paid"


def test_keys_priorities_policies_batches_and_reports(ledger, db):
    seen = []

    @ledger.task
    def say(word: str):
        seen.append(word)

    @ledger.task
    def mourn(error: str):
        seen.append("mourned")

    @ledger.task
    def doomed():
        raise Fail("no")

    ledger.subscribe("mourning", "job.failed", mourn)
    with inside(ledger, db):
        say.using(key="a").submit("a1")
        say.using(key="a", priority=9).submit("a2")
        say.using(priority=5).submit("urgent")
        say.using(key="b").submit("replaced")
        say.using(key="b", on_busy="replace").submit("b")
        drain(ledger)
        assert seen == ["urgent", "a1", "a2", "b"]
        seen.clear()
        batch = ledger.batch("words")
        batch.add([say.request("x"), say.request("y")])
        batch.seal(then=say.request("end"))
        ledger.ref("doomed").submit()
        drain(ledger, raise_errors=False)
        assert sorted(seen[:-1]) + seen[-1:] in (
            ["end", "x", "y", "mourned"],
            ["mourned", "x", "y", "end"],
        )


def test_time_moves_for_delays_snoozes_wakes_and_rates(ledger, db):
    @ledger.task(global_rate=(1, 600))
    def rare():
        pass

    @ledger.task
    def nap():
        if current_run().generation == 1:
            raise Retry(after=3600)
        return current_run().reason == ScheduledWake("tag")

    ledger.submit_many([rare.request(), rare.request()], tx=db)
    nap.using(tx=db, key="k", wake="tag", delay=timedelta(days=1)).submit()
    for passing, runs in [
        (0, [("rare", "done", None)]),
        (timedelta(hours=23), [("rare", "done", None)]),
        (timedelta(hours=1), [("nap", "snoozed", None)]),
        (3000, []),
        (600, [("nap", "done", True)]),
    ]:
        advance(ledger, passing, tx=db)
        assert told(drain(ledger, tx=db)) == runs


def test_a_run_at_counts_from_python_s_clock_after_an_advance(ledger, echo):
    advance(ledger, timedelta(days=1))
    echo.using(run_at=datetime.now(UTC) + timedelta(minutes=10)).submit("due")
    for minutes, runs in [(0, []), (5, []), (5, [("echo", "done", "due")])]:
        advance(ledger, timedelta(minutes=minutes))
        assert told(drain(ledger)) == runs


def test_an_advance_is_seen_only_in_its_transaction_and_rolls_back(ledger, holding, echo):
    echo.using(delay=timedelta(hours=12)).submit("due")
    due = ledger.admin.now() + timedelta(hours=12)
    with holding() as (tx, _):
        advance(ledger, timedelta(days=1), tx=tx)
        assert ledger.admin.now() < due
        assert drain(ledger) == []
        assert told(drain(ledger, tx=tx)) == [("echo", "done", "due")]
    assert ledger.admin.now() < due
    assert drain(ledger) == []
    advance(ledger, timedelta(days=1))
    assert ledger.admin.now() > due


def test_schedules_fire_once_for_each_slot_that_is_passed(ledger, db):
    @ledger.task
    def nightly():
        pass

    ledger.schedule("nightly", nightly.request(), cron="0 3 * * *")
    assert drain(ledger, tx=db) == []
    for hours, runs in [([24], 1), ([12, 12], 1), ([72], 3)]:
        for passing in hours:
            advance(ledger, timedelta(hours=passing), tx=db)
        assert len(drain(ledger, tx=db)) == runs
    assert len({job.event_id for job in submitted(ledger, tx=db)}) == 5


def test_a_drain_is_bounded_and_can_leave_tasks_out(ledger, db):
    @ledger.task
    def again():
        again.submit()

    @ledger.task
    def once():
        pass

    ledger.submit_many([again.request(), once.request()], tx=db)
    assert told(drain(ledger, tx=db, tasks=[once], max_runs=1)) == [("once", "done", None)]
    with pytest.raises(LedgerError, match="after 3 runs, the last of again"):
        drain(ledger, tx=db, max_runs=3)
    with pytest.raises(InvalidRequest, match="no task 'twice'"):
        drain(ledger, tasks=["twice"])


def test_an_async_handler_uses_the_orm_on_a_blocking_transaction(ledger, holding, schema):
    class Base(DeclarativeBase):
        pass

    class Order(Base):
        __tablename__, __table_args__ = "orders", {"schema": schema}
        id: Mapped[int] = mapped_column(primary_key=True)
        state: Mapped[str]

    @ledger.task
    async def pay() -> list:
        db = current_run().async_db
        db.add(Order(id=2, state="new"))
        paid = await db.execute(update(Order).values(state="paid").returning(Order.id))
        removed = await db.execute(text(f"delete from {schema}.orders where id = :id"), {"id": 1})
        rows = await db.execute(text("select 7 as n"), execution_options={"logging_token": "pay"})
        orders = await db.scalars(select(Order))
        return [sorted(paid.scalars()), removed.rowcount, rows.one().n, [o.state for o in orders]]

    with holding() as (tx, execute):
        execute(f"create table {schema}.orders as select 1 as id, 'new' as state")
        pay.using(tx=tx).submit()
        assert told(drain(ledger, tx=tx)) == [("pay", "done", [[1, 2], 1, 7, ["paid"]])]


def test_the_ledger_is_inside_one_transaction_and_only_for_the_block(ledger, db, connect):
    task, other = ledger.ref("mail"), connect()
    with pytest.raises(InvalidRequest, match="another transaction"), inside(ledger, db):
        task.submit(to="inside")
        task.using(tx=other).submit(to="other")
        submitted(ledger, tx=other)
    task.submit(to="after")
    db.rollback()
    other.commit()
    assert [job.args["to"] for job in submitted(ledger)] == ["other", "after"]


def test_a_key_that_an_open_transaction_has_locked_ends_the_drain(ledger, work, connect):
    owner, behind = work("a"), work("b")
    drain(ledger, tasks=[])
    cancelled = work("c")
    behind.cancel(), cancelled.cancel()
    connect().execute("select cancel(%s)", [owner.id])
    assert drain(ledger) == []
