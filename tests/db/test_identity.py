"""A transaction on another database than the ledger's."""

import asyncio
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import NullPool, create_engine, event, make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from jobledger import InvalidRequest, Ledger

REFUSAL = r"tx is on database 'test_\w+', and the ledger is on"


def with_driver(url, driver):
    return make_url(url).set(drivername=f"postgresql+{driver}")


def test_every_write_is_refused_before_anything_is_stored(ledger, add, sql, new_database):
    with closing(Ledger(url := new_database(), ledger.schema)) as other:
        other.migrate()
    add.submit(1)
    with psycopg.connect(url) as tx:
        # As a dump that was restored has it.
        tx.execute(f"update {ledger.schema}._ledger set id = %s", sql("table _ledger")[0])
        for write in (
            lambda: add.using(tx=tx).submit(2),
            lambda: ledger.submit_many([add.request(2)], tx=tx),
            lambda: ledger.publish("order.paid", {}, tx=tx),
            lambda: ledger.batch("b").add([add.request(2)], tx=tx),
            lambda: ledger.batch("b").seal(tx=tx),
        ):
            with pytest.raises(InvalidRequest, match=REFUSAL):
                write()
        for view in ("jobs", "batches"):
            assert tx.execute(f"select * from {ledger.schema}.{view}").fetchall() == []


def test_on_every_driver_and_where_there_is_no_ledger(add, new_database):
    url = new_database()
    for driver in ("psycopg", "psycopg2", "pg8000"):
        with Session(create_engine(with_driver(url, driver), poolclass=NullPool)) as tx:
            with pytest.raises(InvalidRequest, match=REFUSAL):
                add.using(tx=tx).submit(1)
            assert tx.connection().exec_driver_sql("select 1").scalar() == 1

    async def main():
        engine = create_async_engine(with_driver(url, "asyncpg"), poolclass=NullPool)
        for tx in (AsyncSession(engine), await psycopg.AsyncConnection.connect(url)):
            async with tx:
                with pytest.raises(InvalidRequest, match=REFUSAL):
                    await add.using(tx=tx).asubmit(1)

    asyncio.run(main())


def test_a_connection_is_asked_once(add, engine_for):
    engine, statements = engine_for(), []
    event.listen(engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
    for number in range(3):
        with engine.begin() as tx:
            add.using(tx=tx).submit(number)
    assert len(statements) == 1 + 3
