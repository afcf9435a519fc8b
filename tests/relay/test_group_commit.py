"""Concurrent runs share the statements that write their records, and nothing is weaker for it."""

import asyncio
import contextvars
import multiprocessing
import threading
from contextlib import nullcontext
from queue import SimpleQueue

import pytest
from sqlalchemy import text

from jobledger import Busy, JobFailed, JobNotFound, QueueFull, ResultTimeout, current_run
from jobledger.errors import RunReplaced
from jobledger.relay.group_commit import GroupCommit
from jobledger.relay.spare_ids import SpareIds
from tests.waiting import wait_until

RUNS = 24


def commits_of(sql, table):
    """How many transactions wrote the table's rows."""
    return sql(f"select count(distinct xmin::text) from {table}")[0][0]


@pytest.fixture
def child(ledger):
    return ledger.task(name="child")(lambda n=0: n)


@pytest.mark.parametrize("kind", ["coroutines", "threads", "children"])
def test_records_that_wait_together_are_one_statement(
    ledger, sql, connect, monkeypatch, tune, kind
):
    tune(lock_timeout=30, statement_timeout=30)  # The lock stays until every child has started.
    runs = 6 if kind == "children" else RUNS

    def blocking():
        return current_run().step("only", lambda: current_run().job_id)

    async def awaiting():
        return await current_run().astep("only", lambda: current_run().job_id)

    isolation = "process" if kind == "children" else None
    task = ledger.task(isolation=isolation)(awaiting if kind == "coroutines" else blocking)
    jobs = ledger.submit_many(task.request() for _ in range(runs))
    holder = connect()
    holder.execute("lock _checkpoint")
    added, add = set(), GroupCommit.add
    monkeypatch.setattr(
        GroupCommit, "add", lambda self, entry: (add(self, entry), added.add(entry[0].job_id))
    )
    with ledger.relay(concurrency=runs):
        wait_until(lambda: len(added) == runs)
        assert sql("select count(*) from jobs where state = 'done'") == [(0,)]
        holder.rollback()
        assert [job.result(30) for job in jobs] == [job.id for job in jobs]
    assert commits_of(sql, "_checkpoint") <= 3  # The two that were blocked, and the rest.


def test_one_bad_record_fails_only_its_run(ledger, sql, drain):
    together = asyncio.Barrier(RUNS)

    @ledger.task(max_attempts=1)
    async def emit():
        await together.wait()
        await asyncio.gather(*(current_run().aemit(n) for n in range(3)))

    jobs = ledger.submit_many(emit.request() for _ in range(RUNS))
    bad = jobs.pop(7)
    sql("insert into _stream (job_id, chunks) values (%s, 1000000)", bad.id)
    drain()
    with pytest.raises(JobFailed, match=f"the stream of job {bad.id} is full"):
        bad.result(0)
    for job in jobs:
        # Calls that are gathered can go to different writers, and so land in any order.
        cursors, _, values, *_ = zip(*job.stream(), strict=True)
        assert (cursors, sorted(values)) == ((1, 2, 3), [0, 1, 2])


def test_a_locked_run_holds_up_no_other(ledger, connect):
    started, go = threading.Semaphore(0), threading.Event()

    @ledger.task
    def step():
        started.release()
        go.wait(30)
        return current_run().step("only", lambda: 1)

    locked, other = step.submit(), step.submit()
    with ledger.relay():
        assert started.acquire(timeout=30) and started.acquire(timeout=30)
        operator = connect()
        operator.execute("select from _live_run where job_id = %s for update", [locked.id])
        go.set()
        assert other.result(30) == 1
        assert locked.snapshot().state == "pending"
        operator.rollback()
        assert locked.result(30) == 1


def test_a_replaced_run_records_nothing(ledger, sql, child):
    refused = []

    @ledger.task
    def replaced():
        run = current_run()
        if run.generation == 1:
            sql("select declare_dead(%s)", run.id.incarnation)
            calls = (
                lambda: run.step("only", lambda: 1),
                lambda: run.emit(1),
                lambda: run.progress(1),
                child.submit,
            )
            for call in calls:
                try:
                    call()
                except Exception as error:
                    refused.append(type(error).__name__)

    job = replaced.submit()
    with ledger.relay():
        job.result(30)
        wait_until(lambda: len(refused) == 4)
    assert refused == ["RunReplaced"] * 4
    assert sql("select 1 from _checkpoint union all select 1 from _stream") == []


