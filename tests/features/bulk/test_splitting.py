"""A call that fails is split until the bad job is alone, and only that one pays."""

import asyncio
import json
import os
import signal
import time
from collections import Counter

import psycopg
import pytest
from sqlalchemy import event, text

from jobledger import Fail, JobFailed, Retry, current_run
from jobledger.core.splitting import split
from jobledger.relay.workers import pool
from tests.waiting import wait_until

BAD = 5


@pytest.fixture
def troubled(sql):
    """The rows whose jobs have more to show than one run that is done."""
    query = """
        select (args ->> 'id')::integer, array_agg(outcome order by r.generation)
        from jobs j join runs r on r.job_id = j.id group by 1
        having array_agg(outcome) <> '{done}'"""
    return lambda: dict(sql(query))


@pytest.mark.parametrize("total", [2, 3, 8, 27, 500, 10_000])
def test_three_splits_leave_every_job_alone(total):
    calls = [range(total)]
    for splits in range(3):
        parts = [split(call, splits) for call in calls]
        assert all(len(its) > 1 for call, its in zip(calls, parts, strict=True) if len(call) > 1)
        calls = [part for its in parts for part in its]
    assert list(map(list, calls)) == [[n] for n in range(total)]


@pytest.mark.parametrize("kind", ["def", "async", "isolated"])
def test_only_the_job_that_raises_pays(bulk, fill, drain, troubled, kind):
    task = bulk(lambda ids: [1 // (id - BAD) for id in ids], kind, max_attempts=2, backoff=0)
    jobs = fill(task, range(100))
    drain()
    assert troubled() == {BAD: ["failed", "failed"]}
    assert bulk.written() == [id for id in range(100) if id != BAD]
    assert len(bulk.calls()) < 20
    with pytest.raises(JobFailed, match="ZeroDivisionError"):
        jobs[BAD].result(0)


@pytest.mark.parametrize(("error", "outcome"), [(Fail(), "fatal"), (Retry(3600), "snoozed")])
def test_fail_and_retry_reach_only_their_job(bulk, fill, drain, troubled, error, outcome):
    def then(ids):
        if BAD in ids:
            raise error

    fill(bulk(then), range(10))
    drain()
    assert troubled() == {BAD: [outcome]}


def test_a_commit_that_one_row_breaks(bulk, fill, drain, sql, troubled):
    sql("alter table written add unique (id) deferrable initially deferred")
    sql("insert into written values (%s)", BAD)
    fill(bulk(max_attempts=1), range(10))
    drain()
    assert (troubled(), bulk.written()) == ({BAD: ["failed"]}, list(range(10)))


def test_an_outage_costs_each_job_four_calls_and_one_attempt(
    bulk, fill, ledger, troubled, monkeypatch
):
    monkeypatch.setattr(pool, "HORIZON", 1e-5)  # Whatever waits for the one worker seems stuck.
    fill(bulk(lambda ids: 1 // 0, writes=False, max_attempts=1), range(500))
    ledger.relay(concurrency=1).run(until_idle=True)
    assert troubled() == {id: ["failed"] for id in range(500)}
    assert max(Counter(id for call in bulk.calls() for id in call).values()) == 4


@pytest.mark.parametrize("kind", ["def", "async", "isolated"])
def test_only_the_job_that_times_out_pays(bulk, fill, drain, troubled, delay_timeouts, kind):
    def is_stuck(execution):
        ids = [json.loads(claim.args)["id"] for claim in execution.claims]
        return BAD in ids and ids in bulk.calls()

    delay_timeouts(is_stuck)

    def then(ids):
        if BAD in ids and kind == "def":
            wait_until(lambda: current_run().stopping)
        elif BAD in ids:
            return (asyncio if kind == "async" else time).sleep(60)

    fill(bulk(then, kind, writes=False, timeout=0.3, stop_grace=0, max_attempts=1), [4, BAD])
    drain()
    assert troubled() == {BAD: ["timed_out"]}


def test_only_the_job_that_kills_its_child_pays(bulk, fill, drain, troubled):
    fill(bulk(lambda ids: os._exit(1) if BAD in ids else None, "isolated", writes=False), range(8))
    drain()
    assert troubled() == {BAD: ["died"] * 3}


def test_a_child_that_dies_after_its_commit_is_not_repeated(bulk, fill, drain, troubled):
    def then(ids):
        event.listen(current_run().db, "after_commit", lambda _: os._exit(1))

    fill(bulk(then, "isolated"), range(4))
    drain()
    assert (bulk.calls(), bulk.written(), troubled()) == ([[0, 1, 2, 3]], [0, 1, 2, 3], {})


def test_a_job_that_breaks_its_connection_ends_up_alone(bulk, fill, drain):
    def then(ids):
        if BAD in ids:
            current_run().db.execute(text("select pg_terminate_backend(pg_backend_pid())"))

    jobs = fill(bulk(then, max_attempts=1, linger=0), range(7))
    drain()
    assert [job.snapshot().failures for job in jobs] == [id == BAD for id in range(7)]
    assert bulk.written() == [0, 1, 2, 3, 4, 6]


def test_a_shutdown_hands_a_failed_call_back_unblamed(bulk, fill, ledger, troubled):
    def then(ids):
        relay.stop()
        wait_until(lambda: relay._supervisor._dispatcher.is_leaving)
        raise ValueError

    fill(bulk(then, max_attempts=1), range(3))
    (relay := ledger.relay()).run()
    assert troubled() == {id: ["stopped"] for id in range(3)}


def test_a_job_that_kills_relays_ends_up_alone(bulk, fill, ledger, sql, drain):
    """Each relay is declared dead by the call that has the job, whether in a child or not."""
    end = f"""update {ledger.schema}._incarnation set ended_at = now(), ended_by = 'proven_dead'
        where ended_at is null"""

    def then(ids):
        if BAD in ids:
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute(end)

    url = ledger.url.set(drivername="postgresql").render_as_string(hide_password=False)
    jobs = fill(bulk(then, writes=False, max_attempts=1), [3, 4, BAD, 6])
    with ledger.relay(lease=1):
        with pytest.raises(JobFailed, match="poison job"):
            jobs[2].result(60)
        for job in jobs[:2] + jobs[3:]:
            job.result(60)
            assert job.snapshot().failures == 0
    assert [BAD] in bulk.calls()


def test_a_job_that_kills_its_process_is_found_in_a_child(ledger, fleet, writes):
    names = ["a", "b", "poison", "c"]
    jobs = ledger.submit_many(ledger.ref("poisoned_in_bulk").request(name=name) for name in names)
    exits = [fleet.start("--until-idle", wait=False).wait(60) for _ in range(3)]
    assert exits == [-signal.SIGKILL, -signal.SIGKILL, 1]
    assert [job.snapshot().state for job in jobs] == ["done", "done", "failed", "done"]
    assert writes() == [("a", 0), ("b", 0), ("c", 0)]
