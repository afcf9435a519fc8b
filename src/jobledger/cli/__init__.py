"""The `jobledger` command.

Its modules import nothing heavy at the top, so that `--help` is quick. They write
`jobledger.Ledger`, which is imported at first use.
"""

from typing import Any

import click

from jobledger.cli import (
    batches,
    demo,
    files,
    groups,
    jobs,
    maintenance,
    overview,
    recover,
    relay,
    repairs,
    schedules,
    serve,
    status,
    tokens,
    workflows,
)
from jobledger.cli.output import escape
from jobledger.errors import DatabaseUnavailable, InvalidRequest, LedgerError

# In the order of `--help`.
COMMANDS = [
    *(maintenance.migrate, relay.relay, demo.demo, files.submit, status.status, jobs.jobs),
    *(jobs.find, jobs.show, overview.errors, overview.tasks, overview.faults, overview.audit),
    *(repairs.cancel, repairs.retry, repairs.release_key, repairs.declare_dead),
    *(recover.recover, repairs.pause, repairs.resume),
    *(groups.groups, groups.pause_group, groups.resume_group, groups.limit_group),
    *(maintenance.prune, maintenance.retention, maintenance.doctor, serve.serve),
    *(batches.batch, files.export),
    schedules.schedules,
    tokens.token,
    *(workflows.send, workflows.tree),
]
EXIT_CODES = {InvalidRequest: 2, DatabaseUnavailable: 3}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        """Turn the ledger's errors into messages and exit codes."""
        try:
            return super().invoke(ctx)
        except LedgerError as error:
            click.echo("\n".join(map(escape, f"Error: {error}".split("\n"))), err=True)
            ctx.exit(next((n for kind, n in EXIT_CODES.items() if isinstance(error, kind)), 1))


@click.group(
    cls=Commands,
    commands=COMMANDS,
    context_settings={
        "help_option_names": ["-h", "--help"],
        # For the names of commands and options, and for choices.
        "token_normalize_func": lambda word: word.lower().replace("_", "-"),
    },
)
@click.version_option(package_name="jobledger")
def main() -> None:
    """A durable job ledger with a transactional outbox, on PostgreSQL."""
