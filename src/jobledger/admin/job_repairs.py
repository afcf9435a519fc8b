"""Cancelling, retrying and submitting jobs. Each gets an entry in the audit."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack
from uuid import uuid4

from psycopg.errors import ConfigurationLimitExceeded

from jobledger.admin import job_rows
from jobledger.admin.details import Details
from jobledger.admin.filters import CheckedFilters, JobFilters, check_filters
from jobledger.admin.search import OnSearch
from jobledger.checks import (
    Duration,
    check_audit,
    check_id,
    check_name,
    check_optional_text,
    check_seconds,
    check_word,
)
from jobledger.db.operation import Query, array, call
from jobledger.errors import DatabaseUnavailable, InvalidRequest, QueueFull
from jobledger.options import check_priority

# The most jobs that one transaction changes.
REPAIR_CHUNK = 1000
# The states that a repair takes if the filters have neither `state` nor `waiting_on`.
_USUAL_STATES = {"cancel": ["pending"], "retry": ["failed", "retrying"]}
_EITHER = "give either job IDs, or filters such as a state or a task"


class RepairOptions(JobFilters, total=False):
    """The filters of `cancel` and `retry`, and their other options."""

    among: Iterable[int] | None
    dry_run: bool
    why: str | None
    who: str | None
    on_search: OnSearch | None
    on_count: Callable[[int], object] | None
    on_progress: Callable[[int, int], object] | None


class JobRepairs(Details):
    def cancel(
        self, job_ids: Iterable[int] | None = None, **options: Unpack[RepairOptions]
    ) -> Counter[str]:
        """Cancel jobs by ID, or the pending jobs that match the filters.

        Returns a count of each answer: "cancelled", "stopping" (its run was asked to stop),
        "already_settled", "not_found" or "no_longer_matching". `among` limits the filters to those
        IDs. `dry_run` only counts, as "matched". `on_count(jobs)` is called before any change, and
        can raise to stop. Each 1,000 jobs commit by themselves, and then `on_progress(done, total)`
        is called.

            admin.cancel(task="newsletter", why="sent by mistake")
        """
        return self._repair_jobs("cancel", job_ids, **options)

    def retry(
        self, job_ids: Iterable[int] | None = None, **options: Unpack[RepairOptions]
    ) -> Counter[str]:
        """Run jobs again with fresh attempts: by ID, or the failed and retrying jobs that match.

        Returns a count of each answer: "retried", "already_pending", "already_settled" (it is
        done), "not_found" or "no_longer_matching". It takes the same options as `cancel`.

            admin.retry(task="charge", state="failed", why="the bank is back")
        """
        return self._repair_jobs("retry", job_ids, **options)

    def preview(
        self, action: str, *, on_search: OnSearch | None = None, **filters: Unpack[JobFilters]
    ) -> job_rows.Preview:
        """Count the jobs that the `action` "cancel" or "retry" would take. Changes nothing.

        To repair exactly the jobs that you saw, list them with `job_ids` and pass those as `among`.
        """
        wanted = _check_target(check_word("the action", action, *_USUAL_STATES), filters)
        ((last_id,),) = self._execute(call("_last_job_id"))
        return job_rows.Preview(self._count(wanted, on_search), min(last_id, wanted.below - 1))

    def retry_job(
        self,
        id: int,
        *,
        args: Mapping[str, Any] | None = None,
        from_step: str | None = None,
        revision: int | None = None,
        why: str | None = None,
        who: str | None = None,
    ) -> str:
        """Retry one job, and return the answer, as `retry` counts it. Raises JobNotFound.

        `args` replaces all of its arguments. `from_step` forgets that step and the later ones, so
        that they run again. If the job is no longer at `revision`, nothing changes and the answer
        is "stale".

            admin.retry_job(42, args={"order_id": 7}, why="wrong order")
        """
        id, encoded = check_id("a job ID", id), self._encode("args", args)
        if encoded is not None:
            for job in self._summaries([id]):
                self._store.registry.check_arguments(job.task, encoded)
        params = (
            *(id, *check_audit(why, who), encoded),
            check_optional_text("from_step", from_step, 4096),
            None if revision is None else check_id("a revision", revision),
        )
        return str(self._execute(call("_retry_job", *params))[0][0])

    def submit(
        self,
        task: str,
        args: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        event_id: str | None = None,
        queue: str | None = None,
        priority: int | None = None,
        delay: Duration | None = None,
        context: Mapping[str, Any] | None = None,
        group: str | None = None,
        why: str | None = None,
        who: str | None = None,
    ) -> int:
        """Submit one job with an entry in the audit, and return its ID. It commits at once.

        It needs the accesses `submit` and `repair`. Raises QueueFull if the queue is at its bound.

            admin.submit("charge", {"order_id": 7}, why="missed by the shop")
        """
        params = (
            check_name("a task name", task),
            self._store.registry.check_arguments(task, self._encode("args", args) or "{}"),
            *map(check_optional_text, ("a key", "an event ID", "a queue"), (key, event_id, queue)),
            None if priority is None else check_priority("priority", priority),
            None if delay is None else check_seconds("delay", delay),
            *(self._encode("context", context), check_optional_text("a group", group)),
        )
        try:
            return int(
                self._execute(call("_submit_by_hand", *params, *check_audit(why, who)))[0][0]
            )
        except DatabaseUnavailable as error:
            if error._sqlstate == ConfigurationLimitExceeded.sqlstate:
                raise QueueFull(str(error).partition(": ")[2]) from None
            raise

    def _encode(self, what: str, values: Mapping[str, Any] | None) -> str | None:
        if values is None:
            return None
        if not isinstance(values, Mapping):
            raise InvalidRequest(f"{what} must be a dict by name, not a {type(values).__name__}")
        return self._store.registry.any_json.encode(dict(values), ordered=True)

    def _repair_jobs(
        self,
        command: str,
        job_ids: Iterable[int] | None,
        among: Iterable[int] | None = None,
        dry_run: bool = False,
        why: str | None = None,
        who: str | None = None,
        on_search: OnSearch | None = None,
        on_count: Callable[[int], object] | None = None,
        on_progress: Callable[[int, int], object] | None = None,
        **filters: Any,
    ) -> Counter[str]:
        why, who = check_audit(why, who)
        wanted = subject = None
        if job_ids is None:
            wanted = _check_target(command, filters)
            if dry_run and among is None:
                return +Counter(matched=self._count(wanted, on_search))
            job_ids = self._find_ids(wanted, on_search) if among is None else among
            subject = str(wanted)
        elif among is not None or check_filters(filters).given:
            raise InvalidRequest(_EITHER)
        # A retry keeps each key's order. A cancel begins with the last job, so that no job that
        # is about to be cancelled gets the key and starts.
        ids = sorted({check_id("a job ID", id_) for id_ in job_ids}, reverse=command == "cancel")
        if on_count:
            on_count(len(ids))
        bulk = str(uuid4()) if len(ids) > 1 else None
        answers: Counter[str] = Counter()
        for start in range(0, len(ids), REPAIR_CHUNK):
            part = ids[start : start + REPAIR_CHUNK]
            if wanted is not None:
                # The search may be minutes old, and someone may have cancelled a job since.
                still = self._still_matching(wanted, part)
                answers["no_longer_matching"] += len(part) - len(still)
                part = still
            chunk = array(part)
            if dry_run:
                select = "select id, 'matched' from {schema}.jobs where id = any(%s::bigint[])"
                query = Query(select, (chunk,))
            else:
                query = call("_repair_jobs", command, chunk, who, why, subject, bulk)
            answers.update(answer for _, answer in self._execute(query))
            if on_progress:
                on_progress(min(start + REPAIR_CHUNK, len(ids)), len(ids))
        return answers + Counter(not_found=len(ids) - answers.total())

    def _still_matching(self, wanted: CheckedFilters, ids: list[int]) -> list[int]:
        if "id" in wanted.given:
            ids = list(set(ids).intersection(wanted.given["id"]))
        return self._find_ids(wanted._replace(given=wanted.given | {"id": ids}), None)


def _check_target(command: str, filters: Mapping[str, Any]) -> CheckedFilters:
    wanted = check_filters(filters)
    if not wanted.given:
        raise InvalidRequest(_EITHER)
    if "waiting_on" not in wanted.given:
        wanted.given.setdefault("state", _USUAL_STATES[command])
    return wanted
