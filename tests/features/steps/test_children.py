"""`call` and `gather`, and what a cancel, a retry and a prune do to a family of jobs."""

import threading
from dataclasses import dataclass
from datetime import date

import pytest

from jobledger import Fail, JobCancelled, JobFailed, current_run, testing
from jobledger.engine.wait import review
from jobledger.features.steps.waits import children
from tests.features.agents.clients import Server
from tests.waiting import wait_until


@dataclass
class Day:
    number: int


@pytest.fixture
def total(ledger, double):
    @ledger.task
    def total(numbers: list[int]) -> int:
        return sum(current_run().gather("doubles", map(double.request, numbers)))

    return total


@pytest.fixture
def server(postgres_url, ledger):
    with Server(postgres_url, ledger.schema) as server:
        yield server


@pytest.fixture
def states(sql):
    return lambda: [row.state for row in sql("select state from jobs order by id")]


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


def test_a_childs_error_comes_once_all_have_settled_and_a_retry_mends_it(
    double, total, run_all, sql
):
    double.broken = {1, 3}
    job = total.submit([1, 2, 3])
    assert run_all()[-2:] == [("double", "fatal"), ("total", "fatal")]
    with pytest.raises(JobFailed, match="cannot double 1"):
        job.result(0)
    double.broken, double.calls = set(), []
    assert job.retry() == "retried"
    run_all()
    assert (job.result(0), double.calls) == (12, [1, 3])
    assert sql("select job_id from audit") == [(job.id,)]


def test_a_retry_goes_down_to_the_grandchild_that_failed(ledger, double, total, run_all):
    @ledger.task
    def top() -> list[int]:
        return current_run().gather("totals", [total.request([1, 2]), total.request([3])])

    double.broken = {2}
    job = top.submit()
    run_all()
    double.broken, double.calls = set(), []
    job.retry()
    run_all()
    assert (job.result(0), double.calls) == ([6, 6], [2])


def test_an_error_that_was_compensated_is_not_reopened(ledger, double, run_all):
    refunds = []

    @ledger.task
    def saga() -> int:
        try:
            return current_run().call("ship", double.request(1))
        except JobFailed:
            current_run().step("refund", refunds.append, 1)
            raise

    double.broken = {1}
    job = saga.submit()
    run_all()
    double.broken = set()
    job.retry()
    assert run_all() == [("saga", "fatal")]
    assert (refunds, double.calls) == ([1], [1])


def test_a_retry_from_a_step_forgets_the_later_waits_and_their_children(
    ledger, double, run_all, sql
):
    numbers = [1, 2]

    @ledger.task
    def flow() -> int:
        run = current_run()
        return run.call("double", double.request(run.step("choose", numbers.pop, 0)))

    double.broken = {1}
    job = flow.submit()
    run_all()
    assert sql("select retry(%s, from_step => 'choose')", job.id) == [("retried",)]
    run_all()
    assert (job.result(0), double.calls) == (4, [1, 2])


def test_errors_in_place_are_replayed_though_the_child_is_retried(ledger, double, run_all):
    @ledger.task
    def tolerant() -> list[str]:
        run, requests = current_run(), [double.request(n) for n in (1, 2, 3)]
        ends = run.gather("all", requests, return_exceptions=True)
        run.sleep("later", 60)
        return [type(end).__name__ for end in ends]

    double.broken = {1}
    job = tolerant.submit()
    run_all(tasks=[tolerant])
    ledger.job(job.id + 2).cancel()
    run_all()
    double.broken = set()
    ledger.job(job.id + 1).retry(), ledger.job(job.id + 2).retry()
    testing.advance(ledger, 60)
    run_all()
    assert job.result(0) == ["JobFailed", "JobCancelled", "int"]


def test_a_child_that_is_retried_in_time_is_waited_for_again(ledger, double, run_all):
    @ledger.task
    def parent() -> list[int]:
        return current_run().gather("both", [double.request(1), double.using(delay=60).request(2)])

    double.broken = {1}
    job = parent.submit()
    run_all()
    ledger.queue("default").pause()
    ledger.job(job.id + 1).retry()
    ledger.job(job.id + 2).cancel()
    assert run_all() == [] and job.snapshot().waiting_on.endswith(f"next job {job.id + 1}")


