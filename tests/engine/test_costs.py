"""What a statement reads follows its own work, and not the backlog around it."""

import json

import pytest

from jobledger import current_run, testing
from jobledger.engine.admit import admission


@pytest.fixture(autouse=True)
def stale_statistics(sql):
    for table in ("_outbox", "_notice", "_key_owner", "_job"):
        sql(f"alter table {table} set (autovacuum_enabled = off)")
        sql(f"analyze {table}")


@pytest.fixture
def reads(sql):
    """Runs a statement, and counts the rows and index entries that it read, dead ones included."""
    so_far = """select sum(pg_stat_get_xact_tuples_returned(oid)) from pg_class
        where relnamespace = current_schema()::regnamespace"""

    def reads(statement):
        sql("begin")
        ((before,),) = sql(so_far)
        sql(statement)
        ((after,),) = sql(so_far)
        sql("commit")
        return after - before

    return reads


@pytest.fixture
def task(ledger):
    @ledger.task
    def task(n: int):
        pass

    return task


def test_wake_tags_on_one_key_do_not_read_each_other(ledger, task, reads):
    def cost_with(tags):
        ledger.submit_many([task.using(key="k", delay=60, wake=f"t{n}").request(n) for n in tags])
        return reads("select * from _find_conflicts(200)")

    few = cost_with(range(200))
    assert cost_with(range(200, 5000)) < 2 * few


def test_late_timers_find_their_place_without_reading_the_line(ledger, task, sql, reads):
    def cost_with(key, line):
        ledger.submit_many([task.using(key=key, delay=60).request(n) for n in range(100)])
        ahead = ledger.submit_many([task.using(key=key).request(n) for n in range(10)])
        sql("select _shift_clock(120)")
        ledger.submit_many([task.using(key=key).request(n) for n in range(line)])
        cost = reads("select * from _admit_jobs(1000)")
        late = "select distinct position from _outbox where key = %s and job_id < %s"
        assert sql(late, key, ahead[0].id) == [(ahead[-1].id,)]
        sql("delete from _notice")
        return cost

    short = cost_with("short", 500)
    assert cost_with("long", 10_000) < 3 * short


CANCELS = {
    "one at a time": "select cancel(id) from (select id from jobs where key = '{0}' order by id) j",
    "together": "select _repair_jobs('cancel', array_agg(id), '', '') from jobs where key = '{0}'",
    "as a batch": "select cancel_batch('{0}')",
}


@pytest.mark.parametrize("way", CANCELS)
def test_cancelling_a_line_is_linear(ledger, task, sql, reads, way):
    def cost_of(key, count):
        ledger.batch(key).add(task.using(key=key).request(n) for n in range(count))
        sql("select * from _admit_jobs(1000)")
        cost = reads(CANCELS[way].format(key))
        assert sql("select distinct state from jobs") == [("cancelled",)]
        return cost

    short = cost_of("short", 100)
    assert cost_of("long", 1000) < 15 * short


@pytest.mark.parametrize("part", ["all", "all but the ends"])
def test_cancelling_a_chain_of_merged_jobs_is_linear(ledger, task, sql, reads, part):
    def cost_of(key, count):
        request = task.using(key=key, on_busy="coalesce").request
        ids = [job.id for job in ledger.submit_many([request(n) for n in range(count)])]
        # What a relay makes of jobs that arrive one at a time.
        chain = "update _outbox set stage = 'merged', merged_into = job_id + 1, revision = 2"
        sql(f"{chain} where job_id = any(%s)", ids[:-1])
        cancelled = ids if part == "all" else ids[1:-1]
        cost = reads(f"select * from _repair_jobs('cancel', array{cancelled}, null, null)")
        left = sql("select job_id, merged_into from _outbox where key = %s order by 1", key)
        assert left == ([] if part == "all" else [(ids[0], ids[-1]), (ids[-1], None)])
        return cost

    short = cost_of("short", 50)
    assert cost_of("long", 500) < 15 * short


def test_a_full_queue_is_counted_only_up_to_its_bound(ledger, task, sql, reads):
    ledger.submit_many([task.using(queue=queue).request(0) for queue in ("q", "other")] * 2000)
    submit = """select _accept_jobs('{"task": "t", "queue": "%s"}', '{}', 'own')"""
    sql("select bound_queue(name, 10) from unnest('{q,empty}'::text[]) name")
    for queue in ("q", "empty"):
        assert reads(submit % queue) < 100


def test_a_peek_reads_only_from_the_cursor(ledger, task, reads):
    ledger.submit_many([task.using(queue="q", priority=-n).request(n) for n in range(2000)])
    lane = {"lane": 0, "task": task.name, "queue": "q", "needs": 0, "rank": 1000, "job_id": 0}
    assert reads(f"select * from _peek_lanes('{json.dumps([lane])}', 10)") < 20


@pytest.mark.parametrize("on_busy", ["replace", "coalesce"])
def test_a_long_line_is_displaced_in_steps(ledger, task, sql, monkeypatch, on_busy):
    monkeypatch.setattr(admission, "MAX_ROWS", 2)
    ledger.submit_many([task.using(key="k").request(n) for n in range(150)])
    task.using(key="k", on_busy=on_busy).submit(0)
    last = task.using(key="k", on_busy="coalesce").submit(1)
    steps = []
    while sql("select 1 from _notice where kind = 'join'"):
        steps.append(ledger._database.run(admission.decide_conflicts()).count)
    assert len(steps) > 3 and max(steps) < 45
    assert sql("select job_id from _outbox where stage <> 'merged'") == [(last.id,)]
    cancelled = sql("select id from jobs where state = 'cancelled'")
    assert len(cancelled) == (150 if on_busy == "replace" else 0)


@pytest.mark.parametrize("count", [40, 50])
def test_a_batchs_notices_are_counted_in_steps(ledger, task, sql, count):
    batch = ledger.batch("b")
    batch.add(task.request(n) for n in range(count))
    batch.seal()
    sql("delete from _notice")
    sql("select cancel(id) from (select id from jobs offset 0) j")
    seen = []
    while sql("select 1 from _notice where kind = 'batch'"):
        ((finished,),) = sql("select _count_batches(1)")
        seen.append((*sql("select cancelled from _batch")[0], finished))
        assert sql("select cancelled from batches") == [(count,)]
    assert (seen[0], seen[-1], len(seen)) == ((20, 0), (count, 1), 3)


def test_a_parent_s_review_reads_no_other_s_children(ledger, sql):
    @ledger.task
    def parent(count: int) -> None:
        current_run().gather("all", [ledger.ref("elsewhere").request()] * count)

    parent.submit(10_000)
    testing.drain(ledger)
    sql("analyze _awaited_job")
    small = parent.submit(1)
    testing.drain(ledger)
    sql("update _wait set blocker = null")
    sql("insert into _notice (kind, job_id) values ('review', %s)", small.id)
    # An index that skips entries does not count them as read, so this counts its scans.
    scans = "select pg_stat_get_xact_numscans('_awaited_job_by_awaited'::regclass)"
    sql("begin")
    before = sql(scans)
    assert sql("select handled from _review_waits(10)") == [(1,)]
    assert sql(scans) == before
    sql("commit")
