"""The commands that repair jobs, keys and incarnations, and that pause and resume."""

import json
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any

import click

import jobledger
from jobledger.cli import options, output
from jobledger.cli.parsing import parse_object, parse_pair
from jobledger.plurals import count_of

# If the job or key that the user named gets one of these answers, the command exits with 1.
_REFUSALS = {"not_found", "already_settled", "stale", "not_held"}
_STALE = "It has changed since you looked, so nothing was done. Look again."

_ids_argument = click.argument("job_ids", metavar="[ID]...", type=options.JOB_ID, nargs=-1)
_yes_option = click.option("--yes", "-y", is_flag=True, help="In a terminal, do not ask first.")
_revision_option = click.option(
    "--revision",
    type=options.JOB_ID,
    metavar="N",
    help="Only if the job is still at this revision.",
)
_task_option = click.option("--task", metavar="NAME", help="One task, in place of a queue.")


@click.command()
@_ids_argument
@options.pass_ledger
@options.filter_options
@_revision_option
@options.dry_run_option
@_yes_option
@options.why_option
def cancel(ledger: "jobledger.Ledger", revision: int | None, **given: Any) -> None:
    """Cancel jobs, by ID or by filter."""
    if revision is None:
        _repair_jobs(ledger, "cancel", **given)
        return
    job_id, audit = _only_job("--revision", **given), _audit(given["why"])
    answer = ledger.admin.repair("cancel", str(job_id), revision=revision, **audit)
    _print_answers(Counter([answer]), given["as_json"], by_id=True)


@click.command()
@_ids_argument
@options.pass_app_ledger("Check new arguments by the task's annotations.")
@options.filter_options
@click.option(
    "--args",
    "new_args",
    type=parse_object,
    metavar="JSON",
    help="Replace all of the job's arguments.",
)
@click.option(
    "--set",
    "changes",
    multiple=True,
    type=parse_pair,
    metavar="NAME=VALUE",
    help="Replace one argument.",
)
@click.option("--from-step", metavar="NAME", help="Run this step and the later ones again.")
@_revision_option
@options.dry_run_option
@_yes_option
@options.why_option
def retry(
    ledger: "jobledger.Ledger",
    new_args: dict[str, Any] | None,
    changes: tuple[tuple[str, str], ...],
    from_step: str | None,
    revision: int | None,
    **given: Any,
) -> None:
    """Run jobs again, by ID or by filter.

    A filter means failed and retrying jobs, unless it has --state or --waiting-on.
    """
    if new_args is None and from_step is None and revision is None and not changes:
        _repair_jobs(ledger, "retry", **given)
        return
    job_id = _only_job("--args, --set, --from-step or --revision", **given)
    if changes and new_args is None:
        job = ledger.admin.job(job_id).job
        new_args, revision = job.args or {}, revision or job.revision
    if new_args is not None:
        new_args |= {name: _read_value(text, new_args.get(name)) for name, text in changes}
    answer = ledger.admin.retry_job(
        job_id, args=new_args, from_step=from_step, revision=revision, **_audit(given["why"])
    )
    _print_answers(Counter([answer]), given["as_json"], by_id=True)
    if answer != "retried":
        raise SystemExit(1)


@click.command("release-key")
@click.argument("key")
@click.option(
    "--job", "job_id", required=True, type=options.JOB_ID, metavar="ID", help="The job to skip."
)
@_revision_option
@options.why_option
@options.pass_ledger
def release_key(
    ledger: "jobledger.Ledger", as_json: bool, key: str, why: str | None, **seen: Any
) -> None:
    """Let a held key go on to its next job."""
    _print_answer("key", key, ledger.admin.release_key(key, **seen, **_audit(why)), as_json)


@click.command("declare-dead")
@click.argument("incarnation")
@options.why_option
@options.pass_ledger
def declare_dead(
    ledger: "jobledger.Ledger", as_json: bool, incarnation: str, why: str | None
) -> None:
    """Have the runs of a relay or agent recovered now. End its process first."""
    answer = ledger.admin.declare_dead(incarnation, **_audit(why))
    _print_answer("incarnation", incarnation, answer, as_json)


