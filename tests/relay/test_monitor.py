"""The reconciler: the database's runs and a relay's can differ, as after a failover."""

import asyncio
import threading

import pytest

from jobledger import current_run
from jobledger.engine.claim.claims import claim_jobs
from tests.waiting import wait_until


@pytest.fixture(autouse=True)
def reconciles_often(tune):
    tune(reconcile_every=0.02)


@pytest.fixture
def stray(ledger, connect):
    """Submits a job and claims it in a relay's name, in one commit that the relay never sees."""

    def stray(relay, task):
        with connect() as tx:
            job = task.using(tx=tx).submit("stray")
            lane = {"lane": 0, "task": task.name, "queue": "default", "needs": 0, "quota": 1}
            cursor = {"rank": 0, "job_id": job.id, "last_rank": 0}
            # A relay's own sequences start at 1.
            claim = claim_jobs(relay.incarnation, 0, [lane | cursor], 1)
            assert len(ledger._database.run(claim, tx)) == 1
        return job

    return stray


def test_a_run_that_only_the_database_has_runs_again(ledger, work, stray, sql, leftovers):
    with ledger.relay() as relay:
        incarnation, job = relay.incarnation, stray(relay, work.task)
        assert job.result(20) == "stray"
        assert relay.incarnation == incarnation
    assert sql("select outcome, error from runs order by generation") == [
        ("interrupted", "its relay no longer had it, as after a failover"),
        ("done", None),
    ]
    assert (work.started, job.snapshot().failures) == (["stray"], 0)
    assert not leftovers()


@pytest.mark.parametrize("worker", ["thread", "coroutine", "process"])
def test_a_run_that_only_the_relay_has_is_asked_to_stop(ledger, sql, tmp_path, worker):
    def blocking():
        (tmp_path / "started").touch()
        wait_until(lambda: current_run().stopping, 60)
        (tmp_path / "stopped").touch()

    async def awaiting():
        (tmp_path / "started").touch()
        try:
            await asyncio.Event().wait()
        finally:
            (tmp_path / "stopped").touch()

    declare = ledger.task(isolation="process" if worker == "process" else None)
    job = declare(awaiting if worker == "coroutine" else blocking).submit()
    with ledger.relay(grace=0):
        wait_until((tmp_path / "started").exists)
        sql("delete from _live_run where job_id = %s", job.id)
        wait_until((tmp_path / "stopped").exists)
    assert sql("select * from runs") == []


@pytest.mark.usefixtures("keep_claimed_jobs")
def test_healthy_runs_are_left_alone(ledger, work, stray, sql):
    started, may_end = threading.Event(), threading.Event()

    @ledger.task
    def lasting() -> bool:
        started.set()
        may_end.wait(60)
        return current_run().stopping

    revisions = "select revision from jobs where state = 'pending' order by id"
    with ledger.relay() as relay:
        thread, coroutine = lasting.submit(), work.running("a?")
        assert started.wait(20)
        before = sql(revisions)
        short = ledger.submit_many(work.task.request("short") for _ in range(2000))
        wait_until(lambda: sql("select count(*) from jobs where state = 'done'") == [(len(short),)])
        # It takes the reconciler as many turns to end this one as it would to end the others.
        canary = stray(relay, work.task)
        canary.result(20)
        after = sql(revisions)
        may_end.set(), work.finish("a?")
        assert (thread.result(20), coroutine.result(20)) == (False, "a?")
    assert after == before
    assert sql("select job_id from runs where outcome <> 'done'") == [(canary.id,)]
