"""A workflow that takes days, under `drain` and under a stand-in."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from datetime import timedelta

import pytest
from pydantic import BaseModel
from sqlalchemy import NullPool, make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from jobledger import Fail, InvalidRequest, JobFailed, Ledger, Suspended, WaitTimeout, current_run
from jobledger.engine.settle.lookups import RELEASE
from jobledger.testing import StandInRun, aadvance, adrain, advance, drain, inside
from tests.waiting import wait_until

DAY = timedelta(days=1)


class Approval(BaseModel):
    by: str


def declare(ledger, is_async):
    @ledger.task
    def price(n: int) -> int:
        return 10 * n

    def order() -> str:
        run = current_run()
        total = sum(run.gather("prices", [price.request(1), price.request(2)]))
        try:
            approval = run.receive("approval", timeout=3 * DAY, returns=Approval)
        except WaitTimeout:
            return f"refunded {run.call('refund', price.request(-total))}"
        run.sleep("cool off", DAY)
        return f"{approval.by} shipped {total}"

    async def aorder() -> str:
        run = current_run()
        total = sum(await run.agather("prices", [price.request(1), price.request(2)]))
        try:
            approval = await run.areceive("approval", timeout=3 * DAY, returns=Approval)
        except WaitTimeout:
            return f"refunded {await run.acall('refund', price.request(-total))}"
        await run.asleep("cool off", DAY)
        return f"{approval.by} shipped {total}"

    return ledger.task(name="order")(aorder if is_async else order)


def results(runs):
    return [ran.result for ran in runs if (ran.task, ran.outcome) == ("order", "done")]


@pytest.mark.parametrize(("is_async", "in_tx"), [(False, False), (False, True), (True, True)])
def test_three_days_pass_under_drain(ledger, connect, sql, is_async, in_tx):
    order, tx = declare(ledger, is_async), connect() if in_tx else None
    with inside(ledger, tx) if tx else nullcontext():
        approved, ignored = order.using(event_id="a").submit(), order.submit()
        assert [ran.outcome for ran in drain(ledger) if ran.job_id == ignored.id] == [
            "suspended"
        ] * 2
        advance(ledger, 3 * DAY - timedelta(minutes=1))
        assert drain(ledger) == []
        order.find(event_id="a").send("approval", Approval(by="ops"))
        # The signal came in time, so it wins though no relay runs until after the deadline.
        advance(ledger, 60)
        assert results(drain(ledger)) == ["refunded -300"]
        assert approved.snapshot().waiting_on.startswith("sleeping until")
        advance(ledger, DAY)
        assert results(drain(ledger)) == ["ops shipped 30"]
    assert sql("select count(*) from jobs") == [(0 if in_tx else 7,)]


@pytest.mark.parametrize(("is_async", "in_tx"), [(True, False), (True, True), (False, True)])
def test_three_days_pass_under_adrain(ledger, postgres_url, sql, is_async, in_tx):
    order = declare(ledger, is_async)
    url = make_url(postgres_url).set(drivername="postgresql+asyncpg")

    async def main():
        async with AsyncSession(create_async_engine(url, poolclass=NullPool)) as session:
            tx = session if in_tx else None
            for event_id in "ab":
                await order.using(tx=tx, event_id=event_id).asubmit()
            await adrain(ledger, tx=tx)
            job = await order.using(tx=tx).afind(event_id="a")
            await job.asend("approval", {"by": "ops"}, tx=tx)
            ends = [results(await adrain(ledger, tx=tx))]
            for _ in range(3):
                await aadvance(ledger, DAY, tx=tx)
                ends.append(results(await adrain(ledger, tx=tx)))
            return ends

    assert asyncio.run(main()) == [[], ["ops shipped 30"], [], ["refunded -300"]]
    assert sql("select count(*) from jobs") == [(0 if in_tx else 7,)]


@pytest.fixture(params=[False, True], ids=["def", "async def"])
def order(request):
    task = declare(Ledger(), request.param)
    return (lambda: asyncio.run(task())) if request.param else task


def test_a_stand_in_answers_each_wait(order):
    with StandInRun(steps={"prices": [1, 2]}, signals={"approval": [{"by": "ops"}]}) as run:
        assert order() == "ops shipped 3"
    assert (run.slept, run.signals) == ({"cool off": DAY}, {"approval": []})
    assert [child.arguments for child in run.children["prices"]] == ['{"n":1}', '{"n":2}']
    with run:
        assert order() == "ops shipped 3"


def test_a_stand_in_suspends_without_an_answer_and_replays_with_one(order):
    with StandInRun(steps={"prices": [1, 2]}) as run, pytest.raises(Suspended, match="'refund'"):
        order()
    run.steps["refund"], run.signals["approval"] = 7, [{"by": "too late"}]
    with run:
        assert order() == "refunded 7"


@pytest.mark.parametrize(
    ("given", "error", "cause"),
    [
        ({"steps": {"prices": [1, JobFailed(7, "no price")]}}, JobFailed, "no price"),
        ({"steps": {"prices": [1]}}, InvalidRequest, "each of 2 children"),
        ({"signals": {"approval": {"by": "ops"}}}, InvalidRequest, "must be a list"),
        ({"signals": {"approval": [{"by": 1}]}}, InvalidRequest, "by"),
    ],
)
def test_a_stand_in_raises_errors_and_names_wrong_answers(order, given, error, cause):
    with StandInRun(**{"steps": {"prices": [1, 2]}} | given), pytest.raises(error, match=cause):
        order()


def test_a_stand_in_takes_signals_in_order_and_returns_errors_in_place():
    request, failed = Ledger().ref("t").request(), JobFailed(1, "no")
    with StandInRun(signals={"s": [None, 2]}, steps={"g": [failed]}) as run:
        assert [run.receive(name, "s") for name in "ab"] == [None, 2]
        assert run.gather("g", [request], return_exceptions=True) == [failed]
        assert run.gather("none", []) == []
        with pytest.raises(Suspended, match="signals="):
            run.receive("c", "s")


def test_a_stand_in_refuses_the_waits_that_a_relay_does():
    async def beside(run):
        await asyncio.gather(run.astep("s", asyncio.sleep, 0), run.asleep("w", 1))

    with StandInRun() as run, pytest.raises(Fail, match="inside the step 's'"):
        run.step("s", run.sleep, "w", 1)
    with StandInRun() as run, pytest.raises(Fail, match="beside 's'"):
        asyncio.run(beside(run))
    with StandInRun() as run:
        with suppress(ValueError):
            run.step("s", int, "x")
        with pytest.raises(Fail, match="was caught"):
            run.sleep("w", 1)
        run.step("s", int, "1")
        run.sleep("w", 1)
        with pytest.raises(Fail, match="twice"):
            run.sleep("w", 1)


def test_a_childs_error_is_raised_only_if_its_parent_does_not_catch_it(ledger):
    @ledger.task(max_attempts=1)
    def child() -> None:
        raise ValueError("out of stock")

    @ledger.task
    def parent(catches: bool) -> None:
        current_run().gather("child", [child.request()], return_exceptions=catches)

    parent.submit(True)
    assert [ran.outcome for ran in drain(ledger)] == ["suspended", "failed", "done"]
    parent.submit(False)
    with pytest.raises(JobFailed, match="out of stock"):
        drain(ledger)


def test_a_drain_waits_for_a_review_that_a_server_has_under_way(ledger, connect, sql):
    @ledger.task
    def approve() -> str:
        return current_run().receive("approval")

    job, server = approve.submit(), connect()
    drain(ledger)
    job.send("approval", "yes")
    server.execute(RELEASE.versioned("select _review_waits(10)"))
    with ThreadPoolExecutor() as pool:
        draining = pool.submit(drain, ledger)
        wait_until(lambda: sql("select 1 from pg_locks where not granted"))
        server.commit()
        assert [ran.result for ran in draining.result()] == ["yes"]
