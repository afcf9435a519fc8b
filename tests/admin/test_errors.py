"""The view `errors`: failing and failed jobs by cause, from their first failure."""

import uuid
from datetime import timedelta

import pytest

from jobledger import Fail, Retry, current_run
from jobledger.testing import advance

ALIKE = {
    "ValueError: order # not found": ["order 7 not found", "order -123456 not found"],
    "ValueError: no #": [
        *(f"no {uuid.UUID(int=7**45)}", "no cus_NffrFeUfNV", "no deadbeef", "no 0x7f3a", "no A-17"),
        *("no ann@example.com", "no 2030-01-31T09:00:00.5+00:00", "no 10.0.0.7:5432"),
    ],
    "ValueError: user '#' isn't known": ["user 'ann' isn't known", "user 'o b' isn't known"],
    'ValueError: bad integer: "#"': ['bad integer: "abc"', 'bad integer: ""'],
    "ValueError: bad rows [#]": ["bad rows [1]", "bad rows [1, 22, 3]"],
    "ValueError: GET https://x.test/orders/#": ["GET https://x.test/orders/9\n\nTraceback"],
}
DISTINCT = [
    *("KeyError: 'price'", "KeyError: 'sku'", "S3Error: no", "S4Error: no", "TimeoutError"),
    *('IntegrityError: violates "a_key"', 'IntegrityError: violates "b_key"', "timed out"),
]


def test_ids_and_numbers_do_not_split_a_cause(sql):
    def summary(error):
        return sql("select _summarise_error(%s)", error.partition("\n")[0])[0][0]

    for expected, messages in ALIKE.items():
        assert {summary(f"ValueError: {message}") for message in messages} == {expected}
    assert [summary(error) for error in DISTINCT] == DISTINCT


@pytest.fixture
def charge(ledger):
    mended = set()

    @ledger.task(backoff=600, max_attempts=2)
    async def charge(n: int):
        if n % 3 not in mended:
            raise [KeyError(n), OSError(f"lost {uuid.uuid4()}"), ValueError(f"order {n}")][n % 3]

    charge.mended = mended
    return charge


def causes(ledger):
    return {row.summary: (row.retrying, row.failed) for row in ledger.admin.errors()}


@pytest.mark.parametrize("summed", [False, True])
def test_a_cause_follows_its_jobs(ledger, sql, charge, drain, maintain, summed):
    def work():
        drain()
        if summed:
            maintain()

    admin = ledger.admin
    jobs = ledger.submit_many([charge.request(n) for n in range(30)])
    work()
    assert causes(ledger) == dict.fromkeys(
        ["KeyError: #", "OSError: lost #", "ValueError: order #"], (10, 0)
    )
    assert jobs[2].snapshot().error.startswith("ValueError: order 2")
    (queue,), (task,) = admin.queues(), admin.tasks()
    assert (queue.backoff, queue.scheduled, task.retrying, task.failed_runs) == (30, 0, 30, 30)
    keys, lost, orders = sorted(admin.errors(), key=lambda row: row.summary)
    assert admin.job(keys.sample_job_id).job.fingerprint == keys.fingerprint
    assert admin.job_ids(fingerprint=lost.fingerprint) == [job.id for job in jobs[1::3]]

    charge.mended.add(0)
    assert admin.preview("retry", fingerprint=keys.fingerprint).jobs == 10
    assert admin.retry(fingerprint=keys.fingerprint) == {"retried": 10}
    assert admin.cancel(fingerprint=lost.fingerprint) == {"cancelled": 10}
    advance(ledger, timedelta(hours=2))
    work()
    (left,) = admin.errors()
    assert (left.fingerprint, left.retrying, left.failed) == (orders.fingerprint, 0, 10)
    assert left.first_at == orders.first_at < left.last_at - timedelta(hours=1)
    assert [job.snapshot().error for job in jobs[:2]] == [None, None]
    assert admin.error_counts() == {"causes": 1, "retrying": 0, "failed": 10}

    assert admin.prune(0, states=["failed"]) == 10
    maintain()
    assert admin.errors() == sql("table _cause") == sql("table _job_error") == []


def test_a_job_has_the_cause_of_its_latest_run(ledger, drain):
    @ledger.task(backoff=600)
    async def changing():
        raise [KeyError("a"), OSError("b"), Retry(600), Fail("c")][current_run().generation - 1]

    changing.submit()
    seen = []
    for _ in range(4):
        drain()
        seen.append(causes(ledger))
        advance(ledger, timedelta(days=1))
    assert seen == [{"KeyError: 'a'": (1, 0)}, {"OSError: b": (1, 0)}, {}, {"Fail: c": (0, 1)}]


def test_filters_for_a_retry_mean_failing_jobs_and_when_they_failed(ledger, charge, broken, drain):
    admin = ledger.admin
    old = broken.submit()
    drain()
    late = [task.using(delay=7200) for task in (broken, charge)]
    jobs = [late[0].submit().id, late[1].submit(1).id]
    advance(ledger, timedelta(hours=3))
    drain()
    hour_ago = admin.now() - timedelta(hours=1)
    assert admin.job_ids(since=hour_ago) == jobs
    assert admin.job_ids(until=hour_ago) == [old.id]
    assert admin.job_ids(accepted_since=hour_ago) == []
    assert admin.retry(task="charge", dry_run=True) == {"matched": 1}
    assert admin.retry(since=hour_ago) == {"retried": 2}


def test_sql_retries_one_cause_in_one_step(ledger, sql, charge, drain):
    ledger.submit_many([charge.request(n) for n in range(9)])
    drain()
    cause = sql("select fingerprint from errors where summary ^@ 'OSError'")[0].fingerprint
    one_step = (
        "select * from retry_jobs(array(select id from jobs where fingerprint = %s), 'fixed')"
    )
    assert sql(one_step, cause) == [("retried", 3)]
    assert sql("select action, jobs, why from audit") == [("retry", 3, "fixed")]
    assert len(sql("table errors")) == 2
