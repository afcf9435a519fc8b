"""What 100,000 schedules cost an idle relay and an operator, and firing 10,000 at once."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo, available_timezones

import psycopg
from sqlalchemy import URL, make_url

from benchmarks import bench
from benchmarks.operating import report_time
from benchmarks.shells import run_command, server
from benchmarks.workload import SCHEMA, TEXT, ledger, on_coroutine
from jobledger import Ledger
from jobledger.db.operation import run_call

STORED, DUE, IDLE_SECONDS = 100_000, 10_000, 8
ZONES = sorted(available_timezones())
# The hour in which schedules fall due is this far away, until the ledger's clock is moved.
AHEAD = timedelta(days=2)
_BACKENDS = """select pid from pg_stat_activity
    where datname = %s and starts_with(application_name, 'jobledger')"""


def put_all(prefix: str, count: int, timing: Callable[[int], dict], **options: Callable) -> None:
    with psycopg.connect(bench.url()) as tx:
        for n in range(count):
            task = on_coroutine.using(**{name: value(n) for name, value in options.items()})
            ledger.schedules.put(f"{prefix}:{n}", task.request(n, TEXT), tx=tx, **timing(n))


@contextmanager
def empty_database() -> Iterator[URL]:
    url = make_url(bench.url()).set(database=f"{make_url(bench.url()).database}_empty")
    bench.sql(f'create database "{url.database}"')
    try:
        Ledger(url.render_as_string(hide_password=False), SCHEMA).migrate()
        yield url
    finally:
        bench.sql(f'drop database "{url.database}" with (force)')


def idle_milliseconds(urls: list[URL]) -> list[float]:
    """Processor time in each second, of a relay and its backends. One relay idles on each database,
    all at once, so that they share the machine's noise."""
    with ExitStack() as running:
        relays = [
            running.enter_context(
                bench.stopping(
                    bench.start_relay("--url", url.render_as_string(hide_password=False))
                )
            )
            for url in urls
        ]
        time.sleep(3)
        pids = [
            [relay.pid, *(pid for (pid,) in bench.sql(_BACKENDS, url.database))]
            for relay, url in zip(relays, urls, strict=True)
        ]
        before = [sum(map(running_seconds, each)) for each in pids]
        time.sleep(IDLE_SECONDS)
        after = [sum(map(running_seconds, each)) for each in pids]
    return [1000 * (end - start) / IDLE_SECONDS for start, end in zip(before, after, strict=True)]


def running_seconds(pid: int) -> float:
    """To the nanosecond, where `cpu_seconds` has hundredths."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def time_idling() -> None:
    month = (datetime.now(UTC).month + 5) % 12 + 1

    def timing(n: int) -> dict:
        return {"cron": f"{n % 60} {n % 24} {n % 28 + 1} {month} *", "tz": ZONES[n % len(ZONES)]}

    rate = bench.rate(STORED, lambda: put_all("t", STORED, timing))
    bench.report("put, in one transaction", rate)
    bench.sql(f"vacuum analyze {SCHEMA}._schedule")
    ledger.close()
    with empty_database() as empty:
        urls = [empty, make_url(bench.url())]
        without, beside = zip(*(idle_milliseconds(urls) for _ in range(bench.ROUNDS)), strict=True)
    for name, rounds in ("no schedule", without), ("100,000 schedules", beside):
        spread = f"ms/s ({min(rounds):.1f} to {max(rounds):.1f})"
        bench.report(f"an idle relay and its backends, {name}", statistics.median(rounds), spread)


def time_pages() -> None:
    with server() as request:
        for query in ("order=soonest", "order=name&after=0+t:9", "prefix=t:777"):
            report_time(f"GET /schedules?{query}", lambda q=query: request(f"/schedules?{q}"))
    report_time(
        "jobledger schedules list t:7777", lambda: run_command("schedules", "list", "t:7777")
    )


def time_firing(
    name: str, relays: int, is_varied: bool = False, jobs_due: int = DUE, **options: Callable
) -> None:
    slot = (ledger.admin.now() + AHEAD).replace(minute=0, second=0, microsecond=0)

    def timing(n: int) -> dict:
        zone = ZONES[n % len(ZONES)] if is_varied else "UTC"
        local = slot.astimezone(ZoneInfo(zone))
        months = f"{local.month},{(local.month + n % 11) % 12 + 1}" if is_varied else local.month
        return {"cron": f"{local.minute} {local.hour} {local.day} {months} *", "tz": zone}

    put_all(name, DUE, timing, **options)
    jobs = f"from {SCHEMA}.jobs where event_id >= %s and event_id < %s"
    bounds = f"schedule:{name}:", f"schedule:{name};"
    with ExitStack() as running:
        for _ in range(relays):
            running.enter_context(bench.relay())
        until_due = (slot - ledger.admin.now()).total_seconds()
        ledger._database.run(run_call("_shift_clock", until_due - 0.5))
        done = f"select count(*) = {jobs_due} {jobs} and state = 'done'"
        bench.until(lambda: bench.sql(done, *bounds)[0][0], pause=0.5)
    ((count, distinct, first, fired, settled),) = bench.sql(
        "select count(*), count(distinct event_id), min(accepted_at), max(accepted_at), "
        f"max(settled_at) {jobs}",
        *bounds,
    )
    if (count, distinct) != (jobs_due, jobs_due) or first < slot:
        raise RuntimeError(f"{count} jobs for {distinct} slots, the first at {first}")
    bench.report(f"10,000 due, {name}: the last fired", (fired - slot).total_seconds(), "s")
    bench.report("  the last done", (settled - slot).total_seconds(), "s")


def main() -> None:
    bench.reset()
    time_idling()
    time_pages()
    time_firing("one relay", 1)
    time_firing("two relays", 2)
    time_firing("in every zone", 1, is_varied=True)
    own = {"key": "k{}".format, "on_busy": lambda _: "reject", "group": "g{}".format}
    time_firing("own keys and groups", 1, **own)
    bench.fill(ledger.ref("unserved").using(key=f"k{n}").request() for n in range(0, DUE, 10))
    time_firing("a tenth of the keys busy", 1, jobs_due=DUE - DUE // 10, **own)
