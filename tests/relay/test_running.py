"""Starting, sharing and stopping."""

import asyncio
import contextvars
import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from jobledger import InvalidRequest, LedgerError, current_run
from jobledger.cli import main
from tests.manual.pages import DOCS, section
from tests.waiting import wait_until


@pytest.mark.parametrize("kind", ["thread", "coroutine"])
def test_concurrency_is_reached_and_never_passed(ledger, kind):
    go, inside, peaks = threading.Event(), set(), []

    def enter(n):
        inside.add(n)
        peaks.append(len(inside))

    def thread(n):
        enter(n)
        go.wait(30)
        inside.remove(n)

    async def coroutine(n):
        enter(n)
        await asyncio.to_thread(go.wait, 30)
        inside.remove(n)

    work = ledger.task(thread if kind == "thread" else coroutine)
    ledger.submit_many(work.request(n) for n in range(200))
    with ledger.relay(concurrency=3):
        wait_until(lambda: len(inside) == 3)
        go.set()
        wait_until(lambda: len(peaks) == 200)
    assert max(peaks) == 3


def test_several_relays_share_the_work_and_run_each_job_once(ledger, sql):
    ran, workers, all_working = [], set(), threading.Event()

    @ledger.task
    def work(n: int):
        workers.add(current_run().id.incarnation)
        if len(workers) == 3:
            all_working.set()
        all_working.wait(20)
        ran.append(n)

    with ledger.relay(concurrency=4), ledger.relay(concurrency=4), ledger.relay(concurrency=4):
        ledger.submit_many(work.request(n) for n in range(2000))
        wait_until(lambda: sql("select count(*) from jobs where state = 'done'") == [(2000,)])
    assert len(workers) == 3
    assert Counter(ran) == Counter(range(2000))


def test_jobs_claimed_ahead_do_not_sit_in_a_busy_relay(ledger, sql):
    stuck, go = threading.Event(), threading.Event()

    @ledger.task
    def work(n: int):
        if n == 1000:
            stuck.set()
            go.wait(60)

    ledger.submit_many(work.request(n) for n in range(2000))
    with ledger.relay(concurrency=1):
        try:
            assert stuck.wait(20)
            with ledger.relay():
                pending = "select count(*) from jobs where state = 'pending'"
                wait_until(lambda: sql(pending) == [(1,)])
        finally:
            go.set()
    assert sql("select distinct failures, crashes from jobs") == [(0, 0)]


def test_what_one_handler_sets_never_reaches_the_next(ledger):
    tenant = contextvars.ContextVar("tenant", default=None)
    work = ledger.task(name="work")(lambda n: [tenant.get(), tenant.set(n)][0])
    jobs = ledger.submit_many(work.request(n) for n in range(5))
    ledger.relay(concurrency=1).run(until_idle=True)
    assert [job.result(0) for job in jobs] == [None] * 5


def test_a_run_shows_only_the_documented_names(ledger):
    rows = re.findall(r"(?m)^\|(.*?\|.*?)\|", section(DOCS / "reference/python.md", "Run"))
    documented = re.findall(r"`(\w+)", " ".join(rows))
    job = ledger.task(name="look")(lambda: dir(current_run())).submit()
    ledger.relay().run(until_idle=True)
    assert [name for name in job.result(0) if not name.startswith("_")] == sorted(documented)


def test_each_start_is_a_fresh_incarnation_and_leaves_no_thread(ledger, sql):
    work, relay = ledger.task(name="work")(lambda: 1), ledger.relay()
    before = set(threading.enumerate())
    for _ in range(2):
        with relay:
            assert relay.healthy and work.submit().result(20) == 1
            with pytest.raises(LedgerError, match="running already"):
                relay.run()
        assert not relay.healthy
    assert sql("select ended_by from incarnations") == [("left",), ("left",)]
    ledger.close()
    wait_until(
        lambda: {t.name for t in set(threading.enumerate()) - before} <= {"jobledger-watchdog"}
    )


