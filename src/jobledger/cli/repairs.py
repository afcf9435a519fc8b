"""The commands that cancel and retry jobs, and that pause and resume queues."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import click

import jobledger
from jobledger.cli import options
from jobledger.cli.output import escape, print_json


@click.command()
@click.argument("job_ids", metavar="[ID]...", type=options.JOB_ID, nargs=-1)
@options.pass_ledger
@options.filter_options
@options.dry_run_option
@options.why_option
def cancel(ledger: "jobledger.Ledger", **given: Any) -> None:
    """Cancel jobs, by ID or by filter."""
    _repair_jobs(ledger.admin.cancel, **given)


@click.command()
@click.argument("job_ids", metavar="[ID]...", type=options.JOB_ID, nargs=-1)
@options.pass_ledger
@options.filter_options
@options.dry_run_option
@options.why_option
def retry(ledger: "jobledger.Ledger", **given: Any) -> None:
    """Run jobs again, by ID or by filter.

    A filter means failed jobs, unless it has --state or --waiting-on.
    """
    _repair_jobs(ledger.admin.retry, **given)


@click.command()
@click.argument("queue")
@click.option("--new", is_flag=True, help="The queue is not known yet.")
@options.why_option
@options.pass_ledger
def pause(
    ledger: "jobledger.Ledger", as_json: bool, queue: str, new: bool, why: str | None
) -> None:
    """Start no more jobs of a queue, or of the subscription deliver:NAME."""
    if not new:
        _require_queue(ledger, queue, "; to pause it all the same, pass --new")
    _print_queue_answer(queue, ledger.admin.pause(queue, why=why, who=options.user_name()), as_json)


@click.command()
@click.argument("queue")
@options.why_option
@options.pass_ledger
def resume(ledger: "jobledger.Ledger", as_json: bool, queue: str, why: str | None) -> None:
    """Start the jobs of a paused queue again."""
    _require_queue(ledger, queue)
    answer = ledger.admin.resume(queue, why=why, who=options.user_name())
    _print_queue_answer(queue, answer, as_json)


def _repair_jobs(
    repair: Callable[..., Counter[str]], as_json: bool, job_ids: tuple[int, ...], **given: Any
) -> None:
    answers = repair(job_ids or None, who=options.user_name(), **given)
    if as_json:
        print_json(answers)
    else:
        counts = ", ".join(f"{n:,} {answer.replace('_', ' ')}" for answer, n in answers.items())
        ending = ". Nothing was changed." if given["dry_run"] else "."
        click.echo((counts or "No job matches") + ending)
    if job_ids and answers.keys() & {"not_found", "already_settled"}:
        raise SystemExit(1)


def _require_queue(ledger: "jobledger.Ledger", queue: str, hint: str = "") -> None:
    """A mistyped name must not look like success."""
    subscriptions = (f"deliver:{row.name}" for row in ledger.admin.subscriptions())
    known = sorted({"default", *(row.name for row in ledger.admin.queues()), *subscriptions})
    if queue not in known:
        message = f"there is no queue {queue!r} among {', '.join(known)}{hint}"
        raise jobledger.InvalidRequest(message)


def _print_queue_answer(queue: str, answer: str, as_json: bool) -> None:
    if as_json:
        print_json({"queue": queue, "answer": answer})
    else:
        click.echo(f"Queue {escape(queue)}: {answer.replace('_', ' ')}.")
