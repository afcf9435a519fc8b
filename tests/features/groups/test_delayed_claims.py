"""A claim that has waited for a lock goes by the time at which it got the lock."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from jobledger import testing
from tests.waiting import wait_until

with_and_without_a_group = pytest.mark.parametrize("group", ["a", "-"])


@pytest.fixture(params=["_job", "_rate_window"])
def claim_a_minute_late(request, ledger, connect, sql):
    table = request.param
    waiting = "select 1 from pg_locks where relation = %s::regclass and not granted"

    def claim(relay):
        relay.admit()
        with ThreadPoolExecutor(1) as pool, connect() as operator:
            operator.execute(f"lock table {table}")
            claiming = pool.submit(relay.claim, 9)
            wait_until(lambda: sql(waiting, table))
            sql("select _shift_clock(60)")
        return claiming.result()

    return claim


@with_and_without_a_group
def test_its_runs_start_after_the_wait(declare, fill, claimer, claim_a_minute_late, sql, group):
    fill(declare(), group)
    claim_a_minute_late(claimer())
    late = "select started_at - accepted_at > '60 s' from runs join jobs on id = job_id"
    assert sql(late) == [(True,)]


@with_and_without_a_group
def test_it_takes_no_job_that_expired_meanwhile(declare, fill, claimer, claim_a_minute_late, group):
    task = declare()
    fill(task, group, expires=30)
    (kept,) = fill(task, group, expires=300)
    assert [claim.job_id for claim in claim_a_minute_late(claimer())] == [kept.id]


@pytest.mark.parametrize("limit", ["group_rate", "global_rate"])
def test_its_starts_count_for_a_whole_period(
    ledger, declare, fill, claimer, claim_a_minute_late, limit
):
    fill(declare(**{limit: (2, 30)}), "aaaa")
    relay = claimer()
    assert len(claim_a_minute_late(relay)) == 2
    assert relay.groups(9) == ""
    testing.advance(ledger, 31)
    assert relay.groups(9) == "aa"
