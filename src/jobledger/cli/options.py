"""The options and arguments that commands share."""

import functools
import getpass
import importlib
import os
import re
import sys
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime, timedelta
from typing import Any

import click

import jobledger

Command = Callable[..., None]

SETTLED = ("done", "failed", "cancelled")
JOB_ID = click.IntRange(1, 2**63 - 1)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def _only_url(context: click.Context, _: object, urls: tuple[str, ...]) -> str | None:
    if len(urls) > 1:
        raise click.BadParameter(f"{context.info_name} takes one database; run it once for each")
    return urls[0] if urls else None


url_option = click.option(
    "--url",
    multiple=True,
    callback=_only_url,
    metavar="URL",
    help="The database. [default: JOBLEDGER_URL]",
)
schema_option = click.option(
    "--schema", default="jobledger", envvar="JOBLEDGER_SCHEMA", show_default=True, metavar="NAME"
)
log_format_option = click.option(
    "--log-format", default="text", type=click.Choice(["text", "json"]), show_default=True
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
why_option = click.option("--why", metavar="TEXT", help="The reason, for the audit.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Only count the jobs.")


def parse_age(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", text)):
        raise click.BadParameter(f"{text!r} is not an age such as 90s, 15m, 12h, 30d or 2w")
    return float(match[1]) * _SECONDS[match[2]]


def parse_time(text: str) -> datetime:
    try:
        if text[-1:] in _SECONDS:
            return datetime.now(UTC) - timedelta(seconds=parse_age(text))
        moment = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{text!r} is neither an age such as 2h nor a time such as 2030-01-31T09:00"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def user_name() -> str | None:
    """For the audit. With None, the database records the role's name."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return None


def pass_ledger(command: Command) -> Command:
    """Add --url, --schema and --json, and pass the command a ledger that knows no tasks."""

    @url_option
    @schema_option
    @json_option
    @functools.wraps(command)
    def with_ledger(url: str | None, schema: str, **options: Any) -> None:
        with closing(jobledger.Ledger(url, schema)) as ledger:
            command(ledger, **options)

    return with_ledger


def filter_options(command: Command) -> Command:
    """Add the options that are the keywords of `Admin.jobs`. It goes below `pass_ledger`."""
    since = "Accepted since. An age such as 2h, or an ISO time (UTC unless it says otherwise)."

    @click.option("--state", type=click.Choice(("pending", *SETTLED)))
    @click.option("--task", metavar="NAME")
    @click.option("--queue", metavar="NAME")
    @click.option("--key", metavar="KEY")
    @click.option("--event-id", metavar="ID")
    @click.option("--batch", metavar="NAME")
    @click.option("--waiting-on", metavar="TEXT", help="How it starts, such as held.")
    @click.option("--since", type=parse_time, metavar="WHEN", help=since)
    @click.option("--until", type=parse_time, metavar="WHEN", help="Accepted before.")
    @functools.wraps(command)
    def with_filters(ledger: "jobledger.Ledger", batch: str | None, **options: Any) -> None:
        batch_id = None if batch is None else ledger.batch(batch).snapshot().id
        command(ledger, batch_id=batch_id, **options)

    return with_filters


def import_ledger(target: str, url: str | None) -> "jobledger.Ledger":
    """The application's own ledger, named as MODULE:LEDGER."""
    name, _, attribute = target.partition(":")
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise click.UsageError(f"expected MODULE:LEDGER, such as shop:ledger, not {target!r}")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise click.UsageError(
            f"there is no module {name!r}; run this from its folder, or set PYTHONPATH"
        ) from None
    ledger = getattr(module, attribute or "ledger", None)
    if not isinstance(ledger, jobledger.Ledger):
        raise click.UsageError(f"{name} has no Ledger named {attribute or 'ledger'!r}")
    # It may set up what no task's module does: Sentry, logging, Django, a session's listeners.
    ledger.include(name)
    if url:
        ledger.configure(url)
    return ledger
