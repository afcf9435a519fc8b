"""The application under test. Relays serve it, and the submitter calls it.

Every task takes `n`, the submitter's number for the job. A handler notes its start and end in a
journal file, which no fault can roll back, and returns `[n, generation]`.
"""

import asyncio
import logging
import os
import signal
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sqlalchemy import text

from jobledger import Backoff, Fail, Ledger, WaitTimeout, current_run
from jobledger.delivery import Amqp, Message, RedisStream, Webhook
from tests.chaos.records import (
    CHUNKS,
    CONCURRENCY,
    GROUP_CONCURRENCY,
    GROUP_RATE,
    PARTS,
    RATE,
    RELEASES,
)

# No constraint, so that a doubled write lands and can be seen.
TABLES = """
create table writes (id bigserial, n bigint, label text, generation bigint, key text, message text);
create table bundles (first bigint primary key)
"""
WEBHOOK_SECRET = "whsec_Y2hhb3MgaGFybmVzcywgbm90IGEgc2VjcmV0"
STREAM = QUEUE = "orders"

_WRITE = text(
    "insert into writes (n, label, generation, key, message) "
    "values (:n, :label, :generation, :key, :message)"
)
_PERSISTENT = {"max_attempts": 10_000, "backoff": Backoff(0.05, 2, 1)}

ledger = Ledger()

if os.environ.get("CHAOS_WITHOUT_WARNINGS"):
    logging.getLogger("jobledger.relay").addFilter(lambda line: line.levelno != logging.WARNING)


def task(**options):
    return ledger.task(**_PERSISTENT | options)


@cache
def _journal():
    return os.open(os.environ["CHAOS_JOURNAL"], os.O_WRONLY | os.O_APPEND)


def _note(what, n):
    run = current_run()
    line = f"{what} {run.job_id} {run.generation} {n} {os.getpid()} {time.time()}\n"
    os.write(_journal(), line.encode())


@contextmanager
def witnessed(n):
    _note("began", n)
    try:
        yield [n, current_run().generation]
    finally:
        _note("ended", n)


def _row(n, label, key=None, message=None):
    generation = current_run().generation
    return {"n": n, "label": label, "generation": generation, "key": key, "message": message}


def write(n: int, label: str = "result") -> None:
    current_run().db.execute(_WRITE, _row(n, label))


async def awrite(n: int, label: str = "result") -> None:
    await current_run().async_db.execute(_WRITE, _row(n, label))


@task()
def in_thread(n: int, seconds: float):
    with witnessed(n) as result:
        time.sleep(seconds)
        return result


@task()
async def in_coroutine(n: int, seconds: float):
    with witnessed(n) as result:
        await asyncio.sleep(seconds)
        return result


@task(isolation="process", queue="children")
def in_child(n: int, seconds: float):
    with witnessed(n) as result:
        time.sleep(seconds)
        write(n)
        return result


@task()
def writes_late(n: int, seconds: float):
    """If its relay is replaced meanwhile, only the fence keeps this write out."""
    with witnessed(n) as result:
        time.sleep(seconds)
        write(n)
        return result


@task()
async def writes_early(n: int, seconds: float):
    with witnessed(n) as result:
        await awrite(n)
        await asyncio.sleep(seconds)
        return result


@task()
def fails_once(n: int, seconds: float):
    with witnessed(n) as result:
        write(n)
        time.sleep(seconds)
        if current_run().attempt == 1:
            raise ValueError("as planned")
        return result


@task()
def fails(n: int, seconds: float):
    with witnessed(n):
        write(n)
        follow_up.submit(n)
        time.sleep(seconds)
        raise Fail("as planned")


def _wait_until_stopped():
    while not current_run().stopping:
        time.sleep(0.02)


@task(timeout=1)
def overruns_once(n: int, seconds: float):
    """It ignores its timeout, so only the ledger keeps its first write out."""
    with witnessed(n) as result:
        if current_run().attempt == 1:
            _wait_until_stopped()
        write(n)
        return result


@task(timeout=0.3, max_attempts=2)
async def overruns(n: int, seconds: float):
    with witnessed(n):
        await awrite(n)
        await asyncio.Event().wait()


@task()
def runs_until_stopped(n: int, seconds: float):
    """It ignores its cancel, so only the ledger keeps its write out."""
    with witnessed(n) as result:
        _wait_until_stopped()
        write(n)
        return result


@task()
async def blocks_the_loop(n: int, seconds: float):
    with witnessed(n) as result:
        time.sleep(seconds)
        return result


def _relay_pid():
    return int(Path(os.environ["CHAOS_JOURNAL"]).with_suffix(".pid").read_text())


def _kill(pid):
    # Tells the rig that this death is no fault of the relay's.
    Path(os.environ["CHAOS_JOURNAL"]).with_name(f"poisoned-{pid}").touch()
    os.kill(pid, signal.SIGKILL)


@task()
def kills_its_process(n: int, seconds: float):
    """That is its relay, until the job is isolated."""
    with witnessed(n):
        _kill(os.getpid())


@task()
def kills_its_relay(n: int, seconds: float):
    """From a child process too, as a job does that takes all of its container's memory."""
    with witnessed(n):
        _kill(_relay_pid())
        threading.Event().wait()


@task()
def has_follow_up(n: int, seconds: float):
    with witnessed(n) as result:
        follow_up.submit(n)
        time.sleep(seconds)
        write(n)
        return result


@task()
async def follow_up(n: int):
    await awrite(n, "follow-up")


