"""The commands that create, list and revoke tokens."""

import click

import jobledger
from jobledger.cli.options import pass_ledger, user_name, why_option
from jobledger.cli.output import print_json, print_table


@click.group()
def token() -> None:
    """Create, list and revoke the tokens that `serve` accepts."""


@token.command()
@click.argument("name")
@click.option(
    "--access",
    required=True,
    multiple=True,
    metavar="WORD",
    help="metrics, read, repair, submit, agent or signal. Repeat it, or separate them by commas.",
)
@click.option(
    "--task",
    "tasks",
    multiple=True,
    metavar="NAME",
    help="Limit submit, agent and signal to this task. Repeatable.",
)
@why_option
@pass_ledger
def create(
    ledger: "jobledger.Ledger",
    as_json: bool,
    name: str,
    access: tuple[str, ...],
    tasks: tuple[str, ...],
    why: str | None,
) -> None:
    """Make a token, and print it. Only its hash is stored."""
    words = " ".join(access).replace(",", " ").lower().split()
    secret = ledger.admin.create_token(name, words, tasks=tasks or None, why=why, who=user_name())
    if as_json:
        print_json({"name": name, "token": secret})
    else:
        click.echo(secret)
        click.echo("Keep it now: it cannot be shown again.", err=True)


@token.command("list")
@pass_ledger
def list_tokens(ledger: "jobledger.Ledger", as_json: bool) -> None:
    """List the tokens, without their secrets."""
    tokens = ledger.admin.tokens()
    if as_json:
        print_json(tokens)
        return
    rows = (
        row._asdict() | {"access": ", ".join(row.access), "tasks": ", ".join(row.tasks or ["all"])}
        for row in tokens
    )
    print_table(rows, "name access tasks created_at created_by")


@token.command()
@click.argument("name")
@why_option
@pass_ledger
def revoke(ledger: "jobledger.Ledger", as_json: bool, name: str, why: str | None) -> None:
    """Have every server refuse a token, within a second."""
    answer = ledger.admin.revoke_token(name, why=why, who=user_name())
    if answer == "not_found":
        raise jobledger.LedgerError(f"there is no token {name!r}; see `jobledger token list`")
    if as_json:
        print_json({"name": name, "answer": answer})
    else:
        click.echo(f"Token {name}: {answer}.")
