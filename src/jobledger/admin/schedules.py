"""Paging through schedules. `ledger.schedules` changes them."""

from datetime import timedelta

from jobledger.admin.queries import Queries
from jobledger.checks import check_count
from jobledger.db.operation import Query
from jobledger.features.schedules.operations import check_prefix
from jobledger.features.schedules.reading import SchedulePage, read_page


class ScheduleQueries(Queries):
    def overdue_schedules(self) -> dict[str, timedelta]:
        """For each task with a schedule that is due but has not fired, return the longest delay."""
        query = Query("""
            select task, date_part('epoch', now - min(coalesce(next_slot, since)))
            from {schema}.schedules, {schema}._read_clock() as now
            where paused_at is null and coalesce(next_slot, since) < now group by task, now""")
        return {task: timedelta(seconds=seconds) for task, seconds in self._execute(query)}

    def schedule_page(
        self, after: str | None = None, limit: int = 50, prefix: str = "", soonest: bool = False
    ) -> SchedulePage:
        """List schedules whose names start with `prefix`, without their arguments and contexts.

        They are in order of name, or with `soonest` of next slot. Pass the page's `next` as
        `after`.
        """
        size = check_count("limit", limit, most=5000)
        return self._database.run(read_page(check_prefix(prefix), after, size, soonest))
