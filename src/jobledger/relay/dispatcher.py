"""Gives claimed jobs to workers, and keeps each from its claim until its end is written."""

import os
from collections.abc import Callable, Iterable

from jobledger.clock import monotonic
from jobledger.core.decisions import Ended
from jobledger.core.outcomes import Outcome, StopCause
from jobledger.engine.claim.claims import MAX_CLAIM_BYTES, Claim
from jobledger.engine.needs import Needs
from jobledger.engine.settle.writing import Change
from jobledger.registry import TaskSpec
from jobledger.relay.execution import Execution
from jobledger.relay.gatherer import Gatherer
from jobledger.relay.handler import RELEASED
from jobledger.relay.lease import Lease
from jobledger.relay.run_context import RunContext
from jobledger.relay.workers.child_limits import ChildLimits
from jobledger.relay.workers.coroutines import CoroutinePool
from jobledger.relay.workers.fork_server import ForkServer
from jobledger.relay.workers.handler_loop import HandlerLoop
from jobledger.relay.workers.pool import OnFinished, Pool
from jobledger.relay.workers.processes import ProcessPool
from jobledger.relay.workers.threads import ThreadPool

COROUTINES, THREADS, CORES = 256, 32, max(os.cpu_count() or 1, 2)
# A concurrency that suits coroutines would, in processes, exhaust the memory.
MAX_CHILDREN = 8 * CORES
# Claiming waits while more runs than this have ended but are not yet written.
MAX_UNSETTLED = 4000
# The most bytes of arguments that the relay keeps in memory.
MAX_BYTES = 32 * 1024 * 1024
# How long a job waits, in seconds, when its earlier run has not ended yet.
OVERLAP_WAIT = 1.0


