"""Looking at groups, pausing them and overriding their limits."""

from datetime import datetime
from typing import NamedTuple

from jobledger.admin.queries import Queries
from jobledger.checks import Duration, check_audit, check_id, check_name, check_optional_text
from jobledger.db.operation import Query, call
from jobledger.options import GroupLimits, check_group_limits


class GroupRow(NamedTuple):
    """A group's backlog and limits in one task: a row of the view `groups`.

    `task` is None for a setting that applies to every task.
    """

    name: str
    task: str | None
    paused: bool
    pending: int
    ready: int
    running: int
    scheduled: int
    waiting: int
    oldest_ready_at: datetime | None
    concurrency: int | None
    rate: int | None
    period: float | None
    overridden: bool
    at_limit: str | None
    backoff: int
    held: int


class Groups(Queries):
    def groups(
        self, limit: int = 50, *, group: str | None = None, task: str | None = None
    ) -> list[GroupRow]:
        """List each group's backlog and limits in each task, the most pending jobs first."""
        select = """
            select * from {schema}.groups
            where coalesce(name = %s, true) and coalesce(coalesce(task, '') = %s, true)
            order by pending desc, name, task nulls first limit %s"""
        filters = check_optional_text("group", group), check_optional_text("task", task)
        return self._read(GroupRow, select, *filters, check_id("limit", limit))

    def pause_group(
        self, group: str, *, task: str | None = None, why: str | None = None, who: str | None = None
    ) -> str:
        """Start no more jobs of a group, in one task or in all. Running jobs finish.

        Returns "paused" or "already_paused".
        """
        return self._answer(call("pause_group", *_checked(group, why, who, task)))

    def resume_group(
        self, group: str, *, task: str | None = None, why: str | None = None, who: str | None = None
    ) -> str:
        """End a group's pause in one task, or in all. Returns "resumed" or "not_paused"."""
        return self._answer(call("resume_group", *_checked(group, why, who, task)))

    def limit_group(
        self,
        group: str,
        *,
        concurrency: int | None = None,
        rate: float | tuple[int, Duration] | None = None,
        task: str | None = None,
        why: str | None = None,
        who: str | None = None,
    ) -> str:
        """Override a group's limits, in one task or in each. None restores the declared limit.

        `rate` is starts a second, or `(starts, period)`. Returns "limited", "cleared" or
        "unchanged".

            admin.limit_group("acme", concurrency=2, rate=(100, 60))
        """
        name, *rest = _checked(group, why, who, task)
        limits = check_group_limits(concurrency, rate) or GroupLimits()
        select = "select {schema}.limit_group(%s, %s, %s, make_interval(secs => %s), %s, %s, %s)"
        return self._answer(Query(select, (name, *limits, *rest)))

    def _answer(self, query: Query) -> str:
        return str(self._execute(query)[0][0])


def _checked(
    group: str, why: str | None, who: str | None, task: str | None
) -> tuple[str | None, ...]:
    return check_name("group", group), *check_audit(why, who), check_optional_text("task", task)
