"""Jobs that write a row through Django's ORM, beside a bare loop and Procrastinate's Django app."""

import os
import subprocess
from functools import partial

from benchmarks import bench
from benchmarks.workload import SCHEMA

APP_SCHEMA = "bench_django"
ROWS = f"{APP_SCHEMA}.django_app_row"
PEERS_WORKERS = 10


def start(*words: object, peer: bool = False) -> subprocess.Popen:
    more = {"DJANGO_SETTINGS_MODULE": "benchmarks.django_app.settings", "PEER": "1" * peer}
    return bench.python("django", *words, env=os.environ | more, stdout=subprocess.DEVNULL)


def manage(*words: object, peer: bool = False) -> None:
    if status := start(*words, peer=peer).wait():
        raise RuntimeError(f"{words} exited with {status}")


def rate(contestant: str, count: int = 8000) -> float:
    """From the first row to the last."""
    bench.sql(f"drop schema if exists {SCHEMA}, {APP_SCHEMA} cascade; create schema {APP_SCHEMA}")
    peer = contestant == "procrastinate"
    manage("prepare", contestant, count, peer=peer)
    if peer:
        manage("procrastinate", "worker", "--one-shot", "--concurrency", PEERS_WORKERS, peer=True)
    elif not contestant.endswith("loop"):
        manage("relay", "--until-idle", "--log-level", "error")
    ((rows, seconds),) = bench.sql(
        f"select count(*), date_part('epoch', max(at) - min(at)) from {ROWS}"
    )
    if rows != count:
        raise RuntimeError(f"{contestant} left {rows} rows, not {count}")
    return count / seconds


def main() -> None:
    bench.compare_all(
        {
            "one ORM row, a def handler": partial(rate, "blocking"),
            "one ORM row, an async def handler": partial(rate, "awaiting", 1500),
            "one ORM row, django.tasks": partial(rate, "enqueued", 4000),
        },
        loop=partial(rate, "loop", 3000),
        marking_loop=partial(rate, "marking_loop", 3000),
        Procrastinate=partial(rate, "procrastinate", 1500),
    )
    bench.sql(f"drop schema {APP_SCHEMA} cascade")
