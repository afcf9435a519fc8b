"""Repairs. Each gets an entry in the audit, with `why` and `who`."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, Unpack
from uuid import uuid4

from psycopg.errors import ConfigurationLimitExceeded

from jobledger.admin import rows
from jobledger.admin.details import Details
from jobledger.admin.filters import JobFilters, Wanted, check_filters
from jobledger.admin.search import OnSearch
from jobledger.checks import (
    Duration,
    check_audit,
    check_id,
    check_incarnation,
    check_name,
    check_optional_text,
    check_seconds,
    check_text,
    check_time,
    check_word,
)
from jobledger.db.operation import Query, array, call
from jobledger.errors import DatabaseUnavailable, InvalidRequest, QueueFull
from jobledger.options import check_priority

# The most jobs that one transaction changes.
REPAIR_CHUNK = 1000
# Each repair, and what it can be told that the operator saw.
ACTIONS: dict[str, tuple[str, ...]] = {
    "cancel": ("revision",),
    "retry": ("revision",),
    "release_key": ("job_id", "revision"),
    "declare_dead": ("renewed_at",),
    "resume": ("paused_at",),
    **dict.fromkeys(("pause", "unsubscribe"), ()),
    "trigger_schedule": ("shown_at",),
    **dict.fromkeys(("pause_schedule", "resume_schedule", "delete_schedule"), ()),
}
# The jobs that filters mean, unless they name a state or a wait.
_USUAL_STATES = {"cancel": ["pending"], "retry": ["failed", "retrying"]}
_EITHER = "give either job IDs, or filters such as a state or a task"


class RepairOptions(JobFilters, total=False):
    among: Iterable[int] | None
    dry_run: bool
    why: str | None
    who: str | None
    on_search: OnSearch | None
    on_count: Callable[[int], object] | None
    on_progress: Callable[[int, int], object] | None


class Repairs(Details):
    def cancel(
        self, job_ids: Iterable[int] | None = None, **options: Unpack[RepairOptions]
    ) -> Counter[str]:
        """Cancel jobs by ID, or the pending ones that match the filters. Counts each answer."""
        return self._repair_jobs("cancel", job_ids, **options)

    def retry(
        self, job_ids: Iterable[int] | None = None, **options: Unpack[RepairOptions]
    ) -> Counter[str]:
        """Retry jobs by ID, or the failed and failing ones that match. Counts each answer."""
        return self._repair_jobs("retry", job_ids, **options)

    def preview(
        self, action: str, *, on_search: OnSearch | None = None, **filters: Unpack[JobFilters]
    ) -> rows.Preview:
        """How many jobs `cancel` or `retry` would take. Give it `last_id` to spare later ones."""
        wanted = _check_target(check_word("the action", action, *_USUAL_STATES), filters)
        ((last_id,),) = self._execute(call("_last_job_id"))
        return rows.Preview(self._count(wanted, on_search), min(last_id, wanted.below - 1))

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
        """Retry one job, with new arguments or from one of its steps. Answers as `retry` does."""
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
        """Submit one job by hand, with an entry in the audit, and return its ID."""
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

    def release_key(
        self,
        key: str,
        *,
        why: str | None = None,
        who: str | None = None,
        job_id: int | None = None,
        revision: int | None = None,
    ) -> str:
        """Let a held key go on to its next job. Answers "released", "not_held" or "stale"."""
        return self.repair("release_key", key, why=why, who=who, job_id=job_id, revision=revision)

    def declare_dead(
        self,
        id: str,
        *,
        why: str | None = None,
        who: str | None = None,
        renewed_at: datetime | None = None,
    ) -> str:
        """Have an incarnation's runs recovered now. Answers as the SQL function does."""
        return self.repair("declare_dead", id, why=why, who=who, renewed_at=renewed_at)

    def pause(self, queue: str, *, why: str | None = None, who: str | None = None) -> str:
        """Start no more jobs of the queue, task:NAME or deliver:NAME, and return the answer."""
        return self.repair("pause", queue, why=why, who=who)

    def resume(self, queue: str, *, why: str | None = None, who: str | None = None) -> str:
        """Start the queue's jobs again. Answers "resumed" or "not_paused"."""
        return self.repair("resume", queue, why=why, who=who)

    def unsubscribe(self, name: str, *, why: str | None = None, who: str | None = None) -> str:
        """Route no more messages to a subscription. Answers "unsubscribed" or "not_subscribed"."""
        return self.repair("unsubscribe", name, why=why, who=who)

    def repair(
        self,
        action: str,
        subject: str,
        *,
        why: str | None = None,
        who: str | None = None,
        **seen: int | datetime | None,
    ) -> str:
        """Make the repair that a fault's `action` and `subject` name, and return its answer.

        That is "stale", and nothing changes, if what was `seen` no longer holds.
        """
        check_word("the action", action, *ACTIONS)
        if action == "declare_dead":
            subject = check_incarnation(subject)
        check_text("the subject", subject, 1024)
        if action in _USUAL_STATES:
            subject = str(check_id("a job ID", int(subject) if subject.isdecimal() else subject))
        seen = {name: value for name, value in seen.items() if value is not None}
        for name, value in seen.items():
            if name not in ACTIONS[action]:
                raise InvalidRequest(f"{action} takes no {name}")
            (check_time if name.endswith("_at") else check_id)(name, value)
        named = "".join(f", {name} => %s" for name in seen)
        params = subject, *check_audit(why, who), *seen.values()
        return str(
            self._execute(Query(f"select {{schema}}.{action}(%s, %s, %s{named})", params))[0][0]
        )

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

    def _still_matching(self, wanted: Wanted, ids: list[int]) -> list[int]:
        if "id" in wanted.given:
            ids = list(set(ids).intersection(wanted.given["id"]))
        return self._find_ids(wanted._replace(given=wanted.given | {"id": ids}), None)


def _check_target(command: str, filters: Mapping[str, Any]) -> Wanted:
    wanted = check_filters(filters)
    if not wanted.given:
        raise InvalidRequest(_EITHER)
    if "waiting_on" not in wanted.given:
        wanted.given.setdefault("state", _USUAL_STATES[command])
    return wanted
