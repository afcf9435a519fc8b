"""Repairs of keys, incarnations, queues and subscriptions. Each gets an entry in the audit."""

from datetime import datetime

from jobledger.admin.queries import Queries
from jobledger.checks import (
    check_audit,
    check_id,
    check_incarnation,
    check_text,
    check_time,
    check_word,
)
from jobledger.db.operation import Query
from jobledger.errors import InvalidRequest

# Each repair, and the arguments by which it detects that its subject has changed.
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


class Repairs(Queries):
    def release_key(
        self,
        key: str,
        *,
        why: str | None = None,
        who: str | None = None,
        job_id: int | None = None,
        revision: int | None = None,
    ) -> str:
        """Let a held key go on to its next job. If the job that has the key is held, it fails.

        Returns "released" or "not_held". If the key is no longer with `job_id` at `revision`,
        nothing changes and the answer is "stale".
        """
        return self.repair("release_key", key, why=why, who=who, job_id=job_id, revision=revision)

    def declare_dead(
        self,
        id: str,
        *,
        why: str | None = None,
        who: str | None = None,
        renewed_at: datetime | None = None,
    ) -> str:
        """Have the runs of a relay or agent recovered now. End its process first.

        Returns "declared_dead" or "already_ended". If it has renewed its lease since `renewed_at`,
        nothing changes and the answer is "stale".
        """
        return self.repair("declare_dead", id, why=why, who=who, renewed_at=renewed_at)

    def pause(self, queue: str, *, why: str | None = None, who: str | None = None) -> str:
        """Start no more jobs of a queue, the task `task:NAME` or the subscription `deliver:NAME`.

        Running jobs finish, and new ones are still accepted. Returns "paused" or "already_paused".
        """
        return self.repair("pause", queue, why=why, who=who)

    def resume(self, queue: str, *, why: str | None = None, who: str | None = None) -> str:
        """End the pause of a queue, task or subscription. Returns "resumed" or "not_paused"."""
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

        `seen` is what you saw of the subject, such as a job's `revision`. If that has changed,
        nothing is done and the answer is "stale".

            admin.repair(fault.action, fault.subject, why="checked")
        """
        check_word("the action", action, *ACTIONS)
        if action == "declare_dead":
            subject = check_incarnation(subject)
        check_text("the subject", subject, 1024)
        if action in ("cancel", "retry"):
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
