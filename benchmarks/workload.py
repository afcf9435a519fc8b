"""The application that the benchmarks' relays run, on default settings."""

import asyncio
import os
import random
import signal
import time
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from jobledger import Ledger, current_run

SCHEMA = "bench"
# With `n`, about 100 bytes of JSON.
TEXT = "x" * 80

ledger = Ledger(schema=SCHEMA)


def say(word: object) -> None:
    """Tell the benchmark, which reads this process's output, what happened and when."""
    os.write(1, f"{word} {time.monotonic()}\n".encode())


@ledger.task
async def on_coroutine(n: int, text: str) -> None:
    pass


@ledger.task
async def on_coroutine_too(n: int, text: str) -> None:
    pass


@ledger.task
def on_thread(n: int, text: str) -> None:
    pass


@ledger.task(isolation="process")
def in_child(n: int, text: str) -> None:
    pass


@ledger.task(global_concurrency=200)
async def limited(n: int, text: str) -> None:
    pass


@ledger.task(group_concurrency=5, group_rate=(10, 1))
async def group_limited(n: int, text: str) -> None:
    pass


@ledger.task(name="hourly", group_rate=(1, 3600))
async def hourly() -> None:
    pass


@ledger.task
async def wait(seconds: float) -> None:
    await asyncio.sleep(seconds)


@ledger.task
def block(seconds: float) -> None:
    time.sleep(seconds)


@ledger.task
async def announce(n: int) -> None:
    say(n)


@ledger.task
async def linger(n: int) -> None:
    say("started")
    try:
        await asyncio.sleep(60)
    finally:
        say("stopped")


@ledger.task
def write_row(n: int, text: str) -> None:
    from benchmarks.rows import Row

    current_run().db.add(Row(n=n, text=text))


@ledger.task
async def emit_chunks(n: int, text: str) -> None:
    for _ in range(n):
        await current_run().aemit(text)


@ledger.task
def emit_chunks_on_thread(n: int, text: str) -> None:
    for _ in range(n):
        current_run().emit(text)


@ledger.task
async def emit_times(n: int) -> None:
    for _ in range(n):
        await asyncio.sleep(random.uniform(0.01, 0.04))
        await current_run().aemit(time.monotonic())


def add_one(n: int) -> int:
    return n + 1


@ledger.task
async def five_async_steps(n: int, text: str) -> int:
    run = current_run()
    for name in "abcde":
        n = await run.astep(name, add_one, n)
    return n


@ledger.task
def five_steps(n: int, text: str) -> int:
    run = current_run()
    for name in "abcde":
        n = run.step(name, add_one, n)
    return n


@ledger.task
async def async_follow_up(n: int, text: str) -> None:
    await on_coroutine.asubmit(n, text)


@ledger.task
def follow_up(n: int, text: str) -> None:
    on_thread.submit(n, text)


@ledger.task
async def publish(n: int, text: str) -> None:
    await ledger.apublish("bench.sent", {"n": n, "text": text})


@dataclass
class Line:
    n: int
    text: str


@ledger.bulk_task(backoff=0)
def insert_rows(lines: list[Line]) -> None:
    from benchmarks.rows import INSERT_MANY

    run = current_run()
    values = {"n": [line.n for line in lines], "text": [line.text for line in lines]}
    run.db.execute(INSERT_MANY, values)
    if "bad" in values["text"] and run.jobs[values["text"].index("bad")].attempt == 1:
        raise ValueError("a bad job")


@ledger.task
def insert_row(n: int, text: str) -> None:
    from benchmarks.rows import INSERT

    current_run().db.execute(INSERT, {"n": n, "text": text})


@ledger.task
async def async_insert_row(n: int, text: str) -> None:
    from benchmarks.rows import INSERT

    await current_run().async_db.execute(INSERT, {"n": n, "text": text})


@ledger.task
async def kill() -> None:
    await asyncio.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


@ledger.task
async def bill(n: int, zip: str, amount: Decimal, due: date, name: str) -> None:
    pass
