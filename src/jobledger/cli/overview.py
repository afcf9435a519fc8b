"""The commands that say what is failing, what is slow, what waits, and who changed what."""

from collections.abc import Sequence
from typing import Any

import click

import jobledger
from jobledger.cli import options, output
from jobledger.cli.parsing import parse_age

_skip_option = click.option(
    "--skip", default=0, type=click.IntRange(0), help="Skip this many rows."
)
_TIMES = "wait_p50 wait_p95 wait_p99 run_p50 run_p95 run_p99 earlier_run_p95"


@click.command()
@options.names_option("--task", help="Only in this task.")
@options.names_option("--queue", help="Only in this queue.")
@options.limit_option
@_skip_option
@options.pass_ledger
def errors(
    ledger: "jobledger.Ledger", as_json: bool, limit: int, skip: int, **names: Sequence[str]
) -> None:
    """Show failing and failed jobs by cause.

    `jobs`, `retry` and `cancel` take a cause as --cause.
    """
    task, queue = names["task"] or None, names["queue"] or None
    ledger.admin.check_names(task=task, queue=queue)
    found = ledger.admin.errors(limit + 1, skip, task=task, queue=queue)
    (output.print_json if as_json else output.print_errors)(found[:limit])
    if found[limit:]:
        output.print_more(f"--skip {skip + limit}")


@click.command()
@click.argument("task", required=False)
@click.option(
    "--last",
    default="1h",
    type=parse_age,
    metavar="AGE",
    help="The period, up to 7d. [default: 1h]",
)
@options.pass_ledger
def tasks(ledger: "jobledger.Ledger", as_json: bool, task: str | None, last: float) -> None:
    """Show each task's wait and run times, or one task's over time."""
    admin, minutes = ledger.admin, max(1, round(last / 60))
    admin.check_names(task=task)
    found: Sequence[Any] = (
        admin.task_stats(task, minutes, points=30) if task else admin.tasks(minutes)
    )
    if as_json:
        output.print_json(found)
        return
    rows = [row._asdict() for row in found]
    for row in rows:
        row |= {name: output.format_seconds(row[name]) for name in _TIMES.split() if name in row}
    if task:
        output.print_table(rows, f"minute runs failed_runs {_TIMES.rpartition(' ')[0]}")
        return
    now = admin.now()
    for row in rows:
        oldest = row["oldest_running_at"]
        row["longest"] = output.format_seconds(oldest and (now - oldest).total_seconds())
        row["name"] += " (paused)" * bool(row["paused_at"])
    output.print_table(rows, f"name queue running longest retrying runs failed_runs {_TIMES}")


@click.command()
@click.option("--kind", type=str.lower, metavar="KIND", help="Such as held_key.")
@options.limit_option
@_skip_option
@options.pass_ledger
def faults(
    ledger: "jobledger.Ledger", as_json: bool, kind: str | None, limit: int, skip: int
) -> None:
    """List what waits for an operator, with the remedies."""
    found = ledger.admin.faults(limit + 1, skip, kind and kind.replace("-", "_"))
    (output.print_json if as_json else output.print_faults)(found[:limit])
    if found[limit:]:
        output.print_more(f"--skip {skip + limit}")
    elif not found:
        kinds = ", ".join(f"{n:,} {name}" for name, n in ledger.admin.fault_counts().items())
        click.echo(f"No fault matches. There are {kinds}." if kinds else "No faults.", err=True)


@click.command()
@click.option(
    "--job", "job_id", type=options.JOB_ID, metavar="ID", help="Only repairs of this job."
)
@click.option("--action", metavar="NAME", help="Such as retry.")
@click.option("--who", metavar="NAME", help="A person, or a database role.")
@options.limit_option
@click.option("--after", type=options.JOB_ID, metavar="ID", help="Go on after this entry.")
@options.pass_ledger
def audit(
    ledger: "jobledger.Ledger", as_json: bool, limit: int, after: int | None, **filters: Any
) -> None:
    """List repairs, newest first."""
    found = ledger.admin.audit(after, limit + 1, **filters)
    if as_json:
        output.print_json(found[:limit])
    else:
        rows = (row._asdict() for row in found[:limit])
        output.print_table(rows, "id at action job_id jobs subject who why")
    if found[limit:]:
        output.print_more(f"--after {found[limit - 1].id}")
