"""What a run may do around a wait, in each kind of handler and across a deploy."""

import asyncio

import pytest
from pydantic import BaseModel
from sqlalchemy import text

from jobledger import Ledger, Suspended, current_run, testing
from jobledger.features.steps import checkpoints

DAY = 86400


class Row(BaseModel):
    id: int


@pytest.fixture(params=["own connections", "the test's transaction"])
def run_anywhere(request, run_all, connect):
    if request.param == "own connections":
        return run_all
    db = connect()

    def run_and_commit():
        db.execute("select")
        runs = run_all(tx=db)
        db.commit()
        return runs

    return run_and_commit


def test_a_wait_is_refused_where_a_replay_could_differ(ledger, double, write, run_anywhere, writes):
    def caught(run):
        try:
            run.step("charge", lambda: 1 / 0)
        except ZeroDivisionError:
            pass

    def lazy(run):
        run.db.execute(*write("a"))
        yield double.request(1)

    before = {
        "write": (lambda run: run.db.execute(*write("a")), "put that in run.step()"),
        "submit": (lambda run: double.submit(1), "put that in run.step()"),
        "stored submit": (lambda run: double.using(event_id="e").submit(1), "put that in"),
        "lazy": (lambda run: run.gather("all", lazy(run)), "put that in run.step()"),
        "caught": (caught, "follows the step 'charge', whose error was caught"),
        "inside": (lambda run: run.step("outer", run.sleep, "inner", 0), "inside the step 'outer'"),
        "twice": (lambda run: run.step("nap", int), "'nap' comes twice"),
        "twin": (lambda run: asyncio.run(run.asleep("other", 0)), "with no await"),
        "time": (lambda run: run.sleep("other", "soon"), "must be seconds or a timedelta"),
    }

    @ledger.task
    def careless(case: str) -> None:
        before[case][0](current_run())
        current_run().sleep("nap", 0)

    jobs = {case: careless.submit(case) for case in before}
    assert run_anywhere() == [("careless", "fatal")] * len(before)
    for case, job in jobs.items():
        assert before[case][1] in job.snapshot().error
    assert writes() == []


def test_reads_steps_and_recorded_errors_may_come_before_a_wait(
    ledger, double, write, writes, run_anywhere
):
    def tolerant():
        try:
            current_run().step("inner", lambda: 1 / 0)
        except ZeroDivisionError:
            current_run().db.execute(*write("step"))

    @ledger.task
    def careful() -> int:
        run = current_run()
        run.db.execute(text("select 1"))
        run.step("write", tolerant)
        run.step("submit", lambda: double.submit(1).id)
        doubled = run.call("child", double.request(2))
        run.db.execute(*write("end"))
        return doubled

    job = careful.submit()
    run_anywhere()
    assert (job.result(0), sorted(double.calls)) == (4, [1, 2])
    assert writes() == [("end", 2), ("step", 1)]


def test_an_async_handler_waits_for_one_thing_at_a_time(ledger, write, run_all):
    async def case(name, run):
        step = lambda: run.astep("step", asyncio.sleep, 0.01)  # noqa: E731
        match name:
            case "two waits":
                await asyncio.gather(run.areceive("a"), run.areceive("b"))
            case "a step, a wait":
                await asyncio.gather(step(), run.areceive("b"))
            case "a wait, a step":
                await asyncio.gather(run.areceive("a"), step())
            case "blocking":
                run.receive("a")
            case "write":
                await run.async_db.execute(*write("a"))
                await run.areceive("a")

    @ledger.task
    async def careless(name: str) -> None:
        await case(name, current_run())

    causes = {
        "two waits": "'b' is beside 'a'",
        "a step, a wait": "'b' is beside 'step'",
        "a wait, a step": "'step' is beside 'a'",
        "blocking": "await asleep()",
        "write": "follows a write",
    }
    jobs = {name: careless.submit(name) for name in causes}
    assert run_all() == [("careless", "fatal")] * len(causes)
    for name, job in jobs.items():
        assert causes[name] in job.snapshot().error


