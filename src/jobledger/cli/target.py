"""Which ledger a command is about."""

import importlib
import os
import sys
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from jobledger import Ledger

url_option = click.option("--url", metavar="URL", help="The database. [default: JOBLEDGER_URL]")
schema_option = click.option(
    "--schema", default="jobledger", envvar="JOBLEDGER_SCHEMA", show_default=True, metavar="NAME"
)


def open_ledger(url: str | None, schema: str) -> "Ledger":
    """A ledger that knows no tasks."""
    from jobledger import Ledger

    return Ledger(url, schema)


def import_ledger(target: str, url: str | None) -> "Ledger":
    """The application's own ledger, named as MODULE:LEDGER."""
    from jobledger import Ledger

    module_name, _, attribute = target.partition(":")
    if not all(part.isidentifier() for part in module_name.split(".")) or module_name.endswith(
        ".py"
    ):
        raise click.UsageError(f"expected MODULE:LEDGER, such as shop:ledger, not {target!r}")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise click.UsageError(
            f"there is no module {module_name!r}; run this from its folder, or set PYTHONPATH"
        ) from None
    ledger = getattr(module, attribute or "ledger", None)
    if not isinstance(ledger, Ledger):
        raise click.UsageError(f"{module_name} has no Ledger named {attribute or 'ledger'!r}")
    if url:
        ledger.configure(url)
    return ledger
