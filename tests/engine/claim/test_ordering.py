"""Which jobs a relay takes, and when."""

import threading
from datetime import timedelta

import pytest

from jobledger import Ledger, ResultTimeout
from tests.waiting import wait_until


@pytest.fixture
def seen():
    return []


@pytest.fixture
def note(ledger, seen):
    @ledger.task
    async def note(n: int) -> int:
        seen.append(n)
        return n

    return note


def test_a_relay_serves_only_its_queues(ledger, note, seen):
    jobs = [note.using(queue=queue).submit(n) for n, queue in enumerate(["a", "b", None])]
    ledger.relay(queues=["a", "default"]).run(until_idle=True)
    assert sorted(seen) == [0, 2]
    assert (jobs[1].snapshot().queue, jobs[1].snapshot().state) == ("b", "pending")


@pytest.mark.usefixtures("keep_claimed_jobs")
def test_higher_priority_goes_first(ledger, note, seen):
    priorities = [0, 5, -3, 9, 2, 7, -1, 1, 2**31 - 1, 1 - 2**31]
    ledger.submit_many(note.using(priority=n).request(n) for n in priorities)
    ledger.relay(concurrency=1).run(until_idle=True)
    assert seen == sorted(priorities, reverse=True)


@pytest.mark.usefixtures("keep_claimed_jobs")
def test_priority_holds_across_tasks_and_queues(ledger, note, seen):
    @ledger.task
    async def other(n: int):
        seen.append(n)

    for task, priority in [(note, 0), (other, 5), (note.using(queue="urgent"), 9)]:
        ledger.submit_many(task.using(priority=priority).request(priority) for _ in range(20))
    ledger.relay(concurrency=1).run(until_idle=True)
    assert seen == [9] * 20 + [5] * 20 + [0] * 20


@pytest.mark.usefixtures("keep_claimed_jobs")
def test_equal_priority_goes_in_order(ledger, note, seen):
    ledger.submit_many(note.request(n) for n in range(300))
    ledger.relay(concurrency=1).run(until_idle=True)
    assert seen == list(range(300))


def test_a_long_queue_does_not_starve_a_short_one(ledger, note, seen):
    ledger.submit_many(note.request(n) for n in range(3000))
    note.using(queue="short").submit(-1)
    ledger.relay().run(until_idle=True)
    assert seen.index(-1) < 1000


def test_a_job_waits_for_its_time_on_the_databases_clock(ledger, note, sql):
    ((now,),) = sql("select now()")
    wait = timedelta(seconds=0.3)
    later = note.using(delay=3600).submit(0)
    past = note.using(run_at=now - timedelta(days=1)).submit(1)
    soon = [
        note.using(delay=wait).submit(2).id,
        note.using(run_at=now + wait).submit(3).id,
        sql("""select submit('note', '{"n": 4}', delay => '0.3 s')""")[0][0],
    ]
    with ledger.relay():
        assert [past.result(20), *(ledger.job(id).result(20) for id in soon)] == [1, 2, 3, 4]
        with pytest.raises(ResultTimeout):
            later.result(0.05)
    assert sql("select min(started_at) from runs where job_id = any(%s)", soon)[0][0] >= now + wait


def test_a_late_commit_behind_many_newer_jobs_does_not_wait_for_the_backlog(ledger, connect):
    late_ran, passed = threading.Event(), threading.Event()

    @ledger.task
    def work(n: int):
        if n < 0:
            late_ran.set()
        elif n >= 20_000 and not late_ran.is_set():
            # From here the backlog crawls, so its lane never runs dry.
            passed.set()
            late_ran.wait(0.1)

    tx = connect()
    # From SQL, so that no wake-up helps.
    tx.execute("""select submit('work', '{"n": -1}', queue => 'default')""")
    ledger.submit_many(work.request(n) for n in range(30_000))
    with ledger.relay(concurrency=4):
        assert passed.wait(60)
        tx.commit()
        assert late_ran.wait(20)


def test_an_open_transaction_stalls_nothing(ledger, note, connect):
    tx = connect()
    note.using(tx=tx, key="k", event_id="e").submit(0)
    locked = note.submit(1)
    tx.execute("select from _outbox where job_id = %s for update", [locked.id])
    with ledger.relay():
        jobs = [note.using(key="k").submit(2), note.submit(3)]
        assert [job.result(20) for job in jobs] == [2, 3]
        tx.rollback()
        assert locked.result(20) == 1


def test_an_unknown_task_waits_unharmed_and_hides_nothing(ledger, note, postgres_url):
    unknown = ledger.ref("new").using(queue="default", priority=9)
    jobs = ledger.submit_many(unknown.request() for _ in range(2000))
    known = note.submit(1)
    ledger.relay().run(until_idle=True)
    assert known.result(0) == 1
    waiting = jobs[0].snapshot()
    assert (waiting.state, waiting.generation, waiting.failures) == ("pending", 0, 0)
    newer = Ledger(postgres_url, ledger.schema)
    newer.task(name="new")(lambda: "ran")
    newer.relay().run(until_idle=True)
    newer.close()
    assert jobs[-1].result(0) == "ran"


@pytest.mark.new_schema
def test_rows_read_follow_the_batch_with_statistics_from_empty_tables(ledger, sql):
    # Statistics sample the outbox by the clock, whatever the batches. This lock turns them off.
    sql("select pg_advisory_lock(_lock_id('statistics'))")
    backlog, relay, ran = 30_000, ledger.relay(concurrency=1), []

    @ledger.task(backoff=3600)
    def work(n: int):
        ran.append(n)
        if len(ran) >= 30:
            relay.stop()
        if n % 5 == 0:
            raise ValueError

    for (table,) in sql("select tablename from pg_tables where schemaname = current_schema"):
        sql(f"alter table {table} set (autovacuum_enabled = false)")
        sql(f"vacuum analyze {table}")
    ledger.submit_many(work.request(n) for n in range(backlog))
    relay.run()
    # A backend hands in its counts as it exits.
    others = "select 1 from pg_stat_activity where query ~ current_schema"
    wait_until(lambda: ledger.close() or not sql(f"{others} and pid <> pg_backend_pid()"))
    counts = sql("""select relname, n_tup_ins, seq_tup_read + coalesce(idx_tup_fetch, 0) as read
        from pg_stat_user_tables where schemaname = current_schema""")
    assert next(row.n_tup_ins for row in counts if row.relname == "_live_run") >= 30
    assert sum(row.read for row in counts) < backlog / 4, [r for r in counts if r.read]
