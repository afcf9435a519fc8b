"""Groups: draining many of them, and a newcomer beside one long backlog."""

import statistics
import time

from benchmarks import bench
from benchmarks.draining import JOBS, drain_plain
from benchmarks.workload import SCHEMA, TEXT, group_limited, ledger, on_coroutine, wait

GROUPS = 100_000
BACKLOG = 1_000_000
# How long each job of the backlog holds its slot.
JOB_SECONDS = 0.3

# From the first end of a run after the job's submit, to the end of that job, which does nothing.
# The 5 ms are for the submit to commit.
SINCE_FREE_SLOT = f"""
select date_part('epoch', r.ended_at - (
    select least(min(settled_at), r.ended_at) from {SCHEMA}._outcome
    where settled_at > j.accepted_at + interval '5 ms'))
from {SCHEMA}.jobs j, {SCHEMA}.runs r where j.id = %s and r.job_id = %s"""


def drain_grouped(task, count: int) -> float:
    bench.reset()
    bench.fill(task.using(group=f"group-{n % GROUPS}").request(n, TEXT) for n in range(count))
    return bench.drain(count)


def newcomers_waits() -> list[float]:
    """Two relays have one slot each, and one group's jobs keep both busy."""
    bench.reset()
    request = wait.using(group="large").request(JOB_SECONDS)
    bench.fill((request for _ in range(BACKLOG)), size=10_000)
    waits = []
    with bench.relay("--concurrency", 1), bench.relay("--concurrency", 1):
        for n in range(20):
            time.sleep(JOB_SECONDS * (1 + n / 20))
            job = wait.using(group=f"new-{n}").submit(0)
            job.result(60)
            waits.append(bench.sql(SINCE_FREE_SLOT, job.id, job.id)[0][0] * 1000)
    return waits


def start_beside_blocked_groups() -> list[float]:
    """100,000 groups have a job each that their rate holds back."""
    bench.reset()
    task = ledger.ref("hourly")
    bench.fill(task.using(group=f"group-{n % GROUPS}").request() for n in range(2 * GROUPS))
    waits = []
    with bench.relay(), bench.relay():
        done = f"select sum(jobs) from {SCHEMA}.totals"
        bench.until(lambda: bench.sql(done) == [(GROUPS,)], seconds=30, pause=0.2)
        for n in range(20):
            time.sleep(0.05)
            began = time.monotonic()
            task.using(group=f"new-{n}").submit().result(60)
            waits.append((time.monotonic() - began) * 1000)
    return waits


def drains(count: int) -> None:
    bench.compare_all(
        {
            f"drain {count:,} over 100,000 groups": lambda: drain_grouped(on_coroutine, count),
            "  with both limits": lambda: drain_grouped(group_limited, count),
        },
        plain=lambda: drain_plain(on_coroutine),
    )


def newcomers() -> None:
    for name, measure in (
        ("free slot to a new group's result, behind 1,000,000", newcomers_waits),
        ("submit to result, beside 100,000 groups at their rate", start_beside_blocked_groups),
    ):
        waits = measure()
        bench.report(f"{name}: p50", statistics.median(waits), "ms")
        bench.report("  the slowest of 20", max(waits), "ms")


def main() -> None:
    drains(JOBS)
    drains(2 * JOBS)
    newcomers()
