import threading

import psycopg
import pytest

from jobledger import QueueFull
from tests.waiting import wait_until


def fill(submit):
    """How many submits the queue takes before it is full."""
    for accepted in range(1000):
        try:
            submit(accepted)
        except QueueFull:
            return accepted
    raise AssertionError("the queue never filled")


def test_the_bound_is_exact_for_submits_that_do_not_overlap(ledger, add, connect):
    ledger.queue("default", max_pending=100)
    connections = [connect() for _ in range(3)]

    def submit(n):
        with (tx := connections[n % 3]).transaction():
            add.using(tx=tx, delay=n % 2 * 60, key=f"k{n % 5}" if n % 7 else None).submit(n)

    assert fill(submit) == 100


def test_a_full_queue_refuses_all_of_a_submit_and_nothing_else(ledger, add, stored, connect, sql):
    first = add.using(event_id="e").submit(0)
    ledger.queue("default", max_pending=2)
    with connect() as tx:
        with pytest.raises(QueueFull, match="'default'"):
            ledger.submit_many([add.using(event_id="f").request(1), add.request(2)], tx=tx)
        add.using(tx=tx, event_id="f").submit(3)
        add.using(tx=tx, queue="other").submit(4)
        assert add.using(tx=tx, event_id="e").submit(0) == first
    with pytest.raises(psycopg.errors.ConfigurationLimitExceeded):
        sql("select submit('add', queue => 'default')")
    assert stored() == [{"a": 0}, {"a": 3}, {"a": 4}]
    sql("select bound_queue('default', null)")
    assert add.submit(5)


def test_running_and_retrying_jobs_count_and_settled_ones_do_not(ledger):
    ledger.queue("default", max_pending=2)
    go = threading.Event()

    @ledger.task(backoff=3600)
    def work(fails: bool):
        if fails:
            raise ValueError
        go.wait(30)

    running, retrying = work.submit(False), work.submit(True)
    with ledger.relay():
        wait_until(lambda: retrying.snapshot().failures and running.snapshot().generation)
        assert fill(lambda _: work.submit(False)) == 0
        go.set()
        running.result(20)
        assert fill(lambda _: work.using(delay=60).submit(False)) == 1


def test_open_transactions_can_overshoot_by_what_they_hold_and_a_twentieth(ledger, add, connect):
    ledger.queue("default", max_pending=100)
    with connect() as tx:
        ledger.submit_many([add.request(n) for n in range(100)], tx=tx)
        add.submit(0)
    assert fill(add.submit) <= 100 / 20


def test_a_bound_on_a_long_backlog_is_set_in_parts_and_is_exact_meanwhile(ledger, add, sql):
    later = add.using(delay=3600)
    ledger.submit_many([later.request(0), later.using(queue="other").request(0)] * 12_000)
    marked = "select count(*) from _outbox where bounded"

    ledger.queue("default", max_pending=12_003)
    assert fill(later.submit) == 3
    assert sql(marked) == [(5003,)]

    ledger.relay().run(until_idle=True)
    assert sql(marked) == [(12_003,)]
    assert fill(later.submit) == 0
    assert sql("select unmarked_from from _queue") == [(None,)]


def test_a_bound_that_is_raised_is_exact_at_once(ledger, add, sql):
    ledger.submit_many([add.request(0)] * 1000)
    sql("select bound_queue('default', 10)")
    assert fill(add.submit) == 0
    sql("select bound_queue('default', 1002)")
    assert fill(add.submit) == 2
