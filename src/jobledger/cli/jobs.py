"""The commands that list and show jobs."""

import json
from typing import Any

import click

import jobledger
from jobledger.cli import output
from jobledger.cli.options import JOB_ID, filter_options, pass_ledger

_COLUMNS = {
    "runs": "generation outcome started_at ended_at host pid",
    "sessions": "generation seq agent delivery resource recovery lifecycle",
    "effects": "kind stage due_at",
    "steps": "name generation recorded_at result",
    "progress": "done total chunks",
    "diagnostics": "at generation seq kind verdict reason event_id",
    "audit": "at action who why",
}


@click.command()
@pass_ledger
@filter_options
@click.option("--limit", default=50, type=click.IntRange(1), show_default=True)
def jobs(ledger: "jobledger.Ledger", as_json: bool, limit: int, **filters: Any) -> None:
    """List jobs, newest first."""
    found = ledger.admin.jobs(limit, **filters)
    if as_json:
        output.print_json(found)
    elif found:
        rows = (
            job._asdict() | {"note": job.waiting_on or (job.error or "").partition("\n")[0]}
            for job in found
        )
        output.print_table(rows, "id task queue key state accepted_at note")
    else:
        click.echo("No job matches.", err=True)


@click.command()
@click.argument("job_id", metavar="ID", type=JOB_ID)
@pass_ledger
def show(ledger: "jobledger.Ledger", as_json: bool, job_id: int) -> None:
    """Show one job, with its runs, errors, steps and repairs."""
    detail = ledger.admin.job(job_id)
    if as_json:
        output.print_json(detail)
        return
    for name, value in detail.job._asdict().items():
        if value is not None and name != "error":
            shown = (
                json.dumps(value, ensure_ascii=False)
                if name in ("args", "result", "context")
                else value
            )
            click.echo(f"{name:<12} {output.as_text(shown)}")
    for name, columns in _COLUMNS.items():
        if rows := getattr(detail, name):
            output.print_heading(name.capitalize())
            output.print_table((row._asdict() for row in rows), columns)
    errors = {f"Error of generation {run.generation}": run.error for run in detail.runs}
    if detail.job.error not in errors.values():
        errors["Error"] = detail.job.error
    for title, error in errors.items():
        if error:
            output.print_heading(title)
            for line in error.rstrip().split("\n"):
                click.echo(f"  {output.escape(line)}")
    output.print_faults(detail.faults)
