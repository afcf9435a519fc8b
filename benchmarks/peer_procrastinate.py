"""Procrastinate, whose locks order jobs by key."""

import subprocess
import sys

import procrastinate
import uvloop

from benchmarks import bench
from benchmarks.workload import TEXT, say

SCHEMA = "bench_procrastinate"
CONCURRENCY = 30

app = procrastinate.App(
    connector=procrastinate.PsycopgConnector(
        conninfo=bench.url(), kwargs={"options": f"-c search_path={SCHEMA}"}, max_size=10
    )
)


@app.task(name="work")
async def work(n: int, text: str, announce: bool) -> None:
    if announce:
        say(n)


async def fill(count: int, keys: int) -> None:
    bench.sql(f"drop schema if exists {SCHEMA} cascade; create schema {SCHEMA}")
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        jobs = [
            work.configure(lock=f"key-{n % keys}").make_new_job(
                n=n, text=TEXT, announce=n in (0, count - 1)
            )
            for n in range(count)
        ]
        await app.job_manager.batch_defer_jobs_async(jobs)
    bench.sql(f"analyze {SCHEMA}.procrastinate_jobs")


def drain_rate(count: int, keys: int) -> float:
    uvloop.run(fill(count, keys))
    with bench.stopping(bench.python(__name__, stdout=subprocess.PIPE)) as worker:
        first, last = (float(worker.stdout.readline().split()[1]) for _ in range(2))
    return count / (last - first)


async def serve() -> None:
    async with app.open_async():
        await app.run_worker_async(concurrency=CONCURRENCY)


if __name__ == "__main__":
    sys.exit(uvloop.run(serve()))
