"""`sleep`, `receive`, `send` and `find`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from pydantic import BaseModel

from jobledger import (
    EventConflict,
    JobFailed,
    JobNotFound,
    QueueFull,
    WaitTimeout,
    current_run,
    testing,
)
from tests.waiting import wait_until

DAY = 86400


class Approval(BaseModel):
    by: str


@pytest.fixture
def approve(ledger):
    @ledger.task
    def approve(timeout: float | None = None) -> str:
        return current_run().receive("approval", timeout=timeout, returns=Approval).by

    return approve


def test_a_sleep_counts_from_its_first_call_and_uses_no_attempt(ledger, run_all, sql):
    @ledger.task(max_attempts=1, global_concurrency=1)
    def nap() -> int:
        current_run().sleep("nap", timedelta(days=3))
        return current_run().attempt

    jobs = [nap.submit(), nap.submit()]
    assert run_all() == [("nap", "suspended")] * 2
    assert jobs[0].snapshot().waiting_on.startswith("sleeping until 20")
    assert sql("select scheduled, waiting from queues") == [(2, 0)]
    assert jobs[0].retry() == "already_pending"
    testing.advance(ledger, 3 * DAY - 60)
    assert run_all() == []
    testing.advance(ledger, 60)
    assert run_all() == [("nap", "done")] * 2
    assert jobs[0].result(0) == 1
    assert sql("select name, kind from steps where job_id = %s", jobs[0].id) == [("nap", "sleep")]


def test_a_sleep_until_a_time_or_for_what_is_left(ledger, run_all):
    left = [3600]

    @ledger.task
    async def nap() -> None:
        run = current_run()
        await run.asleep("past", datetime.now(UTC) - timedelta(seconds=1))
        await run.asleep("left", left[0])
        await run.asleep("future", datetime.now(UTC) + timedelta(hours=1))

    nap.submit()
    assert run_all() == [("nap", "suspended")]
    left[0] = -5
    for outcome in ("suspended", "done"):
        testing.advance(ledger, 3601)
        assert run_all() == [("nap", outcome)]


def test_values_are_kept_and_each_is_read_once_in_order(ledger, run_all, sql):
    @ledger.task
    def collect() -> list:
        return [current_run().receive(f"item {n}", "item") for n in range(4)]

    job = collect.submit()
    assert [job.send("item", value) for value in (2**70, None)] == ["sent", "sent"]
    job.send("other", "ignored")
    assert run_all() == [("collect", "suspended")]
    assert job.snapshot().waiting_on == "signal item"
    job.send("other", "ignored")
    assert run_all() == []
    job.send("item", {"b": 1, "a": 2})
    assert sql("select send(%s, 'item', jsonb_build_array(4))", job.id) == [("sent",)]
    assert run_all() == [("collect", "done")]
    assert job.result(0) == [2**70, None, {"b": 1, "a": 2}, [4]]
    assert job.send("item", 5) == "already_settled"
    assert sql("select count(*) from signals where read_by is null") == [(2,)]


def test_a_value_sent_before_the_deadline_wins_and_a_later_one_does_not(ledger, approve, run_all):
    early, late = approve.submit(DAY), approve.submit(DAY)
    run_all()
    assert early.snapshot().waiting_on.startswith("signal approval until 20")
    early.send("approval", Approval(by="ops"))
    testing.advance(ledger, 2 * DAY)
    late.send("approval", Approval(by="ops"))
    assert run_all() == [("approve", "done"), ("approve", "fatal")]
    assert early.result(0) == "ops"
    with pytest.raises(JobFailed, match="WaitTimeout: the signal 'approval' did not come in time"):
        late.result(0)

    late.retry()
    run_all()
    assert late.result(0) == "ops"


def test_a_retry_reopens_an_uncaught_timeout_with_a_new_deadline(ledger, approve, run_all):
    job = approve.submit(DAY)
    for _ in range(2):
        assert run_all() == [("approve", "suspended")]
        testing.advance(ledger, DAY)
        assert run_all() == [("approve", "fatal")]
        assert job.retry() == "retried"


def test_a_timeout_that_was_caught_stands_whatever_comes_later(ledger, run_all):
    broken = [True]

    @ledger.task(max_attempts=1)
    def careful() -> str:
        try:
            return current_run().receive("approval", timeout=0)
        except WaitTimeout:
            if broken:
                raise ValueError("refund failed") from None
            return "refunded"

    job = careful.submit()
    assert run_all() == [("careful", "failed")]
    broken.clear()
    job.retry()
    job.send("approval", "late")
    run_all()
    assert job.result(0) == "refunded"


def test_a_value_of_the_wrong_type_fails_the_job_and_a_retry_takes_the_next(approve, run_all):
    job = approve.submit()
    job.send("approval", {"who": "secret"})
    job.send("approval", {"by": "ops"})
    assert run_all() == [("approve", "fatal")]
    assert "by: Field required" in job.snapshot().error and "secret" not in job.snapshot().error
    job.retry()
    run_all()
    assert job.result(0) == "ops"


def test_an_event_id_is_scoped_to_its_job_and_outlasts_its_end(approve, run_all, sql):
    first, second = approve.submit(), approve.submit()
    for job in (first, first, second):
        assert job.send("approval", {"by": "a", "x": 1}, event_id="hook:9") == "sent"
    run_all()
    assert first.send("approval", {"x": 1, "by": "a"}, event_id="hook:9") == "sent"
    assert sql("select job_id from signals order by id") == [(first.id,), (second.id,)]
    with pytest.raises(EventConflict, match="hook:9"):
        first.send("approval", {"by": "b"}, event_id="hook:9")
    with pytest.raises(psycopg.errors.UniqueViolation, match="hook:9"):
        sql("select send(%s, 'other', event_id => 'hook:9')", first.id)


def test_racing_senders_of_one_event_id_store_one_value(approve, connect, sql):
    job, first = approve.submit(), connect()
    job.send("approval", 1, event_id="e", tx=first)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(job.send, "approval", 1, event_id="e")
        wait_until(lambda: sql("select 1 from pg_locks where not granted"))
        first.commit()
        assert second.result() == "sent"
    assert sql("select count(*) from signals") == [(1,)]


def test_a_send_commits_with_its_caller_and_holds_up_no_relay(ledger, approve, connect, run_all):
    job, db = approve.submit(), connect()
    job.send("approval", {"by": "never"}, tx=db)
    assert run_all() == [("approve", "suspended")]
    db.rollback()
    with pytest.raises(JobNotFound):
        ledger.job(job.id + 100).send("approval", tx=db)
    job.send("approval", {"by": "ops"}, tx=db)
    assert run_all() == []
    db.commit()
    run_all()
    assert job.result(0) == "ops"


def test_a_send_from_a_handler_commits_with_its_run(ledger, approve, run_all, sql):
    @ledger.task(max_attempts=1)
    async def forward(fails: bool) -> None:
        await (await approve.afind(event_id="order:1")).asend("approval", {"by": str(fails)})
        assert not fails

    job = approve.using(event_id="order:1").submit()
    forward.submit(True), forward.submit(False)
    run_all()
    assert job.result(0) == "False"
    assert sql("select count(*) from signals") == [(1,)]


def test_unread_values_are_bounded(approve, sql):
    job = approve.submit()
    fill = "insert into _signal (job_id, sent_at, name, value) select %s, now(), 'x', '1' from "
    sql(fill + "generate_series(1, 9999)", job.id)
    assert job.send("x") == "sent"
    with pytest.raises(QueueFull, match="10,000 unread signals"):
        job.send("x")


def test_a_job_reads_what_was_sent_to_those_that_merged_into_it(ledger, run_all):
    @ledger.task
    def collect() -> list:
        return [current_run().receive(f"item {n}", "item") for n in range(3)]

    merging = collect.using(key="k", on_busy="coalesce")
    first = merging.submit()
    first.send("item", "before")
    target = merging.submit()
    target.send("item", "own")
    assert run_all() == [("collect", "suspended")]
    first.send("item", "after")
    run_all()
    assert first.result(0) == ["before", "own", "after"]


def test_a_waiting_job_keeps_its_key_and_counts_as_started(ledger, approve, run_all):
    waiting = approve.using(key="k", wake="w", expires=60, on_busy="coalesce").submit(DAY)
    run_all()
    behind = approve.using(key="k", wake="w", on_busy="coalesce").submit()
    behind.send("approval", {"by": "b"})
    testing.advance(ledger, 3600)
    assert run_all() == []
    assert behind.snapshot().waiting_on == f"behind job {waiting.id}"
    waiting.send("approval", {"by": "a"})
    run_all()
    assert (waiting.result(0), behind.result(0)) == ("a", "b")


def test_find_gives_the_tasks_own_job(ledger, approve, double, connect):
    job, db = approve.using(event_id="order:42").submit(), connect()
    assert approve.find(event_id="order:42") == job
    assert asyncio.run(ledger.ref("approve").afind(event_id="order:42")) == job
    own = double.using(event_id="order:42", tx=db).submit(1)
    assert double.using(tx=db).find(event_id="order:42") == own
    with pytest.raises(JobNotFound, match="no job of double has the event ID 'order:42'"):
        double.find(event_id="order:42")
