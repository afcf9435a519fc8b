"""Printing. Text from the ledger is escaped, so that it cannot control the terminal or rich."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from typing import Any

import click

import jobledger


def escape(text: str) -> str:
    """Spell out each unprintable character."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def as_text(value: Any) -> str:
    if isinstance(value, datetime):
        return f"{value:%F %T}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False)
    return "" if value is None else escape(str(value))


def format_interval(length: timedelta) -> str:
    """As Postgres writes it: 00:00:01.5, 7 days, or 1 day 12:00:00."""
    days = f"{length.days} day{'s' * (length.days != 1)}" if length.days else ""
    rest = length % timedelta(days=1)
    clock = f"{datetime.min + rest:%T.%f}".rstrip("0").rstrip(".")  # noqa: DTZ901
    return f"{days} {clock}".strip() if rest or not days else days


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, size in ("d", 86400), ("h", 3600), ("m", 60), ("s", 1):
        if seconds >= size:
            return f"{seconds / size:.3g}{unit}"
    return f"{max(seconds, 0) * 1000:.0f}ms"


def _as_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return format_interval(value) if isinstance(value, timedelta) else value


def print_json(value: Any) -> None:
    click.echo(json.dumps(_as_json(value), default=datetime.isoformat))


def print_heading(title: str) -> None:
    click.secho(f"\n{title}", bold=True)


def print_table(rows: Iterable[Mapping[str, Any]], columns: str) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in columns.split():
        table.add_column(name, overflow="fold", no_wrap=name in ("id", "cause"))
    for row in rows:
        table.add_row(*(Text(as_text(row[name])) for name in columns.split()))
    console = Console()
    if not console.is_terminal:
        console.width = 100_000  # A pipe gets each row on one line.
    console.print(table if table.rows else "none")


def print_more(option: str) -> None:
    click.echo(f"There are more: raise --limit, or pass {option}.", err=True)


def print_errors(errors: "Iterable[jobledger.admin.ErrorRow]") -> None:
    rows = (row._asdict() | {"cause": row.fingerprint, "job": row.sample_job_id} for row in errors)
    print_table(rows, "cause task retrying failed first_at last_at job summary")


def print_faults(faults: "Iterable[jobledger.admin.FaultRow]") -> None:
    for fault in faults:
        job = f", job {fault.job_id}" if fault.job_id else ""
        click.echo(f"\n{fault.kind}{job}, since {as_text(fault.since)}")
        click.echo(f"  {escape(fault.detail)}\n  {escape(fault.remedy)}")


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a function of (done, total). From its first call, a terminal shows a bar."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    stderr = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    progress = Progress(*columns, console=stderr, transient=True)
    bar = progress.add_task(title, total=None)
    stack = ExitStack()

    def update(done: int, total: int | None) -> None:
        progress.update(bar, completed=done, total=total)
        if stderr.is_terminal and not progress.live.is_started:
            stack.enter_context(progress)

    with stack:
        yield update


@contextmanager
def search_bar() -> Iterator[Callable[[float], None]]:
    """Yield an `on_search`. A terminal shows a bar while a search needs several statements."""
    with ExitStack() as stack:
        update = stack.enter_context(progress_bar("Searching (Ctrl-C stops)"))
        yield lambda share: update(int(100 * share), 100) if share < 1 else stack.close()


def log_to_stderr(level: str, format: str = "text") -> None:
    # Imported here, so that the commands that do not log start quickly.
    from jobledger import logging

    logging.log_to_stderr(level, format)
