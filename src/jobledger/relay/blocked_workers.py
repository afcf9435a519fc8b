"""Notices a pool whose every worker waits for other jobs, while jobs are ready for that pool."""

from collections import defaultdict

from jobledger.clock import monotonic
from jobledger.relay.claimer import Claimer
from jobledger.relay.dispatcher import Dispatcher
from jobledger.relay.execution import Execution
from jobledger.relay.workers.pool import Pool


class BlockedWorkers:
    """A source for the stall detector."""

    def __init__(self, dispatcher: Dispatcher, claimer: Claimer) -> None:
        self._dispatcher, self._claimer = dispatcher, claimer
        self._checked_at = monotonic()

    def oldest_items(self) -> dict[str, str]:
        # A handler that waits again and again, with a short timeout, counts too.
        since, self._checked_at = self._checked_at, monotonic()
        blocked: defaultdict[Pool, list[Execution]] = defaultdict(list)
        for execution in dict.fromkeys(self._dispatcher.executions.values()):
            if execution.blocked_until > since and not execution.is_ending:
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
