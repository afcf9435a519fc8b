"""The command `relay`."""

import gc
import logging
import os
import socket
from datetime import timedelta
from time import perf_counter
from typing import Any

import click

import jobledger
from jobledger.cli import reloading
from jobledger.cli.options import import_ledger, log_format_option, names_option, url_option
from jobledger.cli.output import log_to_stderr
from jobledger.cli.parsing import parse_seconds
from jobledger.plurals import count_of

_DURATION: dict[str, Any] = {"type": parse_seconds, "metavar": "DURATION", "show_default": True}


@click.command()
@click.argument("target", metavar="MODULE:LEDGER")
@url_option
@names_option("--queue", "queues", help="Serve only these queues.")
@click.option("--concurrency", type=int, help="Runs at once, for each kind of worker.")
@click.option(
    "--lease",
    default="15s",
    help="If the relay is silent this long, others take over its jobs.",
    **_DURATION,
)
@click.option(
    "--grace", default="20s", help="How long running jobs get to finish after SIGTERM.", **_DURATION
)
@click.option("--db-connections", default=10, show_default=True, help="Connections for run.db.")
@click.option(
    "--max-jobs-per-child", type=int, metavar="N", help="Replace a child process after N jobs."
)
@click.option(
    "--max-memory-per-child",
    metavar="SIZE",
    help="Replace a child process that uses more, such as 500MB.",
)
@click.option("--reload", is_flag=True, help="Restart when a Python file here changes.")
@click.option("--until-idle", is_flag=True, help="Exit when idle; with 1 if a job failed.")
@click.option(
    "--log-level", default="info", type=click.Choice(["debug", "info", "warning", "error"])
)
@log_format_option
def relay(
    target: str,
    url: str | None,
    reload: bool,
    until_idle: bool,
    log_level: str,
    log_format: str,
    **options: Any,
) -> None:
    """Run the jobs of an application's ledger."""
    if reload and until_idle:
        raise click.UsageError("--reload runs until it is stopped; leave out --until-idle")
    if reload and not reloading.is_watched():
        log_to_stderr(log_level.upper(), log_format)
        reloading.Watcher().run()
        return
    ledger = import_ledger(target, url)
    log_to_stderr(log_level.upper(), log_format)
    if gc.get_threshold()[0] == 700:
        # Python 3.13's default. At 700, one claim's objects are enough to cause full collections.
        gc.set_threshold(2000)
    began = perf_counter()
    ledger.relay(**options).run(until_idle=until_idle, exiting=True)
    if until_idle and (failed := _count_failures(ledger.admin, perf_counter() - began)):
        # As a log record, since the log may be JSON.
        logging.getLogger("jobledger.relay").warning(
            "%s failed or will be retried; `jobledger errors` says why", count_of(failed, "job")
        )
        raise SystemExit(1)


def _count_failures(admin: "jobledger.admin.Admin", seconds: float) -> int:
    """Count the jobs that failed in the last `seconds`, in this process's tasks and queues."""
    since, me = admin.now() - timedelta(seconds=seconds), (socket.gethostname(), os.getpid())
    for row in admin.incarnations(cleared=1000):
        if (row.host, row.pid) == me and row.started_at >= since - timedelta(seconds=1):
            causes = admin.errors(2**31 - 1, queue=row.queues)
            fresh = [c.fingerprint for c in causes if c.task in row.tasks and c.last_at >= since]
            return sum(admin.count(fingerprint=cause, since=since) for cause in fresh)
    return 0
