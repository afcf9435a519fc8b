"""The commands that list and show jobs."""

import json
import shlex
from contextlib import suppress
from typing import Any

import click

import jobledger
from jobledger.cli import output, workflows
from jobledger.cli.options import JOB_ID, filter_options, limit_option, pass_ledger

PAGE = 5000
_COLUMNS = {
    "runs": "generation outcome started_at ended_at host pid",
    "sessions": "generation seq agent delivery resource recovery lifecycle",
    "effects": "kind stage due_at",
    "steps": "name generation recorded_at result",
    "progress": "done total chunks",
    "diagnostics": "at generation seq kind verdict reason event_id",
    "audit": "at action who why old_values",
}


@click.command()
@pass_ledger
@filter_options
@limit_option
@click.option("--after", metavar="PLACE", help="The next page, as the last one printed it.")
@click.option("--count", is_flag=True, help="Only count them.")
def jobs(
    ledger: "jobledger.Ledger",
    as_json: bool,
    limit: int,
    after: str | None,
    count: bool,
    **filters: Any,
) -> None:
    """List jobs, newest first.

    Ctrl-C stops a long search, and shows what it has found.
    """
    if count:
        with output.search_bar() as on_search:
            total = ledger.admin.count(on_search=on_search, **filters)
        click.echo(total)
        return
    found: list[jobledger.admin.JobSummary] = []
    is_stopped = True
    with suppress(KeyboardInterrupt), output.search_bar() as on_search:
        while True:
            page = ledger.admin.job_page(after, min(limit - len(found), PAGE), **filters)
            found, after = found + page.jobs, page.next
            if not after or len(found) == limit:
                break
            on_search(page.searched)
        is_stopped = False
    if as_json:
        output.print_json(found)
    elif found:
        _print_jobs(found)
    elif not is_stopped:
        click.echo("No job matches.", err=True)
    if is_stopped:
        click.echo(f"Stopped. To go on, pass --after {after}." if after else "Stopped.", err=True)
        raise SystemExit(130)
    if after:
        output.print_more(f"--after {after}")
        click.echo("`jobledger export` writes them all, with arguments and results.", err=True)


def _print_jobs(found: "list[jobledger.admin.JobSummary]") -> None:
    rows = []
    for job in found:
        notes = job.waiting_on, (job.error or "").partition("\n")[0]
        rows.append(job._asdict() | {"note": "; ".join(filter(None, notes))})
    output.print_table(rows, "id task queue key state accepted_at note")


@click.command()
@click.argument("text")
@pass_ledger
def find(ledger: "jobledger.Ledger", as_json: bool, text: str) -> None:
    """Say what a text names: a job, key, event ID, cause, task, queue or batch."""
    matches = ledger.admin.find(text)
    if as_json:
        output.print_json(matches)
    else:
        for name, value in matches:
            option = {"batch_id": "batch", "fingerprint": "cause"}.get(name, name).replace("_", "-")
            quoted = shlex.quote(value if name in ("task", "queue") else text)
            command = f"show {value}" if name == "id" else f"jobs --{option} {quoted}"
            click.echo(output.escape(f"jobledger {command}"))
    if not matches:
        raise jobledger.JobNotFound(f"nothing has {text!r} as its ID, key, event ID or name")


@click.command()
@click.argument("job_id", metavar="ID", type=JOB_ID)
@limit_option
@pass_ledger
def show(ledger: "jobledger.Ledger", as_json: bool, job_id: int, limit: int) -> None:
    """Show one job, with its latest runs, errors, steps, repairs and children."""
    admin = ledger.admin
    detail = admin.job(job_id)._replace(
        runs=admin.runs(job_id, limit=limit)[::-1],
        steps=admin.steps(job_id, limit=limit)[::-1],
        diagnostics=admin.diagnostics(job_id, limit=limit)[::-1],
        audit=admin.audit(limit=limit, job_id=job_id)[::-1],
    )
    if cut := [f"{n:,} {name}" for name, n in detail.counts.items() if n > limit]:
        click.echo(f"It has {' and '.join(cut)}; raise --limit for the earlier ones.", err=True)
    parts = workflows.read_parts(admin, job_id, limit)
    if as_json:
        output.print_json(detail._asdict() | parts)
        return
    for name, value in detail.job._asdict().items():
        if value is not None and name != "error":
            shown = (
                json.dumps(value, ensure_ascii=False)
                if name in ("args", "result", "context")
                else value
            )
            click.echo(f"{name:<12} {output.as_text(shown)}")
    # A relay's session only repeats its run's outcome.
    if not detail.runs or detail.runs[-1].kind != "agent":
        detail = detail._replace(sessions=[])
    for name, columns in _COLUMNS.items():
        if rows := getattr(detail, name):
            output.print_heading("Outbox" if name == "effects" else name.capitalize())
            output.print_table((row._asdict() for row in rows), columns)
    workflows.print_parts(admin, parts)
    if detail.children[workflows.TREE_JOBS :]:
        output.print_heading(f"Newest children (all: jobledger jobs --parent {job_id})")
        _print_jobs(detail.children)
    errors = {f"Error of generation {run.generation}": run.error for run in detail.runs}
    if detail.job.error not in errors.values():
        errors["Error"] = detail.job.error
    for title, error in errors.items():
        if error:
            output.print_heading(title)
            for line in error.rstrip().split("\n"):
                click.echo(f"  {output.escape(line)}")
    output.print_faults(detail.faults)