def test_a_cancel_reaches_every_descendant_with_no_relay(ledger, total, run_all, states):
    @ledger.task
    def top() -> int:
        return current_run().call("total", total.request([1, 2]))

    job = top.submit()
    run_all(tasks=[top, total])
    assert job.cancel("not wanted") == "cancelled"
    assert states() == ["cancelled"] * 4
    assert job.snapshot().error == "not wanted"
    assert ledger.job(job.id + 3).snapshot().error == "its parent was cancelled"
    job.retry()
    run_all()
    assert job.result(0) == 6


def test_children_that_are_retried_without_their_cancelled_parent_run(
    ledger, total, run_all, states
):
    job = total.submit([1, 2, 3])
    run_all(tasks=[total])
    job.cancel()
    ledger.job(job.id + 1).retry(), ledger.job(job.id + 2).retry()
    run_all()
    assert states() == ["cancelled", "done", "done", "cancelled"]


def test_children_do_not_outlive_a_parent_that_had_to_keep_its_key(
    ledger, double, run_all, states, sql
):
    @ledger.task(on_crash="hold")
    def parent() -> None:
        current_run().gather("both", [double.request(1), double.request(2)])

    job = parent.using(key="k").submit()
    run_all(tasks=[parent])
    # What the core decides for a cancelled run whose relay is only presumed dead.
    decision = """select (_core_decision(_situation('cancel', 'suspended', true, false, false))
        || jsonb_build_object('revision', revision, 'hold_key', true))::json from _outbox
        where job_id = %s"""
    sql(f"select _write_decision(({decision}), array[%s]::bigint[])", job.id, job.id)
    assert states() == ["cancelled", "pending", "pending"]
    assert run_all() == [] and states() == ["cancelled"] * 3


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


def test_outside_agents_run_children_and_hear_of_their_parent_s_cancel(ledger, run_all, server):
    work = ledger.ref("work")

    @ledger.task
    def parent() -> list[str]:
        return current_run().gather("work", [work.request(n=1)])

    done, cancelled, agent = parent.submit(), parent.submit(), server.agent()
    run_all()
    first, second = agent.claim(limit=2, wait=20)
    assert cancelled.cancel() == "stopping" and agent.beat(first, second)
    first.finish(result="worked"), second.finish(result="late")
    wait_until(lambda: cancelled.snapshot().state == "cancelled")
    wait_until(lambda: run_all())
    assert done.result(0) == ["worked"]


@pytest.mark.parametrize("by", ["cancel", "replace"])
def test_a_cancelled_parent_keeps_its_key_until_its_running_child_ends(ledger, double, states, by):
    started, release = threading.Event(), threading.Event()

    @ledger.task
    def slow() -> None:
        started.set()
        release.wait(20)

    @ledger.task
    def parent() -> None:
        current_run().gather("both", [slow.request(), slow.using(delay=3600).request()])

    with ledger.relay():
        job = parent.using(key="k").submit()
        started.wait(20)
        wait_until(lambda: job.snapshot().waiting_on.startswith("children"))
        if by == "cancel":
            assert job.cancel("not wanted") == "stopping"
        behind = double.using(key="k", on_busy="queue" if by == "cancel" else by).submit(1)
        wait_until(lambda: ledger.job(job.id + 1).snapshot().waiting_on == "stopping: cancel")
        assert job.snapshot().waiting_on == "stopping: its children have yet to end"
        assert (job.cancel(), job.retry(), double.calls) == ("stopping", "stopping", [])
        release.set()
        assert behind.result(20) == 2
    assert states() == ["cancelled"] * 3 + ["done"]
    assert job.snapshot().error == (
        "not wanted" if by == "cancel" else f"replaced by job {behind.id}"
    )


def test_a_run_that_is_cancelled_as_it_suspends_takes_its_children_along(
    ledger, double, run_all, states
):
    @ledger.task
    def parent() -> None:
        try:
            current_run().call("one", double.request(1))
        finally:
            ledger.job(current_run().job_id).cancel()

    job = parent.submit()
    run_all()
    assert (states(), double.calls) == (["cancelled"] * 2, [])
    with pytest.raises(JobCancelled):
        job.result(0)


def test_children_outlive_a_prune_until_their_parent_is_done(
    ledger, double, total, run_all, states
):
    double.broken = {2}
    job = total.submit([1, 2])
    run_all()
    ledger.admin.prune(0, states=["done", "cancelled"])
    assert states() == ["failed", "done", "failed"]
    double.broken = set()
    job.retry()
    run_all()
    assert job.result(0) == 6
    ledger.admin.prune(0, states=["done"])
    assert states() == []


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
