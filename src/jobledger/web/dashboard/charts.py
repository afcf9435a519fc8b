"""Lays out the charts over time. A template draws them as SVG that stretches to any width."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple, TypeAlias

from jobledger.admin import HistoryRow, TaskStatsRow
from jobledger.web.dashboard.formats import format_seconds

COLUMNS, TIMES = 60, 4
# So that three failures among a million jobs can still be seen.
_MIN_BAR_HEIGHT = 1.2
_PERCENTILES = ("p50", "p95", "p99")

# A point without values was not measured, and stays empty.
Points: TypeAlias = Sequence[tuple[datetime, Mapping[str, float] | None]]


class Bar(NamedTuple):
    series: str
    # From the top, in hundredths of the chart's height.
    top: float
    height: float


class Column(NamedTuple):
    caption: str
    bars: list[Bar]


class Chart(NamedTuple):
    series: Sequence[str]
    columns: list[Column]
    # An SVG path for each series that is drawn as a line.
    lines: dict[str, str]
    # The labels of the top, the middle and the bottom.
    values: list[str]
    times: list[str]
    step: timedelta


def throughput_chart(history: Sequence[HistoryRow]) -> Chart:
    states = ("done", "failed", "cancelled")
    points = [
        (rows[0].minute, {state: sum(getattr(row, state) for row in rows) for state in states})
        for rows in _split_into_columns(history)
    ]
    return _stack(states, points)


def backlog_chart(history: Sequence[HistoryRow]) -> Chart:
    points = []
    for rows in _split_into_columns(history):
        samples = [row.pending for row in rows if row.pending is not None]
        points.append((rows[0].minute, {"pending": max(samples)} if samples else None))
    return _stack(["pending"], points)


def runs_chart(stats: Sequence[TaskStatsRow]) -> Chart:
    points = []
    for row in stats:
        ended = {"done": row.outcomes.get("done", 0), "failed": row.failed_runs}
        points.append((row.minute, ended | {"other": row.runs - sum(ended.values())}))
    return _stack(("done", "failed", "other"), points)


def times_chart(stats: Sequence[TaskStatsRow], measure: str) -> Chart:
    """`measure` is "wait" or "run"."""
    points = []
    for row in stats:
        seconds = {name: getattr(row, f"{measure}_{name}") for name in _PERCENTILES}
        points.append((row.minute, None if None in seconds.values() else seconds))
    highest = max((max(values.values()) for _, values in points if values), default=0)
    unit = next((unit for unit in (3600, 60, 1) if highest >= 2 * unit), 0.001)
    ceiling = unit * _round_up(highest / unit)
    lines, columns = dict.fromkeys(_PERCENTILES, ""), []
    for n, (at, values) in enumerate(points):
        is_joined = n > 0 and points[n - 1][1]
        for name, value in (values or {}).items():
            # A line of no length shows a point that has no neighbour.
            lines[name] += f"{'L' if is_joined else 'M'}{n}.5 {100 - 100 * value / ceiling:.1f}h0"
        figures = (f"{name} {format_seconds(value)}" for name, value in (values or {}).items())
        columns.append(Column(f"{_label(at, points)} UTC: {', '.join(figures) or 'no runs'}", []))
    labels = [format_seconds(ceiling), format_seconds(ceiling / 2), "0"]
    return Chart(_PERCENTILES, columns, lines, labels, *_time_axis(points))


def _split_into_columns(history: Sequence[HistoryRow]) -> list[Sequence[HistoryRow]]:
    width = len(history) // COLUMNS
    return [history[start : start + width] for start in range(0, len(history), width)]


def _stack(series: Sequence[str], points: Points) -> Chart:
    ceiling = _round_up(max((sum(values.values()) for _, values in points if values), default=0))
    columns = []
    for at, values in points:
        bars, top = [], 100.0
        for name in series:
            if values and values[name] > 0:
                height = max(100 * values[name] / ceiling, _MIN_BAR_HEIGHT)
                top -= height
                bars.append(Bar(name, round(top, 2), round(height, 2)))
        figures = ", ".join(f"{values[name]:,} {name}" for name in series) if values else "no data"
        columns.append(Column(f"{_label(at, points)} UTC: {figures}", bars))
    labels = [f"{value:,}" for value in (ceiling, ceiling // 2, 0)]
    return Chart(series, columns, {}, labels, *_time_axis(points))


def _time_axis(points: Points) -> tuple[list[str], timedelta]:
    first, step = points[0][0], points[1][0] - points[0][0]
    return [_label(first + step * len(points) * n / TIMES, points) for n in range(TIMES)], step


def _label(at: datetime, points: Points) -> str:
    is_long = points[-1][0] - points[0][0] > timedelta(days=1)
    return f"{at:%a %H:%M}" if is_long else f"{at:%H:%M}"


def _round_up(value: float) -> int:
    """The next round number whose half is whole."""
    unit: int = 10 ** int(math.log10(max(value, 1)))
    steps = (1, 2, 3, 4, 6, 8, 10) if unit > 1 else (2, 4, 6, 8, 10)
    return next(step * unit for step in steps if step * unit >= value)
