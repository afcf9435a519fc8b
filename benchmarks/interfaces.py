"""Each feature through each interface that offers it: single calls, and then calls on many jobs."""

import asyncio
import json
import os
import time
from collections.abc import Callable
from itertools import count

from benchmarks import bench, workload
from benchmarks.shells import run_command, server
from benchmarks.workload import SCHEMA, TEXT, ledger, on_coroutine

INTERFACES = ["sync", "async", "SQL", "HTTP", "command"]
# Each call is repeated for this long, but at most this often.
SECONDS, MAX_CALLS = 0.2, 500
# 100 kB that do not compress.
LARGE = os.urandom(50_000).hex()
TASK = on_coroutine.name
# Jobs with the IDs up to this are submitted first, with their IDs as event IDs.
JOBS = 3000
MANY = 20_000


def calls_per_second(one: Callable[[int], object], numbers) -> float:
    """`one` takes a number that no call has had, and may return a coroutine."""

    async def repeat(seconds: float) -> float:
        began, calls = time.perf_counter(), 0
        while not calls or (calls < MAX_CALLS and time.perf_counter() < began + seconds):
            if asyncio.iscoroutine(pending := one(next(numbers))):
                await pending
            calls += 1
        return calls / (time.perf_counter() - began)

    async def warm_then_time() -> float:
        await repeat(SECONDS / 20)
        return await repeat(SECONDS)

    return asyncio.run(warm_then_time())


def in_sql(statement: str, *params: object) -> Callable[[int], object]:
    """The call's number is the last parameter."""
    return lambda n: bench.sql(f"select * from {SCHEMA}.{statement}", *params, n)


def submits(request) -> dict[str, tuple]:
    def row(sql_options: str, options, text: str = TEXT, flag: str | None = None) -> tuple:
        args = {"n": 0, "text": text}

        def by_http(n: int) -> None:
            named = {name.replace("group", "group_name"): v for name, v in options(n).items()}
            request("/api/jobs", {"task": TASK, "args": args, **named})

        def by_command(n: int) -> None:
            run_command("submit", TASK, "--args", json.dumps(args), flag, f"c{n}")

        return (
            lambda n: on_coroutine.using(**options(n)).submit(**args),
            lambda n: on_coroutine.using(**options(n)).asubmit(**args),
            in_sql(f"submit('{TASK}', %s, {sql_options})", json.dumps(args)),
            by_http,
            flag and by_command,
        )

    return {
        "submit": row("priority => nullif(0 * %s, 0)", lambda n: {}, flag="--why"),
        "  of 100 kB": row("priority => nullif(0 * %s, 0)", lambda n: {}, LARGE, "--why"),
        "  with an event ID": row(
            "event_id => 'e' || %s", lambda n: {"event_id": f"e{n}"}, flag="--event-id"
        ),
        "  with one, of 100 kB": row(
            "event_id => 'l' || %s", lambda n: {"event_id": f"l{n}"}, LARGE
        ),
        "  with a key": row("key => %s::text", lambda n: {"key": f"{n}"}, flag="--key"),
        "  with reject": row(
            "key => 'r' || %s, on_busy => 'reject'", lambda n: {"key": f"r{n}", "on_busy": "reject"}
        ),
        "  a wake timer": row(
            "key => 'w' || %s, wake => 'tag', delay => '1 h'",
            lambda n: {"key": f"w{n}", "wake": "tag", "delay": 3600},
        ),
        "  with a group": row(
            "group_name => %s::text", lambda n: {"group": f"{n}"}, flag="--group"
        ),
        "  after one job": row("depends_on => array[%s::bigint]", lambda n: {"depends_on": [n]}),
        "  after 1,000 jobs": row(
            "depends_on => array(select g from generate_series(%s::bigint, 3000) g limit 1000)",
            lambda n: {"depends_on": list(range(n, n + 1000))},
        ),
    }


