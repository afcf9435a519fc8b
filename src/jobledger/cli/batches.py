"""Following a batch to its end."""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

import jobledger
from jobledger.cli import output
from jobledger.cli.options import pass_ledger
from jobledger.clock import monotonic

EXIT_CODES = {"done": 0, "failed": 1, "cancelled": 1, "pending": 4}
# How often lines are printed without a terminal, and how long a lost database is waited for.
_LINE_SECONDS, _OUTAGE_SECONDS = 10, 300


@click.command()
@click.argument("name")
@click.option("--no-wait", is_flag=True, help="Show it once. Exits with 4 if it has not ended.")
@pass_ledger
def batch(ledger: "jobledger.Ledger", as_json: bool, name: str, no_wait: bool) -> None:
    """Show a batch until it ends. Exits with 0 if every job is done, and 1 if not."""
    follow(ledger, name, {} if as_json else None, wait=not no_wait)


@contextmanager
def interruptible(advice: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        click.echo(output.escape(f"Interrupted. {advice}"), err=True)
        raise click.exceptions.Exit(130) from None


class _View:
    """The state of a batch as it was last read, and its lines for the terminal."""

    def __init__(self, ledger: "jobledger.Ledger", name: str) -> None:
        self._admin, self._name = ledger.admin, name
        self.causes: list[jobledger.admin.BatchCause] = []
        self._waits_on: str | None = None
        # A role with only the access `follow` may read the counts, but no causes or jobs.
        self._may_read_jobs = not {"read", "repair"}.isdisjoint(self._admin.access())
        self._read_jobs_at = 0.0
        self.refresh()

    def refresh(self) -> None:
        self.progress = progress = self._admin.batch_progress(self._name)
        is_early = progress.outcome == "pending" and monotonic() < self._read_jobs_at
        if is_early or not self._may_read_jobs:
            return
        began, self._waits_on = monotonic(), None
        self.causes = self._admin.batch_causes(progress.batch.id)
        if progress.batch.pending and not progress.rate:
            page = self._admin.job_page(None, 1, batch_id=progress.batch.id, state="pending")
            self._waits_on = next((job.waiting_on for job in page[0]), None)
        # These queries cost more as failures grow, so give them a twentieth of the time at most.
        self._read_jobs_at = monotonic() + max(1, 20 * (monotonic() - began))

    def lines(self) -> list[str]:
        batch, outcome, rate, time_left, final = self.progress
        settled = batch.total - batch.pending
        parts = [f"{settled:,} of {batch.total:,} settled", f"{batch.done:,} done"]
        parts += [
            f"{n:,} {word}" for word in ("failed", "cancelled") if (n := getattr(batch, word))
        ]
        if rate and time_left is not None:
            parts += [f"{rate:,.{0 if rate >= 10 else 2}f}/s", f"{time_left} left"]
        lines = [f"Batch {batch.name!r} is {outcome}: {', '.join(parts)}."]
        if batch.state == "open":
            lines.append(
                "  It is not sealed, so more may come. If its import died, run that again."
            )
        if self._waits_on:
            lines.append(f"  Its last pending job: {self._waits_on}")
        for cause in self.causes:
            counts = (
                f"{n:,} {word}" for word in ("failed", "retrying") if (n := getattr(cause, word))
            )
            least = "at least " * cause.is_partial
            lines.append(
                f"  {least}{', '.join(counts)}: {cause.summary} (job {cause.sample_job_id})"
            )
        if final:
            note = final.waiting_on or (final.error or "").partition("\n")[0]
            lines.append(f"  Final job {final.id}, {final.task}, is {final.state}. {note}".rstrip())
        elif batch.final_task and not batch.pending and not batch.final_job_id:
            lines.append(f"  Its final job, {batch.final_task}, waits for a relay to accept it.")
        return list(map(output.escape, lines))


def follow(
    ledger: "jobledger.Ledger", name: str, summary: dict[str, Any] | None, wait: bool = True
) -> None:
    """Wait for the batch, print its outcome and exit with its code. With a `summary`, as JSON."""
    quoted = shlex.quote(name)
    with interruptible(f"The batch goes on; `jobledger batch {quoted}` shows it."):
        view = _View(ledger, name)
        if wait and view.progress.outcome == "pending":
            with _display(view) as show:
                _wait(view, show)
    batch, outcome, rate, time_left, final = view.progress
    if summary is not None:
        left = None if time_left is None else time_left.total_seconds()
        more = {"outcome": outcome, "rate": rate, "seconds_left": left, "final_job": final}
        output.print_json(summary | batch._asdict() | more | {"causes": view.causes})
    else:
        click.echo("\n".join(view.lines()))
        if batch.failed:
            # The file names the batch that it is submitted as, so each round needs a new name.
            export = f"jobledger export --batch {quoted} --state failed --to failed-{batch.id}.csv"
            click.echo(output.escape(f"To mend the failed rows: {export}"))
    raise click.exceptions.Exit(EXIT_CODES[outcome])


def _wait(view: _View, show: Callable[[], None]) -> None:
    lost_at, pause = None, 0.05
    while view.progress.outcome == "pending":
        show()
        time.sleep(pause := min(pause * 1.5, 0.5))
        try:
            view.refresh()
            lost_at = None
        except jobledger.DatabaseUnavailable as error:
            if lost_at is None:
                lost_at = monotonic()
                click.echo(output.escape(f"Trying again: {error}"), err=True)
            elif monotonic() > lost_at + _OUTAGE_SECONDS:
                raise


@contextmanager
def _display(view: _View) -> Iterator[Callable[[], None]]:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    console, next_line_at = Console(stderr=True), monotonic() + 1

    def draw() -> None:
        batch = view.progress.batch
        bar = ProgressBar(batch.total or 1, batch.total - batch.pending)
        live.update(Group(*map(Text, view.lines()), bar), refresh=True)

    def print_lines() -> None:
        nonlocal next_line_at
        if monotonic() >= next_line_at:
            next_line_at = monotonic() + _LINE_SECONDS
            click.echo("\n".join(view.lines()), err=True)

    if console.is_terminal:
        with Live(console=console, transient=True, auto_refresh=False) as live:
            yield draw
    else:
        yield print_lines
