"""Which jobs share a call, and what the call can do."""

import threading
from contextvars import ContextVar

import pytest
from sqlalchemy import create_engine

from jobledger import Fail, JobCancelled, JobFailed, Retry, current_run, testing
from jobledger.logging import job_fields
from jobledger.relay import dispatcher, gatherer
from tests.features.bulk.conftest import Row
from tests.waiting import wait_until


@pytest.fixture
def claimed(sql):
    return lambda count: wait_until(lambda: sql("select count(*) from _live_run") == [(count,)])


@pytest.mark.parametrize("kind", ["def", "async", "isolated"])
def test_one_commit_serves_jobs_with_different_pasts_and_ends(bulk, fill, sql, drain, ledger, kind):
    def answer(ids):
        jobs = current_run().jobs
        special = {1: Fail("no"), 2: ValueError("later"), 3: Retry(3600)}
        first = [ValueError() if job.attempt == 1 else "again" for job in jobs]
        return [first[n] if id == 0 else special.get(id, f"é{id}") for n, id in enumerate(ids)]

    task = bulk(answer, kind, size=6, backoff=3600)
    jobs = fill(task, [0])
    drain()
    sql("update _outbox set stage = 'ready'")
    jobs += ledger.submit_many(task.using(key=f"k{id}").request(Row(id)) for id in range(1, 6))
    testing.drain(ledger, tasks=[])  # Gives each its key, so that one claim takes them all.
    drain()

    assert bulk.calls() == [[0], [0, 1, 2, 3, 4, 5]]
    assert [(s.state, s.failures, s.result) for s in (job.snapshot() for job in jobs)] == [
        ("done", 1, "again"),
        ("failed", 1, None),
        ("pending", 1, None),
        ("pending", 0, None),
        ("done", 0, "é4"),
        ("done", 0, "é5"),
    ]
    assert "ValueError: later" in sql("select error from runs where job_id = %s", jobs[2].id)[0][0]
    commits = "select xmin::text from _outcome union select xmin::text from written where id > 0"
    assert len(sql(commits)) == 1


@pytest.mark.parametrize("writes", [True, False])
def test_a_backlog_goes_in_full_calls(bulk, fill, drain, writes):
    jobs = fill(bulk(lambda ids: ids, writes=writes, size=100), range(1050))
    drain()
    assert sorted(map(len, bulk.calls())) == [50] + [100] * 10
    assert [job.result(0) for job in jobs[::100]] == list(range(0, 1050, 100))
    assert bulk.written() == list(range(1050) if writes else [])


def test_a_call_has_one_context_and_each_key_once(bulk, ledger, drain):
    tenant = ContextVar("tenant")
    ledger.carry(tenant)
    task = bulk(lambda ids: [[tenant.get(), current_run().context]] * len(ids))
    jobs = ledger.submit_many(
        task.using(context={"tenant": id % 2}, key=str(id % 4)).request(Row(id)) for id in range(8)
    )
    drain()
    assert [job.result(0) for job in jobs] == [[id % 2, {"tenant": id % 2}] for id in range(8)]
    assert all(len({id % 4 for id in call}) == len(call) for call in bulk.calls())
    assert max(map(len, bulk.calls())) == 2


def test_jobs_linger_until_the_call_is_full(bulk, fill, ledger, claimed, outcomes):
    task = bulk(size=3, linger=600)
    with ledger.relay():
        first, cancelled = fill(task, [1, 2])
        claimed(2)
        cancelled.cancel()
        with pytest.raises(JobCancelled):
            cancelled.result(20)
        fill(task, [3])
        claimed(2)
        assert bulk.calls() == []
        *_, left = fill(task, [4, 5])
        first.result(20)
        claimed(1)
    assert [sorted(call) for call in bulk.calls()] == [[1, 3, 4]]
    assert (outcomes(left), left.snapshot().failures) == (["released"], 0)


def test_a_replaced_relay_starts_no_lingering_job(bulk, fill, ledger, sql, claimed):
    task = bulk(size=3, linger=600)
    with ledger.relay() as relay:
        jobs, old = fill(task, [1, 2]), relay.incarnation
        claimed(2)
        sql("select _end_incarnations(array[%s::uuid], 'lease_expired')", old)
        # The relay may hand them back once more, as it stops the old incarnation's runs.
        wait_until(lambda: len(sql("select 1 from _live_run where generation > 1")) == 2)
        fill(task, [3])[0].result(20)
    assert [sorted(call) for call in bulk.calls()] == [[1, 2, 3]]
    assert [job.snapshot().failures for job in jobs] == [0, 0]


