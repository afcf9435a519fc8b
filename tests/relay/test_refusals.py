"""An item that the database keeps refusing is named, and delays only its own key."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from jobledger import JobCancelled, Ledger, LedgerError
from jobledger.delivery import Destination
from tests.waiting import wait_until

ALLOW = """create or replace function refuse() returns trigger language plpgsql as $$
    begin return new; end $$"""


@pytest.fixture(autouse=True)
def quick_reports(tune):
    tune(lasting_failure_after=0.1, lock_timeout=0.2)


@pytest.fixture
def refuse(sql):
    sql("""create function refuse() returns trigger language plpgsql as $$
        begin raise 'not this one'; end $$""")
    return lambda event, condition: sql(
        f"create trigger refusing before {event} for each row when ({condition}) "
        "execute function refuse()"
    )


@pytest.fixture
def mend(sql):
    """Waits for the fault that names the item, and then takes the trigger away."""

    def mend(service, name):
        said = f"The {service}%has set aside {name}: the database refused: not this one%"
        wait_until(lambda: sql("select 1 from faults where detail like %s", said))
        sql(ALLOW)

    return mend


def test_a_timer(ledger, work, refuse, mend):
    line = ledger.submit_many(work.task.using(key="k", delay=0.01).request(n) for n in "abc")
    others = [work("other", key=key, delay=0.01) for key in (None, "j")]
    refuse("update on _outbox", f"old.job_id = {line[1].id}")
    with ledger.relay() as relay:
        assert all(job.result(20) for job in [line[0], *others])
        line.append(work("d"))
        assert work("other", key=None, delay=0.01).result(20)
        assert [name for name in work.started if name != "other"] == ["a"]
        mend("admission", f"job {line[1].id}")
        line[-1].result(20)
        wait_until(lambda: relay.healthy)
    assert [name for name in work.started if name != "other"] == list("abcd")


def test_a_key(ledger, work, refuse, mend):
    line, other = [work(name) for name in "ab"], work("other", key="j")
    refuse("insert on _key_owner", "new.key = 'k'")
    with ledger.relay():
        assert other.result(20) and work("later", key="i").result(20)
        mend("admission", "key 'k'")
        line[-1].result(20)
    assert work.started == ["other", "later", "a", "b"]


def test_a_conflict(ledger, work, refuse, mend):
    old = [work("old", key=key) for key in "kj"]
    new = [work("new", key=key, on_busy="replace") for key in "kj"]
    refuse("insert on _outcome", f"new.job_id = {old[0].id}")
    with ledger.relay():
        assert new[1].result(20) and work("later", key="i", on_busy="replace").result(20)
        mend("conflicts", "key 'k'")
        assert new[0].result(20)
    assert work.started == ["new", "later", "new"]


def test_an_expired_job(ledger, work, refuse, mend, sql):
    refused, other = (work("late", key=None, expires=1) for _ in range(2))
    sql("select _shift_clock(10)")
    refuse("insert on _outcome", f"new.job_id = {refused.id}")
    with ledger.relay():
        with pytest.raises(JobCancelled):
            other.result(20)
        mend("expiry", f"job {refused.id}")
        with pytest.raises(JobCancelled):
            refused.result(20)


def test_a_message(ledger, refuse, mend):
    got = []

    class Inbox(Destination):
        async def send(self, message):
            got.append(message.payload)

    ledger.subscribe("inbox", "t", Inbox())
    line = [ledger.publish("t", name, key="k") for name in "abc"]
    ledger.publish("t", "other", key="j")
    refuse("insert on _job", f"new.parent_id = {line[1].id}")
    with ledger.relay():
        wait_until(lambda: len(got) == 2)
        ledger.publish("t", "d", key="k")
        ledger.publish("t", "later")
        wait_until(lambda: "later" in got)
        assert sorted(got) == ["a", "later", "other"]
        mend("router", f"job {line[1].id}")
        wait_until(lambda: "d" in got)
    assert got[3:] == list("bcd")


def test_a_batch(ledger, work, refuse, mend):
    for name in ("refused", "other"):
        ledger.batch(name).add([work.task.request("member")])
        ledger.batch(name).seal(then=work.task.request(name))
    refuse("update on _batch", "new.name = 'refused'")
    with ledger.relay():
        wait_until(lambda: "other" in work.started)
        mend("batch counting", "batch 'refused'")
        wait_until(lambda: "refused" in work.started)


def test_an_orphan(ledger, work, refuse, mend, stranger, claim, sql):
    jobs = [work(name, key=None) for name in ("refused", "other")]
    for dead in [stranger("work") for _ in jobs]:
        claim(dead, "work")
        sql("select declare_dead(%s)", dead)
    refuse("insert on _past_run", f"new.job_id = {jobs[0].id}")
    with ledger.relay():
        assert jobs[1].result(20)
        mend("recovery", f"job {jobs[0].id}")
        assert jobs[0].result(20)


@pytest.mark.parametrize("group", [None, "g"])
def test_a_claim(ledger, work, refuse, mend, tune, group):
    tune(retry_refused_claim_after=0.3)
    jobs = ledger.submit_many(work.task.using(group=group).request(str(n)) for n in range(20))
    refused = [jobs.pop(11), jobs.pop(3)]
    other = work.holding.submit("other")
    refuse("insert on _live_run", f"new.job_id in ({refused[0].id}, {refused[1].id})")
    with ledger.relay() as relay:
        assert other.result(20) and work.holding.submit("later").result(20)
        assert group or all(job.result(20) for job in jobs)
        named = "jobs of work in queue default" if group else f"job {refused[1].id}%"
        mend("claiming of refused jobs", named)
        assert all(job.result(20) for job in jobs + refused)
        wait_until(lambda: relay.healthy)
    assert len(work.started) == 22


def fail_with(sql, condition):
    """Makes the trigger raise what a timeout or a limit would, without the wait."""
    sql(f"""create or replace function refuse() returns trigger language plpgsql as $$
        begin raise {condition} using message = 'not this one'; end $$""")


@pytest.mark.parametrize("condition", ["query_canceled", "program_limit_exceeded"])
def test_an_end_that_is_too_slow_or_too_large(ledger, work, refuse, sql, condition):
    jobs = ledger.submit_many(work.task.request(str(n)) for n in range(8))
    refused = jobs.pop(3)
    fail_with(sql, condition)
    refuse("insert on _outcome", f"new.job_id = {refused.id}")
    with ledger.relay() as relay:
        assert all(job.result(20) for job in jobs)
        wait_until(lambda: f"job {refused.id}: " in str(relay.failures))
        assert work("later").result(20)
        sql(ALLOW)
        assert refused.result(20) == "3"
    assert work.started.count("3") == 1


def test_a_timer_that_is_too_slow(ledger, work, refuse, sql):
    slow, other = (work(name, key=None, delay=0.01) for name in ("slow", "other"))
    fail_with(sql, "query_canceled")
    refuse("update on _outbox", f"old.job_id = {slow.id} and old.stage = 'timer'")
    with ledger.relay() as relay:
        assert other.result(20)
        wait_until(lambda: f"set aside job {slow.id}: " in str(relay.failures))
        sql(ALLOW)
        assert slow.result(20)


@pytest.mark.parametrize("table", ["_ledger", "_task", "_incarnation"])
def test_a_relay_waits_for_a_locked_table_to_start(ledger, postgres_url, connect, caplog, table):
    fresh = Ledger(postgres_url, schema=ledger.schema)
    stopped, patient = fresh.relay(lease=1), fresh.relay(lease=1)
    with ThreadPoolExecutor() as threads, connect() as operator:
        operator.execute(f"lock table {table}")
        runs = [threads.submit(relay.run, until_idle=True) for relay in (stopped, patient)]
        wait_until(lambda: caplog.text.count("waiting to start") == 2)
        assert "timeout" in caplog.text
        stopped.stop()
        with pytest.raises(LedgerError, match="stopped before it could start"):
            runs[0].result(20)
        operator.rollback()
        runs[1].result(20)
    fresh.close()
