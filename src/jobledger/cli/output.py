"""Printing. Whatever comes from the ledger is text: it cannot drive the terminal, or rich."""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.console import Console, RenderableType


def harmless(text: str, lines: bool = False) -> str:
    """With each unprintable character spelled out, except newlines if `lines`."""
    return "".join(
        char if char.isprintable() or (lines and char == "\n") else ascii(char)[1:-1]
        for char in text
    )


def cell(value: Any, lines: bool = False) -> str:
    if isinstance(value, datetime):
        return f"{value:%F %T}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False)
    return "" if value is None else harmless(str(value), lines)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, default=datetime.isoformat))


def console() -> "Console":
    from rich.console import Console

    plain = Console(markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        # A pipe gets each row on one line.
        plain.width = 100_000
    return plain


def heading(title: str) -> "RenderableType":
    from rich.text import Text

    return Text(f"\n{title}", style="bold")


def table(rows: Iterable[Mapping[str, Any]], columns: str) -> "RenderableType":
    from rich.table import Table
    from rich.text import Text

    drawn = Table(box=None, pad_edge=False, header_style="dim")
    for name in columns.split():
        drawn.add_column(name, overflow="fold", no_wrap=name == "id")
    for row in rows:
        drawn.add_row(*(Text(cell(row[name])) for name in columns.split()))
    return drawn
