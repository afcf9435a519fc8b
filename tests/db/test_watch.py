"""All of a process's waiters share one statement, and each still gets its own answer."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobledger import (
    DatabaseUnavailable,
    JobCancelled,
    JobNotFound,
    Ledger,
    LedgerError,
    ResultTimeout,
    current_run,
)
from jobledger.db.connection import AsyncLedgerConnection, LedgerConnection
from jobledger.db.watch.rounds import CROWD
from jobledger.db.watch.waits import as_ranges
from jobledger.testing import inside
from tests.chaos.proxy import Proxy
from tests.waiting import wait_until


@pytest.fixture
def is_watching(ledger):
    return lambda: ledger._database.watch._rounds._thread is not None


@pytest.fixture
def statements(schema, monkeypatch):
    """Each statement of a wait, once it has been answered."""
    seen = []

    def recording(execute):
        def record(connection, query):
            rows = yield from execute(connection, query)
            is_wait = "._watch_" in query.sql or "._read_" in query.sql
            if is_wait and connection.schema.name == schema:
                seen.append(query.sql)
            return rows

        return record

    for kind in (LedgerConnection, AsyncLedgerConnection):
        monkeypatch.setattr(kind, "_execute", recording(kind._execute))
    return seen


@pytest.fixture
def watched(statements):
    """Waits until the rounds ask only what has changed, so everyone has had a first look."""

    def watched():
        statements.clear()
        wait_until(lambda: any("._read_" not in sql for sql in statements[1:]))

    return watched


async def start(calls, watched):
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.sleep(0)
    await asyncio.to_thread(watched)
    return tasks


async def ends(tasks):
    return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 30)


async def values(job, after=None):
    return [chunk.value async for chunk in job.astream(after)]


def test_consecutive_ids_go_as_ranges():
    assert as_ranges([1, 2, 3, 3, 4, 9]) == ("{1,3,9}", "{3,4,9}", "{1,4,6}")


def test_waiters_of_every_kind_thread_and_loop_share_a_statement(
    ledger, add, drain, statements, watched, is_watching
):
    @ledger.task
    def talk(n: int):
        current_run().emit(n)
        current_run().emit(-n)

    sums = ledger.submit_many(add.request(n) for n in range(3000))
    talks = ledger.submit_many(talk.request(n) for n in range(20))
    batch = ledger.batch("b")
    batch.add([add.request(1)])
    batch.seal(then=add.request(2))
    wanted = [n for n in range(3000) if n % 7] + [5, 5]

    async def main(pool):
        others = [
            pool.submit(sums[7].result, 30),
            pool.submit(asyncio.run, sums[14].aresult(30)),
            pool.submit(batch.wait, 30),
        ]
        results = [sums[n].aresult() for n in wanted]
        streams = [values(job, after) for job in talks for after in (None, 1)]
        tasks = await start([*results, *streams], watched)
        wait_until(lambda: all(f"_watch_{k}" in statements[-1] for k in ("res", "str", "bat")))
        await asyncio.to_thread(drain)
        return await ends(tasks), [other.result() for other in others]

    with ThreadPoolExecutor() as pool:
        answers, others = asyncio.run(main(pool))
    assert answers == wanted + [chunks for n in range(20) for chunks in ([n, -n], [-n])]
    assert others == [7, 14, batch.snapshot()]
    wait_until(lambda: not is_watching())


def test_first_looks_are_coalesced_and_a_timeout_of_zero_gets_one(ledger, add, drain, statements):
    done = ledger.submit_many(add.request(n) for n in range(500))
    drain()
    pending = ledger.submit_many(add.request(n) for n in range(500))

    async def main():
        return await ends([job.aresult(0) for job in [*done, *pending, ledger.job(10**9)]])

    *answers, unknown = asyncio.run(main())
    assert answers[:500] == list(range(500))
    assert {type(error) for error in answers[500:]} == {ResultTimeout}
    assert f"job {pending[-1].id} is still pending" in str(answers[-1])
    assert isinstance(unknown, JobNotFound)
    assert len(statements) < 100


def test_a_settled_job_takes_one_statement_and_no_thread(add, drain, statements, monkeypatch):
    job = add.submit(1)
    drain()
    monkeypatch.setattr("jobledger.db.watch.rounds.Rounds.join", None)
    assert [job.result(), asyncio.run(job.aresult()), job.result(0)] == [1, 1, 1]
    assert len(statements) == 3


def test_each_waiter_has_its_own_end(ledger, add, sql, connect, drain, watched):
    @ledger.task
    def number() -> int:
        return 1

    undone, committed, own = connect(), connect(), connect()
    with ThreadPoolExecutor(1) as pool:
        rolled_back, late = pool.map(lambda tx: add.using(tx=tx).submit(8), (undone, committed))
    mine = add.using(tx=own).submit(0)
    cancelled, gone, replaced, slow = (add.using(delay=600).submit(n) for n in range(4))
    garbled, good = number.using(delay=600).submit(), add.submit(9)

    async def main():
        jobs = [good, late, rolled_back, mine, cancelled, gone, replaced, garbled]
        calls = [*(job.aresult() for job in jobs), slow.aresult(0.05), values(gone)]
        tasks = await start([*calls, ledger.job(replaced.id).aresult()], watched)
        undone.rollback()
        committed.commit()
        cancelled.cancel()
        sql("begin")
        sql("delete from _outbox where job_id = any(%s)", [gone.id, replaced.id, garbled.id])
        sql("delete from _job where id = %s", gone.id)
        # As after a failover, a later job has its ID.
        sql("update _job set accepted_at = clock_timestamp() where id = %s", replaced.id)
        settle = (
            "insert into _outcome (job_id, settled_at, state, result) values (%s, now(), %s, %s)"
        )
        sql(settle, replaced.id, "done", "7")
        sql(settle, garbled.id, "done", '"one"')
        sql("commit")
        await asyncio.to_thread(drain)
        return await ends(tasks)

    nine, eight, *errors, undecodable, timeout, no_stream, seven = asyncio.run(main())
    assert (nine, eight, seven) == (9, 8, 7)
    kinds = [JobNotFound, LedgerError, JobCancelled, JobNotFound, JobNotFound]
    assert [type(error) for error in errors] == kinds
    assert "commit first" in str(errors[1])
    assert isinstance(undecodable, ValueError)
    assert (type(timeout), type(no_stream)) == (ResultTimeout, JobNotFound)


def test_large_answers_come_over_several_rounds(ledger, drain, monkeypatch):
    @ledger.task
    def large(n: int) -> str:
        return str(n) * 900_000

    jobs = ledger.submit_many(large.request(n % 10) for n in range(20))
    drain()
    sizes, run = [], ledger._database.run_on_pool

    def measure(operation):
        sizes.append(len(rows := run(operation)))
        return rows

    monkeypatch.setattr(ledger._database.watch._rounds, "_run", measure)
    results = asyncio.run(ends_of(job.aresult(0) for job in jobs))
    assert [text[0] for text in results] == list("0123456789" * 2)
    assert max(sizes) <= 5


async def ends_of(calls):
    return await ends(list(calls))


def test_a_timeout_has_a_last_look(ledger, add, monkeypatch, watched):
    batch = ledger.batch("b")
    batch.add([add.request(1)])
    monkeypatch.setattr("jobledger.db.watch.watchlist.REREAD_AFTER", 600)
    # It then joins the watch at once, and its timer cannot fire until the loop is free.
    monkeypatch.setattr(ledger._database.watch, "_next_own_look", float("inf"))

    async def main():
        waiting = asyncio.ensure_future(batch.await_(0.2))
        await asyncio.sleep(0)
        watched()
        batch.seal()
        await waiting

    with pytest.raises(ResultTimeout, match="still sealed, with 1 members"):
        asyncio.run(main())


def test_waiters_that_leave_end_the_thread(ledger, add, watched, is_watching):
    jobs = ledger.submit_many(add.request(n) for n in range(2 * CROWD))

    async def main():
        first, *rest = await start([job.aresult() for job in [jobs[0], *jobs]], watched)
        first.cancel()
        jobs[0].cancel()
        assert isinstance((await ends([first, rest[0]]))[1], JobCancelled)
        assert first.cancelled() and is_watching()

    asyncio.run(main())
    wait_until(lambda: not is_watching())

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    loop.run_until_complete(start([jobs[1].aresult()], watched))
    loop.close()
    wait_until(lambda: not is_watching())


def test_one_lost_reply_is_survived_and_an_outage_reaches_everyone(
    ledger, add, postgres_url, url_for, watched, caplog
):
    jobs = ledger.submit_many(add.request(n) for n in range(20))
    with Proxy(url_for("psycopg").port) as proxy:
        far = Ledger(proxy.reroute(postgres_url), ledger.schema)

        async def main():
            tasks = await start([far.job(job.id).aresult() for job in jobs], watched)
            proxy.drop_next_reply(b"{%d}" % jobs[-1].id)
            wait_until(lambda: "tries once more" in caplog.text)
            jobs[0].cancel()
            assert isinstance((await ends(tasks[:1]))[0], JobCancelled)
            proxy.close()
            return await ends(tasks[1:])

        errors = asyncio.run(main())
        far.close()
    assert {type(error) for error in errors} == {DatabaseUnavailable}
    assert len(set(map(id, errors))) == 19


def test_a_kind_that_is_refused_fails_alone(ledger, add, sql, drain, watched):
    job, batch = add.submit(1), ledger.batch("b")
    batch.add([add.request(2)])
    batch.seal()

    async def main():
        tasks = await start([job.aresult(), batch.await_()], watched)
        sql("drop function _watch_results")
        await ends(tasks[:1])
        await asyncio.to_thread(drain)
        return await ends(tasks)

    error, snapshot = asyncio.run(main())
    assert isinstance(error, LedgerError)
    assert snapshot.done == 1


def test_a_tests_transaction_needs_no_thread(ledger, add, connect, monkeypatch):
    monkeypatch.setattr("jobledger.db.watch.rounds.Rounds.join", None)
    tx = connect()
    job = add.using(tx=tx).submit(1)
    with inside(ledger, tx), pytest.raises(ResultTimeout):
        job.result(0.02)


def test_a_forked_child_and_an_exiting_interpreter_can_wait(ledger, python):
    printed = python("""
        import atexit, os, threading, time, warnings
        from jobledger import Ledger, ResultTimeout

        warnings.filterwarnings("ignore", ".*fork")
        job = Ledger(schema=os.environ["SCHEMA"]).ref("t").submit()

        def wait(who):
            try:
                job.result(0.05)
            except ResultTimeout:
                print(who, flush=True)

        threading.Thread(target=job.result, daemon=True).start()
        while not any(t.name == "jobledger-watch" for t in threading.enumerate()):
            time.sleep(0.01)
        if os.fork() == 0:
            wait("child")
            os._exit(0)
        os.wait()
        atexit.register(wait, "exit")
    """)
    assert printed.split() == ["child", "exit"]


def test_a_waiter_looks_for_itself_if_no_thread_can_start(add, monkeypatch):
    def refuse(thread, start=threading.Thread.start):
        if thread.name == "jobledger-watch":
            raise RuntimeError("can't start new thread")
        start(thread)

    job = add.submit(1)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(ResultTimeout):
        job.result(0.02)
    with pytest.raises(ResultTimeout):
        asyncio.run(job.aresult(0.02))
