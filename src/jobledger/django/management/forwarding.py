"""Forwards a management command's arguments to `jobledger`, with the project's ledger."""

import copy
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import click
from django.core.management import BaseCommand, CommandError
from psycopg.conninfo import make_conninfo

from jobledger.cli import main
from jobledger.django import ledger
from jobledger.django.configuration import connection_settings


class ForwardingCommand(BaseCommand):
    # What comes before the user's words.
    prefix: tuple[str, ...] = ()

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> Any:
        """Parse Django's own options, such as --settings, and keep the rest for forwarding."""
        parser = super().create_parser(prog_name, subcommand, add_help=False, allow_abbrev=False)

        def parse_args(args: list[str]) -> Any:
            options, options.args = parser.parse_known_args(args)
            return options

        parser.parse_args = parse_args
        return parser

    def print_help(self, prog_name: str, subcommand: str) -> None:
        self.handle("--help")

    def handle(self, *words: str, **options: Any) -> None:
        if given := {word.partition("=")[0] for word in words} & {"--url", "--schema"}:
            raise CommandError(f"leave out {min(given)}: the project's settings name the ledger")
        defaults = _defaults_of(main, make_conninfo(**connection_settings()))
        name = "manage.py" if self.prefix else "manage.py jobledger"
        stdout, stderr = options.get("stdout") or sys.stdout, options.get("stderr") or sys.stderr
        with redirect_stdout(stdout), redirect_stderr(stderr):
            try:
                _without_ledger_options(main)([*self.prefix, *words], name, default_map=defaults)
            except SystemExit as exited:
                if exited.code:
                    raise


def _without_ledger_options(command: click.Command) -> click.Command:
    """A copy whose help leaves out the parameters that the project's settings supply."""
    command = copy.copy(command)
    command.params = [copy.copy(param) for param in command.params]
    for param in command.params:
        if isinstance(param, click.Option) and {"--url", "--schema", "--app"} & {*param.opts}:
            param.hidden, param.envvar = True, None
        elif param.name == "target":
            param.metavar = ""
    if isinstance(command, click.Group):
        command.commands = {n: _without_ledger_options(c) for n, c in command.commands.items()}
    return command


def _defaults_of(command: click.Command, url: str) -> dict[str, Any]:
    """A command that can import an application gets the ledger itself, and any other its URL."""
    defaults: dict[Any, Any] = {"schema": ledger.schema}
    if imports := {param.name for param in command.params} & {"target", "app"}:
        defaults |= dict.fromkeys(imports, "jobledger.django:ledger")
    else:
        defaults |= {str(p.name): [url] for p in command.params if "--url" in p.opts}
    if isinstance(command, click.Group):
        defaults |= {name: _defaults_of(each, url) for name, each in command.commands.items()}
    return defaults
