from datetime import timedelta

import pytest

from jobledger import Retry, current_run, testing
from jobledger.admin import JobFilters, retention


def waiting_on(job):
    return job.snapshot().waiting_on


def test_waiting_on_names_each_reason(ledger, sql, stranger, claim):
    task = ledger.ref("t")
    first, second = task.using(key="k").submit(), task.using(key="k").submit()
    assert waiting_on(first).startswith("unserved")
    assert waiting_on(second) == f"behind job {first.id}"
    assert waiting_on(task.using(delay=600).submit()).startswith("not due until 2")

    relay = stranger("t", queues=["default"], global_concurrency=1)
    assert waiting_on(first).startswith("ready")
    assert waiting_on(task.using(queue="other").submit()).startswith("unserved")
    ledger.queue("default").pause()
    assert waiting_on(first).startswith("paused")
    ledger.queue("default").resume()

    assert claim(relay, "t", concurrency=1) == first.id
    assert waiting_on(first) == "running"
    assert waiting_on(task.submit()) == "limit: global_concurrency"
    assert sql("select key, phase, job_id, waiting from owners") == [("k", "running", first.id, 1)]
    first.cancel()
    assert waiting_on(first) == "stopping: cancel"
    assert sql("select phase from owners") == [("stopping",)]
    second.cancel()
    assert waiting_on(second) is None


def test_waiting_on_a_rate(ledger, stranger, claim):
    relay = stranger("t", global_rate=1, rate_period=600)
    ledger.ref("t").submit()
    claim(relay, "t", rate=1)
    assert waiting_on(ledger.ref("t").submit()) == "limit: global_rate"


def test_what_a_relay_leaves_waiting(ledger, sql, broken, echo, drain):
    @ledger.task
    async def later():
        raise Retry(after=600)

    holder = broken.using(key="k").submit()
    merged, leader = (echo.using(key="k", on_busy="coalesce").submit() for _ in range(2))
    snoozed, message = later.submit(), ledger.publish("a.b", 1)
    drain()
    assert waiting_on(leader) == f"behind job {holder.id}, which holds the key"
    assert waiting_on(merged) == f"merged into job {leader.id}"
    assert waiting_on(snoozed).startswith("backoff until 2")
    assert waiting_on(message) == "unrouted"
    assert sql("select name, pending, backoff, waiting, held, failed from queues order by 1") == [
        ("default", 3, 1, 2, 0, 1),
        ("messages", 1, 0, 0, 1, 0),
    ]


def test_a_relay_does_not_serve_an_external_task(ledger, stranger):
    job = ledger.ref("t").submit()
    stranger("t", external=True)
    assert waiting_on(job).startswith("unserved")
    stranger("t", kind="agent", external=True)
    assert waiting_on(job).startswith("ready")


def test_runs_and_the_latest_session(ledger, sql, drain):
    @ledger.task(backoff=0)
    async def flaky():
        if current_run().attempt < 3:
            raise ValueError("not yet")

    flaky.submit()
    drain()
    assert sql("select generation, outcome, error ~ 'not yet' from runs order by 1") == [
        (1, "failed", True),
        (2, "failed", True),
        (3, "done", None),
    ]
    assert sql("select generation, agent, lifecycle from sessions") == [(3, "gone", "exited")]


def test_summing_changes_no_count(ledger, sql, maintain, echo, broken):
    maintain()
    ((old_minute,),) = sql("select minute from history")
    testing.advance(ledger, timedelta(days=8))
    ledger.submit_many([echo.request() for _ in range(5)] + [broken.request()])
    # Not by a relay, which would sum the counts itself.
    testing.drain(ledger, raise_errors=False)
    ledger.ref("other").submit().cancel()
    echo.using(delay=600).submit()
    before = ledger.admin.totals()
    assert [(row.state, row.jobs) for row in before] == [
        ("failed", 1),
        ("done", 5),
        ("cancelled", 1),
    ]
    assert sql("table _recent_count")
    maintain()
    assert sql("table _recent_count") == []
    assert sql("select * from history where minute = %s", old_minute) == []
    assert ledger.admin.totals() == before
    minutes = ledger.admin.history(5)
    assert len(minutes) == 5
    assert [sum(getattr(row, state) for row in minutes) for state in retention.SETTLED] == [5, 1, 1]
    assert [row.pending for row in minutes if row.pending is not None] == [1]


