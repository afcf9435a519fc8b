"""The drain of each kind of job, and with one condition varied at a time."""

import os
import time
from urllib.parse import urlsplit

from benchmarks import bench, workload
from benchmarks.draining import drain_plain
from benchmarks.workload import TEXT, on_coroutine, on_thread
from tests.chaos.proxy import Proxy

SIZES = {"100 B": (80, 50_000), "10 kB": (10_000, 5000), "1 MB": (1_000_000, 200)}


def text_of(size: int) -> str:
    """Text that does not compress."""
    return os.urandom(size // 2).hex()


def drain_of(requests, count: int, **options) -> float:
    bench.reset()
    bench.fill(requests)
    return bench.drain(count, **options)


def vary_sizes() -> None:
    for name, (size, count) in SIZES.items():
        bench.reset()
        requests = bench.plain(on_coroutine, count, text_of(size))
        at_once = min(1000, 20_000_000 // size)
        began = time.perf_counter()
        bench.fill(requests, at_once)
        bench.report(f"submit_many, arguments of {name}", count / (time.perf_counter() - began))
        bench.report(f"drain, arguments of {name}", bench.drain(count))
        bench.report("  the relay's peak memory", bench.drain.megabytes, "MB")


def vary_conditions() -> None:
    bench.report("drain, a backlog of 1,000", drain_plain(on_coroutine, 1000))
    for task, seconds, count in [
        (workload.wait, 0.01, 40_000),
        (workload.block, 0.01, 6000),
        (workload.wait, 1, 768),
        (workload.block, 1, 96),
    ]:
        rate = drain_of((task.request(seconds) for _ in range(count)), count)
        kind = "coroutines" if task is workload.wait else "threads"
        bench.report(f"drain, {kind} that take {seconds} s", rate)
    queues = [on_coroutine.using(queue=f"queue-{n}") for n in range(100)]
    spread = (queues[n % 100].request(n, TEXT) for n in range(100_000))
    bench.report("drain, 100 queues", drain_of(spread, 100_000))
    ranked = [on_coroutine.using(priority=n) for n in range(100)]
    spread = (ranked[n % 100].request(n, TEXT) for n in range(100_000))
    bench.report("drain, 100 priorities", drain_of(spread, 100_000))
    bench.report("drain, 4 relays", drain_of(bench.plain(on_coroutine, 200_000), 200_000, relays=4))
    with Proxy(urlsplit(bench.url()).port) as proxy:
        proxy.latency = 0.0005
        env = os.environ | {"JOBLEDGER_URL": proxy.reroute(bench.url())}
        rate = drain_of(bench.plain(on_coroutine, 100_000), 100_000, env=env)
        bench.report("drain, 1 ms added to each round trip", rate)


def drain_features() -> None:
    for name, task, count in [
        ("threads", on_thread, 100_000),
        ("child processes", workload.in_child, 10_000),
        ("timers", on_coroutine.using(delay=0.001), 50_000),
    ]:
        bench.report(f"drain, {name}", drain_plain(task, count))


def main() -> None:
    vary_sizes()
    vary_conditions()
    drain_features()
