import json

import pytest

from jobledger import Fail
from jobledger.core.decisions import Command
from jobledger.engine.admit.admission import decide_conflicts, finish_merges
from jobledger.engine.settle.writing import Change, change_jobs


def test_no_job_merges_into_one_that_was_cancelled_and_reopened_meanwhile(ledger):
    @ledger.task
    def work(n: int) -> int:
        return n

    earlier = work.using(key="k").submit(1)
    newer = work.using(key="k", on_busy="coalesce").submit(2)
    # A relay has read the conflict by now, and writes its decision only after these.
    assert (newer.cancel(), newer.retry()) == ("cancelled", "retried")
    late = change_jobs([earlier.id], lambda _: Change(Command.MERGE, merge_into=newer.id))
    assert ledger._database.run(late).missed == [earlier.id]

    ledger.relay().run(until_idle=True)
    assert (earlier.result(0), newer.result(0)) == (1, 2)


def test_cancelling_two_links_of_a_chain_at_once_spares_the_job_before_them(ledger, sql):
    @ledger.task
    def work(n: int) -> int:
        return n

    ledger.queue("default").pause()
    jobs = []
    for n in range(4):
        jobs.append(work.using(key="k", on_busy="coalesce").submit(n))
        ledger.relay().run(until_idle=True)
    first, second, third, last = jobs
    assert first.snapshot().waiting_on == f"merged into job {second.id}"

    sql("select * from _repair_jobs('cancel', %s, null, null)", [second.id, third.id])
    ledger.queue("default").resume()
    ledger.relay().run(until_idle=True)
    assert (first.result(0), last.result(0)) == (3, 3)
    assert second.snapshot().state == third.snapshot().state == "cancelled"


@pytest.fixture
def merged(ledger, sql):
    """Makes `count` jobs, of which all but the last have merged, and returns them."""

    @ledger.task(name="work")
    def work(size: int) -> str:
        if size < 0:
            raise Fail("no such size")
        return "x" * size

    def merged(count, shape="chain", size=1, key="k"):
        jobs = ledger.submit_many([work.using(key=key, on_busy="coalesce").request(size)] * count)
        # A relay makes a chain of jobs that arrive one at a time, and a star of a burst.
        target = "job_id + 1" if shape == "chain" else jobs[-1].id
        sql(
            f"update _outbox set stage = 'merged', merged_into = {target}, revision = 2 "
            "where key = %s and job_id < %s",
            *(key, jobs[-1].id),
        )
        return jobs

    return merged


def commits(sql):
    """How many jobs settled in each transaction."""
    return [n for (n,) in sql("select count(*) from _outcome group by xmin::text order by 1")]


@pytest.mark.parametrize("shape", ["chain", "star"])
@pytest.mark.parametrize("state", ["done", "failed", "cancelled"])
def test_many_merged_jobs_settle_in_parts_with_one_end(ledger, sql, merged, shape, state):
    *_, last = merged(11_001, shape, size=-1 if state == "failed" else 1)
    if state == "cancelled":
        sql("select cancel(%s, why => 'not wanted')", last.id)
    ledger.relay().run(until_idle=True)

    assert commits(sql) == [1000, 5000, 5001]
    ends = "select distinct state, result::text, error, coalesce(merged_into, id) from jobs"
    ((found, result, error, target),) = sql(ends)
    assert (found, target) == (state, last.id)
    assert {"done": '"x"', "failed": "no such size", "cancelled": "not wanted"}[state] in (
        result or error
    )
    assert sql("select sum(jobs) from totals") == [(11_001,)]
    assert not sql("select from _unfinished_merge")


def test_a_large_result_is_copied_to_few_jobs_at_a_time(ledger, sql, merged):
    first, *_ = merged(30, size=900_000)
    ledger.relay().run(until_idle=True)
    assert len(first.result(0)) == 900_000
    assert max(commits(sql)) == 10


@pytest.mark.parametrize("afterwards", ["retry", "prune"])
def test_a_locked_job_gets_the_end_that_its_target_had(ledger, sql, connect, merged, afterwards):
    first, second, third, last = merged(4)
    operator = connect()
    operator.execute("select from _outbox where job_id = %s for update", [second.id])
    sql("select cancel(%s, why => 'not wanted')", last.id)
    assert not ledger._database.run(finish_merges()).count
    assert sql("select id from jobs where state = 'pending' order by id") == [
        (first.id,),
        (second.id,),
    ]
    if afterwards == "retry":
        assert third.retry() == "retried"
    else:
        assert ledger.admin.prune(0, states=["cancelled"]) == 2
    operator.rollback()

    ledger.relay().run(until_idle=True)
    ends = "select distinct state, error, merged_into from jobs where id <= %s"
    assert sql(ends, second.id) == [("cancelled", "not wanted", last.id)]
    assert not sql("select from jobs where state = 'pending'")


def test_a_locked_job_delays_no_other_chain(ledger, sql, connect, merged):
    stuck, free = merged(2, key="a"), merged(2, key="b")
    operators = connect(), connect()
    for operator, (first, last) in zip(operators, (stuck, free), strict=True):
        operator.execute("select from _outbox where job_id = %s for update", [first.id])
        last.cancel()
    operators[1].rollback()
    assert sql("select _finish_merges(max_rows => 1) > 0") == [(True,)]
    assert sql("select id from jobs where state = 'pending'") == [(stuck[0].id,)]


def test_a_retried_job_has_nothing_more_to_do_with_those_that_merged_into_it(
    ledger, sql, connect, merged
):
    first, second, retried = merged(3)
    sql("select send(%s, 'go')", first.id)
    operator = connect()
    operator.execute("select from _outbox where job_id = %s for update", [second.id])
    retried.cancel()
    retried.retry()
    operator.rollback()
    wait = json.dumps({"job_id": retried.id, "subject": "go"})
    assert not sql("select * from _next_signal(json_populate_record(null::_wait, %s))", wait)

    ledger.ref("work").using(key="k", on_busy="coalesce").submit(size=1)
    ledger._database.run(decide_conflicts())
    assert retried.snapshot().waiting_on.startswith("merged")
    # With one revision, both are cancelled by one statement.
    sql("update _outbox set revision = 9")
    sql("select * from _repair_jobs('cancel', %s, null, null)", [second.id, retried.id])
    ledger.relay().run(until_idle=True)
    ends = "select state, merged_into from jobs where id = %s"
    assert sql(ends, first.id) == [("cancelled", retried.id)]
