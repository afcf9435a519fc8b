import asyncio
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import create_async_engine

from jobledger import EventConflict, InvalidRequest, JobNotFound, QueueFull, current_run
from tests.waiting import wait_until


@pytest.fixture(autouse=True)
def small_chunks(tune):
    tune(batch_chunk=7)


@pytest.fixture
def square(ledger):
    @ledger.task(max_attempts=1)
    async def square(n: int) -> int:
        if n < 0:
            raise ValueError("negative")
        return n * n

    return square


@pytest.fixture
def report(ledger):
    @ledger.task
    def report(name: str):
        return [[m.args["n"], m.state, m.result] for m in ledger.batch(name).outcomes()]

    return report


@pytest.fixture
def members(sql):
    return lambda: Counter(r.args["n"] for r in sql("select args from jobs where batch_id > 0"))


def final_result(ledger, batch):
    return ledger.job(batch.wait(20).final_job_id).result(20)


def test_the_final_job_waits_for_the_seal_and_reads_outcomes(ledger, sql, square, report):
    batch = ledger.batch("b")
    assert batch.add(square.request(n) for n in (2, -1, 3)) == 3
    ledger.relay().run(until_idle=True)
    assert batch.snapshot()[2:10] == ("open", 3, 0, 2, 1, 0, None, None)
    batch.seal(then=report.request("b"))
    batch.seal(then=report.request("b"))
    ledger.relay().run(until_idle=True)
    assert final_result(ledger, batch) == [[2, "done", 4], [-1, "failed", None], [3, "done", 9]]
    failed = list(batch.outcomes())[1]
    assert "negative" in failed.error

    ledger.job(failed.job_id).retry()
    assert batch.snapshot()[2:8] == ("sealed", 3, 1, 2, 0, 0)
    ledger.relay().run(until_idle=True)
    assert batch.snapshot().state == "finished"
    assert len(sql("select id from jobs where task = 'report'")) == 1


def test_racing_relays_accept_each_final_job_once(ledger, sql, square, report):
    batches = [ledger.batch(f"b{size}") for size in range(12)]
    with ledger.relay(), ledger.relay():
        for size, batch in enumerate(batches):
            batch.add(square.request(n) for n in range(size))
            batch.seal(report.request(batch.name))
        for size, batch in enumerate(batches):
            assert final_result(ledger, batch) == [[n, "done", n * n] for n in range(size)]
    assert len(sql("select id from jobs where task = 'report'")) == 12


def test_a_reopened_member_holds_the_final_job_back(ledger, report):
    batch = ledger.batch("b")
    batch.add([ledger.ref("unserved").request(n=1)])
    batch.seal(report.request("b"))
    member = ledger.job(next(batch.outcomes()).job_id)
    member.cancel()
    assert batch.snapshot()[2:8] == ("finished", 1, 0, 0, 0, 1)
    member.retry()
    ledger.relay().run(until_idle=True)
    final = ledger.job(batch.snapshot().final_job_id).snapshot()
    assert (batch.snapshot().pending, final.waiting_on) == (1, f"batch {batch.name}")


@pytest.mark.parametrize("seed", range(3))
def test_repeats_in_any_order_and_length_never_double(ledger, square, members, seed):
    dice = random.Random(seed)
    numbers = [dice.randrange(12) for _ in range(60)]

    def crashing(count):
        yield from map(square.request, dice.sample(numbers, count))
        raise KeyboardInterrupt

    for count in (30, 10, 45):
        with pytest.raises(KeyboardInterrupt):
            ledger.batch("b").add(crashing(count))
        assert Counter() < members() < Counter(numbers)
    missing = 60 - members().total()
    assert ledger.batch("b").add(map(square.request, numbers)) == missing
    assert ledger.batch("b").add(map(square.request, numbers[:20])) == 0
    assert members() == Counter(numbers)


