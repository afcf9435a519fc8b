"""Notices handlers that wait for other jobs while they keep those jobs from starting."""

from collections import defaultdict

from pydantic_core import to_json

from jobledger.clock import monotonic
from jobledger.db.operation import Operation, call
from jobledger.relay.blocking import describe_subject
from jobledger.relay.claimer import Claimer
from jobledger.relay.dispatcher import Dispatcher
from jobledger.relay.execution import Execution
from jobledger.relay.workers.pool import Pool

MAX_CHECKED = 100

# By the causes that `_find_obstacle` names.
_ADVICE = {
    "itself": "which cannot end before this run does",
    "key": (
        "which needs the key that this run has. Use another key, or submit without waiting for "
        "the result"
    ),
    **{
        limit: (
            f"which needs a slot of {limit}, and this run has one of them. Wait with run.call or "
            "run.gather, which free the slot"
        )
        for limit in ("global_concurrency", "group_concurrency")
    },
}


class BlockedWorkers:
    """A source for the stall detector."""

    def __init__(self, dispatcher: Dispatcher, claimer: Claimer) -> None:
        self._dispatcher, self._claimer = dispatcher, claimer
        self._checked_at = monotonic()
        self._blocked: list[Execution] = []
        self._obstacles: dict[str, str] = {}

    def oldest_items(self) -> dict[str, str]:
        # A handler that waits again and again, with a short timeout, counts too.
        since, self._checked_at = self._checked_at, monotonic()
        self._blocked = [
            execution
            for execution in dict.fromkeys(self._dispatcher.executions.values())
            if execution.blocked_until > since and not execution.is_ending
        ]
        return self._obstacles | self._full_pools()

    def find_obstacles(self) -> Operation[None]:
        """Ask which blocked runs have the key or the slot that their awaited jobs need."""
        # Those with a key or a limit come first: any other can be stuck only by awaiting itself.
        waits = [
            (execution, subject)
            for execution in sorted(self._blocked, key=lambda each: not each.is_exclusive)
            if (subject := execution.blocked_on) is not None
        ][:MAX_CHECKED]
        asked = [([claim.job_id for claim in each.claims], subject) for each, subject in waits]
        rows = (yield call("_find_obstacles", to_json(asked).decode())) if waits else []
        self._obstacles = {}
        for place, cause, newest in rows:
            execution, subject = waits[place - 1]
            item = f"its wait for {describe_subject(subject)}, {_ADVICE[cause]}"
            # The newest run is named, so that the item changes whenever a slot comes free.
            self._obstacles[str(execution)] = item + (
                f" (the last slot went to job {newest})" if newest else ""
            )

    def _full_pools(self) -> dict[str, str]:
        """The pools whose every worker is blocked, while jobs are ready for them."""
        blocked: defaultdict[Pool, list[Execution]] = defaultdict(list)
        for execution in self._blocked:
            blocked[self._dispatcher.pool_for(execution.spec, needs=0)].append(execution)
        # The newest run is named, so that the item changes whenever a worker comes free.
        return {
            f"the pool that runs {executions[-1].spec.name}": (
                f"job {executions[-1].claims[0].job_id}: jobs are ready, but each of its workers "
                f"({pool.slots}) is in result(), wait() or stream(). Wait with run.call or "
                "run.gather, which free the worker"
            )
            for pool, executions in blocked.items()
            if len(executions) >= pool.slots and self._claimer.has_ready_jobs(pool)
        }