def test_a_handler_that_swallows_a_suspension_commits_nothing(
    ledger, double, write, writes, run_all, sql, caplog
):
    seen = []

    @ledger.middleware
    def note(run):
        try:
            yield
        except BaseException as error:
            seen.append(type(error))
            raise

    @ledger.task
    def stubborn() -> str:
        run = current_run()
        try:
            return run.receive("go")
        except Suspended:
            for commits in (lambda: run.step("undo", int), lambda: run.emit(1)):
                with pytest.raises(Suspended):
                    commits()
            run.db.execute(*write("a"))
            double.submit(1)
            return "swallowed"

    job = stubborn.submit()
    assert run_all() == [("stubborn", "suspended")]
    assert (writes(), sql("select 1 from steps"), seen) == ([], [], [Suspended])
    assert "let Suspended pass" in caplog.text
    job.send("go", "sent")
    assert run_all() == [("stubborn", "done")] and job.result(0) == "sent"


def test_a_suspension_passes_through_a_task_group_and_cannot_be_forged(ledger, run_all, caplog):
    @ledger.task(max_attempts=1)
    async def grouped(is_forged: bool) -> None:
        if is_forged:
            raise Suspended
        async with asyncio.TaskGroup() as group:
            group.create_task(current_run().asleep("nap", 60))

    grouped.submit(False)
    assert run_all() == [("grouped", "suspended")] and caplog.text == ""
    job = grouped.submit(True)
    ledger.relay().run(until_idle=True)
    assert job.snapshot().state == "failed"


def test_a_deploy_may_add_move_and_remove_steps_and_waits(postgres_url, ledger):
    called = []

    def deploy(*names):
        release = Ledger(postgres_url, ledger.schema)

        @release.task(name="flow")
        def flow() -> None:
            run = current_run()
            for name in names:
                kind, _, name = name.partition(" ")
                if kind == "step":
                    run.step(name, called.append, name)
                else:
                    run.sleep(name, DAY) if kind == "sleep" else run.receive(name)

        runs = testing.drain(release, raise_errors=False)
        release.close()
        return [ran.outcome for ran in runs]

    job = ledger.ref("flow").submit()
    assert deploy("step a", "step b", "sleep x", "step c") == ["suspended"]
    testing.advance(ledger, DAY)
    assert deploy("step new", "step b", "receive y", "sleep x", "step c") == ["suspended"]
    job.send("y")
    assert deploy("sleep x", "receive y", "step b", "step c", "receive z") == ["suspended"]
    assert called == ["a", "b", "new", "c"]

    job.send("z")
    for names, cause in (
        (["sleep z"], "'z' is recorded as a wait for signal; give the new wait another name"),
        (["step y"], "'y' is recorded as a wait, which ended as signal"),
        (["receive a"], "'a' is recorded as a step"),
    ):
        assert deploy(*names) == ["fatal"] and cause in job.snapshot().error
        job.retry()


@pytest.mark.parametrize("kind", ["thread", "coroutine", "process"])
def test_every_kind_of_handler_waits_under_a_relay(ledger, double, kind):
    def blocking() -> list:
        run = current_run()
        run.sleep("nap", 0.05)
        return [run.call("child", double.request(2)), run.receive("go", timeout=60)]

    async def awaiting() -> list:
        run = current_run()
        await run.asleep("nap", 0.05)
        return [await run.acall("child", double.request(2)), await run.areceive("go", timeout=60)]

    options = {"isolation": "process"} if kind == "process" else {}
    flow = ledger.task(**options)(awaiting if kind == "coroutine" else blocking)
    job = flow.submit()
    ledger.relay().run(until_idle=True)
    assert job.snapshot().waiting_on.startswith("signal go until")
    with ledger.relay():
        job.send("go", "now")
        assert job.result(20) == [4, "now"]


def test_a_bulk_task_cannot_wait_and_steps_are_bounded(ledger, run_all, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_STEPS", 3)

    @ledger.bulk_task
    def index(rows: list[Row]) -> None:
        current_run().sleep("nap", 1)

    @ledger.task
    def endless() -> None:
        for n in range(4):
            current_run().sleep(f"nap {n}", 0)

    bulk, long = index.submit(Row(id=1)), endless.submit()
    run_all()
    assert "a wait is about one job" in bulk.snapshot().error
    assert "at most 3 steps and waits; submit a new job" in long.snapshot().error
