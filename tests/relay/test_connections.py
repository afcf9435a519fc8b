import asyncio
import threading
import time
import uuid
from contextlib import suppress

import pytest
from sqlalchemy import text

from jobledger import DatabaseUnavailable, Ledger, current_run
from jobledger.db.operation import call, rows_of
from jobledger.db.postgres_server import PostgresServer
from jobledger.engine.leases.incarnations import Description, open_incarnation
from jobledger.testing.postgres import free_port
from tests.waiting import wait_until


def let_pass(seconds):
    """For a fault that has to last a while."""
    end = time.monotonic() + seconds
    wait_until(lambda: time.monotonic() > end)


@pytest.fixture
def impatient(tune):
    tune(statement_timeout=2.0, suspect_connection_after=0.2)


def test_an_outage_of_several_leases_reruns_nothing(tmp_path):
    server = PostgresServer(tmp_path, port=free_port())
    server.start()
    ledger, gate, starts = Ledger(server.url), threading.Event(), []

    @ledger.task
    def lasting() -> int:
        starts.append(current_run().job_id)
        gate.wait(60)
        return current_run().db.scalar(text("select 7"))

    try:
        ledger.migrate()
        with ledger.relay(lease=1.5, concurrency=1) as one:
            with ledger.relay(lease=1.5, concurrency=1) as two:
                jobs = [lasting.submit(), lasting.submit()]
                wait_until(lambda: len(starts) == 2)
                before = one.incarnation, two.incarnation
                server.stop("immediate")
                wait_until(lambda: not one.healthy and not two.healthy)
                gate.set()
                let_pass(2.5)
                server.start()
                assert [job.result(20) for job in jobs] == [7, 7]
                wait_until(lambda: one.healthy and two.healthy)
                assert (one.incarnation, two.incarnation) == before
        assert len(starts) == 2
    finally:
        gate.set()
        ledger.close()
        server.stop("immediate")


def test_a_relay_that_cannot_renew_stops_its_keyed_runs_only(distant, proxy, outcomes):
    going, gate = set(), threading.Event()

    @distant.task
    async def lasting():
        going.add(current_run().key)
        try:
            while not gate.is_set():
                await asyncio.sleep(0.01)
        finally:
            going.remove(current_run().key)

    keyed, plain = lasting.using(key="k").submit(), lasting.submit()
    with distant.relay(lease=1.5):
        wait_until(lambda: len(going) == 2)
        proxy.stall()
        wait_until(lambda: going == {None})
        proxy.heal()
        gate.set()
        keyed.result(20), plain.result(20)
    assert (outcomes(keyed), outcomes(plain)) == (["stopped", "done"], ["done"])


def test_a_lost_claim_is_handed_back_and_not_held(distant, proxy, outcomes):
    starts = []

    @distant.task(max_attempts=1)
    def once():
        starts.append(current_run().generation)

    job = once.submit()
    lost = proxy.drop_next_reply(b'"quota"')
    with distant.relay():
        job.result(20)
    assert lost.is_set()
    assert (outcomes(job), starts) == (["released", "done"], [2])


@pytest.mark.parametrize("reply_to", ["settle", "commit", "step"])
def test_a_lost_reply_doubles_nothing(distant, proxy, write, writes, reply_to):
    effects, lost = [], []

    def work() -> str:
        effects.append(1)
        if reply_to != "settle":
            current_run().db.execute(*write("row"))
        lost.append(proxy.drop_next_reply(b"the result" if reply_to == "settle" else b"COMMIT"))
        return "the result"

    @distant.task
    def working() -> str:
        return current_run().step("only", work) if reply_to == "step" else work()

    job = working.submit()
    distant.relay().run(until_idle=True)
    assert lost[0].is_set()
    assert (job.result(0), job.snapshot().failures, effects) == ("the result", 0, [1])
    assert writes() == ([] if reply_to == "settle" else [("row", 1)])


@pytest.mark.parametrize("in_step", [False, True])
def test_a_cut_connection_costs_no_attempt(distant, proxy, write, writes, outcomes, in_step):
    def work():
        current_run().db.execute(*write("before"))
        if current_run().generation == 1:
            proxy.cut()
        current_run().db.execute(*write("after"))

    @distant.task
    def working():
        current_run().step("only", work) if in_step else work()

    job = working.submit()
    distant.relay().run(until_idle=True)
    assert outcomes(job) == ["interrupted", "done"]
    assert writes() == [("after", 2), ("before", 2)]


def test_half_open_connections_are_cut_and_their_locks_freed(
    ledger, distant, proxy, sql, write, writes, outcomes, impatient
):
    ready, silent = threading.Semaphore(0), threading.Event()
    count = text(f"update {ledger.schema}.counter set n = n + 1")

    @distant.task
    def blocking():
        current_run().db.execute(count)
        ready.release()
        silent.wait(20)

    @distant.task
    async def awaiting():
        await current_run().async_db.execute(*write("before"))
        ready.release()
        await asyncio.to_thread(silent.wait, 20)
        await current_run().async_db.execute(*write("after"))

    jobs = [ledger.ref(name).submit() for name in ("blocking", "awaiting")]
    with distant.relay(lease=6):
        assert ready.acquire(timeout=20) and ready.acquire(timeout=20)
        proxy.black_hole()
        silent.set()
        for job in jobs:
            job.result(40)
            assert outcomes(job) == ["interrupted", "done"]
    assert sql("select n from counter") == [(1,)]
    assert writes() == [("after", 2), ("before", 2)]