@pytest.mark.parametrize("lost", [b'"only"', b'"by_run": true'])
def test_a_lost_reply_doubles_no_step_and_no_follow_up(distant, proxy, sql, lost):
    calls, child = [], distant.task(name="child")(lambda n: n)

    def work():
        calls.append(1)
        return child.submit(1).id

    @distant.task
    def parent():
        return [current_run().step("only", work), child.submit(2).id]

    job = parent.submit()
    dropped = proxy.drop_next_reply(b'"args":{"n":2}' if b"by_run" in lost else lost)
    distant.relay().run(until_idle=True)
    assert dropped.is_set() and calls == [1]
    children = sql("select id, result from jobs where task = 'child' order by id")
    assert children == list(zip(job.result(0), [1, 2], strict=True))


def test_a_rerun_loads_its_checkpoints_once(distant, proxy, monkeypatch):
    from jobledger.features.steps import checkpoints

    reads, call = [], checkpoints.call
    monkeypatch.setattr(checkpoints, "call", lambda *args: reads.append(args[2]) or call(*args))
    monkeypatch.setattr(checkpoints, "MAX_LOADED_BYTES", 100)

    @distant.task(backoff=0)
    async def many():
        run = current_run()
        found = await asyncio.gather(
            *(run.astep(f"{n:02}", lambda: run.attempt) for n in range(20))
        )
        large = await run.astep("large \x1e", lambda: "x" * 200 * run.attempt)
        assert run.attempt == 2
        return [*found, len(large)]

    job = many.submit()
    distant.relay().run(until_idle=True)
    assert job.result(0) == [1] * 20 + [200]
    assert reads == [None, "large \x1e"]


@pytest.mark.parametrize("isolation", [None, "process"])
def test_follow_ups_are_stored_with_the_result_or_not_at_all(ledger, child, sql, drain, isolation):
    @ledger.task(backoff=0, isolation=isolation)
    def parent():
        job = child.using(key="k").submit(current_run().attempt)
        ledger.publish("news", None)
        with pytest.raises(JobNotFound):
            job.snapshot()
        assert current_run().attempt == 2
        return job.id

    job = parent.submit()
    drain()
    assert ledger.job(job.result(0)).result(0) == 2
    stored = "select task from _job where xmin = (select xmin from _outcome where job_id = %s)"
    assert sorted(sql(stored, job.id)) == [("child",), ("topic:news",)]
    assert sql("select count(*) from jobs") == [(3,)]


@pytest.mark.parametrize("fails", [False, True])
def test_another_thread_can_wait_for_a_follow_up(ledger, child, fails):
    handles, go = SimpleQueue(), threading.Event()

    @ledger.task(max_attempts=1)
    def parent():
        handles.put(child.submit(5))
        assert go.wait(30) and not fails

    parent.submit()
    with ledger.relay():
        job = handles.get(timeout=30)
        with pytest.raises(ResultTimeout):
            job.result(0.05)
        threading.Timer(0.05, go.set).start()
        with pytest.raises(JobNotFound) if fails else nullcontext():
            assert job.result(30) == 5


@pytest.mark.parametrize("is_async", [False, True])
def test_many_follow_ups_get_their_own_ids_and_keep_their_keys_order(ledger, child, sql, is_async):
    def blocking():
        return [child.using(key=key).submit(n).id for n, key in enumerate([None, "k"] * 20)]

    async def awaiting():
        submits = (child.using(key=key).asubmit(n) for n, key in enumerate([None, "k"] * 20))
        return [job.id for job in await asyncio.gather(*submits)]

    parent = ledger.task(awaiting if is_async else blocking)
    jobs = ledger.submit_many(parent.request() for _ in range(10))
    ledger.relay().run(until_idle=True)
    results = dict(sql("select id, result from jobs where task = 'child'"))
    assert len(results) == 400
    for job in jobs:
        ids = job.result(0)
        assert [results[id] for id in ids] == list(range(40))
        assert ids[1::2] == sorted(ids[1::2])


def test_a_cancelled_runs_follow_ups_are_dropped(ledger, child, sql, drain):
    @ledger.task
    def parent():
        child.submit()
        sql("select cancel(%s)", current_run().job_id)

    parent.submit()
    drain()
    assert sql("select task, state from jobs") == [("parent", "cancelled")]


def test_a_follow_up_is_still_refused_at_its_submit(ledger, child, sql, drain):
    ledger.queue("small", max_pending=1)
    ledger.queue("small").pause()
    child.using(queue="small", key="taken").submit()

    @ledger.task(max_attempts=1)
    def parent(refusal: str):
        first = child.submit(1)
        with pytest.raises(QueueFull if refusal == "full" else Busy):
            busy = {"key": "taken", "on_busy": "reject"}
            child.using(**{"queue": "small"} if refusal == "full" else busy).submit()
        return first.id

    jobs = parent.submit("full"), parent.submit("busy")
    drain()
    assert [ledger.job(job.result(0)).result(0) for job in jobs] == [1, 1]


