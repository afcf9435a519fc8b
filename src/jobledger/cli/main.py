"""The command group, which turns the ledger's errors into messages and exit codes."""

from importlib import import_module
from typing import Any

import click

from jobledger.cli.output import harmless
from jobledger.errors import DatabaseUnavailable, InvalidRequest, LedgerError

# Each command, and the module of this package that defines it.
COMMANDS = {
    "migrate": "running",
    "relay": "running",
    "demo": "demo",
    "submit": "importing",
    "status": "looking",
    "jobs": "looking",
    "show": "looking",
    "cancel": "repairing",
    "retry": "repairing",
    "recover": "recovering",
    "pause": "repairing",
    "resume": "repairing",
    "prune": "pruning",
    "retention": "pruning",
    "doctor": "doctor",
    "serve": "serving",
}

FAILED, MISUSED, UNREACHABLE = 1, 2, 3


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            import_module(f"jobledger.cli.{COMMANDS[cmd_name]}"), cmd_name
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LedgerError as error:
            click.echo(f"Error: {harmless(str(error), lines=True)}", err=True)
            codes = {InvalidRequest: MISUSED, DatabaseUnavailable: UNREACHABLE}
            ctx.exit(codes.get(type(error), FAILED))


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="jobledger")
def main() -> None:
    """A durable job ledger with a transactional outbox, on PostgreSQL."""