def test_async_with_runs_coroutines_on_the_applications_loop(ledger):
    loops = []

    @ledger.task
    async def work():
        loops.append(asyncio.get_running_loop())

    async def application():
        async with ledger.relay():
            await (await work.asubmit()).aresult(20)
        await work.asubmit()
        await ledger.relay().arun(until_idle=True)
        return asyncio.get_running_loop()

    assert [asyncio.run(application())] * 2 == loops


def test_run_ends_at_stop_from_another_thread(ledger):
    work, relay = ledger.task(name="work")(lambda: 1), ledger.relay()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(relay.run)
        try:
            assert work.submit().result(20) == 1
        finally:
            relay.stop()
        running.result(20)


def test_until_idle_follows_the_jobs_that_jobs_submit(ledger, sql):
    @ledger.task
    def countdown(n: int):
        if n:
            countdown.submit(n - 1)

    countdown.submit(5)
    countdown.using(delay=3600).submit(0)
    ledger.relay().run(until_idle=True)
    states = sql("select state, count(*) from jobs group by 1 order by 1")
    assert states == [("done", 6), ("pending", 1)]


@pytest.mark.parametrize("setting", [{"concurrency": 0}, {"lease": 0}, {"grace": -1}])
def test_a_bad_setting_is_named(ledger, setting):
    with pytest.raises(InvalidRequest, match=next(iter(setting))):
        ledger.relay(**setting)


APP = """
import asyncio, os, pathlib, time
from jobledger import Ledger

ledger = Ledger(schema=os.environ["SCHEMA"])

@ledger.task
def until_told() -> str:
    pathlib.Path("until_told.began").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return "finished"

@ledger.task
async def endless():
    pathlib.Path("endless.began").touch()
    await asyncio.Event().wait()
"""


@pytest.fixture
def start_relay(ledger, postgres_url, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    started = []

    def start_relay(*options):
        command = ["-X", "dev", "-m", "jobledger", "relay", "app:ledger", "--url", postgres_url]
        started.append(
            subprocess.Popen(
                [sys.executable, *command, *options],
                cwd=tmp_path,
                env=os.environ | {"SCHEMA": ledger.schema},
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return started[-1]

    yield start_relay
    for process in started:
        with process:
            process.kill()


def test_sigterm_finishes_what_it_can_and_hands_back_the_rest(ledger, start_relay, sql, tmp_path):
    finishing, waiting = (ledger.ref("until_told").submit() for _ in range(2))
    endless = ledger.ref("endless").submit()
    relay = start_relay("--concurrency", "1", "--grace", "2")
    wait_until(lambda: len(list(tmp_path.glob("*.began"))) == 2, 60)
    relay.send_signal(signal.SIGTERM)
    assert any("finishing 2 runs" in line for line in relay.stderr)
    (tmp_path / "go").touch()
    log = relay.stderr.read()
    assert relay.wait(30) == 0
    assert "Warning" not in log and "Traceback" not in log
    assert finishing.result(0) == "finished"
    for job in (waiting.snapshot(), endless.snapshot()):
        assert (job.state, job.failures, job.crashes) == ("pending", 0, 0)
    assert sql("select 1 from runs where ended_at is null") == []
    assert sql("select ended_by from incarnations") == [("left",)]


def test_the_command_drains_its_queue_and_exits(ledger, start_relay, tmp_path):
    (tmp_path / "go").touch()
    mine = ledger.ref("until_told").using(queue="mine").submit()
    other = ledger.ref("until_told").submit()
    relay = start_relay("--queue", "mine", "--until-idle", "--lease", "5")
    assert "queues mine" in relay.communicate(timeout=60)[1]
    assert (relay.returncode, mine.result(0), other.snapshot().state) == (0, "finished", "pending")


@pytest.mark.parametrize(
    ("target", "cause"),
    [("app.py", "MODULE:LEDGER"), ("absent:ledger", "no module"), ("json:loads", "no Ledger")],
)
def test_a_wrong_target_is_explained(target, cause, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    answer = CliRunner().invoke(main, ["relay", target])
    assert answer.exit_code == 2 and cause in answer.output
