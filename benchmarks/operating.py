"""What an operator's questions cost in a large ledger, and pruning beside a relay."""

import statistics
import time
from collections.abc import Callable

from benchmarks import bench
from benchmarks.history import JOBS, SETTLED, add_settled, drain_backlog
from benchmarks.shells import command, run_command, server
from benchmarks.workload import SCHEMA, on_coroutine

QUESTIONS = {
    "a job by ID": "jobs where id = 2500000",
    "jobs by key": "jobs where key = 'key-500'",
    "a job by event ID": "jobs where event_id = 'event-2500000'",
    "the latest failures": "jobs where state = 'failed' order by settled_at desc limit 50",
    "queues": "queues",
    "faults": "faults",
}
PAGES = [
    *("", "jobs", "jobs?state=failed", "jobs?state=pending", "jobs?key=key-500", "jobs/2500000"),
    *("faults", "keys", "relays", "batches", "audit", "metrics"),
]


def report_time(name: str, work: Callable[[], object]) -> None:
    times = [1000 / bench.rate(1, work) for _ in range(5)]
    bench.report(name, statistics.median(times), "ms")


def time_pages() -> None:
    with server() as request:
        for page in PAGES:
            report_time(f"GET /{page}", lambda page=page: request(f"/{page}"))


def time_questions() -> None:
    def ask(question: str) -> Callable[[], object]:
        return lambda: bench.sql(f"select * from {SCHEMA}.{question}")

    bench.reset()
    add_settled(SETTLED)
    bench.fill(bench.plain(on_coroutine, 100_000))
    for name, question in QUESTIONS.items():
        report_time(f"5,000,000 settled, 100,000 pending: {name}", ask(question))
    time_pages()
    for args in ("--help", "status", "jobs --state failed", "show 2500000"):
        report_time(f"jobledger {args}", lambda args=args: run_command(*args.split()))
    bench.fill(bench.plain(on_coroutine, 900_000), 10_000)
    report_time("1,000,000 pending: queues", ask("queues"))


def time_pruning() -> None:
    bench.reset()
    add_settled(1_000_000)
    alone = drain_backlog()
    bench.fill(bench.plain(on_coroutine, JOBS))
    bench.sql("checkpoint")
    began = time.perf_counter()
    with command("prune", "--older-than", "1h") as pruning:
        beside = bench.drain(JOBS)
        outlasted = pruning.poll() is None
    bench.report("prune 1,000,000", 1_000_000 / (time.perf_counter() - began))
    if bench.sql(f"select count(*) from {SCHEMA}._job") != [(2 * JOBS + 10_000,)]:
        raise RuntimeError("the pruning is incomplete")
    name = "  a drain beside it" + ("" if outlasted else " (which outlasted it)")
    bench.report(f"{name}, of the rate alone", 100 * beside / alone, "%")


def main() -> None:
    time_questions()
    time_pruning()
