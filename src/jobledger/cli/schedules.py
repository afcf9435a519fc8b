"""The commands that list and change schedules."""

from collections.abc import Callable
from typing import Any

import click

import jobledger
from jobledger.cli.options import limit_option, pass_app_ledger, pass_ledger, user_name, why_option
from jobledger.cli.output import as_text, escape, print_json, print_table
from jobledger.cli.parsing import parse_age, parse_object


@click.group()
def schedules() -> None:
    """List, put, pause, resume, trigger and delete schedules."""


@schedules.command("list")
@click.argument("prefix", default="")
@click.option("--after", metavar="NAME", help="Start after this name.")
@limit_option
@pass_ledger
def list_schedules(
    ledger: "jobledger.Ledger", as_json: bool, prefix: str, after: str | None, limit: int
) -> None:
    """List the schedules, or those whose names start with PREFIX."""
    found = ledger.schedules.list(prefix, after=after, limit=limit + 1)
    if as_json:
        print_json(found[:limit])
    else:
        now = ledger.admin.now()
        rows = (
            each._asdict() | {"timing": each.timing, "state": each.state_at(now)}
            for each in found[:limit]
        )
        print_table(rows, "name task timing state next_slot last_slot last_job_id")
    if found[limit:]:
        last = escape(found[limit - 1].name)
        click.echo(f"There are more: raise --limit, or pass --after {last!r}.", err=True)


@schedules.command()
@click.argument("name")
@pass_ledger
def show(ledger: "jobledger.Ledger", as_json: bool, name: str) -> None:
    """Show one schedule, with its request and its next slots."""
    if not (schedule := ledger.schedules.get(name)):
        raise _not_found(name)
    fields = schedule._asdict() | {"next_slots": schedule.next_slots(5)}
    if as_json:
        print_json(fields)
        return
    fields["next_slots"] = ", ".join(map(as_text, fields["next_slots"])) or None
    for field, value in fields.items():
        if value is not None and field != "next_slot":
            click.echo(f"{field:<12} {as_text(value)}")


@schedules.command()
@click.argument("name")
@click.argument("task")
@click.option("--cron", metavar="LINE", help="Such as '30 3 * * mon-fri' or @daily.")
@click.option("--every", type=parse_age, metavar="AGE", help="In place of --cron, such as 15m.")
@click.option(
    "--tz", default="UTC", metavar="ZONE", show_default=True, help="The time zone of --cron."
)
@click.option("--args", type=parse_object, metavar="JSON", help="The arguments, by name.")
@click.option("--context", type=parse_object, metavar="JSON", help="Each job's context.")
@click.option("--queue", metavar="NAME", help="Use this queue in place of the task's own.")
@click.option("--key", metavar="KEY", help="Each job's key.")
@click.option(
    "--on-busy",
    type=click.Choice(["queue", "reject", "replace", "coalesce"]),
    help="What to do if the key is in use.",
)
@click.option("--priority", type=int, help="Higher starts first.")
@click.option("--group", metavar="NAME", help="Each job's group.")
@click.option(
    "--expires",
    type=parse_age,
    metavar="AGE",
    help="Cancel a job that has not started within this time.",
)
@click.option("--new", is_flag=True, help="Allow a task or queue that is not known yet.")
@why_option
@pass_app_ledger("Check the arguments by the task's annotations.")
def put(
    ledger: "jobledger.Ledger",
    as_json: bool,
    name: str,
    task: str,
    cron: str | None,
    every: float | None,
    tz: str,
    args: dict[str, Any] | None,
    new: bool,
    why: str | None,
    **options: Any,
) -> None:
    """Create a schedule, or replace its timing and its whole request."""
    if (cron is None) == (every is None):
        raise click.UsageError("pass either --cron or --every")
    if not new:
        try:
            ledger.admin.check_names(task=task, queue=options["queue"])
        except jobledger.InvalidRequest as error:
            raise jobledger.InvalidRequest(
                f"{error} (to put it all the same, pass --new)"
            ) from None
    given = {option: value for option, value in options.items() if value is not None}
    request = ledger.ref(task).using(**given).request(**args or {})
    answer = ledger.schedules.put(
        name, request, cron=cron, every=every, tz=tz, why=why, who=user_name()
    )
    stored = ledger.schedules.get(name)
    _print_answer(name, answer, as_json, next_slot=stored and stored.next_slot)


def _change(command: Callable[..., None]) -> click.Command:
    return schedules.command()(click.argument("name")(why_option(pass_ledger(command))))


@_change
def pause(ledger: "jobledger.Ledger", as_json: bool, name: str, why: str | None) -> None:
    """Fire none of a schedule's slots until it is resumed."""
    _print_answer(name, ledger.schedules.pause(name, why=why, who=user_name()), as_json)


@_change
def resume(ledger: "jobledger.Ledger", as_json: bool, name: str, why: str | None) -> None:
    """Fire a paused schedule's slots from now on."""
    _print_answer(name, ledger.schedules.resume(name, why=why, who=user_name()), as_json)


@_change
def trigger(ledger: "jobledger.Ledger", as_json: bool, name: str, why: str | None) -> None:
    """Submit a schedule's request now."""
    job = ledger.schedules.trigger(name, why=why, who=user_name())
    _print_answer(name, "triggered", as_json, job_id=job.id)


@_change
def delete(ledger: "jobledger.Ledger", as_json: bool, name: str, why: str | None) -> None:
    """Delete a schedule. The jobs that it has submitted stay."""
    if (answer := ledger.schedules.delete(name, why=why, who=user_name())) == "not_found":
        raise _not_found(name)
    _print_answer(name, answer, as_json)


def _not_found(name: str) -> Exception:
    return jobledger.JobNotFound(f"there is no schedule {name!r}; see `jobledger schedules list`")


def _print_answer(name: str, answer: str, as_json: bool, **more: Any) -> None:
    if as_json:
        print_json({"schedule": name, "answer": answer, **more})
        return
    said = [answer, *(f"{field} {as_text(value)}" for field, value in more.items() if value)]
    click.echo(f"Schedule {escape(name)}: {'; '.join(said).replace('_', ' ')}.")
