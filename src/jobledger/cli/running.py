"""Commands that set a ledger up and run it."""

import logging

import click

from jobledger.cli.target import import_ledger, open_ledger, schema_option, url_option


@click.command()
@url_option
@schema_option
def migrate(url: str | None, schema: str) -> None:
    """Create the schema, or bring it up to date."""
    open_ledger(url, schema).migrate()
    click.echo(f"Schema {schema} is up to date.")


@click.command()
@click.argument("target", metavar="MODULE:LEDGER")
@url_option
@click.option(
    "--queue", "queues", multiple=True, metavar="NAME", help="Serve only this queue. Repeatable."
)
@click.option("--concurrency", type=int, help="Runs at once, for each kind of worker.")
@click.option(
    "--lease", default=15.0, show_default=True, help="Seconds of silence that mean death."
)
@click.option("--grace", default=20.0, show_default=True, help="Seconds to finish in at SIGTERM.")
@click.option("--db-connections", default=10, show_default=True, help="Connections for run.db.")
@click.option("--until-idle", is_flag=True, help="Exit once nothing is left to do.")
@click.option(
    "--log-level", default="info", type=click.Choice(["debug", "info", "warning", "error"])
)
def relay(
    target: str,
    url: str | None,
    queues: tuple[str, ...],
    concurrency: int | None,
    lease: float,
    grace: float,
    db_connections: int,
    until_idle: bool,
    log_level: str,
) -> None:
    """Run the jobs of an application's ledger."""
    ledger = import_ledger(target, url)
    logging.basicConfig(
        level=log_level.upper(), format="%(asctime)s %(levelname)s %(name)s: %(message)s"
    )
    ledger.relay(
        queues=queues,
        concurrency=concurrency,
        lease=lease,
        grace=grace,
        db_connections=db_connections,
    ).run(until_idle=until_idle, exiting=True)
