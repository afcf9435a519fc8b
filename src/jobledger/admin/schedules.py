"""Paging through schedules. `ledger.schedules` changes them."""

from jobledger.admin.queries import Queries
from jobledger.checks import check_count
from jobledger.features.schedules.operations import check_prefix
from jobledger.features.schedules.reading import SchedulePage, read_page


class ScheduleQueries(Queries):
    def schedule_page(
        self, after: str | None = None, limit: int = 50, prefix: str = "", soonest: bool = False
    ) -> SchedulePage:
        """Stored schedules, without arguments or contexts: by name, or else the soonest first."""
        size = check_count("limit", limit, most=5000)
        return self._database.run(read_page(check_prefix(prefix), after, size, soonest))
