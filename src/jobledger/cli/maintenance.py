"""The commands that set up the database, keep it small and check it."""

import click

import jobledger
from jobledger.cli import databases, options
from jobledger.cli.output import escape, format_interval, print_json, print_table
from jobledger.cli.parsing import parse_age
from jobledger.plurals import count_of

Rule = tuple[str, float | None]

_AGE = "Only jobs that settled at least this long ago, such as 30d."
_STATE = "done, failed or cancelled. [default: done]"
_SUBJECTS = (*options.SETTLED, "event_ids")
_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command()
@databases.pass_ledgers
def migrate(ledgers: "list[jobledger.Ledger]") -> None:
    """Create the schema, or bring it up to date."""
    answers = databases.ask_each(ledgers, jobledger.Ledger.migrate)
    databases.print_each(
        answers, lambda _: click.echo(f"Schema {ledgers[0].schema} is up to date.")
    )
    databases.raise_errors(answers)


@click.command()
@click.option("--older-than", "age", type=parse_age, metavar="AGE", help=_AGE)
@options.names_option("--state", "states", metavar="WORD", help=_STATE)
@options.dry_run_option
@options.why_option
@options.pass_ledger
def prune(
    ledger: "jobledger.Ledger",
    as_json: bool,
    age: float | None,
    states: tuple[str, ...],
    dry_run: bool,
    why: str | None,
) -> None:
    """Delete old settled jobs."""
    if age is None:
        raise click.UsageError("say which jobs, as in --older-than 30d")
    states = tuple(state.lower().replace("canceled", "cancelled") for state in states or ["done"])
    who = options.user_name()
    pruned = ledger.admin.prune(age, states=states, dry_run=dry_run, why=why, who=who)
    if as_json:
        print_json({"pruned": pruned, "states": states, "dry_run": dry_run})
    else:
        verb = "Would prune" if dry_run else "Pruned"
        click.echo(f"{verb} {count_of(pruned, ' or '.join(states) + ' job')}.")


def _parse_rule(text: str) -> Rule:
    subject, _, keep = text.partition("=")
    subject = subject.lower().replace("-", "_").replace("canceled", "cancelled")
    if subject not in _SUBJECTS or not keep:
        raise click.BadParameter(f"expected one of {', '.join(_SUBJECTS)}, then =AGE or =default")
    return subject, None if keep.lower() == "default" else parse_age(keep)


@click.command()
@click.argument("rules", metavar="[SUBJECT=AGE]...", type=_parse_rule, nargs=-1)
@options.why_option
@options.pass_ledger
def retention(
    ledger: "jobledger.Ledger", as_json: bool, rules: tuple[Rule, ...], why: str | None
) -> None:
    """Show or set how long relays keep settled jobs.

    For example: done=7d failed=90d event_ids=30d. By default jobs are kept for ever;
    done=default goes back to that.
    """
    for subject, keep in rules:
        ledger.admin.set_retention(subject, keep, why=why, who=options.user_name())
    kept = ledger.admin.retention()
    if as_json:
        print_json(kept)
    else:
        rows = (
            {"subject": subject, "keep": "for ever" if keep is None else format_interval(keep)}
            for subject, keep in kept.items()
        )
        print_table(rows, "subject keep")


@click.command()
@options.json_option
@databases.pass_ledgers
def doctor(ledgers: "list[jobledger.Ledger]", as_json: bool) -> None:
    """Check the schema, relays, faults, bloat and settings.

    Exits with 1 if it finds a problem.
    """
    answers = databases.ask_each(ledgers, lambda ledger: ledger.admin.doctor())
    databases.print_each(answers, _print_findings, "findings" if as_json else None)
    databases.raise_errors(answers)
    if any(finding.level == "problem" for answer in answers for finding in answer.value):
        raise SystemExit(1)


def _print_findings(findings: "list[jobledger.admin.Finding]") -> None:
    for check, level, detail, fix in findings:
        click.echo(f"{click.style(f'{level:<8}', _COLOURS[level])}{check}: {escape(detail)}")
        if fix:
            click.echo(f"{'':<8}{escape(fix)}")
