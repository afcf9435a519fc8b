"""Repairs. Each change gets a row in the audit, with `why` and `who`."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Unpack

from jobledger.admin.search import JobFilters, Search, check_filters
from jobledger.checks import check_audit, check_id, check_incarnation, check_text, check_word
from jobledger.db.operation import Query, array, call
from jobledger.errors import InvalidRequest

# The most jobs that one transaction changes.
REPAIR_CHUNK = 1000
ACTIONS = (
    *("cancel", "retry", "release_key", "declare_dead", "pause", "resume", "unsubscribe"),
    *("pause_schedule", "resume_schedule", "trigger_schedule", "delete_schedule"),
)


class RepairOptions(JobFilters, total=False):
    dry_run: bool
    why: str | None
    who: str | None


class Repairs(Search):
    def cancel(
        self, job_ids: Iterable[int] | None = None, **options: Unpack[RepairOptions]
    ) -> Counter[str]:
        """Cancel jobs by ID, or the pending ones that match the filters. Counts each answer."""
        return self._repair_jobs("cancel", job_ids, dict(options))

    def retry(
        self, job_ids: Iterable[int] | None = None, **options: Unpack[RepairOptions]
    ) -> Counter[str]:
        """Retry jobs by ID, or the failed ones that match the filters. Counts each answer."""
        return self._repair_jobs("retry", job_ids, dict(options))

    def release_key(self, key: str, *, why: str | None = None, who: str | None = None) -> str:
        """Let a held key go on to its next job. Answers "released" or "not_held"."""
        return self.repair("release_key", key, why=why, who=who)

    def declare_dead(self, id: str, *, why: str | None = None, who: str | None = None) -> str:
        """Have an incarnation's runs recovered now. Answers "declared_dead" or "already_ended"."""
        return self.repair("declare_dead", id, why=why, who=who)

    def pause(self, queue: str, *, why: str | None = None, who: str | None = None) -> str:
        """Start no more jobs of the queue. Answers "paused" or "already_paused"."""
        return self.repair("pause", queue, why=why, who=who)

    def resume(self, queue: str, *, why: str | None = None, who: str | None = None) -> str:
        """Start the queue's jobs again. Answers "resumed" or "not_paused"."""
        return self.repair("resume", queue, why=why, who=who)

    def unsubscribe(self, name: str, *, why: str | None = None, who: str | None = None) -> str:
        """Route no more messages to a subscription. Answers "unsubscribed" or "not_subscribed"."""
        return self.repair("unsubscribe", name, why=why, who=who)

    def repair(
        self, action: str, subject: str, *, why: str | None = None, who: str | None = None
    ) -> str:
        """Make the repair that a fault's `action` and `subject` name, and return its answer."""
        check_word("the action", action, *ACTIONS)
        if action == "declare_dead":
            subject = check_incarnation(subject)
        check_text("the subject", subject, 1024)
        if action in ("cancel", "retry"):
            subject = str(check_id("a job ID", int(subject) if subject.isdecimal() else subject))
        return str(self._execute(call(action, subject, *check_audit(why, who)))[0][0])

    def _repair_jobs(
        self, command: str, job_ids: Iterable[int] | None, options: dict[str, Any]
    ) -> Counter[str]:
        dry_run = options.pop("dry_run", False)
        why, who = check_audit(options.pop("why", None), options.pop("who", None))
        wanted = check_filters(options)
        if (job_ids is not None) == bool(wanted):
            raise InvalidRequest("give either job IDs, or filters such as a state or a task")
        if job_ids is None:
            if "waiting_on" not in wanted:
                wanted.setdefault("state", "pending" if command == "cancel" else "failed")
            job_ids = self.job_ids(**wanted)
        # A retry keeps each key's order. A cancel begins with the last job, so that no job that
        # is about to be cancelled gets the key and starts.
        ids = sorted({check_id("a job ID", id_) for id_ in job_ids}, reverse=command == "cancel")
        answers: Counter[str] = Counter()
        for start in range(0, len(ids), REPAIR_CHUNK):
            chunk = array(ids[start : start + REPAIR_CHUNK])
            if dry_run:
                select = "select id, 'matched' from {schema}.jobs where id = any(%s::bigint[])"
                query = Query(select, (chunk,))
            else:
                query = call("_repair_jobs", command, chunk, who, why)
            answers.update(answer for _, answer in self._execute(query))
        return answers + Counter(not_found=len(ids) - answers.total())