@task()
def only_follows_up(n: int, seconds: float):
    """It has no transaction, so its follow-up is stored with its result."""
    with witnessed(n) as result:
        follow_up.submit(n)
        time.sleep(seconds)
        return result


@task()
async def publishes(n: int, seconds: float):
    with witnessed(n) as result:
        await ledger.apublish("follow.up", {"n": n})
        await asyncio.sleep(seconds)
        return result


@task()
async def follows_up_in_a_step(n: int, seconds: float):
    async def submit() -> None:
        await follow_up.asubmit(n)
        await asyncio.sleep(seconds / 2)

    with witnessed(n) as result:
        await current_run().astep("submit", submit)
        await asyncio.sleep(seconds / 2)
        return result


@task()
def records_late(n: int, seconds: float):
    """If its relay is replaced meanwhile, only the fence keeps its records out."""
    run = current_run()
    with witnessed(n) as result:
        time.sleep(seconds)
        run.step(f"of run {run.generation}", int, n)
        for chunk in range(CHUNKS):
            run.emit([run.generation, chunk])
        run.progress(1)
        return result


@task(isolation="process", queue="children")
def records_in_child(n: int, seconds: float):
    with witnessed(n) as result:
        current_run().step("submit", lambda: follow_up.submit(n).id)
        time.sleep(seconds)
        return result


@dataclass
class Line:
    n: int
    seconds: float


@ledger.bulk_task(size=20, **_PERSISTENT)
def in_bulk(lines: list[Line]) -> None:
    """One job in twenty fails its first attempt, which splits the call."""
    run = current_run()
    time.sleep(lines[0].seconds)
    for line, job in zip(lines, run.jobs, strict=True):
        row = {"n": line.n, "label": "bulk", "generation": 0, "key": None, "message": None}
        run.db.execute(_WRITE, row)
        if line.n % 20 == 0 and job.attempt == 1:
            raise ValueError("as planned")


@task()
def has_steps(n: int, seconds: float):
    with witnessed(n) as result:
        for step in ("step 1", "step 2"):
            current_run().step(step, write, n, step)
            time.sleep(seconds / 2)
        write(n)
        return result


@task()
async def has_async_steps(n: int, seconds: float):
    with witnessed(n) as result:
        for step in ("step 1", "step 2"):
            await current_run().astep(step, awrite, n, step)
            await asyncio.sleep(seconds / 2)
        await awrite(n)
        return result


@task()
async def part(n: int, number: int) -> int:
    await awrite(n, f"part {number}")
    return number


def _write_once(n: int, label: str) -> int:
    write(n, label)
    return current_run().generation


def _answer_to(name, n, seconds):
    run = current_run()
    match name:
        case "parts":
            return run.gather(name, [part.request(n, number) for number in range(PARTS)])
        case "first":
            return run.receive(name, "value")
        case "second":
            try:
                return run.receive(name, "value", timeout=seconds)
            except WaitTimeout:
                return "timeout"
        case "nap":
            return run.sleep(name, seconds)
    return run.step(name, _write_once, n, name)


@task()
def workflow(n: int, seconds: float):
    with witnessed(n) as result:
        for name in RELEASES[int(os.environ["CHAOS_RELEASE"])]:
            _note(f"{name}={_answer_to(name, n, seconds)}".replace(" ", ""), n)
        write(n)
        return result


@task(on_crash="hold")
def at_most_once(n: int, seconds: float):
    with witnessed(n) as result:
        time.sleep(seconds)
        return result


@task(global_concurrency=CONCURRENCY)
async def few_at_once(n: int, seconds: float):
    with witnessed(n) as result:
        await asyncio.sleep(seconds)
        return result


@task(global_rate=RATE)
async def few_a_second(n: int, seconds: float):
    with witnessed(n) as result:
        await asyncio.sleep(seconds)
        return result


@task(group_concurrency=GROUP_CONCURRENCY)
async def few_in_a_group(n: int, seconds: float):
    with witnessed(n) as result:
        await asyncio.sleep(seconds)
        return result


@task(group_rate=GROUP_RATE)
async def few_a_second_in_a_group(n: int, seconds: float):
    with witnessed(n) as result:
        await asyncio.sleep(seconds)
        return result


@task()
async def streams(n: int, seconds: float):
    with witnessed(n) as result:
        for chunk in range(CHUNKS):
            await current_run().aemit([current_run().generation, chunk])
            await asyncio.sleep(seconds / CHUNKS)
        return result


@task()
def final(n: int, batch: str, members: int):
    with witnessed(n) as result:
        states = [member.state for member in ledger.batch(batch).outcomes()]
        if len(states) != members or "pending" in states:
            raise Fail(f"expected {members} settled members, and found {states}")
        write(n)
        return result


@task()
async def tick():
    pass


@task()
def receive(message: Message):
    current_run().db.execute(_WRITE, _row(message.payload["n"], "message", message.key, message.id))


ledger.schedule("every-second", tick.request(), cron="* * * * * *")
ledger.subscribe("task", "order.*", receive)
ledger.subscribe("follow-up", "follow.up", follow_up)
_DELIVERY = _PERSISTENT | {"timeout": 5}
if url := os.environ.get("CHAOS_WEBHOOK"):
    ledger.subscribe("webhook", "order.*", Webhook(url, secret=WEBHOOK_SECRET, **_DELIVERY))
if url := os.environ.get("CHAOS_REDIS"):
    ledger.subscribe("redis", "order.*", RedisStream(url, STREAM, **_DELIVERY))
if url := os.environ.get("CHAOS_RABBITMQ"):
    ledger.subscribe("rabbitmq", "order.*", Amqp(url, **_DELIVERY))