@click.command()
@click.argument("queue", required=False)
@_task_option
@click.option("--new", is_flag=True, help="Allow a name that the ledger does not know yet.")
@options.why_option
@options.pass_ledger
def pause(
    ledger: "jobledger.Ledger", as_json: bool, new: bool, why: str | None, **named: str | None
) -> None:
    """Start no more jobs of a queue, a task, or the subscription deliver:NAME."""
    name = _pause_name(**named)
    if not new:
        _require_known(ledger, name, " (to pause it all the same, pass --new)")
    _print_answer("queue", name, ledger.admin.pause(name, **_audit(why)), as_json)


@click.command()
@click.argument("queue", required=False)
@_task_option
@options.why_option
@options.pass_ledger
def resume(ledger: "jobledger.Ledger", as_json: bool, why: str | None, **named: str | None) -> None:
    """Start the jobs of a paused queue, task or subscription again."""
    name = _pause_name(**named)
    _require_known(ledger, name)
    _print_answer("queue", name, ledger.admin.resume(name, **_audit(why)), as_json)


def _audit(why: str | None) -> dict[str, Any]:
    return {"why": why, "who": options.user_name()}


def _only_job(
    because: str, job_ids: tuple[int, ...], as_json: bool, yes: bool, why: object, **others: Any
) -> int:
    if len(job_ids) != 1 or any(others.values()):
        raise click.UsageError(f"with {because}, give one job's ID, and no filter or --dry-run")
    return job_ids[0]


def _read_value(text: str, old: Any) -> Any:
    """Parse the text as JSON, unless the old value is a string: a postcode of 12345 stays one."""
    if not isinstance(old, str):
        with suppress(ValueError):
            return json.loads(text)
    return text


def _repair_jobs(
    ledger: "jobledger.Ledger",
    action: str,
    job_ids: tuple[int, ...],
    as_json: bool,
    dry_run: bool,
    yes: bool,
    why: str | None,
    **filters: Any,
) -> None:
    asks = not (job_ids or yes or as_json) and _has_terminal()
    repair = ledger.admin.cancel if action == "cancel" else ledger.admin.retry
    with ExitStack() as searching, output.progress_bar("Repairing") as on_progress:

        def on_count(jobs: int) -> None:
            searching.close()
            if asks and jobs:
                click.confirm(
                    f"{action.capitalize()} {count_of(jobs, 'job')}?", abort=True, err=True
                )

        filters |= {"on_search": searching.enter_context(output.search_bar()), **_audit(why)}
        answers = repair(
            job_ids or None, dry_run=dry_run, on_count=on_count, on_progress=on_progress, **filters
        )
    _print_answers(answers, as_json, bool(job_ids), ". Nothing was changed." if dry_run else ".")


def _has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def _print_answers(answers: Counter[str], as_json: bool, by_id: bool, ending: str = ".") -> None:
    if as_json:
        output.print_json(answers)
    else:
        counts = ", ".join(f"{n:,} {answer.replace('_', ' ')}" for answer, n in answers.items())
        click.echo(_STALE if answers["stale"] else (counts or "No job matches") + ending)
    if by_id and answers.keys() & _REFUSALS:
        raise SystemExit(1)


def _print_answer(noun: str, name: str, answer: str, as_json: bool) -> None:
    if as_json:
        output.print_json({noun: name, "answer": answer})
    else:
        title = f"Task {name[5:]}" if noun == "queue" and name.startswith("task:") else ""
        said = f"{title or f'{noun.capitalize()} {name}'}: {answer.replace('_', ' ')}."
        click.echo(_STALE if answer == "stale" else output.escape(said))
    if answer in _REFUSALS:
        raise SystemExit(1)


def _pause_name(queue: str | None = None, task: str | None = None) -> str:
    if (queue is None) == (task is None):
        raise click.UsageError("give either a queue, or --task NAME")
    return f"task:{task}" if queue is None else queue


def _require_known(ledger: "jobledger.Ledger", name: str, hint: str = "") -> None:
    """A mistyped name must not look like success."""
    admin = ledger.admin
    subscriptions = [f"deliver:{row.name}" for row in admin.subscriptions()]
    if name in (*subscriptions, *(row.name for row in admin.queues())):
        return
    try:
        if name.startswith(("task:", "deliver:")):
            admin.check_names(task=name.removeprefix("task:"))
        else:
            admin.check_names(queue=name)
    except jobledger.InvalidRequest as error:
        is_task = any(match.filter == "task" for match in admin.find(name))
        said = f"{name!r} is a task, not a queue; pass --task" if is_task else f"{error}{hint}"
        raise jobledger.InvalidRequest(said) from None
