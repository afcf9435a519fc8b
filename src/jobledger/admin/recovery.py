"""Recovery by an operator, for when no relay is alive or the jobs must not simply run again."""

import time
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple
from uuid import uuid4

from jobledger.admin.orphans import OrphanGroup, RecoveryOptions, find_orphans, recover_page
from jobledger.clock import monotonic
from jobledger.db.database import Database
from jobledger.db.operation import array, call, rows_of
from jobledger.relay.liveness_lock import LivenessLock
from jobledger.tuning import tuning

PAGE = 2000
POLL_SECONDS = 0.1
# A longer gap between two polls may have been an outage.
MAX_GAP_SECONDS = 2.0


class Lease(NamedTuple):
    incarnation: str
    renewed_at: datetime
    seconds: float
    overdue: bool


class Recovery:
    """A recovery of the runs of dead relays and agents. `admin.recovery()` makes one."""

    def __init__(self, database: Database, options: RecoveryOptions) -> None:
        self._run, self._options = database.run, options
        self._liveness_lock = LivenessLock()

    def plan(self) -> list[OrphanGroup]:
        """List the jobs that were left, and what `apply` would do with them. Changes nothing."""
        return self._plan(self._find_suspects())

    def apply(
        self,
        *,
        on_wait: Callable[[float], object] = lambda seconds: None,
        on_plan: Callable[[list[OrphanGroup]], object] = lambda groups: None,
        on_progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> Counter[str]:
        """Recover the jobs, and count them by action. "locked" counts those that it had to leave.

        If a relay is only overdue, it first calls `on_wait(seconds)` and waits for one lease. It
        calls `on_plan(groups)` before any job changes, and `on_progress(done, total)` after each
        2,000 jobs, which commit by themselves.
        """
        self._end_suspects(on_wait)
        on_plan(plan := self._plan({}))
        counts: Counter[str] = Counter()
        if not (groups := [group for group in plan if group.action != "keep"]):
            return counts
        dead = list({group.incarnation or "" for group in groups if not group.held})
        self._run(rows_of(call("_end_dead_backends", array(dead))))
        done, total = 0, sum(len(group.job_ids) for group in groups)
        self._options = self._options._replace(bulk=str(uuid4()) if total > 1 else None)
        for group in groups:
            for start in range(0, len(group.job_ids), PAGE):
                page = group.job_ids[start : start + PAGE]
                counts += self._recover_page(group, page)
                done += len(page)
                on_progress(done, total)
        self._run(rows_of(call("_clear_incarnations")))
        self._liveness_lock.forget(dead)
        return counts

    def _list_leases(self) -> list[Lease]:
        return [Lease(*row) for row in self._run(rows_of(call("_list_leases")))]

    def _find_suspects(self) -> dict[Lease, str]:
        """The incarnations that seem dead but are not yet marked as ended, each with its cause."""
        leases = self._list_leases()
        proven = self._liveness_lock.find_dead(lease.incarnation for lease in leases)
        suspects = {lease: "proven_dead" for lease in leases if lease.incarnation in proven}
        others = [lease for lease in leases if lease not in suspects]
        # While any relay is alive, leave it to that relay to expire the others' leases.
        if all(lease.overdue for lease in others):
            suspects |= dict.fromkeys(others, "lease_expired")
        return suspects

    def _plan(self, suspects: dict[Lease, str]) -> list[OrphanGroup]:
        causes = {lease.incarnation: cause for lease, cause in suspects.items()}
        overdue = {id_ for id_, cause in causes.items() if cause == "lease_expired"}
        return [
            group._replace(ended_by="overdue") if group.incarnation in overdue else group
            for group in self._run(find_orphans(causes, self._options))
        ]

    def _end_suspects(self, on_wait: Callable[[float], object]) -> None:
        """End the suspects whose runs match the filters, unless they renew their lease first."""
        suspects = self._find_suspects()
        matching = {group.incarnation for group in self._plan(suspects) if not group.held}
        suspects = {s: cause for s, cause in suspects.items() if s.incarnation in matching}
        if overdue := {lease for lease, cause in suspects.items() if cause == "lease_expired"}:
            on_wait(max(lease.seconds for lease in overdue))
            for lease in overdue - self._wait_for_expiry(overdue):
                del suspects[lease]
        who, why = self._options.who, self._options.why
        for lease, cause in suspects.items():
            end = call("_end_if_silent", lease.incarnation, lease.renewed_at, cause, who, why)
            self._run(rows_of(end))

    def _wait_for_expiry(self, leases: set[Lease]) -> set[Lease]:
        """Return the leases that are not renewed while we are connected for a full lease.
        Without this wait, an outage of the database would expire them all."""
        connected_since = polled_at = monotonic()
        while leases and polled_at - connected_since < max(lease.seconds for lease in leases):
            time.sleep(POLL_SECONDS)
            leases = leases & set(self._list_leases())
            previous, polled_at = polled_at, monotonic()
            if polled_at - previous > MAX_GAP_SECONDS:
                connected_since = polled_at
        return leases

    def _recover_page(self, group: OrphanGroup, job_ids: list[int]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for _ in range(tuning.recover_tries):
            del counts["locked"]  # Count only those that are still locked at the last try.
            counts += self._run(recover_page(group, job_ids, self._options))
            if not counts["locked"]:
                break
            time.sleep(POLL_SECONDS)
        return counts