@pytest.mark.parametrize(
    ("then", "kept"), [("rollback", []), ("commit rollback", [1]), ("connection", [1]), ("", [1])]
)
def test_a_follow_up_joins_a_transaction_that_opens_later(ledger, child, sql, drain, then, kept):
    @ledger.task
    def parent():
        child.submit(1)
        db = current_run().db
        for method in then.split():
            getattr(db, method)()
        child.submit(2)

    parent.submit()
    drain()
    results = sql("select result from jobs where task = 'child' order by id")
    assert [row.result for row in results] == [*kept, 2]


def test_a_run_whose_reserved_ids_were_lost_runs_again(ledger, child, sql, drain, outcomes):
    @ledger.task
    def parent():
        job = child.submit()
        if current_run().generation == 1:
            sql("select setval('_job_id_seq', %s)", job.id - 1)  # As an asynchronous failover does.
        return job.id

    job = parent.submit()
    drain()
    assert outcomes(job) == ["interrupted", "done"]
    assert sql("select id from jobs where task = 'child'") == [(job.result(0),)]


def test_two_tries_of_a_step_in_one_group_store_one_trys_follow_ups(ledger, child, sql, connect):
    operator = connect()

    @ledger.task(max_attempts=1)
    async def parent():
        run, tries = current_run(), []
        children = asyncio.Queue()

        async def work():
            job = await child.asubmit()
            operator.execute("select from _live_run where job_id = %s for update", [run.job_id])
            children.put_nowait(job.id)
            return job.id

        for is_last in (False, True):
            tries.append(asyncio.create_task(run.astep("only", work)))
            await children.get()
            if not is_last:
                tries[0].cancel()  # As a timeout around the step does. Its record still waits.
                await asyncio.wait(tries)
        # Both records come back from their wait for the lock together.
        await asyncio.to_thread(wait_until, lambda: len(group_commit._locked) == 2)
        operator.rollback()
        return await tries[1]

    # Spare IDs, since none can be reserved while the row is locked.
    ids = [str(sql("select nextval('_job_id_seq')")[0][0]) for _ in range(2)]
    with pytest.MonkeyPatch.context() as patch, ledger.relay() as relay:
        patch.setattr(SpareIds, "take", lambda _: ids.pop())
        group_commit = relay._supervisor._group_commit
        stored = parent.submit().result(30)
    assert sql("select id from jobs where task = 'child'") == [(stored,)]


def test_a_run_that_locks_its_own_job_does_not_wait_for_ever(ledger, schema, tune, outcomes):
    tune(locked_run_timeout=0.1)

    @ledger.task(backoff=0)
    def report():
        run = current_run()
        if run.generation == 1:
            run.db.execute(text(f"select {schema}.cancel({run.job_id})"))
        run.progress(1)

    job = report.submit()
    with ledger.relay(grace=0):
        job.result(10)
    assert outcomes(job) == ["interrupted", "done"]


@pytest.mark.parametrize("isolation", [None, "process"])
def test_a_fork_from_a_thread_outside_the_run_can_emit(ledger, drain, isolation):
    @ledger.task(max_attempts=1, isolation=isolation)
    def forking():
        process = multiprocessing.get_context("fork").Process(target=current_run().emit, args=[1])
        thread = threading.Thread(target=contextvars.Context().run, args=[process.start])
        thread.start()
        thread.join()
        process.join(15)
        process.kill()
        return process.exitcode

    job = forking.submit()
    drain()
    assert job.result(0) == 0
    assert [chunk.value for chunk in job.stream()] == [1]


def test_a_thread_that_outlives_its_run_in_a_child_is_refused(ledger, tmp_path):
    go, refused = tmp_path / "go", tmp_path / "refused"

    def report_late(run):
        wait_until(go.exists)
        try:
            run.progress(1)
        except RunReplaced:
            refused.touch()

    @ledger.task(isolation="process")
    def leave_a_thread():
        threading.Thread(target=report_late, args=[current_run()], daemon=True).start()

    with ledger.relay():
        leave_a_thread.submit().result(30)
        go.touch()
        wait_until(refused.exists)


def test_a_follow_ups_delay_counts_from_its_submit(ledger, child, sql, drain):
    @ledger.task
    def parent():
        child.using(delay=3600).submit()
        return sql("select extract(epoch from clock_timestamp())::float8")[0][0]

    job = parent.submit()
    drain()
    ((due,),) = sql("select extract(epoch from due_at)::float8 from _outbox")
    assert due < job.result(0) + 3600