def other_calls(request) -> dict[str, tuple]:
    def repair(name: str, by_http=None) -> tuple:
        return (
            lambda n: getattr(ledger.job(n), name)(),
            lambda n: getattr(ledger.job(n), f"a{name}")(),
            in_sql(f"{name}(%s)"),
            by_http,
            lambda n: run_command(name, n),
        )

    def send(text: str) -> tuple:
        return (
            lambda n: ledger.job(n).send("go", text),
            lambda n: ledger.job(n).asend("go", text),
            in_sql("send(value => %s, signal => 'go', job_id => %s)", json.dumps(text)),
            lambda n: request(f"/api/jobs/{n}/signals", {"signal": "go", "value": text}),
            lambda n: run_command("send", n, "go", json.dumps(text)),
        )

    def put(text: str) -> tuple:
        flags = "--every", "1h", "--new", "--args", json.dumps({"n": 0, "text": text})
        return (
            lambda n: ledger.schedules.put(f"s{n}", on_coroutine.request(0, text), every=3600),
            lambda n: ledger.schedules.aput(f"s{n}", on_coroutine.request(0, text), every=3600),
            None,
            None,
            lambda n: run_command("schedules", "put", f"s{n}", TASK, *flags),
        )

    return {
        "cancel": repair("cancel", lambda n: request(f"/api/jobs/{n}/cancel", {})),
        "retry": repair("retry"),
        "look at a job": (
            lambda n: ledger.job(n).snapshot(),
            lambda n: ledger.job(n).asnapshot(),
            in_sql("jobs where id = %s"),
            lambda n: request(f"/api/jobs/{n}"),
            lambda n: run_command("show", n),
        ),
        "find by event ID": (
            lambda n: on_coroutine.find(event_id=f"{n}"),
            lambda n: on_coroutine.afind(event_id=f"{n}"),
            in_sql(f"find_job('{TASK}', %s::text)"),
            None,
            lambda n: run_command("find", n),
        ),
        "send": send(TEXT),
        "send 100 kB": send(LARGE),
        "put a schedule": put(TEXT),
        "put one of 100 kB": put(LARGE),
        "add one to a batch": (
            lambda n: ledger.batch("one by one").add([on_coroutine.request(n, TEXT)]),
            lambda n: ledger.batch("one by one").aadd([on_coroutine.request(n, TEXT)]),
        ),
        "publish": (
            lambda n: ledger.publish("order.paid", n),
            lambda n: ledger.apublish("order.paid", n),
            in_sql("publish('order.paid', %s::text)"),
        ),
        "pause a queue": (
            lambda n: ledger.queue(f"q{n}").pause(),
            lambda n: ledger.queue(f"q{n}").apause(),
            in_sql("pause('q' || %s)"),
            None,
            lambda n: run_command("pause", "--new", f"q{n}"),
        ),
    }


def print_row(name: str, cells) -> None:
    texts = [f"{cell:,.0f}" if isinstance(cell, float) else cell or "" for cell in cells]
    print(f"{name:<26}" + "".join(f"{text:>10}" for text in texts), flush=True)


def single_calls() -> None:
    bench.reset()
    bench.fill(on_coroutine.using(event_id=f"{n + 1}").request(n, TEXT) for n in range(JOBS))
    print_row("calls/s", INTERFACES)
    # The server stays up throughout, and does the background work that a relay would.
    with server("benchmarks.workload:ledger") as request:
        for name, ways in (other_calls(request) | submits(request)).items():
            numbers = count(1)
            print_row(name, [one and calls_per_second(one, numbers) for one in ways])
            if name in ("cancel", "retry"):
                # The next row needs all of the jobs in the same state.
                getattr(ledger.admin, name)(range(1, JOBS + 1))


def calls_on_many_jobs() -> None:
    def timed(work: Callable[[], object]) -> float:
        return bench.rate(MANY, work)

    def requests():
        return bench.plain(on_coroutine, MANY)

    bench.reset()
    print_row(f"jobs/s, {MANY:,} in a call", INTERFACES)
    submit = f"select count({SCHEMA}.submit('{TASK}', %s)) from generate_series(1, {MANY})"
    print_row(
        "submit_many",
        [
            timed(lambda: ledger.submit_many(requests())),
            timed(lambda: asyncio.run(ledger.asubmit_many(requests()))),
            timed(lambda: bench.sql(submit, json.dumps({"n": 0, "text": TEXT}))),
        ],
    )
    ids = range(1, MANY + 1)
    repairs = {"cancel": [], "retry": []}
    for way in (
        lambda name: getattr(ledger.admin, name)(ids),
        None,
        lambda name: bench.sql(f"select {SCHEMA}.{name}_jobs(%s::bigint[])", list(ids)),
        None,
        lambda name: run_command(name, "--yes", *ids),
    ):
        for name, rates in repairs.items():
            rates.append(way and timed(lambda way=way, name=name: way(name)))
    for name, rates in repairs.items():
        print_row(name, rates)
    print_row(
        "add to a batch",
        [
            timed(lambda: ledger.batch("sync").add(requests())),
            timed(lambda: asyncio.run(ledger.batch("async").aadd(requests()))),
        ],
    )


def emits() -> None:
    """One run emits one chunk after another."""

    def rate(task, chunks: int, text: str) -> float:
        task.submit(chunks, text)
        return bench.drain(1) * chunks

    bench.reset()
    tasks = workload.emit_chunks_on_thread, workload.emit_chunks
    print_row("chunks/s", INTERFACES[:2])
    print_row("emit", [rate(task, 500, TEXT) for task in tasks])
    print_row("emit 50 kB", [rate(task, 100, LARGE[:50_000]) for task in tasks])


def main() -> None:
    single_calls()
    calls_on_many_jobs()
    emits()