def test_lingering_jobs_leave_room_for_other_arguments(bulk, fill, ledger, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_BYTES", 200)
    monkeypatch.setattr(gatherer, "MAX_LINGERING_BYTES", 100)
    jobs = fill(bulk(linger=600), range(100))
    with ledger.relay():
        jobs[80].result(20)
    assert max(map(len, bulk.calls())) < 40


@pytest.mark.parametrize("limit", [{"global_concurrency": 7}, {"global_rate": (7, 3600)}])
def test_limits_count_jobs(bulk, fill, ledger, sql, limit):
    go = threading.Event()
    fill(bulk(lambda ids: go.wait(20) and None, size=5, linger=600, **limit), range(20))
    with ledger.relay():
        wait_until(lambda: len(bulk.calls()) == 2)
        assert sql("select count(*) from _live_run") == [(7,)]
        assert sorted(map(len, bulk.calls())) == [2, 5]
        go.set()


@pytest.mark.parametrize("writes", [True, False])
def test_a_cancel_rolls_back_the_call_and_its_follow_ups(bulk, fill, ledger, sql, writes):
    child = ledger.task(name="child")(lambda ids: None)

    def then(ids):
        child.submit(ids)
        if 1 in ids:
            sql("select cancel(%s)", jobs[1].id)  # Unseen by the relay, so the fence must catch it.
        return [ValueError() if id == 3 else None for id in ids]

    jobs = fill(bulk(then, writes=writes, max_attempts=1), range(4))
    ledger.relay().run(until_idle=True)
    assert [(s.state, s.failures) for s in (job.snapshot() for job in jobs)] == [
        *(("done", 0), ("cancelled", 0), ("done", 0), ("failed", 1))
    ]
    assert bulk.written() == ([0, 2, 3] if writes else [])
    children = sql("select args, parent_id from jobs where task = 'child'")
    assert children == [({"ids": [0, 2, 3]}, jobs[0].id)]


def test_a_running_call_sees_a_cancel(bulk, fill, ledger):
    def then(ids):
        if 1 in ids:
            wait_until(lambda: current_run().stopping)

    jobs = fill(bulk(then, writes=False), range(3))
    with ledger.relay():
        wait_until(bulk.calls)
        assert jobs[1].cancel() == "stopping"
        jobs[0].result(20), jobs[2].result(20)
    assert [job.snapshot().failures for job in jobs] == [0, 0, 0]


def test_middleware_and_logs_see_the_call(bulk, fill, ledger, caplog):
    seen = []

    @ledger.middleware
    def note(run):
        yield
        seen.append((run.task, [job.id for job in run.jobs], job_fields()["job_id"]))
        seen.append({job.idempotency_key for job in run.jobs})

    task = bulk(lambda ids: [None, Fail("bad row")])
    first, unfit, last = task.submit(Row(1)), ledger.ref("t").submit(), task.submit(Row(2))
    testing.drain(ledger, raise_errors=False)
    assert seen[0] == ("t", [first.id, last.id], first.id)
    assert len(seen[1]) == 2
    errors = [(r.job_id, r.getMessage()) for r in caplog.records if r.levelname == "ERROR"]
    assert [job_id for job_id, _ in errors] == [unfit.id, last.id]
    assert errors[1][1] == f"job {last.id} (t), attempt 1: fatal: Fail: bad row"


@pytest.mark.parametrize(
    ("use", "fix"),
    [
        (lambda run: run.job_id, "run.job_id is about one job.*run.jobs has"),
        (lambda run: run.idempotency_key_for("a"), "run.jobs has"),
        (lambda run: run.args, "rows are their arguments"),
        (lambda run: run.step("a", int), "an ordinary task for work that needs steps"),
        (lambda run: run.emit(1), "return a result for each row"),
        (lambda run: run.progress(1), "put the jobs in a batch"),
        (lambda run: [], "returned 0 results for 1 row;"),
        (lambda run: "a", "returned a str for 1 row;"),
        (lambda run: [object()], "a result of t cannot be stored"),
    ],
)
def test_what_a_call_cannot_do(bulk, fill, ledger, use, fix):
    (job,) = fill(bulk(lambda ids: use(current_run())), [1])
    testing.drain(ledger, raise_errors=False)
    with pytest.raises(JobFailed, match=fix):
        job.result(0)
    assert bulk.written() == []


def test_drain_in_a_test_s_transaction_ends_every_job_before_it_raises(bulk, ledger):
    task = bulk(lambda ids: [1 // (id - 2) if id else Fail("zero") for id in ids])
    engine = create_engine(ledger.url)
    with engine.connect() as tx:
        ledger.submit_many([task.request(Row(id)) for id in (2, 0, 3, 1)], tx=tx)
        with pytest.raises(ZeroDivisionError):
            testing.drain(ledger, tx=tx)
        states = [job.state for job in testing.submitted(ledger, tx=tx)]
        assert states == ["pending", "failed", "done", "done"]
    engine.dispose()
    assert bulk.written() == []


def test_keys_merged_jobs_and_batches_hear_of_each_end(bulk, ledger, drain):
    task = bulk(lambda ids: [Fail() if id == 2 else id for id in ids])
    merging = task.using(key="a", on_busy="coalesce")
    merged, kept = merging.submit(Row(0)), merging.submit(Row(1))
    batch = ledger.batch("b")
    batch.add(task.using(key="b").request(Row(id)) for id in (2, 3))
    batch.seal()
    testing.drain(ledger, tasks=[])
    drain()
    assert [sorted(call) for call in bulk.calls()] == [[1, 2], [3]]
    assert (merged.result(0), kept.result(0)) == (1, 1)
    assert (batch.snapshot().done, batch.snapshot().failed) == (1, 1)
