"""Each fault appears, and its remedy works as pasted into a connection with no search path."""

from datetime import timedelta

import psycopg
import pytest

from jobledger import Fail, Ledger
from jobledger.testing import advance
from tests.waiting import wait_until


@pytest.fixture
def mend(sql, postgres_url):
    def mend(kind):
        (fault,) = sql("select * from faults where kind = %s", kind)
        assert fault.since and fault.detail
        assert fault.remedy.isascii() and fault.remedy.isprintable()
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            connection.execute(fault.remedy)
        return fault

    return mend


def kinds(sql):
    return [row.kind for row in sql("select kind from faults order by 1")]


@pytest.mark.parametrize("key", ["it's \\ 100% :x $$'); --", "a\n\x1b[2J  é\u202e"])
def test_held_key(sql, mend, broken, echo, drain, key):
    holder, behind = broken.using(key=key).submit(), echo.using(key=key).submit("went on")
    drain()
    fault = mend("held_key")
    assert (fault.job_id, fault.key) == (holder.id, key)
    drain()
    assert behind.result(0) == "went on"
    assert kinds(sql) == []
    assert sql("select action, subject from audit") == [("release_key", key)]


def test_silent_relay_then_held_job(ledger, sql, mend, echo, drain, stranger, claim):
    job = echo.using(key="k").submit("again")
    relay = stranger("echo", hold_on_crash=True)
    claim(relay, "echo")
    assert kinds(sql) == []
    advance(ledger, timedelta(hours=1))
    assert sql("select status, runs from incarnations") == [("expired", 1)]
    mend("unrecovered_runs")
    drain()
    assert kinds(sql) == ["held_job"]
    assert job.snapshot().waiting_on.startswith("held")
    assert sql("select held_at from owners")[0].held_at
    mend("held_job")
    drain()
    assert job.result(0) == "again"
    assert kinds(sql) == []


@pytest.mark.parametrize("key", ["k", None])
def test_exhausted_delivery(ledger, sql, mend, drain, key):
    tries = []

    @ledger.task
    async def receive(n: int):
        tries.append(n)
        if len(tries) == 1:
            raise Fail("down")

    ledger.subscribe("billing", "a.*", receive)
    ledger.publish("a.b", {"n": 1}, key=key)
    drain()
    assert kinds(sql) == ["exhausted_delivery"]
    mend("exhausted_delivery")
    drain()
    assert (tries, kinds(sql)) == ([1, 1], [])


def test_exhausted_delivery_outlasts_age_and_other_failures(
    ledger, sql, maintain, mend, broken, drain
):
    ledger.subscribe("billing", "a", broken)
    ledger.publish("a", {"value": "down"})
    drain()
    maintain()
    advance(ledger, timedelta(days=365))
    ledger.submit_many([broken.request()] * 1001)
    drain()
    for _ in range(2):
        assert kinds(sql) == ["exhausted_delivery"]
        fault = mend("exhausted_delivery")
        assert "exhausted_delivery" not in kinds(sql)
        drain()
        maintain()
    sql("select retry(%s), cancel(%s)", fault.job_id, fault.job_id)
    assert kinds(sql) == sql("table _dead_letter") == []


def test_external_task_needs_an_agent(ledger, sql, stranger):
    stranger("t", kind="server", external=True)
    ledger.ref("t").submit()
    assert kinds(sql) == ["unserved_task"]
    stranger("t", kind="agent", external=True)
    assert kinds(sql) == []


def test_run_that_will_not_stop(ledger, sql, mend, echo, drain, stranger, claim):
    job = echo.submit()
    claim(stranger("echo", stop_grace=300), "echo")
    assert job.cancel() == "stopping"
    advance(ledger, 150)
    assert kinds(sql) == []
    advance(ledger, 151)
    mend("will_not_stop")
    drain()
    assert (job.snapshot().state, kinds(sql)) == ("cancelled", [])


@pytest.mark.parametrize("key", ["k", None])
def test_unserved_task(ledger, sql, mend, stranger, key):
    stranger("served")
    served = ledger.ref("served").submit()
    job = ledger.ref("no one's\n%s").using(key=key).submit()
    fault = mend("unserved_task")
    assert fault.job_id == job.id and "jobledger relay" in fault.remedy
    assert job.snapshot().state == served.snapshot().state == "pending"
    stranger("no one's\n%s")
    assert kinds(sql) == []


def test_unserved_subscription_and_unrouted_message(ledger, postgres_url, sql, mend, echo, drain):
    earlier = Ledger(postgres_url, ledger.schema)
    earlier.subscribe("gone", "a", earlier.task(name="gone")(lambda: None))
    earlier.relay().run(until_idle=True)
    earlier.close()
    ledger.publish("a", 1)
    ledger.publish("b", 1)
    drain()
    assert kinds(sql) == ["unrouted_message", "unserved_subscription"]
    mend("unrouted_message")
    mend("unserved_subscription")
    assert (len(kinds(sql)), sql("table audit")) == (2, [])


@pytest.mark.parametrize(
    ("kind", "session"),
    [
        ("idle_fault", {"recovery": "idle_fault"}),
        ("exhausted_completion", {"delivery": "exhausted"}),
    ],
)
def test_faulty_agent(ledger, sql, mend, echo, drain, stranger, claim, kind, session):
    job = ledger.ref("t").submit()
    claim(stranger("t", kind="agent", external=True), "t", agent="idle", **session)
    assert mend(kind).job_id == job.id
    drain()
    assert sql("select outcome from runs") == [("crashed",)]
    assert kind not in kinds(sql)


@pytest.mark.parametrize(("end", "expected"), [("rollback", [3, 1, 2]), ("commit", [3, 2])])
def test_unrouted_message_that_was_locked(ledger, sql, connect, drain, end, expected):
    received = []

    @ledger.task
    async def receive(n: int):
        received.append(n)

    locked = ledger.publish("a", {"n": 1}, key="k")
    drain()
    operator = connect()
    operator.execute("select cancel(%s)", [locked.id])
    ledger.subscribe("s", "a", receive)
    ledger.publish("a", {"n": 2}, key="k")
    ledger.publish("a", {"n": 3}, key="other")
    with ledger.relay():
        wait_until(lambda: received)
        getattr(operator, end)()
        wait_until(lambda: not sql("table outbox") and len(received) == len(expected))
    assert received == expected
