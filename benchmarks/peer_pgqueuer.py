"""PgQueuer at its best: asyncpg and uvloop; a pool of 4 and batches of 1,000 for throughput; one
connection and batches of 10 for latency."""

import asyncio
import gc
import json
import subprocess
import sys
import time

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager
from pgqueuer.types import QueueExecutionMode

from benchmarks import bench
from benchmarks.workload import TEXT, say


async def install() -> tuple[asyncpg.Connection, Queries]:
    connection = await asyncpg.connect(bench.url())
    queries = Queries(AsyncpgDriver(connection))
    if await connection.fetchval("select to_regclass('pgqueuer')"):
        await queries.uninstall()
    await queries.install()
    await connection.execute("checkpoint")
    return connection, queries


def submit_rate(count: int, entrypoint: str = "on_coroutine") -> float:
    async def submit() -> float:
        connection, queries = await install()
        gc.collect()
        began = time.perf_counter()
        for chunk in bench.chunks(range(count), 1000):
            payloads = [json.dumps({"n": n, "text": TEXT}).encode() for n in chunk]
            await queries.enqueue([entrypoint] * len(chunk), payloads, [0] * len(chunk))
        seconds = time.perf_counter() - began
        await connection.close()
        return count / seconds

    return uvloop.run(submit())


def drain_rate(count: int, entrypoint: str) -> float:
    """From its first handler to its last, which leaves its first claim and last write uncounted."""
    submit_rate(count, entrypoint)
    with bench.python(__name__, count, stdout=subprocess.PIPE) as worker:
        first, last = (float(worker.stdout.readline().split()[1]) for _ in range(2))
    return count / (last - first)


async def work(count: int) -> None:
    if count:
        driver = AsyncpgPoolDriver(await asyncpg.create_pool(bench.url(), min_size=4, max_size=4))
    else:
        driver = AsyncpgDriver(await asyncpg.connect(bench.url()))
    manager = QueueManager(Queries(driver))
    seen = 0

    def record() -> None:
        nonlocal seen
        seen += 1
        if seen in (1, count):
            say(seen)

    @manager.entrypoint("on_coroutine")
    async def on_coroutine(job) -> None:
        record()

    @manager.entrypoint("on_thread")
    async def on_thread(job) -> None:
        await asyncio.to_thread(int)
        record()

    @manager.entrypoint("announce")
    async def announce(job) -> None:
        say(job.id)

    if count:
        await manager.run(batch_size=1000, mode=QueueExecutionMode.drain)
    else:
        await manager.run(batch_size=10)


if __name__ == "__main__":
    uvloop.run(work(int(sys.argv[1])))
