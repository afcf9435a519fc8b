"""The commands `send` and `tree`, and the part of `show` that is about waits."""

import json
import sys
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import click

import jobledger
from jobledger.cli import output
from jobledger.cli.options import JOB_ID, pass_ledger
from jobledger.plurals import count_of

RELATIONS = ("prerequisites", "children", "dependants")
TREE_JOBS, BAR_WIDTH, VALUE_WIDTH = 20, 24, 200


def _parse_value(text: str) -> Any:
    try:
        return json.loads(sys.stdin.buffer.read() if text == "-" else text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(
            f"it is not JSON ({error}); text needs its own quotes, as in '\"yes\"'"
        ) from None


@click.command()
@click.argument("job_id", metavar="ID", type=JOB_ID)
@click.argument("signal")
@click.argument("value", default="null", callback=lambda _, __, text: _parse_value(text))
@click.option("--event-id", metavar="ID", help="With it, a repeat sends nothing.")
@pass_ledger
def send(
    ledger: "jobledger.Ledger",
    as_json: bool,
    job_id: int,
    signal: str,
    value: Any,
    event_id: str | None,
) -> None:
    """Send a job a signal.

    VALUE is JSON, and null by default. - reads it from standard input.
    """
    answer = ledger.job(job_id).send(signal, value, event_id=event_id)
    if as_json:
        output.print_json({"id": job_id, "answer": answer})
    else:
        click.echo(f"Job {job_id}: {answer.replace('_', ' ')}.")
    if answer != "sent":
        raise SystemExit(1)


@click.command()
@click.argument("job_id", metavar="ID", type=JOB_ID)
@click.option("--only", type=click.Choice(RELATIONS), help="Show only these related jobs.")
@click.option("--after", type=click.IntRange(0), metavar="ID", help="With --only: the next page.")
@click.option(
    "--limit",
    default=TREE_JOBS,
    type=click.IntRange(1),
    show_default=True,
    help="The most jobs in a branch.",
)
@pass_ledger
def tree(
    ledger: "jobledger.Ledger",
    as_json: bool,
    job_id: int,
    only: str | None,
    after: int | None,
    limit: int,
) -> None:
    """Show a job's prerequisites, children and dependants on a timeline."""
    found = ledger.admin.tree(job_id, only, after, limit)
    if as_json:
        output.print_json(found)
    else:
        _print_tree(found, ledger.admin.now())


def read_parts(admin: "jobledger.admin.Admin", job_id: int, limit: int) -> dict[str, Any]:
    """What `show` adds to a job's detail."""
    lists: dict[str, list[Any]] = {
        "waits": admin.waits(job_id, 0, limit + 1),
        "signals": admin.signals(job_id, 0, limit + 1),
    }
    for name, rows in lists.items():
        if rows[limit:]:
            most = count_of(limit, name.removesuffix("s"))
            click.echo(f"It has over {most}; raise --limit for the rest.", err=True)
    shown = {name: rows[:limit] for name, rows in lists.items()}
    return shown | {"tree": admin.tree(job_id, limit=TREE_JOBS)}


def print_parts(admin: "jobledger.admin.Admin", parts: dict[str, Any]) -> None:
    if waits := parts["waits"]:
        output.print_heading("Waits")
        rows = (wait._asdict() | {"jobs": wait.jobs or None} for wait in waits)
        output.print_table(rows, "name kind signal jobs opened_at until ended_at")
    if signals := parts["signals"]:
        output.print_heading("Signals")
        rows = (signal._asdict() | {"value": _shorten(signal.value)} for signal in signals)
        output.print_table(rows, "signal sent_at event_id read_by value")
    if parts["tree"].branches:
        output.print_heading("Tree")
        _print_tree(parts["tree"], admin.now())


def _shorten(value: Any) -> str:
    text = "" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= VALUE_WIDTH else f"{text[:VALUE_WIDTH]}... (--json has it all)"


def _print_tree(tree: "jobledger.admin.Tree", now: datetime) -> None:
    first, last = tree.period(now)

    def bar(job: "jobledger.admin.TreeRow") -> str:
        """Dots until it first started, and then a line until it settled."""
        accepted, started, ended = (
            min(int(BAR_WIDTH * share), BAR_WIDTH - 1) for share in job.shares(first, last)
        )
        line = " " * accepted + "." * (started - accepted) + "=" * (ended - started)
        return f"|{line + ('=' if job.started_at else '.'):<{BAR_WIDTH}}|"

    def lines(tree: "jobledger.admin.Tree", indent: str) -> Iterator[str]:
        job, blank = tree.job, " " * (BAR_WIDTH + 2)
        name = f"{job.task} ({job.wait})" if job.wait and indent else job.task
        yield f"{bar(job)} {indent}{job.id} {name}: {job.waiting_on or job.state}"
        for relation, trees, rest in tree.branches:
            yield f"{blank} {indent}  {relation}"
            for each in trees:
                yield from lines(each, f"{indent}    ")
            if rest is not None:
                command = f"jobledger tree {job.id} --only {relation} --after {rest}"
                yield f"{blank} {indent}    more: {command}"

    click.echo(f"From {output.as_text(first)} to {output.as_text(last)}")
    for line in lines(tree, ""):
        click.echo(output.escape(line))
