"""Searching and counting jobs."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, Unpack

from jobledger.admin import job_rows
from jobledger.admin.filters import (
    OTHER_TOPICS,
    CheckedFilters,
    JobFilters,
    check_filters,
    unknown_name_error,
)
from jobledger.admin.queries import Queries
from jobledger.checks import MAX_ID, check_count, check_id, check_text
from jobledger.clock import monotonic
from jobledger.db.operation import Query, array, call
from jobledger.errors import InvalidRequest
from jobledger.features.messages.subscriptions import TOPIC
from jobledger.tuning import tuning

# It is given the share of all jobs that has been searched, from 0 to 1.
OnSearch: TypeAlias = Callable[[float], object]

_SUMMARIES = """
select j.*, (select count(*) from {schema}.runs where job_id = j.id) as runs
from unnest(%s::bigint[]) with ordinality as i (id, place), lateral (
    select id, task, queue, key, event_id, state, waiting_on, left(error, 500) as error,
        accepted_at, settled_at, batch_id, generation, failures, crashes, revision, parent_id,
        group_name, fingerprint, failed_at
    from {schema}.jobs where id = i.id offset 0) j
order by place"""


class _Found(NamedTuple):
    # Where to go on from, or None at the end.
    below: int | None
    ids: list[int]
    searched: float


class Search(Queries):
    def jobs(self, limit: int = 50, **filters: Unpack[JobFilters]) -> list[job_rows.JobSummary]:
        """List the newest jobs that match. `JobFilters` describes the filters.

        It searches as far back as it must; `job_page` returns sooner.

            admin.jobs(10, task="charge", state="failed")
        """
        found = self._search(check_filters(filters), check_id("limit", limit))
        return [job for part in found if part.ids for job in self._summaries(part.ids)]

    def job_page(
        self, after: str | None = None, limit: int = 50, **filters: Unpack[JobFilters]
    ) -> job_rows.JobPage:
        """Return one page of `jobs`. Pass its `next` as `after` until that is None.

        A search that no index serves, as by `args`, returns after about 0.2 s, even with an empty
        page.
        """
        check_count("limit", limit, most=tuning.search_rows)
        wanted = check_filters(filters)
        if after:
            wanted = wanted._replace(below=min(wanted.below, _parse_cursor(after)))
        deadline = monotonic() + tuning.search_page_seconds
        ids: list[int] = []
        # One more than the page, so that the next is never empty.
        for part in self._search(wanted, limit + 1):
            ids += part.ids
            if not wanted.is_indexed and monotonic() > deadline:
                break
        below = ids[limit - 1] if len(ids) > limit else part.below
        return job_rows.JobPage(
            self._summaries(ids[:limit]), str(below) if below else None, part.searched
        )

    def job_ids(
        self, *, on_search: OnSearch | None = None, **filters: Unpack[JobFilters]
    ) -> list[int]:
        """List the ID of every job that matches, oldest first.

        `on_search(share)` is told how much has been searched, from 0 to 1, and can raise to stop.
        """
        return self._find_ids(check_filters(filters), on_search)

    def count(self, *, on_search: OnSearch | None = None, **filters: Unpack[JobFilters]) -> int:
        """Count the jobs that match. `on_search` is as for `job_ids`."""
        return self._count(check_filters(filters), on_search)

    def find(self, text: str) -> list[job_rows.Match]:
        """List what a text names: a job's ID, a key, event ID, cause, task, queue or batch.

        A text such as "customer=7" gives the filter `has`.
        """
        check_text("the text", text, 1024)
        found = []
        if number := re.fullmatch(r"#?([0-9]{1,18})", text):
            exists = Query("select id from {schema}.jobs where id = %s", (int(number[1]),))
            found += [job_rows.Match("id", id_) for (id_,) in self._execute(exists)]
        for name in ("key", "event_id", "fingerprint"):
            if any(part.ids for part in self._search(check_filters({name: text}), 1)):
                found.append(job_rows.Match(name, text))
        for name, known in self._list_names(pending=True).items():
            found += [
                job_rows.Match(name, n) for n in sorted(known) if n.casefold() == text.casefold()
            ]
        batch = Query("select id from {schema}.batches where name = %s", (text,))
        found += [job_rows.Match("batch_id", id_) for (id_,) in self._execute(batch)]
        if pair := re.fullmatch(r"\s*([\w.-]+)\s*=\s*(.*?)\s*", text):
            found.append(job_rows.Match("has", {pair[1]: pair[2]}))
        return found

    def check_names(self, **filters: Unpack[JobFilters]) -> None:
        """Raise InvalidRequest for an unknown task or queue, and suggest the nearest name."""
        given = check_filters(filters).given
        asked = [(kind, name) for kind in ("task", "queue") for name in given.get(kind, ())]
        # Reading the names of pending jobs scans them all, so that comes second.
        for pending in (False, True):
            known = self._list_names(pending) if asked else {}
            asked = [(kind, name) for kind, name in asked if not _may_exist(name, known[kind])]
        for kind, name in asked:
            raise unknown_name_error(kind, name, known[kind])

    def _list_names(self, pending: bool) -> dict[str, set[str]]:
        pairs = self._execute(call("_list_names", pending))
        tasks, queues = ({pair[n] for pair in pairs} - {None} for n in (0, 1))
        registry = self._store.registry
        return {"task": {*tasks, *registry.tasks, *registry.external}, "queue": queues}

    def _summaries(self, ids: list[int]) -> list[job_rows.JobSummary]:
        return self._read(job_rows.JobSummary, _SUMMARIES, array(ids))

    def _find_ids(self, wanted: CheckedFilters, on_search: OnSearch | None) -> list[int]:
        return [id_ for part in self._search(wanted, MAX_ID, on_search) for id_ in part.ids][::-1]

    def _count(self, wanted: CheckedFilters, on_search: OnSearch | None) -> int:
        if wanted.is_counted:
            query = Query("select {schema}._count_jobs(%s::jsonb)", (wanted.as_json(),))
            return int(self._execute(query)[0][0])
        return sum(len(part.ids) for part in self._search(wanted, MAX_ID, on_search))

    def _search(
        self, wanted: CheckedFilters, limit: int, on_search: OnSearch | None = None
    ) -> Iterator[_Found]:
        """Yield the matches, newest first, from one short statement at a time."""
        may_read = wanted.reads_values and self._execute(call("_shows_payloads"))[0][0]
        function = "_find_jobs_by_value" if may_read else "_find_jobs"
        sql = f"select * from {{schema}}.{function}(%s::jsonb, %s, %s, %s::bigint)"
        below: Any = wanted.below
        # The first few candidates usually match, so try those before many.
        filters, checked = wanted.as_json(), min(limit, tuning.search_rows)
        while below and limit > 0:
            params = filters, min(limit, tuning.search_rows), checked, below
            part = _Found(*self._execute(Query(sql, params))[0])
            if on_search:
                on_search(part.searched)
            yield part
            below, limit = part.below, limit - len(part.ids)
            checked = min(10 * checked, tuning.search_rows)


def _may_exist(name: str, known: set[str]) -> bool:
    return name in known or (name.startswith(TOPIC) and OTHER_TOPICS in known)


def _parse_cursor(after: str) -> int:
    with suppress(ValueError):
        return check_id("a job ID", int(after))
    raise InvalidRequest(f"{after!r} is not a place that a search gave; leave it out")
