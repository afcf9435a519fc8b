"""Cancelling beside runs that settle in their handlers' transactions never deadlocks."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from jobledger import InvalidRequest, current_run
from jobledger.engine.admit.admission import decide_conflicts
from jobledger.engine.settle.lookups import RELEASE
from tests.waiting import wait_until


@pytest.fixture
def wait_for_blocked(sql):
    """Waits until a statement that has this text waits for a lock."""
    query = """select count(*) from pg_stat_activity
        where wait_event_type = 'Lock' and datname = current_database() and strpos(query, %s) > 0"""
    return lambda word: wait_until(lambda: sql(query, word)[0][0])


@pytest.mark.parametrize("is_member", [True, False], ids=["target inside", "target outside"])
def test_cancelling_merged_jobs_beside_their_target(
    ledger, sql, connect, wait_for_blocked, is_member
):
    gate, operator = connect(), connect(autocommit=True)

    @ledger.task
    def refresh(n: int):
        current_run().db.execute(text("select 1"))

    # A chain: each job merges into the next, and the last one runs.
    batch, coalescing = ledger.batch("b"), refresh.using(key="k", on_busy="coalesce")
    for n in range(4):
        if n < 3 or is_member:
            batch.add([coalescing.request(n)])
        else:
            coalescing.submit(n)
        ledger._database.run(decide_conflicts())
    merged = [job_id for (job_id,) in sql("select job_id from _outbox where stage = 'merged'")]
    assert len(merged) == 3

    # The run ends while the middle of its chain is locked, and a cancel waits there.
    gate.execute("select from _outbox where job_id = %s for update", [sorted(merged)[1]])
    with ledger.relay(), ThreadPoolExecutor(1) as pool:
        wait_until(lambda: sql("select count(*) from jobs where state = 'done'") == [(2,)])
        cancelled = pool.submit(operator.execute, f"select {ledger.schema}.cancel_batch('b')")
        wait_for_blocked(f"{ledger.schema}.cancel_batch")
        gate.rollback()
        assert cancelled.result().fetchall() == [(2,)]
    states = [state for (state,) in sql("select state from jobs order by id")]
    assert states == ["cancelled", "cancelled", "done", "done"]
    assert sql("select outcome from runs") == [("done",)]


def test_cancelling_merged_jobs_while_their_chain_changes(ledger, sql, connect):
    @ledger.task
    def refresh(n: int):
        pass

    ids = []
    for n in range(4):
        ids.append(refresh.using(key="k", on_busy="coalesce").submit(n).id)
        ledger._database.run(decide_conflicts())
    first, second, third, _ = ids
    cancel = RELEASE.versioned("select from _repair_jobs('cancel', %s, null, null)")
    is_blocked = "select pg_blocking_pids(%s) <> '{}'"

    # Its commit moves the first job to the third, while two others wait to cancel that.
    gate = connect()
    gate.execute(cancel, [[second]])
    with ThreadPoolExecutor(2) as pool:
        cancels = []
        for chosen in ([third], [first, third]):
            operator = connect(autocommit=True)
            backend = operator.info.backend_pid
            cancels.append(pool.submit(operator.execute, cancel, [chosen]))
            wait_until(lambda backend=backend: sql(is_blocked, backend)[0][0])
        gate.commit()
        assert [each.result().rowcount for each in cancels] == [1, 2]
    assert sql("select id from jobs where state = 'pending'") == [(ids[-1],)]


def test_cancelling_in_one_transaction_beside_a_member_that_adds(
    ledger, sql, connect, wait_for_blocked
):
    gate, operator = connect(), connect(autocommit=True)

    @ledger.task
    def crawl(n: int):
        if n == 0:
            ledger.batch("b").add([crawl.using(delay=3600).request(1)])
            current_run().db.execute(text(f"select from {ledger.schema}.gate"))

    sql("create table gate ()")
    gate.execute("lock table gate")
    ledger.batch("b").add([crawl.request(0)])
    with ledger.relay(), ThreadPoolExecutor(1) as pool:
        wait_for_blocked(f"{ledger.schema}.gate")
        cancelled = pool.submit(operator.execute, f"select {ledger.schema}.cancel_batch('b')")
        wait_for_blocked(f"{ledger.schema}.cancel_batch")
        gate.rollback()
        assert cancelled.result().fetchall() == [(1,)]
    assert sql("select state from jobs order by id") == [("done",), ("cancelled",)]
    assert sql("select outcome from runs") == [("done",)]


def test_cancelling_busy_batches(ledger, sql, caplog):
    @ledger.task(backoff=0)
    def member(name: str, n: int):
        current_run().db.execute(text("select 1"))
        if n % 5 == 0:
            try:
                ledger.batch(name).add([request(name, n + 1001)])
            except InvalidRequest:
                return

    def request(name, n):
        options = [{}, {"key": f"line {n % 7}"}, {"key": f"one {n % 20}", "on_busy": "coalesce"}]
        return member.using(**options[n % 3]).request(name, n)

    def cancel_when_busy(name):
        batch = ledger.batch(name)
        batch.add(request(name, n) for n in range(150))
        wait_until(lambda: batch.snapshot().done)
        batch.cancel() if int(name) % 2 else sql("select cancel_batch(%s)", name)
        return batch.wait(20).state

    with caplog.at_level(logging.WARNING), ledger.relay():
        assert [cancel_when_busy(str(n)) for n in range(6)] == ["cancelled"] * 6
    assert "deadlock" not in caplog.text