def test_each_public_view_has_a_comment(sql):
    for view in "jobs runs sessions steps owners outbox incarnations queues faults audit".split():  # noqa: SIM905
        assert sql("select obj_description(%s::regclass) as said", view)[0].said


@pytest.mark.parametrize("scan", [3, 10_000])
def test_paging_finds_what_the_view_holds(ledger, sql, tune, scan):
    sql("""select submit('t' || n % 3, key => case when n % 4 > 0 then 'k' || n % 2 end,
        event_id => case when n < 4 then 'e' end, queue => case when n % 5 = 0 then 'q' end)
        from generate_series(1, 60) n""")
    ledger.admin.cancel(range(31, 61, 2))
    ledger.admin.cancel(range(1, 21, 3))
    tune(search_rows=scan)
    for filters, where in [
        (JobFilters(), "true"),
        (JobFilters(state="pending", task="t1"), "state = 'pending' and task = 't1'"),
        (JobFilters(state="cancelled"), "state = 'cancelled'"),
        (JobFilters(state="done"), "false"),
        (JobFilters(key="k1", state="cancelled"), "key = 'k1' and state = 'cancelled'"),
        (JobFilters(key="k0", queue="q"), "key = 'k0' and queue = 'q'"),
        (JobFilters(event_id="e", key="k1"), "event_id = 'e' and key = 'k1'"),
        (JobFilters(waiting_on="behind"), "waiting_on ~ '^behind'"),
        (JobFilters(id=[1, 2, 10**9]), "id in (1, 2)"),
        (JobFilters(id=1, event_id="other"), "false"),
        (JobFilters(queue="default"), "queue = 'default'"),
    ]:
        expected = [row.id for row in sql(f"select id from jobs where {where} order by id")]
        found, after, _ = ledger.admin.job_page(limit=2, **filters)
        while after:
            page, after, _ = ledger.admin.job_page(after, limit=2, **filters)
            found += page
        assert sorted(job.id for job in found) == expected, filters
        assert ledger.admin.job_ids(**filters) == expected
        assert ledger.admin.jobs(7, **filters) == found[:7]


def test_what_is_paused_makes_no_queue_look_late(ledger):
    def is_late():
        return {row.name: row for row in ledger.admin.queues()}["default"].oldest_ready_at

    @ledger.task(name="grouped")
    def grouped(): ...

    ledger.relay().run(until_idle=True)
    ledger.ref("paused").submit()
    for group in ("in every task", "in one task"):
        ledger.ref("grouped").using(group=group).submit()
    for pause in (
        lambda: ledger.admin.pause("task:paused"),
        lambda: ledger.admin.pause_group("in every task"),
        lambda: ledger.admin.pause_group("in one task", task="grouped"),
    ):
        assert is_late()
        pause()
    assert not is_late()
    ledger.ref("other").using(group="in one task").submit()
    assert is_late()


def test_totals_stop_growing_with_new_topics(ledger, sql, run):
    admin = ledger.admin

    def publish(first, last):
        sql("select publish('order.' || n, '1') from generate_series(%s::int, %s) n", first, last)
        admin.cancel(queue="messages")

    def totals():
        return {row.task: row.kept for row in admin.totals()}

    publish(1000, 1209)
    run(retention.sum_counts())
    publish(1199, 1219)
    before = totals()
    assert (len(before), before["topic:order.1199"], before["topic:(other)"]) == (201, 2, 30)
    run(retention.sum_counts())
    assert totals() == before
    admin.check_names(task="topic:order.1205")
    assert admin.count(task="topic:order.1205", state="cancelled") == 2
    assert admin.prune(0, states=["cancelled"]) == 231
    run(retention.sum_counts())
    assert set(totals().values()) == {0} and sql("table _range_count") == []
