"""For the commands that take several `--url`. One database's error does not hide the others."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import click

import jobledger
from jobledger.cli.options import Command, schema_option
from jobledger.cli.output import escape, print_heading, print_json
from jobledger.errors import LedgerError


class Answer(NamedTuple):
    database: str
    value: Any
    error: LedgerError | None = None


def pass_ledgers(command: Command) -> Command:
    """Add --url and --schema, and pass the command a ledger for each database."""
    explained = "A database. Repeatable. [default: JOBLEDGER_URL]"

    @click.option("--url", "urls", multiple=True, metavar="URL", help=explained)
    @schema_option
    @functools.wraps(command)
    def with_ledgers(urls: tuple[str, ...], schema: str, **options: Any) -> None:
        if len(urls) > 1 and not all(urls):
            raise click.UsageError("one --url is empty")
        with ExitStack() as stack:
            ledgers = [jobledger.Ledger(url, schema) for url in urls or [None]]
            if click.get_current_context().command.name != "migrate":
                for ledger in ledgers:
                    ledger.admin.check_exists()
            command([stack.enter_context(closing(ledger)) for ledger in ledgers], **options)

    return with_ledgers


def ask_each(
    ledgers: "list[jobledger.Ledger]", question: "Callable[[jobledger.Ledger], Any]"
) -> list[Answer]:
    """Collect each ledger's answer or error. With only one ledger, raise its error."""
    if len(ledgers) == 1:
        return [Answer("", question(ledgers[0]))]
    answers = []
    for name, ledger in [(_name_of(ledger), ledger) for ledger in ledgers]:
        try:
            answers.append(Answer(name, question(ledger)))
        except LedgerError as error:
            answers.append(Answer(name, None, error))
    return answers


def print_each(
    answers: list[Answer], print_one: Callable[[Any], None], json_field: str | None = None
) -> None:
    if len(answers) == 1:
        (print_json if json_field else print_one)(answers[0].value)
    elif json_field:
        print_json(
            [
                {"database": name, json_field: value, "error": error and str(error)}
                for name, value, error in answers
            ]
        )
    else:
        for name, value, error in answers:
            print_heading(f"== {escape(name)} ==")
            if error:
                click.echo(escape(" ".join(str(error).split())))
            else:
                print_one(value)


def raise_errors(answers: list[Answer]) -> None:
    """The first error decides the exit code."""
    if failed := [(name, error) for name, _, error in answers if error]:
        names = ", ".join(name for name, _ in failed)
        raise type(failed[0][1])(f"{len(failed)} of {len(answers)} databases failed: {names}")


def _name_of(ledger: "jobledger.Ledger") -> str:
    """The database's host, port and name, with no user or password."""
    get = ledger.url.query.get
    server = get("host") or get("hostaddr") or get("service") or ""
    return f"{server}:{get('port', 5432)}/{get('dbname', '')}"
