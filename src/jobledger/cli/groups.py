"""The commands that list, pause, resume and limit groups."""

from typing import Any

import click

import jobledger
from jobledger.cli import options
from jobledger.cli.output import escape, print_json, print_table
from jobledger.cli.parsing import parse_age

_task_option = click.option("--task", metavar="NAME", help="Only in this task.")
_new_option = click.option("--new", is_flag=True, help="Allow a group that has no pending job yet.")


def _parse_rate(text: str) -> tuple[int, float]:
    starts, slash, period = text.partition("/")
    if not starts.isdecimal():
        raise click.BadParameter(f"{text!r} is not a rate such as 10/1s or 500/1h")
    return int(starts), parse_age(period) if slash else 1.0


@click.command()
@click.argument("group", required=False)
@_task_option
@options.limit_option
@options.pass_ledger
def groups(ledger: "jobledger.Ledger", as_json: bool, **filters: Any) -> None:
    """List the groups' backlogs and limits, the longest first."""
    rows = ledger.admin.groups(**filters)
    if as_json:
        return print_json(rows)
    shown = (
        row._asdict()
        | {
            "task": row.task or "(every task)",
            "rate": row.rate and f"{row.rate}/{row.period:g}s",
            "held_by": "pause" if row.paused else row.at_limit,
        }
        for row in rows
    )
    counts = "pending ready running scheduled backoff waiting held"
    print_table(shown, f"name task {counts} concurrency rate overridden held_by")


@click.command("pause-group")
@click.argument("group")
@_task_option
@_new_option
@options.why_option
@options.pass_ledger
def pause_group(
    ledger: "jobledger.Ledger", as_json: bool, group: str, new: bool, **given: Any
) -> None:
    """Start no more jobs of a group."""
    _require_group(ledger, group, new)
    _print_answer(group, ledger.admin.pause_group(group, who=options.user_name(), **given), as_json)


@click.command("resume-group")
@click.argument("group")
@_task_option
@options.why_option
@options.pass_ledger
def resume_group(ledger: "jobledger.Ledger", as_json: bool, group: str, **given: Any) -> None:
    """Start the jobs of a paused group again."""
    answer = ledger.admin.resume_group(group, who=options.user_name(), **given)
    _print_answer(group, answer, as_json)


@click.command("limit-group")
@click.argument("group")
@click.option("--concurrency", type=click.IntRange(1), metavar="N", help="The most jobs at once.")
@click.option(
    "--rate", type=_parse_rate, metavar="N/AGE", help="The most starts in a period, such as 500/1h."
)
@click.option("--clear", is_flag=True, help="Go back to the declared limits.")
@_task_option
@_new_option
@options.why_option
@options.pass_ledger
def limit_group(
    ledger: "jobledger.Ledger", as_json: bool, group: str, clear: bool, new: bool, **given: Any
) -> None:
    """Override a group's limits. A limit that is left out goes back to the declared one."""
    if clear == bool(given["concurrency"] or given["rate"]):
        raise click.UsageError("give --concurrency, --rate or both; or else --clear")
    _require_group(ledger, group, new or clear)
    _print_answer(group, ledger.admin.limit_group(group, who=options.user_name(), **given), as_json)


def _require_group(ledger: "jobledger.Ledger", group: str, may_be_new: bool) -> None:
    """A mistyped name must not look like success."""
    if not may_be_new and not ledger.admin.groups(1, group=group):
        raise jobledger.InvalidRequest(
            f"group {group!r} has no pending job and no setting; check the name, or pass --new"
        )


def _print_answer(group: str, answer: str, as_json: bool) -> None:
    if as_json:
        print_json({"group": group, "answer": answer})
    else:
        click.echo(f"Group {escape(group)}: {answer.replace('_', ' ')}.")
