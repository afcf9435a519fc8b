"""What is failing, and how long each task waits and runs."""

import math
from collections import Counter, defaultdict

from jobledger.admin import rows
from jobledger.admin.filters import Texts, check_filters
from jobledger.admin.queries import MAX_MINUTES, Queries
from jobledger.checks import check_count, check_optional_text, check_text
from jobledger.db.operation import Query, call

# Recent causes come first, so that old ones do not hide them. Size then keeps the order steady.
_ERRORS = """
select * from {schema}.errors
where coalesce(task = any(%s), true) and coalesce(queue = any(%s), true)
    and coalesce(fingerprint = any(%s), true)
order by last_at < (select {schema}._read_clock()) - interval '1 hour', retrying + failed desc,
    fingerprint
offset %s limit %s"""


class Statistics(Queries):
    def status(self) -> rows.Status:
        """Return the queues, the relays and agents, the first 20 faults and 10 causes of errors."""
        faults = self.fault_counts(), self.faults(20)
        return rows.Status(self.now(), self.queues(), self.incarnations(), *faults, self.errors(10))

    def errors(
        self,
        limit: int = 50,
        skip: int = 0,
        *,
        task: Texts = None,
        queue: Texts = None,
        fingerprint: Texts = None,
    ) -> list[rows.ErrorRow]:
        """List the causes of failing and failed jobs: the last hour's first, then by size."""
        filters = {"task": task, "queue": queue, "fingerprint": fingerprint}
        names = map(check_filters(filters).given.get, filters)
        page = check_count("skip", skip, least=0), check_count("limit", limit)
        return self._read(rows.ErrorRow, _ERRORS, *names, *page)

    def error_counts(self) -> dict[str, int]:
        """Count the "causes", and their jobs that are "retrying" and "failed"."""
        query = Query("select count(*), sum(retrying), sum(failed) from {schema}.errors")
        names, (counts,) = ("causes", "retrying", "failed"), self._execute(query)
        return {name: int(count or 0) for name, count in zip(names, counts, strict=True)}

    def tasks(self, minutes: int = 60) -> list[rows.TaskRow]:
        """List each task in each of its queues, with the runs that ended in the last `minutes`."""
        select = "select * from {schema}._read_tasks(%s) order by name, queue"
        return self._read(rows.TaskRow, select, check_count("minutes", minutes, most=MAX_MINUTES))

    def task_stats(
        self, task: str, minutes: int = 60, queue: str | None = None, points: int = 60
    ) -> list[rows.TaskStatsRow]:
        """Describe a task's last `minutes` of runs, in at most `points` periods, oldest first."""
        check_count("minutes", minutes, most=MAX_MINUTES)
        step = math.ceil(minutes / check_count("points", points, most=1440))
        if step > 30:
            step = 60 * math.ceil(step / 60)  # Whole hours are already summed.
        names = check_text("a task name", task), check_optional_text("a queue name", queue)
        select = "select * from {schema}._read_task_history(%s, %s, %s, %s)"
        return self._read(rows.TaskStatsRow, select, *names, step, math.ceil(minutes / step))

    def histograms(self) -> list[rows.HistogramRow]:
        """List histograms for all time: each task's wait times, and its run times by outcome."""
        sums: defaultdict[tuple[str, str, str], float] = defaultdict(float)
        buckets: defaultdict[tuple[str, str, str], Counter[float]] = defaultdict(Counter)
        for task, queue, measure, seconds, bounds, counts in self._execute(
            call("_read_histograms")
        ):
            sums[task, queue, measure] += seconds
            for bound, count in zip(bounds, counts, strict=True):
                buckets[task, queue, measure][bound or math.inf] += count
        return [
            rows.HistogramRow(*name, runs.total(), sums[name], sorted(runs.items()))
            for name, runs in sorted(buckets.items())
        ]