def test_racing_adds_never_double(ledger, square, members):
    numbers = [n % 20 for n in range(70)]

    def add(seed):
        return ledger.batch("b").add(map(square.request, random.Random(seed).sample(numbers, 70)))

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(add, range(3))) == 70
    assert members() == Counter(numbers)


def test_only_the_task_the_key_the_event_id_and_the_arguments_are_compared(ledger):
    task, batch = ledger.ref("t"), ledger.batch("b")
    assert batch.add([task.request(n=1, m={"a": 1, "b": 2})]) == 1
    assert batch.add([task.request(m={"b": 2, "a": 1}, n=1)]) == 0
    assert batch.add([task.using(delay=5).request(n=1.0, m={"a": 1, "b": 2})]) == 0
    others = task.using(key="k"), task.using(event_id="e"), ledger.ref("other")
    assert batch.add(other.request(n=1, m={"a": 1, "b": 2}) for other in others) == 3


def test_a_sealed_batch_takes_repeats_only(ledger, square, report, members):
    batch = ledger.batch("b")
    batch.add([square.request(1)])
    batch.seal(report.request("b"))
    batch.seal()
    assert batch.add([square.request(1)]) == 0
    for numbers in ([1, 2], [2], [1, 1]):
        with pytest.raises(InvalidRequest, match="sealed"):
            batch.add(map(square.request, numbers))
    with pytest.raises(EventConflict, match="sealed"):
        batch.seal(report.request("other"))
    assert members() == {1: 1}


def test_bad_input_stores_nothing(ledger, square):
    batch = ledger.batch("b")
    for bad in (
        lambda: ledger.batch(""),
        lambda: batch.add([square]),
        lambda: batch.seal(square),
        lambda: batch.seal(square.using(event_id="e").request(1)),
        lambda: batch.seal(square.using(key="k", on_busy="reject").request(1)),
    ):
        with pytest.raises(InvalidRequest):
            bad()
    for read in (batch.snapshot, batch.cancel, lambda: next(batch.outcomes())):
        with pytest.raises(JobNotFound, match="no batch 'b'"):
            read()


def test_a_replayed_event_is_no_new_member(ledger, square, members):
    square.using(event_id="outside").submit(1)
    batch = ledger.batch("b")
    events = [("outside", 1), ("twice", 2), ("twice", 2)]
    assert batch.add(square.using(event_id=e).request(n) for e, n in events) == 1
    with pytest.raises(EventConflict):
        batch.add([square.request(3), square.using(event_id="twice").request(4)])
    assert batch.add([square.request(3)]) == 1
    assert (members(), batch.snapshot().total) == ({2: 1, 3: 1}, 2)


def test_a_batch_passes_through_a_queue_smaller_than_a_chunk(ledger, square, members):
    ledger.queue("default", max_pending=5)
    batch, numbers = ledger.batch("b"), [1, 1, 2, 1, 3, 1, 1, 4]
    with pytest.raises(QueueFull, match="repeat"):
        batch.add(map(square.request, numbers))
    assert 0 < batch.snapshot().total <= 5
    ledger.relay().run(until_idle=True)
    batch.add(map(square.request, numbers))
    assert members() == Counter(numbers)


def test_cancelling_stops_members_and_the_final_job_sees_it(ledger, sql, report):
    started = threading.Event()

    @ledger.task
    async def slow(n: int):
        started.set()
        await asyncio.Event().wait()

    batch = ledger.batch("b")
    batch.add(slow.using(key="k").request(n) for n in range(10))
    with ledger.relay():
        assert started.wait(20)
        assert batch.cancel("mistake") == 10
        with pytest.raises(InvalidRequest, match="cancelled"):
            batch.add([slow.request(10)])
        batch.seal(report.request("b"))
        assert final_result(ledger, batch) == [[n, "cancelled", None] for n in range(10)]
    assert (batch.snapshot().state, batch.cancel()) == ("cancelled", 0)
    assert sql("select subject, why from audit where action = 'cancel_batch'") == [("b", "mistake")]


