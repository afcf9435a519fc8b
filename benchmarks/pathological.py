"""Loads that are large in one dimension, and how long unrelated jobs take to start beside each."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psycopg

from benchmarks import bench
from benchmarks.latency import read_start
from benchmarks.workload import (
    SCHEMA,
    TEXT,
    announce,
    ledger,
    linger,
    on_coroutine,
    on_coroutine_too,
    write_row,
)
from jobledger import Ledger
from jobledger.features.messages.routing import add_subscriptions

TIMER_DELAY = 0.05


@contextmanager
def beside_unrelated_jobs(name: str, relay) -> Iterator[None]:
    """Reports how long the block takes, and the slowest starts of a keyed job and a timer in it."""
    keyed, timers, ended = [], [], threading.Event()

    def delay_of(task) -> float:
        began = time.monotonic()
        task.using(priority=1_000_000).submit(0)
        return read_start(relay) - began

    def probe() -> None:
        while not keyed or not ended.wait(0.05):
            keyed.append(delay_of(announce.using(key="unrelated")))
            timers.append(delay_of(announce.using(delay=TIMER_DELAY)) - TIMER_DELAY)

    prober, began = threading.Thread(target=probe, daemon=True), time.monotonic()
    prober.start()
    try:
        yield
    finally:
        ended.set()
    bench.report(name, time.monotonic() - began, "s")
    prober.join()
    bench.report("  slowest start of an unrelated keyed job", max(keyed) * 1000, "ms")
    bench.report("  slowest start of an unrelated timer", max(timers) * 1000, "ms")


@contextmanager
def new_relay() -> Iterator:
    bench.reset()
    with bench.relay("--grace", 0) as relay:
        yield relay


def until_none(rows: str) -> None:
    bench.until(lambda: not bench.sql(f"select 1 from {SCHEMA}.{rows} limit 1"), pause=0.1)


def subscribe(patterns: list[str]) -> None:
    """No relay serves these subscriptions, so only the routing is measured."""
    other = Ledger(bench.url(), SCHEMA)
    for number, pattern in enumerate(patterns):
        other.subscribe(f"s{number}", pattern, on_coroutine)
    ledger._database.run(add_subscriptions(other._registry.tasks.values()))


def publish(count: int, topics: int, size: int = 100) -> None:
    bench.sql(
        f"select count({SCHEMA}.publish('t' || mod(n, %s) || '.x', to_json(repeat('x', %s)))) "
        "from generate_series(1, %s) n",
        *(topics, size, count),
    )


def route(name: str, patterns: list[str], count: int, topics: int, size: int) -> None:
    with new_relay() as relay:
        subscribe(patterns)
        with beside_unrelated_jobs(name, relay):
            publish(count, topics, size)
            until_none("_outbox where waits_for = 'message'")


def wide_publish() -> None:
    route("route 1,000 messages of 9 kB to 130 subscriptions", ["t0.*"] * 130, 1000, 1, 9000)


def many_patterns() -> None:
    patterns = [f"t{n}.*" if n % 2 else f"*.y{n}" for n in range(999)] + ["#"]
    route("route 3,000 messages of 300 topics by 1,000 patterns", patterns, 3000, 300, 100)


def late_subscription() -> None:
    with new_relay() as relay:
        publish(50_000, 10)
        until_none("_outbox where waits_for = 'message'")
        with beside_unrelated_jobs("subscribe to 50,000 unrouted messages", relay):
            subscribe(["#"])
            until_none("_outbox where waits_for = 'unrouted'")
            until_none("_outbox where waits_for = 'message'")


def wake_tags() -> None:
    timer = on_coroutine.using(key="k", delay=3600)
    with new_relay() as relay, beside_unrelated_jobs("set 20,000 wake tags on one key", relay):
        bench.fill((timer.using(wake=f"w{n}").request(n, TEXT) for n in range(20_000)), 20_000)
        until_none("_notice where kind = 'wake'")


def hold_a_line(relay, key: str, count: int, before_line: Callable = lambda: None) -> None:
    linger.using(key=key).submit(0)
    read_start(relay)
    before_line()
    bench.fill(bench.plain(on_coroutine.using(key=key), count))


def late_timers_and_cancels() -> None:
    with new_relay() as relay:
        timers = bench.plain(on_coroutine.using(key="long", delay=3600), 3000)
        hold_a_line(relay, "long", 100_000, lambda: bench.fill(timers))
        hold_a_line(relay, "short", 10_000)
        with beside_unrelated_jobs("fire 3,000 late timers on a key with a line of 100,000", relay):
            bench.sql(
                f"update {SCHEMA}._outbox set due_at = due_at - interval '1 h' "
                "where stage = 'timer' and key = 'long'"
            )
            until_none("_outbox where stage = 'timer' and key = 'long'")
        for key, count in (("short", "10,000"), ("long", "103,000")):
            with beside_unrelated_jobs(f"cancel {count} jobs on one key", relay):
                ledger.admin.cancel(key=key, task=on_coroutine.name)


def merged_jobs(count: int = 500_000) -> None:
    """Each has merged into the next, as when they arrive one at a time on a busy key."""
    bench.reset()
    bench.fill(bench.plain(on_coroutine.using(key="k", on_busy="coalesce"), count))
    bench.sql(
        f"update {SCHEMA}._outbox set stage = 'merged', merged_into = job_id + 1 where job_id < %s",
        count,
    )
    bench.sql(f"delete from {SCHEMA}._notice where job_id < %s", count)
    name = f"settle a chain of {count:,} merged jobs"
    with bench.relay("--grace", 0) as relay, beside_unrelated_jobs(name, relay):
        until_none("_outbox where stage = 'merged'")


def late_bound(count: int = 2_000_000) -> None:
    """No relay serves the queue, which gets a `max_pending` once it has its backlog."""
    bench.reset()
    bench.fill(bench.plain(on_coroutine.using(queue="long"), count), 10_000)
    name = f"bound a queue of {count:,} jobs"
    with bench.relay("--queue", "default") as relay, beside_unrelated_jobs(name, relay):
        bench.sql(f"select {SCHEMA}.bound_queue('long', 1000)")
        until_none("_queue where unmarked_from is not null")


def cancel_a_busy_batch() -> None:
    def request(n: int):
        options = [{}, {"key": f"line {n % 50}"}, {"key": f"one {n % 50}", "on_busy": "coalesce"}]
        return write_row.using(**options[n % 3]).request(n, TEXT)

    with new_relay() as relay:
        batch = ledger.batch("busy")
        batch.add(map(request, range(10_000)))
        bench.until(lambda: batch.snapshot().done > 100)
        with beside_unrelated_jobs("cancel a batch of 10,000 run.db jobs while it runs", relay):
            batch.cancel()
            batch.wait(60)


@contextmanager
def old_snapshot() -> Iterator[None]:
    with psycopg.connect(bench.url()) as connection:
        connection.execute("select pg_current_xact_id()")
        yield


def priorities(count: int = 40_000) -> None:
    """Neighbouring priorities belong to different tasks."""

    def fill(levels: int) -> None:
        tasks = on_coroutine, on_coroutine_too
        bench.fill(tasks[n % 2].using(priority=n % levels).request(n, TEXT) for n in range(count))

    def drain(levels: int) -> float:
        bench.reset()
        fill(levels)
        with old_snapshot():
            return bench.drain(count)

    one, many = drain(1), drain(10_000)
    bench.report("drain 2 tasks of one priority, under an old snapshot", one)
    bench.report("drain 2 tasks of 10,000 priorities, under an old snapshot", many)
    with new_relay() as relay, old_snapshot():
        ledger.admin.pause("default")
        fill(10_000)
        ledger.admin.resume("default")
        with beside_unrelated_jobs("  the same again", relay):
            until_none(f"_outbox where task = '{on_coroutine.name}'")


def main() -> None:
    wide_publish()
    many_patterns()
    late_subscription()
    wake_tags()
    late_timers_and_cancels()
    merged_jobs()
    late_bound()
    cancel_a_busy_batch()
    priorities()