def test_a_slow_or_blocking_handler_is_not_taken_for_dead(ledger, outcomes, impatient):
    @ledger.task(queue="busy")
    def slow_statement():
        current_run().db.execute(text("select pg_sleep(3)"))

    @ledger.task(queue="busy")
    async def blocks_the_loop():
        let_pass(2)

    jobs = [slow_statement.submit(), blocks_the_loop.submit()]
    with ledger.relay(queues="none"), ledger.relay(queues="busy", lease=1.5, db_connections=1):
        for job in jobs:
            job.result(20)
            assert outcomes(job) == ["done"]


def test_declare_dead_replaces_a_relay_and_fences_its_runs(ledger, sql, write, writes, outcomes):
    started, gate, locked, ended = (threading.Event() for _ in range(4))
    count = text(f"update {ledger.schema}.counter set n = n + 1")

    @ledger.task
    def lasting() -> int:
        run = current_run()
        if run.generation == 1:
            started.set()
            gate.wait(30)
            run.db.execute(count)
            locked.set()
            ended.wait(30)
        run.db.execute(*write("row"))
        return run.generation

    job = lasting.submit()
    with ledger.relay() as relay:
        assert started.wait(20)
        old = relay.incarnation
        answer = sql("select declare_dead(%s, why => 'unplugged', who => 'night shift')", old)
        assert answer == [("declared_dead",)]
        assert job.result(20) > 1
        assert relay.incarnation != old
        # A lock that the replaced run takes after its recovery is taken from it too.
        wait_until(lambda: sql("select 1 as found from incarnations where cleared"))
        gate.set()
        assert locked.wait(20)
        sql("set lock_timeout = '20s'")
        assert sql("update counter set n = n + 10 returning n") == [(10,)]
        ended.set()
    assert writes() == [("row", job.result(0))]
    assert outcomes(job) == ["crashed", "done"]
    audit = sql("select action, subject, who, why from audit")
    assert audit == [("declare_dead", old, "night shift", "unplugged")]


def test_a_lease_whose_row_is_locked_is_not_trusted(ledger, connect):
    with ledger.relay(lease=0.6) as relay:
        operator = connect()
        operator.execute("select declare_dead(%s)", [relay.incarnation])
        wait_until(lambda: not relay.healthy)
        operator.rollback()
        wait_until(lambda: relay.healthy)


def test_a_relay_cut_off_before_its_commit_can_still_be_judged(ledger, proxy, postgres_url, sql):
    # With this default the relay sends BEGIN and COMMIT itself, and holds its lease's row between.
    strict = "&options=-c%20default_transaction_isolation%3Dserializable"
    connection = Ledger(proxy.reroute(postgres_url) + strict, ledger.schema)._database.connection()
    incarnation = str(uuid.uuid4())
    connection.run(open_incarnation(incarnation, Description("relay", "host", 1, lease=0.5)))

    def renew():
        with suppress(DatabaseUnavailable):
            connection.run(rows_of(call("_renew_lease", incarnation, None)))

    proxy.latency = 0.3
    renewing = threading.Thread(target=renew)
    renewing.start()
    wait_until(lambda: sql("select id from _incarnation where xmax::text <> '0'"))
    proxy.black_hole()
    with ledger.relay():
        wait_until(lambda: sql("select id from incarnations where ended_by = 'lease_expired'"))
    proxy.cut()
    renewing.join()


def test_a_claim_that_lands_during_shutdown_is_handed_back(distant, connect, sql, outcomes):
    @distant.task(max_attempts=1)
    def once(): ...

    job = once.submit()
    operator = connect()
    operator.execute("lock table _rate_window")
    blocked = (
        "select 1 as found from pg_locks where not granted and relation = '_rate_window'::regclass"
    )
    with distant.relay() as relay:
        wait_until(lambda: sql(blocked))
        relay.stop()
        wait_until(lambda: relay._supervisor._dispatcher.is_leaving)
        operator.rollback()
    assert outcomes(job) == ["released"]
    assert sql("select ended_by from incarnations") == [("left",)]


def test_a_relay_that_is_cancelled_twice_gives_up_its_lease(ledger, sql):
    @ledger.task
    async def lasting():
        await asyncio.sleep(60)

    async def main():
        job = await lasting.asubmit()
        relay = asyncio.create_task(ledger.relay(lease=0.5).arun())
        await asyncio.to_thread(wait_until, lambda: job.snapshot().generation == 1)
        while not relay.done():
            relay.cancel()
            await asyncio.sleep(0.01)

    asyncio.run(main())
    wait_until(lambda: sql("select 1 as found from incarnations where expires_at < now()"))
