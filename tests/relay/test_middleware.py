"""Generators that enclose each run."""

import asyncio
import contextlib
import logging
import os
import subprocess
import sys
import threading
from contextvars import ContextVar
from decimal import Decimal

import pytest

from jobledger import Fail, InvalidRequest, JobFailed, Retry, current_run, testing
from jobledger.delivery import Destination

who = ContextVar("who", default=None)


def errors_logged(caplog):
    return [record for record in caplog.records if record.levelno == logging.ERROR]


@pytest.mark.parametrize("is_test", [False, True], ids=["relay", "drain"])
def test_it_encloses_every_kind_of_run_outermost_first(ledger, drain, tmp_path, is_test):
    def note(line):
        with open(tmp_path / current_run().task, "a") as file:
            file.write(f"{line} ")

    @ledger.middleware
    def outer(run):
        note(f"outer:{who.get()}")
        who.set(run.job_id)
        yield
        note("/outer")

    @ledger.middleware
    def inner(run):
        note("inner")
        yield
        note("/inner")

    def handler() -> int:
        note(who.get() == current_run().job_id)
        return os.getpid()

    async def awaited():
        handler()

    class Noting(Destination):
        async def send(self, message):
            handler()

    for isolation in (None, "process"):
        ledger.task(name=f"async {isolation}", isolation=isolation)(awaited).submit()
        job = ledger.task(name=f"def {isolation}", isolation=isolation)(handler).submit()
    ledger.subscribe("task", "paid", ledger.task(handler))
    if not is_test:
        ledger.subscribe("outside", "paid", Noting())
    ledger.publish("paid", {})
    testing.drain(ledger) if is_test else drain()
    notes = [file.read_text() for file in tmp_path.iterdir()]
    assert notes == ["outer:None inner True /inner /outer "] * (5 if is_test else 6)
    assert (job.result(0) == os.getpid()) == is_test


def test_its_writes_commit_with_the_handlers_before_it_goes_on(ledger, task, drain, write, writes):
    follow_up, seen = ledger.ref("follow_up"), []

    @ledger.middleware
    def audit(run):
        run.db.execute(*write("audit"))
        follow_up.submit()
        try:
            yield
        finally:
            seen.append(writes())

    task(lambda: 1 / (current_run().attempt - 1), backoff=0).submit()
    drain()
    assert seen == [[], [("audit", 2)]]
    assert len(testing.submitted(ledger, "follow_up")) == 1


@pytest.mark.parametrize("error", [KeyError(), StopIteration(), Fail(), Retry(60), SystemExit()])
def test_it_sees_the_failure_and_cannot_change_it(ledger, outcomes, caplog, error):
    seen = []

    def watch(run):
        try:
            yield
        except BaseException as raised:
            seen.append(raised)
            raise

    def swallow(run):
        with contextlib.suppress(BaseException):
            yield

    def replace(run):
        try:
            yield
        except BaseException:
            raise Fail("another") from None

    for each in (watch, swallow, watch, replace, watch):
        ledger.middleware(each)

    @ledger.task(backoff=3600)
    def broken():
        raise error

    job = broken.submit()
    ledger.relay().run(until_idle=True)
    assert seen == [error] * 3
    assert outcomes(job)[0] == {Fail: "fatal", Retry: "snoozed"}.get(type(error), "failed")
    logged = {each.getMessage() for each in errors_logged(caplog) if "middleware" in each.message}
    assert logged == {f"job {job.id} (broken): the middleware replace failed after its yield"}


def test_an_error_after_the_commit_is_only_logged(ledger, task, drain, caplog):
    @ledger.middleware
    def twice(run):
        yield
        yield

    @ledger.middleware
    def late(run):
        yield
        ledger.ref("next").submit()

    job = task(lambda: 7).submit()
    drain()
    assert job.result(0) == 7
    first, second = (str(record.exc_info[1]) for record in errors_logged(caplog))
    assert "tx=None" in first and "only once" in second


def test_an_error_before_the_yield_ends_the_run(ledger, task, drain, outcomes):
    errors, seen, calls = [Retry(after=0), ValueError(), None, Fail("suspended")], [], []

    @ledger.middleware
    def outer(run):
        try:
            yield
        except Exception as error:
            seen.append(error)

    @ledger.middleware
    def gate(run):
        if error := errors[run.generation - 1]:
            raise error
        return
        yield

    job = task(lambda: calls.append(1), backoff=0).submit()
    drain()
    assert (outcomes(job), calls) == (["snoozed", "failed", "failed", "fatal"], [])
    assert "gate returned without a yield" in str(seen[2])
    assert [*seen[:2], None, seen[3]] == errors
    with pytest.raises(JobFailed, match="suspended"):
        job.result(0)


