"""How fast one relay empties a backlog, beside PgQueuer."""

from benchmarks import bench, peer_pgqueuer
from benchmarks.workload import on_coroutine, on_thread

JOBS = 100_000


def drain_plain(task, count: int = JOBS) -> float:
    bench.reset()
    bench.fill(bench.plain(task, count))
    return bench.drain(count)


def main() -> None:
    for task in (on_coroutine, on_thread):
        bench.compare(
            f"drain 100,000, {task.name}",
            lambda task=task: drain_plain(task),
            PgQueuer=lambda task=task: peer_pgqueuer.drain_rate(JOBS, task.name),
        )
        bench.report("  the relay's peak memory", bench.drain.megabytes, "MB")