def test_cancelling_and_reading_go_past_one_page(ledger, sql, square, tune):
    tune(batch_chunk=1000)
    for name in "ab":
        ledger.batch(name).add(map(square.request, range(2100)))
    assert ledger.batch("a").cancel() == 2100
    assert sql("select cancel_batch('b')") == [(2100,)]
    outcomes = [(m.args["n"], m.state) for m in ledger.batch("a").outcomes()]
    assert outcomes == [(n, "cancelled") for n in range(2100)]


def test_a_fan_out_commits_with_its_run(ledger, square, report):
    @ledger.task(backoff=0)
    def fan_out():
        run, batch = current_run(), ledger.batch("b")
        batch.add(square.request(n * run.attempt) for n in range(10))
        batch.seal(report.request("b"))
        if run.attempt == 1:
            raise ValueError

    fan_out.submit()
    ledger.relay().run(until_idle=True)
    assert [n for n, _, _ in final_result(ledger, ledger.batch("b"))] == list(range(0, 20, 2))


def test_a_handler_that_waits_for_its_members_keeps_them_over_a_rerun(ledger, members):
    @ledger.task
    async def day(n: int) -> date:
        return date(2030, 1, n)

    @ledger.task(backoff=0)
    async def gather() -> int:
        run = current_run()
        batch = ledger.batch(run.idempotency_key)
        await batch.aadd(map(day.request, (1, 2, 3)), tx=None)
        await batch.aseal(tx=None)
        if run.attempt == 1:
            raise ValueError
        await batch.await_(20)
        return sum([member.result.day async for member in batch.aoutcomes()])

    with ledger.relay():
        assert gather.submit().result(20) == 6
    assert members() == {1: 1, 2: 1, 3: 1}


def test_an_open_transaction_on_one_batch_delays_no_other(ledger, sql, connect, square, report):
    held, free, caller = ledger.batch("held"), ledger.batch("free"), connect()
    held.add([square.request(1)])
    held.add([square.request(2)], tx=caller)
    free.seal(report.request("free"))
    with ledger.relay():
        wait_until(lambda: held.snapshot().done == 1)
        assert final_result(ledger, free) == []
    caller.rollback()
    assert held.add([square.request(2)]) == 1


def test_a_member_that_adds_to_its_own_batch_cannot_block_a_cancel(ledger, square, members):
    holds_the_batch = threading.Event()

    @ledger.task
    async def crawl(n: int):
        await ledger.batch("b").aadd([square.request(n + 1)])
        holds_the_batch.set()
        await asyncio.Event().wait()

    ledger.batch("b").add([crawl.request(0)])
    with ledger.relay():
        assert holds_the_batch.wait(20)
        assert ledger.batch("b").cancel() == 1
        assert ledger.batch("b").wait(20).state == "cancelled"
    assert members() == {0: 1}


def test_an_async_source_in_a_callers_transaction(ledger, postgres_url, square, members):
    async def source(count):
        for n in range(count):
            yield square.request(n)

    async def fill():
        engine = create_async_engine(make_url(postgres_url).set(drivername="postgresql+asyncpg"))
        batch = ledger.batch("b")
        async with engine.begin() as tx:
            assert await batch.aadd(source(10), tx=tx) == 10
            await batch.aseal(square.request(0), tx=tx)
            with pytest.raises(InvalidRequest):
                await batch.aadd(source(11), tx=tx)
            assert not members()
        await engine.dispose()
        return await batch.acancel()

    assert asyncio.run(fill()) == 10


def test_the_order_of_a_set_makes_no_new_request(ledger):
    @ledger.task
    def tag(ids: set[int]):
        pass

    # These collide in a small set, which then keeps the order of insertion.
    one, other = set([0, 8]), set([8, 0])  # noqa: C405
    assert list(one) != list(other)
    assert [ledger.batch("b").add([tag.request(ids)]) for ids in (one, other)] == [1, 0]
