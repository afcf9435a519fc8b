"""`submit --args`: one job, with no file."""

import functools
from contextlib import closing
from typing import Any

import click

import jobledger
from jobledger.cli import options, output
from jobledger.cli.parsing import parse_object, parse_seconds

_ONE_JOB = ("args", "key", "event_id", "context", "group", "priority", "delay", "why")
_EITHER = ("task", "app", "queue", "wait", "new_task", "url", "schema", "as_json")


def or_one_job(submit_file: options.Command) -> options.Command:
    """Add the options for one job, and submit that if there is no --from."""

    @click.option("--args", type=parse_object, metavar="JSON", help="Submit one job with these.")
    @click.option("--key", metavar="KEY", help="The one job's key.")
    @click.option("--event-id", metavar="ID", help="With it, a repeat adds no job.")
    @click.option("--context", type=parse_object, metavar="JSON", help="The one job's context.")
    @click.option("--group", metavar="NAME", help="The one job's group.")
    @click.option(
        "--priority", type=int, metavar="N", help="The one job's priority. Higher starts first."
    )
    @click.option(
        "--delay", type=parse_seconds, metavar="DURATION", help="Start the one job this much later."
    )
    @options.why_option
    @functools.wraps(submit_file)
    def submit(**given: Any) -> None:
        if given["file"] is not None:
            _refuse_all_but(given.keys() - _ONE_JOB, "is for one job, and not for --from")
            submit_file(**{name: given[name] for name in given.keys() - _ONE_JOB})
        elif given["args"] is None:
            raise click.UsageError("pass --from FILE, or for one job --args, such as --args '{}'")
        else:
            _refuse_all_but({*_ONE_JOB, *_EITHER}, "is for a file, and needs --from")
            _submit_one(**{name: given[name] for name in (*_ONE_JOB, *_EITHER)})

    return submit


def _refuse_all_but(allowed: set[str], reason: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(str(option.name))
        if option.name not in allowed and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} {reason}")


def _submit_one(
    task: str,
    app: str | None,
    wait: bool,
    new_task: bool,
    url: str | None,
    schema: str,
    as_json: bool,
    **request: Any,
) -> None:
    with closing(options.ledger_for(app, url, schema)) as ledger:
        if not new_task:
            ledger.admin.check_exists()
            try:
                ledger.admin.check_names(task=task)
            except jobledger.InvalidRequest as error:
                hint = "to submit it all the same, pass --new-task"
                raise jobledger.InvalidRequest(f"{error} ({hint})") from None
        said: dict[str, Any] = {"id": ledger.admin.submit(task, who=options.user_name(), **request)}
        if wait or not as_json:
            click.echo(f"Job {said['id']}.", err=as_json)
        if wait:
            job = ledger.job(said["id"])
            job.result()
            said["result"] = job.snapshot().result
        if as_json or wait:
            output.print_json(said if as_json else said["result"])
