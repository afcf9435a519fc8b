"""What `jobledger demo` does: place orders, kill a relay while it takes payments, and check."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from jobledger import LedgerError
from jobledger.cli.demo_app import ledger, metadata, place_order
from jobledger.cli.output import print_heading
from jobledger.clock import monotonic
from jobledger.plurals import count_of

Process = subprocess.Popen[bytes]

ROLL_BACK_EVERY = 10
# Seconds without progress after which the demo gives up.
STALL_SECONDS = 60

_BAR = "  {task.description}", BarColumn(), MofNCompleteColumn()
_RUNS = text("select count(*) from jobledger.runs where outcome = :outcome")
_CRASHED_JOB = "select job_id from jobledger.runs order by outcome <> 'crashed', job_id limit 1"
# Each counts the rows that would break the promise.
CHECKS = {
    "every order has a job, and it is done": """
        select count(*) from orders o where not exists (
            select from jobledger.jobs where event_id = 'order:' || o.id and state = 'done')""",
    "no order that rolled back has a job": """
        select count(*) from jobledger.jobs
        where (args ->> 'order_id')::int not in (select id from orders)""",
    "every order was paid exactly once, in full": """
        select count(*) from orders o full join (
            select order_id, count(*) as times, sum(cents) as cents from payments group by 1
        ) p on p.order_id = o.id
        where (p.times, p.cents) is distinct from (1, o.cents)""",
    "every job's result is the ID of its payment": """
        select count(*) from jobledger.jobs j where not exists (
            select from payments
            where id::text = j.result::text and order_id::text = j.args ->> 'order_id')""",
}


def run_scenario(directory: Path, orders: int) -> tuple[bool, int]:
    """Return whether every check passed, and the ID of a job that is worth a look."""
    print_heading(f"Starting a private Postgres in {directory}")
    ledger.configure(f"embedded:{directory}")
    engine = create_engine(ledger.url)
    metadata.create_all(engine)
    # Paused until both relays are up, so that each gets a share of the work.
    ledger.queue("default").pause("the demo is starting")
    with _relay(directory, 1) as victim, _relay(directory, 2) as survivor, Session(engine) as db:
        placed = _place_orders(db, orders)
        print_heading("Two relay processes take the payments")
        for _ in _poll(ledger.admin.live_relays, 2, [victim, survivor], directory):
            pass
        ledger.queue("default").resume()
        with Progress(*_BAR) as progress:
            bar = progress.add_task("jobs  ", total=placed)
            for settled in _poll(_count_settled, placed, [survivor], directory):
                progress.update(bar, completed=settled)
                due = settled >= placed // 3 and victim.poll() is None
                if due and (running := _count_runs(victim)):
                    victim.kill()
                    victim.wait()
                    news = f"  [red]kill -9[/] relay 1, with {count_of(running, 'job')} in hand"
                    progress.print(news, highlight=False)
        consistent, job_id = _report(db), db.scalar(text(_CRASHED_JOB))
    engine.dispose()
    return consistent, job_id


def _place_orders(db: Session, count: int) -> int:
    print_heading(f"Placing {count_of(count, 'order')}, each in one transaction with its job")
    with Progress(*_BAR) as progress:
        for order_id in progress.track(range(1, count + 1), description="orders"):
            place_order(db, order_id)
            if order_id % ROLL_BACK_EVERY:
                db.commit()
            else:
                db.rollback()
    placed: int = db.scalar(text("select count(*) from orders"))
    click.echo(f"  {placed} committed, {count - placed} rolled back")
    return placed


def _count_settled() -> int:
    return sum(total.jobs for total in ledger.admin.totals())


def _count_runs(relay: Process) -> int:
    return sum(row.runs for row in ledger.admin.incarnations() if row.pid == relay.pid)


@contextmanager
def _relay(directory: Path, number: int) -> Iterator[Process]:
    command = [sys.executable, "-m", "jobledger", "relay", "jobledger.cli.demo_app:ledger"]
    command += ["--url", f"embedded:{directory}", "--concurrency", "8"]
    with ExitStack() as stack:
        log = stack.enter_context((directory / f"relay-{number}.log").open("wb"))
        process = stack.enter_context(subprocess.Popen(command, stderr=log, cwd=directory))
        stack.callback(process.terminate)
        yield process


def _poll(count: Callable[[], int], goal: int, relays: list[Process], logs: Path) -> Iterator[int]:
    """Yield the count until it reaches the goal. Raises if it stalls or a relay exits."""
    last, moved_at = -1, monotonic()
    while last < goal:
        if (now := count()) != last:
            last, moved_at = now, monotonic()
        if monotonic() - moved_at > STALL_SECONDS or any(r.poll() is not None for r in relays):
            raise LedgerError(f"the relays have stopped working; their logs are in {logs}")
        yield last
        time.sleep(0.05)


def _report(db: Session) -> bool:
    for outcome, cause in [
        ("crashed", "died with their relay; the other relay ran them again"),
        ("failed", "raised an error after writing a payment, and were retried"),
    ]:
        click.echo(f"  {db.scalar(_RUNS, {'outcome': outcome})} runs {cause}")
    print_heading("Checking the ledger against the orders")
    faults = {promise: db.scalar(text(query)) for promise, query in CHECKS.items()}
    for promise, count in faults.items():
        mark = click.style(f"WRONG for {count}:", "red") if count else click.style("ok", "green")
        click.echo(f"  {mark}  {promise}")
    return not any(faults.values())
