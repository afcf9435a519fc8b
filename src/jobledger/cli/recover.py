"""The command `recover`."""

from collections import Counter
from typing import Any

import click

import jobledger
from jobledger.cli.options import names_option, pass_app_ledger, user_name, why_option
from jobledger.cli.output import print_json, print_table, progress_bar
from jobledger.cli.parsing import parse_time
from jobledger.plurals import count_of

_GROUP_BY = ("incarnation", "host", "pid", "ended_by", "task", "held", "action")
_ACTION_TEXTS = {
    "rerun": "to run again",
    "isolate": "to run again in a child process",
    "hold": "held",
    "fail": "failed",
    "cancel": "cancelled, as was asked before",
    "locked": "locked",
}


@click.command()
@pass_app_ledger("Import the application, so that its Sentry gets the jobs that this fails.")
@click.option("--apply", is_flag=True, help="Do it. Without this, nothing changes.")
@click.option("--fail", is_flag=True, help="Fail the jobs instead of running them again.")
@click.option("--held", is_flag=True, help='Include jobs of tasks with on_crash="hold".')
@names_option(
    "--incarnation", "incarnations", metavar="ID", help="Only the runs of this relay or agent."
)
@names_option("--task", "tasks", help="Only the runs of this task.")
@click.option(
    "--since", type=parse_time, metavar="WHEN", help="Runs started since: 2h, or an ISO time."
)
@click.option("--until", type=parse_time, metavar="WHEN", help="Runs started before.")
@why_option
def recover(ledger: "jobledger.Ledger", as_json: bool, apply: bool, **options: Any) -> None:
    """Show the jobs that dead relays left. With --apply, rerun or fail them."""
    given = {name: value for name, value in options.items() if value != ()}
    ledger.admin.check_names(task=given.get("tasks"))
    recovery = ledger.admin.recovery(who=user_name(), **given)
    rows: list[dict[str, Any]] = []

    def show_plan(groups: "list[jobledger.admin.OrphanGroup]") -> None:
        sizes: Counter[tuple[Any, ...]] = Counter()
        for group in groups:
            sizes[tuple(getattr(group, name) for name in _GROUP_BY)] += len(group.job_ids)
        rows.extend(dict(zip(_GROUP_BY, key, strict=True), jobs=n) for key, n in sizes.items())
        if rows and not as_json:
            print_table(rows, "incarnation host pid ended_by task jobs held action")

    done: Counter[str] = Counter()
    if apply:
        with progress_bar("Recovering") as on_progress:
            done = recovery.apply(on_wait=_print_wait, on_plan=show_plan, on_progress=on_progress)
    else:
        show_plan(recovery.plan())
    if as_json:
        print_json({"left": rows, "applied": apply, "done": done})
    else:
        _print_summary({row["action"] for row in rows}, apply, done)
    if done["locked"]:
        raise jobledger.LedgerError(
            f"an open transaction has locked {count_of(done['locked'], 'job')}; "
            "end it and run this again"
        )


def _print_wait(seconds: float) -> None:
    message = f"Waiting up to {seconds:g} s: an overdue relay may only have been cut off."
    click.echo(message, err=True)


def _print_summary(planned: set[str], applied: bool, done: Counter[str]) -> None:
    if not planned:
        click.echo("Nothing to recover.")
    elif done:
        counts = ", ".join(f"{n:,} {_ACTION_TEXTS[action]}" for action, n in done.items())
        click.echo(f"\nJobs: {counts}.")
    elif not applied and planned - {"keep"}:
        click.echo("\nNothing has changed. Add --apply to do this.")
    if planned & {"keep", "hold"}:
        click.echo("Held jobs may have done their work. Once you have checked, add --held.")
