"""Wait and run times. The ledger's clock is moved, so that they are known."""

from datetime import timedelta

import pytest

from jobledger.testing import advance


def count(sql, age, runs, waited, ran, outcome="done"):
    sql(
        """insert into _recent_count
        select _now() - %s, %s, 'default', 't', 'pending', null, 0, %s,
            width_bucket(w, _bucket_bounds()), width_bucket(r, _bucket_bounds()), %s * w, %s * r
        from (select %s::float8 as w, %s::float8 as r) given""",
        *(age, runs, outcome, runs, runs, waited, ran),
    )


def test_a_wait_counts_from_when_the_job_fell_due(ledger, sql):
    @ledger.task
    def slow():
        advance(ledger, 45)

    slow.using(delay=3600).submit()
    advance(ledger, 3600 + 350)
    ledger.relay(lease=600).run(until_idle=True)
    (row,) = sql("table task_stats")
    assert (row.task, row.runs, row.failed_runs, row.outcomes) == ("slow", 1, 0, {"done": 1})
    assert 300 < row.wait_p50 < 400 and 40 < row.run_p50 < 50


@pytest.mark.parametrize("summed", [False, True])
def test_the_task_that_became_slow_stands_out(ledger, sql, maintain, summed):
    admin, now = ledger.admin, timedelta()
    count(sql, timedelta(hours=5), 1000, 0.01, 0.11)
    for runs, ran in (45, 0.11), (45, 0.11), (8, 2.2):
        count(sql, now, runs, 0.01, ran)
        if summed:
            maintain()
    count(sql, now, 2, 10**7, 31, "timed_out")
    (task,) = admin.tasks()
    assert (task.name, task.runs, task.failed_runs) == ("t", 100, 2)
    assert 0.1 < task.run_p50 < 0.125 and 2 < task.run_p95 < 2.5 and 30 < task.run_p99 < 40
    assert task.earlier_run_p95 < 0.125 and task.wait_p95 < 0.0125 and task.wait_p99 == 750_000
    assert sql("select runs, run_p95 from tasks") == [(100, task.run_p95)]
    assert [admin.tasks(minutes)[0].runs for minutes in (200, 400, 10080)] == [100, 1100, 1100]

    for minutes, points, runs in (60, 60, 100), (1440, 60, 1100), (10080, 2, 1100):
        steps = admin.task_stats("t", minutes, points=points)
        assert len(steps) == points
        assert sum(step.runs for step in steps) == runs
    assert [(h.measure, h.runs, round(h.seconds), h.buckets[0]) for h in admin.histograms()] == [
        ("done", 1098, 138, (0.125, 1090)),
        ("timed_out", 2, 62, (40, 2)),
        ("wait", 1100, 20_000_011, (0.0125, 1098)),
    ]


def test_the_oldest_running_job_is_shown(ledger, stranger, claim):
    job = ledger.ref("t").submit()
    claim(stranger("t"), "t")
    (task,) = ledger.admin.tasks()
    assert (task.running, task.oldest_running_at) == (1, ledger.admin.runs(job.id)[0].started_at)
