"""The options and arguments that commands share."""

import functools
import getpass
import importlib
import os
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

import jobledger
from jobledger.cli.parsing import parse_pair, parse_time, split_names

Command = Callable[..., None]

SETTLED = ("done", "failed", "cancelled")
JOB_ID = click.IntRange(1, 2**63 - 1)
_STATE = "pending, done, failed, cancelled, retrying, or a column of `status`, such as running."
_SINCE = (
    "Settled or last failed since. An age such as 2h, or a time (UTC unless it says otherwise)."
)
_PAIR: dict[str, Any] = {"multiple": True, "type": parse_pair, "metavar": "NAME=VALUE"}
_TIME: dict[str, Any] = {"type": parse_time, "metavar": "WHEN"}
_ID: dict[str, Any] = {"multiple": True, "type": JOB_ID, "metavar": "ID"}

_LISTS = ("state", "task", "queue", "group", "fingerprint", "waiting_on", "key", "event_id")
_IDS = ("parent_id", "audit_id")
_PAIRS = ("args", "context", "has")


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
    "--schema",
    default="jobledger",
    envvar="JOBLEDGER_SCHEMA",
    show_default=True,
    metavar="NAME",
    help="The ledger's schema.",
)
log_format_option = click.option(
    "--log-format",
    default="text",
    type=click.Choice(["text", "json"]),
    show_default=True,
    help="The format of the log.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
why_option = click.option("--why", metavar="TEXT", help="The reason, for the audit.")
limit_option = click.option(
    "--limit",
    default=50,
    type=click.IntRange(1, 2**31 - 2),
    show_default=True,
    help="The most rows.",
)
dry_run_option = click.option("--dry-run", is_flag=True, help="Only count the jobs.")


def names_option(
    *names: str, metavar: str = "NAME", help: str = ""
) -> Callable[[Command], Command]:
    """An option that may be repeated, or list its values with commas."""
    return click.option(*names, multiple=True, callback=split_names, metavar=metavar, help=help)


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
            ledger.admin.check_exists()
            command(ledger, **options)

    return with_ledger


def pass_app_ledger(explained: str) -> Callable[[Command], Command]:
    """As `pass_ledger`, and with --app the ledger is the application's own."""

    def decorate(command: Command) -> Command:
        @click.option("--app", metavar="MODULE:LEDGER", help=explained)
        @url_option
        @schema_option
        @json_option
        @functools.wraps(command)
        def with_ledger(app: str | None, url: str | None, schema: str, **options: Any) -> None:
            with closing(ledger_for(app, url, schema)) as ledger:
                ledger.admin.check_exists()
                command(ledger, **options)

        return with_ledger

    return decorate


def ledger_for(app: str | None, url: str | None, schema: str) -> "jobledger.Ledger":
    """The ledger that `app` names, or without one a ledger that knows no tasks."""
    ledger = import_ledger(app, url) if app else jobledger.Ledger(url, schema)
    if schema not in ("jobledger", ledger.schema):
        raise click.UsageError(f"{app} has the schema {ledger.schema!r}; leave out --schema")
    return ledger


def filter_options(command: Command) -> Command:
    """Add the options that are the keywords of `Admin.jobs`. It goes below `pass_ledger`."""

    @names_option("--state", metavar="WORD", help=_STATE)
    @names_option("--task", help="Jobs of this task. Repeat it, or use commas, for several.")
    @names_option("--queue", help="Jobs in this queue.")
    @names_option(
        "--cause",
        "--fingerprint",
        "fingerprint",
        metavar="ID",
        help="Jobs of this cause in `errors`.",
    )
    @click.option("--key", multiple=True, metavar="KEY", help="Jobs with this key.")
    @click.option("--event-id", multiple=True, metavar="ID", help="Jobs with this event ID.")
    @click.option("--batch", multiple=True, metavar="NAME", help="Members of this batch.")
    @names_option("--group", help="Jobs of this group.")
    @click.option("--parent", "parent_id", help="Started by this job.", **_ID)
    @click.option("--repair", "audit_id", help="Changed by this entry of `audit`.", **_ID)
    @click.option(
        "--waiting-on",
        multiple=True,
        metavar="TEXT",
        help="Why a job waits, such as held or paused.",
    )
    @click.option("--arg", "args", help="An argument, at any depth.", **_PAIR)
    @click.option("--context", help="A value in the context.", **_PAIR)
    @click.option("--has", help="A value in the arguments or the context.", **_PAIR)
    @click.option("--since", help=_SINCE, **_TIME)
    @click.option("--until", help="Settled or last failed before.", **_TIME)
    @click.option("--accepted-since", help="Submitted since.", **_TIME)
    @click.option("--accepted-until", help="Submitted before.", **_TIME)
    @functools.wraps(command)
    def with_filters(ledger: "jobledger.Ledger", batch: tuple[str, ...], **options: Any) -> None:
        options |= {name: options[name] or None for name in (*_LISTS, *_IDS)}
        options |= {name: _as_dict(options[name]) for name in _PAIRS}
        # A mistyped name must not look like an empty result.
        ledger.admin.check_names(task=options["task"], queue=options["queue"])
        batch_id = [ledger.batch(name).snapshot().id for name in batch] or None
        command(ledger, batch_id=batch_id, **options)

    return with_filters


def _as_dict(pairs: tuple[tuple[str, str], ...]) -> dict[str, str] | None:
    values = dict(pairs)
    for name, value in pairs:
        if values[name] != value:
            raise click.UsageError(f"a job must match every value, so give {name} only once")
    return values or None


def _module_at(given: Path) -> str:
    """The file's module name: from this folder if it is below it, or else from its top package."""
    if not given.exists():
        raise click.UsageError(f"there is no file {given}")
    path = Path(os.path.abspath(given.parent if given.name == "__init__.py" else given))
    root = Path.cwd()
    if root not in path.parents or not all(
        map(str.isidentifier, path.parent.relative_to(root).parts)
    ):
        root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        sys.path.insert(0, str(root))
    return ".".join(path.relative_to(root).with_suffix("").parts)


def import_ledger(target: str, url: str | None) -> "jobledger.Ledger":
    """The application's own ledger, named as MODULE:LEDGER. The module may be given as its file."""
    name, _, attribute = target.partition(":")
    sys.path.insert(0, os.getcwd())
    if name.endswith(".py") or os.sep in name:
        name = _module_at(Path(name))
    if not all(part.isidentifier() for part in name.split(".")):
        raise click.UsageError(f"expected MODULE:LEDGER, such as shop:ledger, not {target!r}")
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
        others = [key for key, value in vars(module).items() if isinstance(value, jobledger.Ledger)]
        hint = f"; did you mean {name}:{others[0]}?" if others else ""
        raise click.UsageError(f"{name} has no Ledger named {attribute or 'ledger'!r}{hint}")
    # Child processes must import it too, since it may set up Sentry, logging or Django.
    ledger.include(name)
    if url:
        ledger.configure(url)
    return ledger
