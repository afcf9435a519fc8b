"""A real PgBouncer in transaction mode, on its default settings otherwise."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import uuid

import psycopg
import pytest
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from jobledger import Ledger, current_run
from jobledger.testing import submitted
from jobledger.testing.postgres import free_port
from tests.delivery.servers import HOST, Program
from tests.fixtures.hosts import engine_at
from tests.programs import require_program
from tests.waiting import wait_until


class PgBouncer(Program):
    def __init__(self, folder, url):
        super().__init__(folder)
        real, port = make_url(url), free_port()
        self.url = real.set(host=HOST, port=port).render_as_string(hide_password=False)
        (self.folder / "users").write_text(f'"{real.username}" "{real.password}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n{real.database} = host={real.host} port={real.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {port}\nunix_socket_dir =\n"
            "pool_mode = transaction\nauth_file = users\n"
        )

    def start(self):
        # It refuses to run as root.
        user = ["--user", "nobody"] if os.geteuid() == 0 else []
        self.spawn([require_program("pgbouncer"), *user, "pgbouncer.ini"])
        self.wait_for(lambda: not psycopg.connect(self.url).close(), psycopg.OperationalError)


@pytest.fixture
def bouncer(managed_url, tmp_path):
    with PgBouncer(tmp_path, managed_url) as bouncer:
        yield bouncer


@pytest.fixture
def pooled(bouncer):
    ledger = Ledger(bouncer.url)
    ledger.migrate()
    ledger.migrate()
    with psycopg.connect(bouncer.url) as connection:
        connection.execute("create table notes (n integer primary key, by text)")
    yield ledger
    ledger.close()


@pytest.fixture
def shuffle(bouncer):
    """Takes the backend that was freed last, so that the next transaction gets another."""
    takers = [psycopg.connect(bouncer.url, prepare_threshold=None) for _ in range(2)]

    def shuffle():
        takers.reverse()
        takers[0].execute("select 1")
        takers[1].rollback()

    yield shuffle
    for taker in takers:
        taker.close()


def test_every_driver_submits_from_changing_backends(pooled, bouncer, shuffle):
    task, rounds, kept = pooled.ref("any"), range(16), []

    def submit_on(tx):
        for n in rounds:
            job = task.using(tx=tx).submit()
            kept.extend([job.id] * (n != 1))
            tx.rollback() if n == 1 else tx.commit()
            shuffle()
        tx.close()

    async def asubmit_on(tx):
        for n in rounds:
            job = await task.using(tx=tx).asubmit()
            kept.extend([job.id] * (n != 1))
            await (tx.rollback() if n == 1 else tx.commit())
            kept.append((await task.asubmit()).id)
            shuffle()
        await tx.close()

    async def main():
        await asubmit_on(await psycopg.AsyncConnection.connect(bouncer.url))
        # What asyncpg needs for any statement through this PgBouncer.
        unprepared = {
            "statement_cache_size": 0,
            "prepared_statement_cache_size": 0,
            "prepared_statement_name_func": lambda: uuid.uuid4().hex,
        }
        for driver, options in [("psycopg", {}), ("asyncpg", unprepared)]:
            async with engine_at(bouncer.url, driver, True, connect_args=options).connect() as tx:
                await asubmit_on(AsyncSession(tx))

    submit_on(psycopg.connect(bouncer.url))
    for driver in ("psycopg", "psycopg2"):
        with engine_at(bouncer.url, driver).connect() as connection:
            submit_on(Session(connection))
    asyncio.run(main())
    assert [job.id for job in submitted(pooled)] == kept


def test_relays_lose_nothing_though_the_pooler_restarts(pooled, bouncer):
    write = text("insert into notes values (:n)")

    @pooled.task
    def blocking(n: int):
        current_run().step("step", lambda: current_run().db.execute(write, {"n": -n}).rowcount)
        current_run().db.execute(write, {"n": n})
        awaited.submit(n + 100)

    @pooled.task
    async def awaited(n: int):
        await current_run().async_db.execute(write, {"n": n})

    def notes():
        with psycopg.connect(bouncer.url) as connection:
            return {n for (n,) in connection.execute("select n from notes")}

    pooled.submit_many(blocking.using(key=str(n % 5)).request(n) for n in range(1, 41))
    with pooled.relay(), pooled.relay():
        wait_until(notes)
        bouncer.restart()
        wait_until(lambda: len(notes()) == 120, timeout=60)
        assert awaited.submit(0).result(20) is None
    assert [job.state for job in submitted(pooled)] == ["done"] * 81
    with psycopg.connect(bouncer.url) as connection:
        failed = "select * from jobledger.runs where outcome = 'failed'"
        assert connection.execute(failed).fetchall() == []


@pytest.mark.parametrize("is_async", [False, True])
def test_runs_never_take_the_last_server_connection(pooled, bouncer, is_async, caplog):
    write, gate = text("insert into notes values (:n)"), threading.Event()
    called = []

    @pooled.task
    def blocking(n: int):
        called.append(n)
        current_run().db.execute(write, {"n": n})
        gate.wait(60)
        current_run().step("step", lambda: n)

    @pooled.task
    async def awaited(n: int):
        called.append(n)
        await current_run().async_db.execute(write, {"n": n})
        while not gate.is_set():
            await asyncio.sleep(0.01)
        await current_run().astep("step", lambda: asyncio.sleep(0, n))

    task = awaited if is_async else blocking
    jobs = pooled.submit_many(task.request(n) for n in range(200))
    try:
        # Between them they want more than the pool's 20, and neither can claim all the jobs.
        options = {"concurrency": 15, "db_connections": 15}
        with pooled.relay(**options), pooled.relay(**options):
            wait_until(lambda: "no connection to spare" in caplog.text)
            gate.set()
            for job in jobs:
                job.result(40)
    finally:
        gate.set()
    # Not by generation: a relay may hand back a job that it has claimed and not yet started.
    assert sorted(called) == list(range(200))


FREEZING = """
import signal, sys
from sqlalchemy import text
from jobledger import Ledger, current_run