def test_its_yield_raises_a_failed_commit_and_a_timeout(ledger, drain, sql, write):
    sql("alter table writes add unique (name) deferrable initially deferred")
    seen = {}

    @ledger.middleware
    def watch(run):
        try:
            yield
        except Exception as error:
            seen[run.task] = type(error).__name__

    @ledger.task(max_attempts=1)
    def doubled():
        for _ in range(2):
            current_run().db.execute(*write("same"))

    @ledger.task(max_attempts=1, timeout=0.05)
    async def slow():
        await asyncio.Event().wait()

    doubled.submit(), slow.submit()
    drain()
    assert seen == {"doubled": "IntegrityError", "slow": "TimeoutError"}


def test_a_write_that_its_own_code_does_not_show_fails_with_the_fix(ledger, write, writes):
    def audit(run):
        run.db.execute(*write("audit"))

    @ledger.middleware
    def indirect(run):
        audit(run)
        yield

    @ledger.task
    async def handler():
        raise AssertionError("it must not run without its middleware")

    handler.submit()
    with pytest.raises(Fail, match="`run.db` appears in the generator's own body"):
        testing.drain(ledger)
    assert writes() == []


def test_without_middleware_no_error_speaks_of_it(ledger):
    @ledger.task
    async def handler():
        current_run().db.flush()

    handler.submit()
    with pytest.raises(Fail, match="must not block") as raised:
        testing.drain(ledger)
    assert "middleware" not in str(raised.value)


def test_what_a_run_says_of_its_job(ledger, drain):
    seen = []

    @ledger.middleware
    def watch(run):
        run.args.clear()
        keys = run.idempotency_key, run.idempotency_key_for("a"), run.idempotency_key_for("b")
        seen.append((run.task, run.queue, run.args, run.is_last_attempt, keys))
        yield

    @ledger.task(max_attempts=2, backoff=0)
    def charge(amount: Decimal):
        raise ValueError(amount)

    job = charge.using(queue="q").submit(Decimal("1.50"))
    drain()
    keys, args = seen[0][-1], {"amount": Decimal("1.50")}
    assert seen == [("charge", "q", args, False, keys), ("charge", "q", args, True, keys)]
    assert len(set(keys)) == 3 and job.snapshot().error.startswith("ValueError: 1.50")
    assert testing.StandInRun(idempotency_key=keys[0]).idempotency_key_for("b") == keys[2]


def test_only_a_plain_generator_of_one_argument_is_taken(ledger):
    def plain(run):
        yield

    async def awaited(run):
        yield

    def bare():
        yield

    for wrong in (print, awaited, contextlib.contextmanager(plain), bare):
        with pytest.raises(InvalidRequest, match="a middleware"):
            ledger.middleware(wrong)
    assert ledger.middleware(plain) is plain


def test_in_a_child_process_it_cannot_undo_a_result(ledger, drain, outcomes, delay_timeouts):
    delay_timeouts(lambda execution: execution.ends)

    @ledger.middleware
    def late(run):
        yield
        threading.Event().wait(0.5) if run.args["slow"] else os._exit(3)

    echo = ledger.task(name="echo", isolation="process", timeout=0.3)(lambda slow: slow)
    jobs = [echo.submit(False), echo.submit(True)]
    drain()
    assert [(job.result(0), outcomes(job)) for job in jobs] == [(False, ["done"]), (True, ["done"])]


APP = """
from jobledger import Ledger

ledger = Ledger(*{!r})
ledger.task(name="apart", isolation="process", max_attempts=1)(lambda: ledger.seen)
"""
SETUP = """
import sys
from app import ledger

def guard(run):
    ledger.seen = run.task
    yield

if "reaper" not in sys.argv[0] or {}:
    ledger.middleware(guard)
"""


@pytest.mark.parametrize("in_child", [True, False])
def test_a_new_interpreter_imports_it_or_runs_nothing(ledger, postgres_url, tmp_path, in_child):
    (tmp_path / "app.py").write_text(APP.format((postgres_url, ledger.schema)))
    (tmp_path / "guards.py").write_text(SETUP.format(in_child))
    job = ledger.ref("apart").submit()
    command = [sys.executable, "-m", "jobledger", "relay", "guards:ledger", "--until-idle"]
    subprocess.run(command, cwd=tmp_path, timeout=60)
    if in_child:
        assert job.result(0) == "apart"
    else:
        assert "does not declare middleware guard" in job.snapshot().error
