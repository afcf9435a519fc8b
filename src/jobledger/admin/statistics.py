"""What is failing, and how long each task waits and runs."""

import math
from collections import Counter, defaultdict

from jobledger.admin import rows
from jobledger.admin.filters import Texts, check_filters
from jobledger.admin.queries import MAX_MINUTES, Queries
from jobledger.checks import check_count, check_optional_text, check_text
from jobledger.db.operation import Query, call

# A new cause must not be buried under old ones, nor change places at each refresh.
_ERRORS = """
select * from {schema}.errors
where coalesce(task = any(%s), true) and coalesce(queue = any(%s), true)
    and coalesce(fingerprint = any(%s), true)
order by last_at < (select {schema}._read_clock()) - interval '1 hour', retrying + failed desc,
    fingerprint
offset %s limit %s"""


class Statistics(Queries):
    def status(self) -> rows.Status:
        """The queues, the incarnations that are not cleared, 20 faults and 10 causes."""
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
        """The causes of failing and failed jobs: those of the last hour first, then by size."""
        filters = {"task": task, "queue": queue, "fingerprint": fingerprint}
        names = map(check_filters(filters).given.get, filters)
        page = check_count("skip", skip, least=0), check_count("limit", limit)
        return self._read(rows.ErrorRow, _ERRORS, *names, *page)

    def error_counts(self) -> dict[str, int]:
        """How many `causes` there are, and how many of their jobs are `retrying` and `failed`."""
        query = Query("select count(*), sum(retrying), sum(failed) from {schema}.errors")
        names, (counts,) = ("causes", "retrying", "failed"), self._execute(query)
        return {name: int(count or 0) for name, count in zip(names, counts, strict=True)}

    def tasks(self, minutes: int = 60) -> list[rows.TaskRow]:
        """Each task in each of its queues, with the runs that ended in these last minutes."""
        select = "select * from {schema}._read_tasks(%s) order by name, queue"
        return self._read(rows.TaskRow, select, check_count("minutes", minutes, most=MAX_MINUTES))

    def task_stats(
        self, task: str, minutes: int = 60, queue: str | None = None, points: int = 60
    ) -> list[rows.TaskStatsRow]:
        """A task's runs over these last minutes, in at most `points` equal steps, oldest first."""
        check_count("minutes", minutes, most=MAX_MINUTES)
        step = math.ceil(minutes / check_count("points", points, most=1440))
        if step > 30:
            step = 60 * math.ceil(step / 60)  # Sums of whole hours are at hand.
        names = check_text("a task name", task), check_optional_text("a queue name", queue)
        select = "select * from {schema}._read_task_history(%s, %s, %s, %s)"
        return self._read(rows.TaskStatsRow, select, *names, step, math.ceil(minutes / step))

    def histograms(self) -> list[rows.HistogramRow]:
        """For all time: each task's waits, and its run times for each outcome."""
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
