"""`call` and `gather`: results, refused children and deadlocks."""

from dataclasses import dataclass
from datetime import date

import pytest

from jobledger import Fail, JobFailed, current_run
from jobledger.engine.wait import review
from jobledger.features.steps.waits import children


@dataclass
class Day:
    number: int


def test_a_hundred_parents_share_one_worker(ledger, double, total, sql):
    jobs = ledger.submit_many(total.request([n, n, 1]) for n in range(100))
    ledger.relay(concurrency=1).run(until_idle=True)
    assert [job.result(0) for job in jobs] == [4 * n + 2 for n in range(100)]
    assert len(double.calls) == 300
    assert sql("select count(*) from outbox") == [(0,)]


def test_results_are_typed_and_in_order_whatever_their_size(ledger, run_all):
    @ledger.task
    async def page(day: int, size: int) -> tuple[date, str]:
        return date(2030, 1, day), "x" * size

    sizes, seen = [3_000_000, 1, 3_000_000, 200_000], []

    @ledger.task
    async def book() -> None:
        run = current_run()
        seen.append(await run.agather("none", []))
        requests = [page.using(priority=n).request(n + 1, size) for n, size in enumerate(sizes)]
        seen.append(await run.agather("pages", requests))
        seen.append(await run.acall("one", page.request(9, 0)))

    book.submit()
    run_all()
    pages = [(date(2030, 1, n + 1), "x" * size) for n, size in enumerate(sizes)]
    assert seen[-3:] == [[], pages, (date(2030, 1, 9), "")]


def test_children_enter_a_full_queue_and_inherit_the_context(ledger, total, run_all, sql):
    ledger.queue("default", max_pending=1)
    job = total.using(context={"tenant": "acme"}).submit([1, 2, 3])
    run_all(tasks=[total])
    assert job.snapshot().waiting_on.startswith("children of doubles: 3 in all")
    rows = sql(
        "select distinct parent_id, context::jsonb from jobs join awaited_jobs on id = awaited_id"
    )
    assert rows == [(job.id, {"tenant": "acme"})]


def test_a_parent_whose_many_children_keep_ending_delays_no_other(
    ledger, double, total, run_all, monkeypatch
):
    @ledger.task
    def listen() -> None:
        current_run().receive("go")

    parents, job = [total.submit([1] * 200) for _ in range(2)], listen.submit()
    run_all(tasks=[total, listen])
    monkeypatch.setattr(review, "MAX_ROWS", 4)
    for turn in range(1, 4):
        for n in range(len(parents)):
            ledger.job(job.id + 200 * n + turn).cancel()
        if turn == 1:
            job.send("go")
        ledger._database.run(review.review_waits())
    assert not job.snapshot().waiting_on.startswith("signal")


def test_a_bulk_task_serves_the_children_of_several_parents(ledger, run_all):
    calls = []

    @ledger.bulk_task
    def dates(days: list[Day]) -> list[date | Exception]:
        calls.append(len(days))
        return [date(2030, 1, day.number) if day.number else Fail("no day") for day in days]

    seen = []

    @ledger.task
    def parent(numbers: list[int]) -> None:
        requests = [dates.request(Day(number)) for number in numbers]
        seen.extend(current_run().gather("dates", requests, return_exceptions=True))

    parent.submit([1, 0]), parent.submit([2])
    run_all(tasks=[parent])
    run_all()
    assert calls == [3] and isinstance(seen.pop(1), JobFailed)
    assert seen == [date(2030, 1, 1), date(2030, 1, 2)]


def test_a_child_on_a_waiting_ancestors_key_is_refused(ledger, double, run_all):
    @ledger.task
    def middle() -> int:
        return current_run().call("leaf", double.using(key="k").request(1))

    @ledger.task
    def top() -> int:
        return current_run().call("middle", middle.request())

    own, deep = middle.using(key="k").submit(), top.using(key="k").submit()
    run_all()
    for job in (own, deep):
        with pytest.raises(JobFailed, match=f"key 'k', which job {job.id} keeps.*another key"):
            job.result(0)
    free = top.submit()
    run_all()
    assert free.result(0) == 2


def test_jobs_that_wait_for_each_other_show_as_one_deadlock(ledger, double, run_all, sql):
    @ledger.task
    def transfer(to: str) -> int:
        return current_run().call("credit", double.using(key=to).request(1))

    one, other = transfer.using(key="a").submit("b"), transfer.using(key="b").submit("a")
    run_all()
    ((detail, remedy),) = sql("select detail, remedy from faults where kind = 'deadlock'")
    assert detail.startswith(f"Jobs {one.id}, {other.id}, ")
    sql(remedy)
    run_all()
    assert sql("select 1 from faults") == []
    assert {one.snapshot().state, other.snapshot().state} == {"done", "failed"}


def test_a_child_that_depends_on_its_parent_is_a_deadlock(ledger, double, run_all, sql):
    @ledger.task
    def parent() -> int:
        run = current_run()
        return run.call("child", double.using(depends_on=[run.job_id]).request(1))

    parent.submit()
    run_all()
    assert sql("select kind from faults") == [("deadlock",)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"event_id": "e"}, "a child takes no event_id"),
        ({"key": "k", "wake": "w"}, "a child takes no wake"),
        ({"key": "k", "on_busy": "replace"}, "a child takes no on_busy"),
        ({"depends_on": [999]}, "depends on job 999, and there is no such job"),
        ({"priority": 1}, "takes 2 requests and 64 MiB; split it"),
    ],
)
def test_bad_children_are_refused_and_none_is_stored(
    ledger, double, run_all, states, monkeypatch, options, cause
):
    monkeypatch.setattr(children, "MAX_CHILDREN", 2)

    @ledger.task
    def parent() -> None:
        count = 10**12 if "priority" in options else 2
        current_run().gather("bad", map(double.using(**options).request, range(count)))

    job = parent.submit()
    assert run_all() == [("parent", "fatal")]
    assert cause in job.snapshot().error and states() == ["failed"]
