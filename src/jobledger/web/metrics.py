"""The ledger's figures, as Prometheus takes them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from jobledger.admin import Admin, HistogramRow, TaskRow

STAGES = ("ready", "running", "scheduled", "backoff", "waiting", "held")
FAILURES = ("failed", "fatal", "timed_out", "interrupted", "died")
# In seconds. Each is also a bound of the ledger's own histograms, which have more.
BOUNDS = (
    *(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 150, 300, 600, 1500, 3000),
    *(10_000, 30_000, 100_000, math.inf),
)


class Metrics:
    def __init__(self, admin: Admin) -> None:
        self._admin = admin

    def collect(self) -> list[Metric]:
        """Called by `generate_latest`."""
        tasks, now = self._admin.tasks(minutes=1), self._admin.now()
        return [
            *self._of_queues(now),
            *_of_tasks(tasks, now),
            *self._counters(tasks),
            *self._of_the_ledger(),
        ]

    def _of_queues(self, now: datetime) -> Iterator[Metric]:
        pending = _gauge("jobs_pending", "Jobs that have not settled.", "queue", "stage")
        lag = _gauge("oldest_ready_seconds", "How long the oldest ready job has been due.", "queue")
        paused = _gauge("queue_paused", "1 while the queue is paused.", "queue")
        for queue in self._admin.queues():
            for stage in STAGES:
                pending.add_metric([queue.name, stage], getattr(queue, stage))
            lag.add_metric([queue.name], _age(queue.oldest_ready_at, now))
            paused.add_metric([queue.name], queue.paused)
        yield from (pending, lag, paused)

    def _counters(self, tasks: list[TaskRow]) -> Iterator[Metric]:
        # Prometheus sees no increase in a series that appears, so failures start at zero.
        zeros = {(task.queue, task.name, "failed"): 0 for task in tasks}
        totals = {(row.queue, row.task, row.state): row.jobs for row in self._admin.totals()}
        yield _counter("jobs_settled", "Jobs that have settled.", "state", zeros | totals)

        rows = self._admin.histograms()
        waits = [row for row in rows if row.measure == "wait"]
        ends = [row for row in rows if row.measure != "wait"]
        runs = {(row.queue, row.task, row.measure): row.runs for row in ends}
        zeros = {(task.queue, task.name, outcome): 0 for task in tasks for outcome in FAILURES}
        yield _counter("runs", "Runs that have ended.", "outcome", zeros | runs)
        yield _histogram("wait_seconds", "From a job's falling due to its run's start.", waits)
        # No one knows when a crashed run ended.
        timed = [row for row in ends if row.measure != "crashed"]
        yield _histogram("run_seconds", "From a run's start to its end.", timed)

    def _of_the_ledger(self) -> Iterator[Metric]:
        late = _gauge(
            "schedule_overdue_seconds", "How late a task's most overdue schedule is.", "task"
        )
        for task, overdue in self._admin.overdue_schedules().items():
            late.add_metric([task], overdue.total_seconds())
        faults = _gauge("faults", "Things that wait for an operator.", "kind")
        for kind, count in self._admin.fault_counts().items():
            faults.add_metric([kind], count)
        fleet = _gauge("incarnations", "Relays, servers and outside agents.", "kind", "status")
        # An alert on too few relays needs a zero to compare.
        for labels, count in ({("relay", "alive"): 0} | self._admin.incarnation_counts()).items():
            fleet.add_metric(labels, count)
        yield from (late, faults, fleet)


def _of_tasks(tasks: list[TaskRow], now: datetime) -> Iterator[Metric]:
    labels = "queue", "task"
    retrying = _gauge("jobs_retrying", "Pending jobs whose latest run failed.", *labels)
    oldest = _gauge("oldest_running_seconds", "The age of the oldest live run.", *labels)
    for task in tasks:
        retrying.add_metric([task.queue, task.name], task.retrying)
        oldest.add_metric([task.queue, task.name], _age(task.oldest_running_at, now))
    yield from (retrying, oldest)


def _age(since: datetime | None, now: datetime) -> float:
    return max(0, (now - (since or now)).total_seconds())


def _gauge(name: str, about: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"jobledger_{name}", about, labels=labels)


def _counter(name: str, about: str, label: str, counts: dict[tuple[str, str, str], int]) -> Metric:
    family = CounterMetricFamily(f"jobledger_{name}", about, labels=["queue", "task", label])
    for labels, count in sorted(counts.items()):
        family.add_metric(labels, count)
    return family


def _histogram(name: str, about: str, rows: list[HistogramRow]) -> Metric:
    family = HistogramMetricFamily(f"jobledger_{name}", about, labels=["queue", "task"])
    buckets: defaultdict[tuple[str, str], Counter[float]] = defaultdict(Counter)
    seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
    for row in rows:
        buckets[row.queue, row.task].update(dict(row.buckets))
        seconds[row.queue, row.task] += row.seconds
    for labels, runs in buckets.items():
        up_to = [
            (
                "+Inf" if limit == math.inf else str(float(limit)),
                sum(n for bound, n in runs.items() if bound <= limit),
            )
            for limit in BOUNDS
        ]
        family.add_metric(labels, up_to, seconds[labels])
    return family
