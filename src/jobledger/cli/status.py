"""The command `status`."""

import time
from contextlib import suppress

import click

import jobledger
from jobledger.cli import databases, options
from jobledger.cli.output import as_text, print_errors, print_faults, print_heading, print_table
from jobledger.cli.parsing import parse_seconds


@click.command()
@click.option("--watch", is_flag=True, help="Refresh until Ctrl-C.")
@click.option(
    "--interval",
    default=2.0,
    type=parse_seconds,
    metavar="DURATION",
    help="For --watch. [default: 2s]",
)
@options.json_option
@databases.pass_ledgers
def status(ledgers: "list[jobledger.Ledger]", as_json: bool, watch: bool, interval: float) -> None:
    """Show the queues, the relays, the errors and the faults."""
    if not 0.1 <= interval <= 3600:
        raise click.UsageError("--interval must be from 0.1 s to an hour")

    def show() -> list[databases.Answer]:
        answers = databases.ask_each(ledgers, lambda ledger: ledger.admin.status())
        if watch and not as_json:
            click.clear()
        databases.print_each(answers, _print_status, "status" if as_json else None)
        return answers

    first = show()
    if not watch:
        databases.raise_errors(first)
    with suppress(KeyboardInterrupt):
        while watch:
            time.sleep(interval)
            try:
                show()
            except jobledger.DatabaseUnavailable as error:
                click.echo(as_text(error), err=True)


def _print_status(status: "jobledger.admin.Status") -> None:
    queues = []
    for queue in status.queues:
        oldest = queue.oldest_ready_at
        lag = f"{max((status.now - oldest).total_seconds(), 0):,.0f} s" if oldest else ""
        name = f"{queue.name} (paused)" if queue.paused else queue.name
        queues.append(queue._asdict() | {"name": name, "lag": lag})
    click.echo(f"{as_text(status.now)} UTC")
    print_heading("Queues")
    print_table(queues, "name pending ready running scheduled backoff waiting held done failed lag")
    print_heading("Relays and agents")
    print_table((row._asdict() for row in status.incarnations), "id kind status host pid runs")
    print_heading("Errors")
    print_errors(status.errors)
    print_heading("Faults")
    click.echo(", ".join(f"{n:,} {kind}" for kind, n in status.fault_counts.items()) or "none")
    print_faults(status.faults)
    if sum(status.fault_counts.values()) > len(status.faults):
        click.echo("\nThere are more: run `jobledger faults`.")
