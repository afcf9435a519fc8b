"""How fast jobs go in: in bulk beside PgQueuer, and one at a time beside a bare INSERT."""

import asyncio
import gc
import json
import multiprocessing
import time
from collections.abc import Callable

import psycopg
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from benchmarks import bench, peer_pgqueuer
from benchmarks.workload import SCHEMA, TEXT, ledger, on_coroutine

# Enough that the garbage collector's rare full passes count in every round.
BULK = 300_000
SECONDS = 1.0
INSERT = f"insert into {SCHEMA}.bare (task, args) values ('on_coroutine', %s) returning id"


def arguments(n: int) -> str:
    return json.dumps({"n": n, "text": TEXT})


def own_transaction(bare: bool) -> Callable[[int], object]:
    if bare:
        connection = psycopg.connect(bench.url(), autocommit=True)
        return lambda n: connection.execute(INSERT, [arguments(n)]).fetchone()
    return lambda n: on_coroutine.submit(n=n, text=TEXT)


def psycopg_transaction(bare: bool) -> Callable[[int], object]:
    connection = psycopg.connect(bench.url())

    def write(n: int) -> None:
        if bare:
            connection.execute(INSERT, [arguments(n)]).fetchone()
        else:
            on_coroutine.using(tx=connection).submit(n=n, text=TEXT)
        connection.commit()

    return write


def session(bare: bool) -> Callable[[int], object]:
    engine, insert = create_engine(bench.sqlalchemy_url()), text(INSERT.replace("%s", ":args"))

    def write(n: int) -> None:
        with Session(engine) as db, db.begin():
            if bare:
                db.scalar(insert, {"args": arguments(n)})
            else:
                on_coroutine.using(tx=db).submit(n=n, text=TEXT)

    return write


def async_session(bare: bool) -> Callable[[int], object]:
    engine = create_async_engine(bench.sqlalchemy_url("asyncpg"))
    insert = text(INSERT.replace("%s", ":args"))

    async def write(n: int) -> None:
        async with AsyncSession(engine) as db, db.begin():
            if bare:
                await db.scalar(insert, {"args": arguments(n)})
            else:
                await on_coroutine.using(tx=db).asubmit(n=n, text=TEXT)

    return write


def plain_sql(bare: bool) -> Callable[[int], object]:
    connection = psycopg.connect(bench.url(), autocommit=True)
    statement = INSERT if bare else f"select {SCHEMA}.submit('on_coroutine', %s)"
    return lambda n: connection.execute(statement, [arguments(n)]).fetchone()


def _writer(interface, bare: bool, start, counts) -> None:
    write = interface(bare)

    async def loop(until: float) -> int:
        count = 0
        while count < 10 or time.monotonic() < until:
            if asyncio.iscoroutine(pending := write(count)):
                await pending
            count += 1
        return count

    async def work() -> None:
        await loop(0)
        start.wait()
        began = time.monotonic()
        counts.put((await loop(began + SECONDS), began, time.monotonic()))

    asyncio.run(work())


def single_rate(interface, bare: bool, writers: int) -> float:
    bench.sql(
        f"create table if not exists {SCHEMA}.bare (id bigserial primary key, task text, args json)"
    )
    context = multiprocessing.get_context("fork")
    start, counts = context.Barrier(writers), context.SimpleQueue()
    processes = [
        context.Process(target=_writer, args=(interface, bare, start, counts))
        for _ in range(writers)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("a writer failed")
    written, began, ended = zip(*(counts.get() for _ in processes), strict=True)
    return sum(written) / (max(ended) - min(began))


def bulk_rate(count: int = BULK) -> float:
    """The same loop as PgQueuer's."""

    def submit() -> None:
        for chunk in bench.chunks(range(count), 1000):
            ledger.submit_many([on_coroutine.request(n=n, text=TEXT) for n in chunk])

    bench.reset()
    ledger.submit_many(bench.plain(on_coroutine, 1))
    # What the migration left for the collector is no cost of a submit.
    gc.collect()
    return bench.rate(count, submit)


def main() -> None:
    bench.compare(
        "submit_many by 1,000, requests built",
        bulk_rate,
        PgQueuer=lambda: peer_pgqueuer.submit_rate(BULK),
    )
    for interface in (own_transaction, psycopg_transaction, session, async_session, plain_sql):
        for writers in (1, 32):
            bench.reset()
            bench.compare(
                f"one submit, {interface.__name__}, {writers} writers",
                lambda i=interface, w=writers: single_rate(i, False, w),
                INSERT=lambda i=interface, w=writers: single_rate(i, True, w),
            )
