"""The commands that fill a batch from a file, and write jobs to one."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, Any

import click

import jobledger
from jobledger.cli import batches, one_job, options, output
from jobledger.cli.parsing import parse_object
from jobledger.plurals import count_of

_FROM = "CSV, TSV, JSON Lines or a JSON array, plain or gzipped. - is standard input."
_APP = "Convert and check each row by the task's annotations."
_DATES = "day-first, month-first, or a layout such as %d/%m/%y."


@click.command()
@click.argument("task")
@click.option("--from", "file", type=click.File("rb"), metavar="FILE", help=_FROM)
@click.option(
    "--batch", metavar="NAME", help="Names the import, to resume it. [default: TASK:FILE]"
)
@click.option("--app", metavar="MODULE:LEDGER", help=_APP)
@click.option("--queue", metavar="NAME", help="Use this queue in place of the task's own.")
@click.option(
    "--then", metavar="TASK", help="The final job. It is given the batch's name as batch."
)
@click.option(
    "--then-args",
    type=parse_object,
    metavar="JSON",
    help="The final job's arguments, in place of batch.",
)
@click.option("--wait", is_flag=True, help="Show the batch until it ends; exit by its outcome.")
@click.option("--dry-run", is_flag=True, help="Check the rows, and store nothing.")
@click.option(
    "--add-missing", is_flag=True, help="Add the rows that the batch lacks, in any order."
)
@click.option("--new-task", is_flag=True, help="Allow a task that no relay has declared yet.")
@click.option("--key-column", metavar="NAME", help="The column with each job's key.")
@click.option("--event-id-column", metavar="NAME", help="The column with each job's event ID.")
@click.option("--group-column", metavar="NAME", help="The column with each job's group.")
@click.option(
    "--ignore-column",
    "ignore_columns",
    multiple=True,
    metavar="NAME",
    help="Do not pass this column to the task.",
)
@click.option("--encoding", metavar="NAME", help="Such as cp1252. [default: UTF-8, 16 or 32]")
@click.option("--separator", metavar="CHARACTER", help="[default: , or ; or tab or |]")
@click.option("--header-line", type=int, metavar="N", help="The line that names the columns.")
@click.option(
    "--total-row", type=click.Choice(["skip", "keep"]), help="What to do with a last row of totals."
)
@click.option("--allow-unended", is_flag=True, help="Take a piped last row with no line break.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark.")
@click.option("--date-format", metavar="FORMAT", help=_DATES)
@options.url_option
@options.schema_option
@options.json_option
@one_job.or_one_job
def submit(
    task: str,
    file: IO[bytes],
    batch: str | None,
    app: str | None,
    queue: str | None,
    then: str | None,
    then_args: dict[str, Any] | None,
    wait: bool,
    url: str | None,
    schema: str,
    as_json: bool,
    **reading: Any,
) -> None:
    """Submit a job for each row of a file, as a batch; or one job, with --args.

    If you run it again, it adds only the rows that are missing.
    """
    if then_args is not None and not then:
        raise click.UsageError("--then-args needs --then")
    name = batch or _name_batch(task, file)
    if reading["separator"] in ("tab", r"\t"):
        reading["separator"] = "\t"
    with closing(options.ledger_for(app, url, schema)) as ledger, _reporting_os_errors():
        final = then if then_args is None else ledger.ref(str(then)).request(**then_args)
        resume = "Run the same command again, and it adds only what is missing."
        with batches.interruptible(resume), output.progress_bar("Reading") as on_progress:
            lines, added = ledger.batch(name).add_file(
                ledger.ref(task).using(queue=queue),
                file,
                then=final,
                wait_for_room=wait,
                on_progress=on_progress,
                on_note=lambda note: click.echo(output.escape(note), err=True),
                **reading,
            )
        summary: dict[str, Any] = {"batch": name, "task": task, "lines": lines, "added": added}
        if reading["dry_run"]:
            said = f"Read {count_of(lines, 'row')}, and found no bad one. Nothing was stored."
        elif lines:
            jobs = count_of(added, "job")
            said = f"Batch {name!r}: {jobs} added, {lines - added:,} there already."
        else:
            said = "The input has no rows. Nothing was stored."
        if not as_json:
            click.echo(output.escape(said))
        if wait and lines and not reading["dry_run"]:
            batches.follow(ledger, name, summary if as_json else None)
        elif as_json:
            output.print_json(summary)


def _name_batch(task: str, file: IO[bytes]) -> str:
    path = getattr(file, "name", None)
    if not isinstance(path, str) or not os.path.isfile(path) or path.startswith("/dev/"):
        raise click.UsageError("a pipe has no name to give its batch; pass --batch NAME")
    # As UTF-8, so that the name is the same under every locale.
    return f"{task}:{os.fsencode(os.path.basename(path)).decode(errors='replace')}"


@click.command()
@click.option(
    "--to", metavar="FILE", help="A name that ends in .gz is gzipped. [default: standard output]"
)
@click.option(
    "--format",
    type=click.Choice(["jsonl", "csv", "tsv"], case_sensitive=False),
    help="[default: by the file's name, or jsonl]",
)
@options.pass_ledger
@options.filter_options
def export(
    ledger: "jobledger.Ledger", as_json: bool, to: str | None, format: Any, **filters: Any
) -> None:
    """Write jobs with their arguments, states, results and errors, oldest first.

    `submit` reads what it writes, so failed rows can be corrected and submitted again.
    """
    if as_json and format not in (None, "jsonl") and to in (None, "-"):
        raise click.UsageError(f"--json and --format {format} would share the output; pass --to")
    with _reporting_os_errors():
        if to in (None, "-"):
            ledger.admin.export(sys.stdout.buffer, format, **filters)
            sys.stdout.buffer.flush()
            return
        with output.progress_bar("Exporting") as on_progress:
            count = ledger.admin.export(str(to), format, on_progress=on_progress, **filters)
    if as_json:
        output.print_json({"to": to, "jobs": count})
    else:
        click.echo(f"{count_of(count, 'job')} written to {output.escape(str(to))}.")


@contextmanager
def _reporting_os_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # click ends quietly, as is right for `| head`.
        raise
    except OSError as error:
        raise click.ClickException(output.escape(str(error))) from None
