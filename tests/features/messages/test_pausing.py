"""Paused and slowed subscriptions."""

import pytest

from jobledger import Fail
from jobledger.delivery import Webhook
from jobledger.features.messages.subscriptions import DELIVERIES
from jobledger.testing import advance
from tests.delivery.servers import HttpReceiver
from tests.waiting import wait_until

SECRET = "whsec_" + "QUJD" * 8
COUNT = 400


@pytest.fixture
def waiting(sql):
    query = "select distinct waiting_on from jobs where task = %s and state = 'pending'"
    return lambda task: {row.waiting_on for row in sql(query, task)}


def test_a_queue_s_pause_stops_tasks_and_no_destination(ledger, subscribe, drain, waiting):
    @ledger.task(queue="other")
    def broken():
        raise Fail("no")

    @ledger.task
    def note(job_id: int): ...

    pager = subscribe("pager", "job.failed")
    ledger.subscribe("notes", "job.failed", note, task=broken)
    ledger.queue("default").pause()
    job = broken.submit()
    drain()
    assert [payload["job_id"] for payload in pager.payloads] == [job.id]
    assert waiting("deliver:notes") == {"paused queue"}


def test_a_subscription_is_paused_by_its_name(ledger, subscribe, drain, cli, waiting):
    taken = []

    @ledger.task
    def note(n: int):
        taken.append(n)

    paused, other = subscribe("paused", "t"), subscribe("other", "t")
    ledger.subscribe("notes", "t", note)
    drain()
    assert "deliver:paused" in cli("pause", "deliver:pasued", code=2)
    for name in ("deliver:paused", "deliver:notes"):
        cli("pause", name)
    ledger.queue("note").pause()
    note.submit(0)
    for n in (1, 2, 3):
        ledger.publish("t", n, key="k")
    drain()
    assert (paused.payloads, other.payloads, taken) == ([], [1, 2, 3], [0])
    assert "paused deliver:paused" in waiting("deliver:paused")
    assert "deliver:paused (paused)" in cli("status")
    assert "paused_subscription" not in ledger.admin.fault_counts()
    for name in ("deliver:paused", "deliver:notes"):
        cli("resume", name)
    drain()
    assert (paused.payloads, taken) == ([1, 2, 3], [0, 1, 2, 3])
    assert "deliver:" not in cli("status")


@pytest.mark.parametrize("status", [429, 410])
def test_a_webhook_holds_its_whole_subscription(ledger, sql, subscribe, waiting, status):
    def is_quiet():
        return not any(each.startswith(("running", "ready")) for each in waiting("deliver:hook"))

    def count_done():
        return len(sql("select id from jobs where task = 'deliver:hook' and state = 'done'"))

    with HttpReceiver() as receiver:
        receiver.answer_with(status, {"Retry-After": "3600"} if status == 429 else {})
        ledger.subscribe("hook", "t", Webhook(receiver.url, secret=SECRET, backoff=0))
        other = subscribe("other", "t")
        sql("select count(publish('t', n::text)) from generate_series(1, %s) n", COUNT)
        with ledger.relay(), ledger.relay():
            wait_until(lambda: len(other.messages) == COUNT and receiver.requests and is_quiet())
            ledger.publish("t", "later")
            wait_until(lambda: len(other.messages) > COUNT and is_quiet())
            assert len(receiver.requests) <= 2 * DELIVERIES
            failures = sql("select sum(failures) from jobs")[0].sum
            assert failures == len(receiver.requests)
            (fault,) = ledger.admin.faults()
            (row,) = [row for row in ledger.admin.subscriptions() if row.name == "hook"]
            assert (fault.kind, row.paused, bool(row.slowed_until)) == (
                ("slowed_subscription", False, True)
                if status == 429
                else ("paused_subscription", True, False)
            )
            errors = sql("select error from runs where job_id = %s", fault.job_id)
            assert f"answered {status}" in errors[0].error

            receiver.answer_with(204)
            advance(ledger, 3601) if status == 429 else sql(fault.remedy)
            wait_until(lambda: count_done() == COUNT + 1)
            assert ledger.admin.faults() == []