class Dispatcher:
    def __init__(
        self,
        lease: Lease,
        handler_loop: HandlerLoop,
        concurrency: int | None,
        child_limits: ChildLimits,
        on_finished: OnFinished,
        on_first_job: Callable[[], None],
    ) -> None:
        """`on_first_job` is called when it gets a job after holding none."""
        self._on_first_job, self._handler_loop = on_first_job, handler_loop
        self._lease, self._concurrency, self._on_ended = lease, concurrency, on_finished
        self._gatherer = Gatherer(self._note)
        # Set at a shutdown, after which no failed call is split.
        self.is_leaving = False
        self._child_limits = child_limits
        self._pools: dict[str, Pool] = {}
        # By the sequence of each claim, which never repeats in one relay.
        self.executions: dict[int, Execution] = {}
        # The latest execution of each job, by its ID, and of each key.
        self._latest: dict[int | str, Execution] = {}
        self._bytes = 0
        self.fork_server = ForkServer(lease.store)

    def pool_for(self, spec: TaskSpec, needs: int) -> Pool:
        if needs and needs & Needs.SEPARATION:
            return self._process_pool("separated suspects", 1)
        if spec.rules.isolated:
            return self._process_pool("child processes", self._concurrency or CORES)
        if needs and needs & Needs.ISOLATION:
            # These jobs were running when a relay died. Most did not cause that, so run many at
            # once. But start the children gradually: the load could make this relay miss its lease,
            # and so make more suspects.
            most = self._concurrency or MAX_CHILDREN
            return self._process_pool("suspect processes", most, starts_at_once=CORES // 2)
        name = spec.name if spec.has_own_pool else f"async {spec.is_async}"
        if name not in self._pools:
            slots, on_finished = self._concurrency or spec.slots, self._on_finished
            self._pools[name] = (
                CoroutinePool(slots or COROUTINES, on_finished, self._handler_loop)
                if spec.is_async
                else ThreadPool(slots or THREADS, on_finished)
            )
        return self._pools[name]

    def _process_pool(self, name: str, slots: int, starts_at_once: int = MAX_CHILDREN) -> Pool:
        if name not in self._pools:
            slots, lock = min(slots, MAX_CHILDREN), self._lease.liveness_lock
            self._pools[name] = ProcessPool(
                slots, starts_at_once, self._on_finished, lock, self.fork_server, self._child_limits
            )
        return self._pools[name]

    @property
    def unfinished(self) -> int:
        return sum(pool.unfinished for pool in self._pools.values())

    @property
    def has_waiting(self) -> bool:
        return any(pool.waiting for pool in self._pools.values())

    @property
    def has_children(self) -> bool:
        return any(isinstance(pool, ProcessPool) and pool.children for pool in self._pools.values())

    def room_in_bytes(self) -> int:
        """How many bytes of arguments the next claim may fetch."""
        if len(self.executions) - self.unfinished - self._gatherer.uncounted_jobs > MAX_UNSETTLED:
            return 0
        return min(MAX_CLAIM_BYTES, MAX_BYTES - self._bytes)

    def dispatch(
        self,
        context: RunContext,
        spec: TaskSpec,
        claims: list[Claim],
        pool: Pool,
        urgent: bool,
        stop: bool,
    ) -> None:
        starting, executions, latest = [], self.executions, self._latest
        # It does what `_note` does, without the cost of a call for each job.
        for claim in self._accept(context, spec, claims):
            execution = Execution(context, spec, (claim,))
            executions[claim.sequence] = latest[claim.job_id] = execution
            if claim.key is not None:
                latest[claim.key] = execution
            starting.append(execution)
        if stop:
            for execution in starting:
                execution.stop = StopCause.SHUTDOWN
        pool.add(starting, urgent)

    def gather(
        self,
        context: RunContext,
        spec: TaskSpec,
        claims: list[Claim],
        pool: Pool,
        size: int,
        urgent: bool,
    ) -> None:
        """As `dispatch`, for calls of up to `size` jobs."""
        self._gatherer.add(context, spec, self._accept(context, spec, claims), pool, size, urgent)

    def _accept(self, context: RunContext, spec: TaskSpec, claims: list[Claim]) -> list[Claim]:
        """Count the claims in, and return those that may start."""
        if not self.executions:
            self._on_first_job()
        self._bytes += sum([len(claim.args) for claim in claims])
        latest = self._latest
        return [
            claim
            for claim in claims
            if (claim.job_id not in latest and claim.key not in latest)
            or not self._refuse_overlap(Execution(context, spec, (claim,)), claim)
        ]

    def _note(self, execution: Execution, claims: Iterable[Claim]) -> None:
        executions, latest = self.executions, self._latest
        for claim in claims:
            executions[claim.sequence] = latest[claim.job_id] = execution
            if claim.key is not None:
                latest[claim.key] = execution

    def _on_finished(self, executions: list[Execution]) -> None:
        if self._gatherer.calls:
            executions = self._gatherer.split_failed(executions, self._may_run_again)
        self._on_ended(executions)

    def _may_run_again(self, execution: Execution) -> bool:
        lease = self._lease
        is_ours = execution.context is lease.context and lease.is_valid
        return is_ours and not self.is_leaving

    def _refuse_overlap(self, execution: Execution, claim: Claim) -> bool:
        """Hands the claim back if its job or key is still running here, and returns whether so.

        That happens when a failover has lost the earlier claim.
        """
        same_job, same_key = self._latest.get(claim.job_id), self._latest.get(claim.key or "")
        # Ignore the runs of a replaced incarnation: an operator replaces one to get past a stuck
        # run.
        earlier = [
            each
            for each in (same_job, same_key)
            if each and each.context is execution.context and not each.closed and not each.ends
        ]
        for each in earlier:
            each.ask_to_stop(StopCause.SHUTDOWN)
        if earlier:
            # The earlier run may have done its work, so a job that must not repeat is held.
            holds = same_job in earlier and execution.spec.rules.policy.hold_on_crash
            outcome = Outcome.STOPPED if holds else Outcome.RELEASED
            execution.end_all(Change(Ended(outcome), min_wait=OVERLAP_WAIT))
            self.executions[claim.sequence] = execution
            self._on_finished([execution])
        return bool(earlier)

    def forget(self, claims: Iterable[Claim]) -> None:
        latest = self._latest
        for claim in claims:
            if execution := self.executions.pop(claim.sequence, None):
                self._bytes -= len(claim.args)
                if execution.follow_ups:
                    execution.follow_ups = None
                if latest.get(claim.job_id) is execution:
                    del latest[claim.job_id]
                if claim.key is not None and latest.get(claim.key) is execution:
                    del latest[claim.key]

    def hand_back(self, only_if_stuck: bool = False) -> None:
        """Release the jobs that have not started."""
        executions = self._gatherer.take_back(only_if_stopped=only_if_stuck)
        for pool in self._pools.values():
            if pool.waiting:
                executions += pool.take_back(only_if_stuck)
        for execution in executions:
            execution.end_all(RELEASED)
        if executions:
            self._on_finished(executions)

    def stop_all(self, which: Callable[[Execution], bool] = lambda _: True) -> None:
        self.hand_back()
        for execution in filter(which, dict.fromkeys(self.executions.values())):
            execution.ask_to_stop(StopCause.SHUTDOWN)

    def take_overdue(self) -> list[Execution]:
        now = monotonic()
        return [
            execution
            for pool in self._pools.values()
            for execution, deadline in pool.deadlines.copy().items()
            if deadline < now and pool.deadlines.pop(execution, 0.0)
        ]

    def close(self) -> None:
        self.is_leaving = True
        for pool in self._pools.values():
            pool.close()
