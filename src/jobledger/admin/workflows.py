"""A job's waits and signals, and the tree of its related jobs."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple

from jobledger.admin.details import check_page
from jobledger.admin.queries import Queries
from jobledger.checks import MAX_ID, check_count, check_id, check_word
from jobledger.db.operation import array, call
from jobledger.engine.results.results import not_found
from jobledger.errors import InvalidRequest

RELATIONS = ("prerequisites", "children", "dependants")
# The most jobs in one of the root job's branches.
MAX_LIMIT = 1000
# The bounds below those branches: jobs in one branch, jobs in all, and levels.
BRANCH_JOBS, DEEPER_JOBS, DEEPER_LEVELS = 5, 150, 4

_WAITS = """select * from {schema}.waits where job_id = %s
    order by ended_at is null desc, opened_at desc, name desc offset %s limit %s"""
_SIGNALS = "select * from {schema}.signals where job_id = %s order by id desc offset %s limit %s"
_TREE_ROWS = """
select j.*,
    (select min(started_at) from {schema}.runs where job_id = j.id) as started_at,
    (select wait from {schema}.awaited_jobs
        where awaited_id = j.id and job_id = j.parent_id and wait is not null limit 1) as wait
from unnest(%s::bigint[]) as i (wanted), lateral (
    select id, task, state, waiting_on, accepted_at, settled_at, parent_id from {schema}.jobs
    where id = wanted offset 0) j"""


class WaitRow(NamedTuple):
    """A wait that a job has begun, from the view `waits`. `ended_at` is None while it is open."""

    job_id: int
    name: str | None
    kind: str
    signal: str | None
    opened_at: datetime
    until: datetime | None
    ended_at: datetime | None
    jobs: int


class SignalRow(NamedTuple):
    """A value that was sent to a job. `read_by` names the wait that took it, if one has."""

    job_id: int
    id: int
    signal: str
    value: Any
    event_id: str | None
    sent_at: datetime
    read_by: str | None


class TreeRow(NamedTuple):
    """A job in a tree. `started_at` is the start of its first run."""

    id: int
    task: str
    state: str
    waiting_on: str | None
    accepted_at: datetime
    started_at: datetime | None
    settled_at: datetime | None
    # The call or gather of its parent that submitted it.
    wait: str | None

    def shares(self, first: datetime, last: datetime) -> list[float]:
        """Return when it was accepted, started and settled, from 0 at `first` to 1 at `last`."""
        ended, length = self.settled_at or last, max(last - first, timedelta.resolution)
        times = self.accepted_at, self.started_at or ended, ended
        return sorted(min(max((time - first) / length, 0), 1) for time in times)


class Branch(NamedTuple):
    """A job's prerequisites, children or dependants.

    Unless `next` is None, `admin.tree(job_id, relation, after=next)` gives more.
    """

    relation: str
    trees: "list[Tree]"
    next: int | None


class Tree(NamedTuple):
    """A job, and a branch for each kind of related job that it has."""

    job: TreeRow
    branches: list[Branch]

    def period(self, now: datetime) -> tuple[datetime, datetime]:
        """Return the first time that one of its jobs was accepted, and the last end or `now`."""
        periods = [tree.period(now) for branch in self.branches for tree in branch.trees]
        firsts, lasts = zip(
            (self.job.accepted_at, self.job.settled_at or now), *periods, strict=True
        )
        return min(firsts), max(lasts)


# For each job and relation that has any: the IDs that are shown, and where the rest begin.
Pages = dict[tuple[int, str], tuple[list[int], int | None]]


class Workflows(Queries):
    def waits(self, job_id: int, skip: int = 0, limit: int = 50) -> list[WaitRow]:
        """List the waits that a job has begun: the open ones, and then the newest first."""
        return self._read(WaitRow, _WAITS, *check_page(job_id, skip, limit))

    def signals(self, job_id: int, skip: int = 0, limit: int = 50) -> list[SignalRow]:
        """List the values that were sent to a job, newest first."""
        return self._read(SignalRow, _SIGNALS, *check_page(job_id, skip, limit))

    def tree(
        self, job_id: int, relation: str | None = None, after: int | None = None, limit: int = 20
    ) -> Tree:
        """Return a job with its "prerequisites", "children" and "dependants", or one `relation`.

        Each branch has up to `limit` jobs, and below those the first few of their own. Raises
        JobNotFound.
        """
        check_id("a job ID", job_id)
        if relation is None and after is not None:
            raise InvalidRequest(f"after goes with a relation: {', '.join(RELATIONS)}")
        chosen = RELATIONS if relation is None else [check_word("relation", relation, *RELATIONS)]
        pages = self._find_pages(
            [(job_id, each) for each in chosen],
            check_count("after", after or 0, 0, MAX_ID),
            check_count("limit", limit, most=MAX_LIMIT),
        )
        ids = {job_id}.union(*(shown for shown, _ in pages.values()))
        rows = {row.id: row for row in self._read(TreeRow, _TREE_ROWS, array(ids))}
        if job_id not in rows:
            raise not_found(job_id)
        return _build(job_id, rows, pages)

    def _find_pages(self, asked: list[tuple[int, str]], after: int, limit: int) -> Pages:
        """Go level by level, so that the nearest jobs are shown when there are too many."""
        pages: Pages = {}
        seen, room = {asked[0][0]}, len(asked) * limit
        for level in range(DEEPER_LEVELS + 2):
            if not asked:
                break
            ids, relations = zip(*asked, strict=True)
            found = self._execute(
                call("_list_relatives", array(ids), list(relations), after, limit + 1)
            )
            asked = []
            for job_id, relation, (relatives,) in zip(ids, relations, found, strict=True):
                shown = relatives[: min(limit, room)]
                room -= len(shown)
                if relatives:
                    rest = max(shown, default=after) if len(relatives) > len(shown) else None
                    pages[job_id, relation] = shown, rest
                # Follow prerequisites to theirs, and the others to their children and dependants.
                onward = RELATIONS[:1] if relation == "prerequisites" else RELATIONS[1:]
                asked += [(each, way) for each in shown if each not in seen for way in onward]
                seen.update(shown)
            # The last level only learns which jobs have more.
            after, limit = 0, BRANCH_JOBS if level < DEEPER_LEVELS else 0
            room = room if level else DEEPER_JOBS
        return pages


def _build(job_id: int, rows: dict[int, TreeRow], pages: Pages) -> Tree:
    """A job that comes twice, as in a cycle, has its branches only once."""
    own = {each: pages.pop((job_id, each)) for each in RELATIONS if (job_id, each) in pages}
    branches = [
        Branch(relation, [_build(each, rows, pages) for each in shown if each in rows], rest)
        for relation, (shown, rest) in own.items()
    ]
    return Tree(rows[job_id], [each for each in branches if each.trees or each.next is not None])
