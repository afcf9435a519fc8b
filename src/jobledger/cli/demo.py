"""The command `demo`."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

import jobledger
from jobledger.cli.output import print_heading


@click.command()
@click.argument("directory", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--orders",
    default=600,
    show_default=True,
    type=click.IntRange(100, 100_000),
    help="How many to place.",
)
@click.option("--psql", is_flag=True, help="Open psql on the database that a demo left behind.")
def demo(directory: Path | None, orders: int, psql: bool) -> None:
    """Watch jobs survive a killed relay, on a private Postgres.

    The database is made in DIRECTORY, or in a new temporary folder, and stays there afterwards.
    """
    if psql:
        if directory is None or not (directory / "data" / "PG_VERSION").exists():
            raise click.UsageError("--psql needs the DIRECTORY of an earlier demo")
        sys.exit(_open_psql(directory))
    directory = (directory or Path(tempfile.mkdtemp(prefix="jobledger-demo-"))).resolve()
    if directory.exists() and any(directory.iterdir()):
        raise click.UsageError(f"{directory} is not empty; name a new folder, or none")

    from jobledger.cli.demo_scenario import run_scenario

    consistent, job_id = run_scenario(directory, orders)
    _print_next_steps(directory, job_id)
    if not consistent:
        raise jobledger.LedgerError("the ledger and the orders disagree")


def _print_next_steps(directory: Path, job_id: int) -> None:
    program = [sys.argv[0]]
    if Path(sys.argv[0]).name != "jobledger":
        program = [sys.executable, "-m", "jobledger"]
    elif shutil.which("jobledger") == sys.argv[0]:
        program = ["jobledger"]
    url = ["--url", f"embedded:{directory}"]
    print_heading("Look for yourself")
    for words in ["status", *url], ["show", str(job_id), *url], ["demo", str(directory), "--psql"]:
        click.echo(f"  {shlex.join(program + words)}")
    click.echo("In psql, try the views jobs, runs and incarnations, and the table payments.")
    click.echo("Postgres runs only while a command uses it. Delete the folder when you are done.")


def _open_psql(directory: Path) -> int:
    command = jobledger.Ledger(f"embedded:{directory.resolve()}").admin.psql_command()
    environment = os.environ | {"PGOPTIONS": "-c search_path=public,jobledger"}
    with subprocess.Popen(command, env=environment) as psql:
        # Ctrl-C is for psql, which cancels its query and goes on.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return psql.wait()
