"""Jobs that wait: for children, beside DBOS; for a signal; and a million at once."""

import statistics
import time
from functools import partial

import psycopg

from benchmarks import bench, peer_dbos, workload
from benchmarks import workflow_app as app
from benchmarks.workload import SCHEMA, TEXT

APP, SUSPENDED = "workflow_app", 1_000_000


def parents(task, count: int, children: int = 10) -> float:
    bench.reset()
    bench.fill(task.request(children, TEXT) for _ in range(count))
    rate = bench.drain(count * (1 + children), app=APP) / (1 + children)
    results = bench.sql(f"select distinct result::text from {SCHEMA}.jobs where parent_id is null")
    if results != [(str(sum(range(children))),)]:
        raise RuntimeError(f"the parents returned {results}")
    return rate


def ten_children() -> None:
    bench.compare_all(
        {
            "parents of ten children, coroutines": partial(parents, app.async_parent, 5000),
            "parents of ten children, threads": partial(parents, app.parent, 5000),
        },
        DBOS=partial(peer_dbos.ten_children_rate, 200),
    )


def many_children() -> None:
    for count in (10_000, 100_000):
        bench.report(f"one parent of {count:,} children", 1 / parents(app.parent, 1, count), "s")


def resumed(task, steps: int, count: int, send) -> list[tuple[float, float]]:
    """Each job is sent its signal once it is suspended and the relay has gone quiet."""
    results = []
    for _ in range(count):
        job = task.submit(steps)
        bench.until(lambda job=job: job.snapshot().waiting_on.startswith("signal"), pause=0.01)
        time.sleep(0.05)
        send(job)
        results.append(job.result(10))
    return results


def signals() -> None:
    """The time starts just before the send, so it includes that."""

    def at_once(job) -> None:
        job.send("go", time.time())

    def in_transaction(job) -> None:
        job.send("go", time.time(), tx=db)
        db.commit()

    bench.reset()
    with bench.relay(app=APP), psycopg.connect(bench.url()) as db:
        for kind, task in (("threads", app.receive), ("coroutines", app.async_receive)):
            for how, send in (("a send", at_once), ("a send with tx", in_transaction)):
                p50, p99 = bench.percentiles([s for s, _ in resumed(task, 0, 100, send)])
                bench.report(f"from {how} to the next line, {kind}, p50", p50, f"ms; p99 {p99:.1f}")
            for steps, count in ((1000, 5), (10_000, 1)):
                seconds = statistics.median(s for _, s in resumed(task, steps, count, at_once))
                bench.report(f"replaying {steps:,} steps, {kind}", seconds * 1000, "ms")


def database(waiting: int):
    """The one that holds so many suspended jobs."""
    return bench.on_database(f"{bench.url().rpartition('/')[0]}/bench_waiting_{waiting}")


def suspend(count: int) -> None:
    """Half of them have a deadline."""
    bench.sql(f"drop database if exists bench_waiting_{count} with (force)")
    bench.sql(f"create database bench_waiting_{count}")
    with database(count):
        bench.reset()
        bench.fill(bench.plain(app.suspend, count), 10_000)
        bench.peak_megabytes(bench.start_relay("--until-idle", app=APP))
        waiting = bench.sql(f"select waiting from {SCHEMA}.queues where name = 'default'")
        if waiting != [(count,)]:
            raise RuntimeError(f"{waiting} jobs are suspended, not {count}")
        bench.sql("vacuum analyze")


def beside_suspended(count: int) -> None:
    def drain(waiting: int) -> float:
        with database(waiting):
            bench.fill(bench.plain(workload.on_coroutine, 200_000))
            bench.sql("checkpoint")
            return bench.drain(200_000, app=APP)

    for waiting in (count, 0):
        with database(waiting), bench.relay(app=APP) as relay:
            time.sleep(3)
            bench.report(f"an idle relay beside {waiting:,}", bench.megabytes(relay.pid), "MB")
    name = f"no-op jobs beside {count:,} suspended"
    bench.compare(name, partial(drain, count), alone=partial(drain, 0))


def main() -> None:
    ten_children()
    many_children()
    signals()
    for count in (SUSPENDED, 0):
        suspend(count)
    beside_suspended(SUSPENDED)
    for count in (SUSPENDED, 0):
        bench.sql(f"drop database bench_waiting_{count} with (force)")