ledger = Ledger(sys.argv[1])

@ledger.task
def write():
    current_run().db.execute(text("insert into notes values (1, 'frozen')"))
    signal.raise_signal(signal.SIGSTOP)

ledger.relay(lease=2).run(until_idle=True)
"""


def test_a_frozen_relay_loses_its_locks_and_no_one_else_is_hurt(pooled, bouncer):
    @pooled.task
    def write():
        current_run().db.execute(text("insert into notes values (1, 'successor')"))

    job = write.submit()
    frozen = subprocess.Popen([sys.executable, "-c", FREEZING, bouncer.url])
    bystanders = [psycopg.connect(bouncer.url) for _ in range(6)]
    try:
        assert os.WIFSTOPPED(os.waitpid(frozen.pid, os.WUNTRACED)[1])
        # These take over the backends that the frozen relay has used.
        for bystander in bystanders:
            bystander.execute("select 1")
        with pooled.relay():
            job.result(40)
        frozen.send_signal(signal.SIGCONT)
        assert frozen.wait(40) == 0
        for bystander in bystanders:
            assert bystander.execute("select * from notes").fetchall() == [(1, "successor")]
    finally:
        frozen.kill()
        frozen.wait()
        for bystander in bystanders:
            bystander.close()


def test_waits_of_several_kinds_share_a_statement_through_the_pooler(pooled):
    task, batch = pooled.task(name="double")(lambda n: 2 * n), pooled.batch("b")
    jobs = pooled.submit_many(task.request(n) for n in range(20))
    batch.add([task.request(1)])
    batch.seal()

    async def main():
        waits = asyncio.gather(batch.await_(30), *(job.aresult(30) for job in jobs))
        async with pooled.relay():
            return await waits

    snapshot, *results = asyncio.run(main())
    assert (snapshot.done, results) == (1, list(range(0, 40, 2)))
