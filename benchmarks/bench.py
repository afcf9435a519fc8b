"""What every benchmark uses: a clean ledger, real relay processes, and a line for each figure."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice

import psycopg

from benchmarks.workload import SCHEMA, TEXT, ledger

ROUNDS = int(os.environ.get("JOBLEDGER_BENCH_ROUNDS", "3"))


def url() -> str:
    return os.environ["JOBLEDGER_URL"]


def sqlalchemy_url(driver: str = "psycopg") -> str:
    return url().replace("postgresql://", f"postgresql+{driver}://")


@cache
def _operator(at: str) -> psycopg.Connection:
    return psycopg.connect(at, autocommit=True, prepare_threshold=None)


def sql(statement: str, *params: object) -> list:
    cursor = _operator(url()).execute(statement, params or None)
    return cursor.fetchall() if cursor.description else []


def reset() -> None:
    sql(f"drop schema if exists {SCHEMA} cascade")
    ledger.configure(url())
    ledger.migrate()
    sql(f"create table {SCHEMA}.row (id bigserial primary key, n integer, text text)")
    sql("checkpoint")


@contextmanager
def on_database(other: str) -> Iterator[None]:
    """Meanwhile the ledger, `sql` and new relays are on that one."""
    before, os.environ["JOBLEDGER_URL"] = url(), other
    ledger.configure(other)
    try:
        yield
    finally:
        os.environ["JOBLEDGER_URL"] = before
        ledger.configure(before)


def chunks(items: Iterable, size: int) -> Iterator[list]:
    items = iter(items)
    while chunk := list(islice(items, size)):
        yield chunk


def fill(requests: Iterable, size: int = 1000) -> None:
    for chunk in chunks(requests, size):
        ledger.submit_many(chunk)


def plain(task, count: int, text: str = TEXT) -> Iterator:
    return (task.request(n=n, text=text) for n in range(count))


def python(module: str, *args: object, **options) -> subprocess.Popen:
    return subprocess.Popen([sys.executable, "-m", module, *map(str, args)], text=True, **options)


def start_relay(*args: object, app: str = "workload", **options) -> subprocess.Popen:
    target = f"benchmarks.{app}:ledger"
    return python("jobledger", "relay", target, "--log-level", "error", *args, **options)


@contextmanager
def stopping(process: subprocess.Popen) -> Iterator[subprocess.Popen]:
    with process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def relay(*args: object, **options) -> Iterator[subprocess.Popen]:
    """A relay that is up, and whose output can be read."""
    with stopping(start_relay(*args, stdout=subprocess.PIPE, **options)) as process:
        until(lambda: sql(f"select id from {SCHEMA}.incarnations where pid = %s", process.pid))
        yield process


def until(condition: Callable[[], object], seconds: float = 120, pause: float = 0.02) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the benchmark made no progress")
        time.sleep(pause)


def run_peer(module: str, via: str | None, is_drained: Callable[[], bool], *args: object) -> None:
    """Run a peer's worker until its backlog is gone. It reaches the database by `via`, if given."""
    with stopping(python(module, *args, env=os.environ | {"JOBLEDGER_URL": via or url()})) as peer:
        until(lambda: peer.poll() is not None or is_drained(), seconds=600, pause=0.25)
        if peer.poll() is not None:
            raise RuntimeError(f"{module} exited with {peer.returncode}")


def peak_megabytes(process: subprocess.Popen) -> float:
    """Waits for the process to end."""
    peak = 0.0
    while process.poll() is None:
        peak = max(peak, megabytes(process.pid, "VmHWM"))
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"{process.args} exited with {process.returncode}")
    return peak


def megabytes(pid: int, field: str = "VmRSS") -> float:
    with open(f"/proc/{pid}/status") as status:
        return sum(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def cpu_seconds(pid: int) -> float:
    with open(f"/proc/{pid}/stat") as stat:
        fields = stat.read().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def now():
    return sql("select clock_timestamp()")[0][0]


def settled_rate(count: int, since) -> float:
    """Jobs a second, from the first claim to the last settling commit, checking that all ran."""
    ((done, seconds),) = sql(
        f"select count(*), date_part('epoch', max(ended_at) - min(started_at)) from {SCHEMA}.runs "
        "where outcome = 'done' and ended_at > %s",
        since,
    )
    if done != count:
        raise RuntimeError(f"{done} jobs are done, not {count}")
    return count / seconds


def drain(count: int, *args: object, relays: int = 1, **options) -> float:
    """Run relays until the backlog is gone. `drain.megabytes` is then their peak memory."""
    since = now()
    processes = [start_relay("--until-idle", *args, **options) for _ in range(relays)]
    drain.megabytes = max([peak_megabytes(process) for process in processes])
    return settled_rate(count, since)


def rate(count: int, work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return count / (time.perf_counter() - began)


def percentiles(seconds: list[float]) -> tuple[float, float]:
    """p50 and p99, in milliseconds."""
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return cuts[49] * 1000, cuts[98] * 1000


def report(name: str, value: float, unit: str = "/s") -> None:
    print(f"{name:<64}{value:>10,.{0 if value >= 100 else 2}f} {unit}", flush=True)


def compare(name: str, ours: Callable[[], float], **others: Callable[[], float]) -> None:
    compare_all({name: ours}, **others)


def compare_all(ours: dict[str, Callable[[], float]], **others: Callable[[], float]) -> None:
    """Interleave the contestants. Report medians, and the median of the rounds' ratios."""
    rounds = [{name: run() for name, run in (ours | others).items()} for _ in range(ROUNDS)]
    for name in ours:
        line = f"{name:<64}{statistics.median(r[name] for r in rounds):>10,.0f} /s"
        for other in others:
            ratios = sorted(r[name] / r[other] for r in rounds)
            line += (
                f"  {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}) "
                f"{other} at {statistics.median(r[other] for r in rounds):,.0f}"
            )
        print(line, flush=True)
