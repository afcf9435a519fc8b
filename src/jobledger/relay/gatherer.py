"""Gathers the jobs of bulk tasks into calls, and splits the calls that fail."""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

from jobledger.clock import monotonic
from jobledger.core.decisions import Ended
from jobledger.core.outcomes import Outcome, StopCause
from jobledger.core.retry import FailureCounts
from jobledger.core.splitting import runs_alone, split
from jobledger.engine.claim.claims import MAX_CLAIM_BYTES, Claim
from jobledger.engine.needs import Needs
from jobledger.registry import Bulk, TaskSpec
from jobledger.relay.execution import Execution, new_execution
from jobledger.relay.failures import STOPPED
from jobledger.relay.run_context import RunContext
from jobledger.relay.workers.pool import Pool

# A call starts, however few its jobs, once their arguments take this much.
MAX_CALL_BYTES = 2 * MAX_CLAIM_BYTES
# Past any of these, the oldest calls linger no longer. Other tasks need room for their arguments.
MAX_LINGERING_CALLS, MAX_LINGERING_JOBS, MAX_LINGERING_BYTES = 256, 20_000, 4 * MAX_CLAIM_BYTES
# How many seconds a call may wait for a worker. A claim can make more calls than there are workers,
# and jobs that were handed back at once would only be claimed again.
KEPT_FOR = 10.0


def call_size(spec: TaskSpec, needs: int) -> int:
    """The most jobs in one call. A job that is suspected of killing relays runs alone."""
    return 1 if spec.bulk is None or needs & Needs.SEPARATION else spec.bulk.size


def sort_into_calls(claims: Iterable[Claim]) -> dict[Hashable, list[Claim]]:
    """Groups the jobs that may share a call: those with the same queue, context and group."""
    alike: dict[Hashable, list[Claim]] = {}
    for claim in claims:
        is_alone = claim.counts and runs_alone(FailureCounts(*claim.counts))
        shared = claim.sequence if is_alone else (claim.queue, claim.context, claim.group)
        alike.setdefault(shared, []).append(claim)
    return alike


def parts_of(execution: Execution) -> list[Execution]:
    parts = [
        new_execution(execution.context, execution.spec, claims)
        for claims in split(execution.claims, execution.splits)
    ]
    for part in parts:
        # Never hand a part back: its jobs would be gathered again, and the splitting would start
        # over.
        part.splits, part.kept_until = execution.splits + 1, float("inf")
    return parts


@dataclass
class _Lingering:
    execution: Execution
    claims: list[Claim]
    pool: Pool
    urgent: bool
    timer: asyncio.TimerHandle
    size_in_bytes: int = 0


class Gatherer:
    """It calls `note` whenever claims become part of an execution."""

    def __init__(self, note: Callable[[Execution, Sequence[Claim]], None]) -> None:
        self._note, self._loop = note, asyncio.get_running_loop()
        # Oldest first.
        self._lingering: dict[Hashable, _Lingering] = {}
        self._lingering_jobs = self._lingering_bytes = 0
        # The calls that are waiting for a worker or running.
        self.calls: dict[Execution, Pool] = {}
        self._jobs_in_calls = 0

    @property
    def uncounted_jobs(self) -> int:
        """Unfinished jobs that the pools, which count calls, do not show."""
        return self._lingering_jobs + self._jobs_in_calls - len(self.calls)

    def add(
        self,
        context: RunContext,
        spec: TaskSpec,
        claims: list[Claim],
        pool: Pool,
        size: int,
        urgent: bool,
    ) -> None:
        """`urgent` jobs do not wait for others, since a limit has counted them as started."""
        linger = 0.0 if urgent else cast(Bulk, spec.bulk).linger
        for shared, alike in sort_into_calls(claims).items():
            name = spec, context, pool, shared
            while alike:
                if (call := self._lingering.get(name)) is None:
                    gathered: list[Claim] = []
                    execution = new_execution(context, spec, gathered)
                    timer = self._loop.call_later(linger, self._start, name)
                    call = _Lingering(execution, gathered, pool, urgent, timer)
                    self._lingering[name] = call
                room = size - len(call.claims)
                self._join(call, alike[:room])
                alike = alike[room:]
                is_full = len(call.claims) == size or call.size_in_bytes >= MAX_CALL_BYTES
                if is_full or not linger or isinstance(shared, int):
                    self._start(name)
        while (
            len(self._lingering) > MAX_LINGERING_CALLS
            or self._lingering_jobs > MAX_LINGERING_JOBS
            or self._lingering_bytes > MAX_LINGERING_BYTES
        ):
            self._start(next(iter(self._lingering)))

    def _join(self, call: _Lingering, claims: list[Claim]) -> None:
        size_in_bytes = sum([len(claim.args) for claim in claims])
        call.claims += claims
        call.size_in_bytes += size_in_bytes
        self._lingering_jobs += len(claims)
        self._lingering_bytes += size_in_bytes
        self._note(call.execution, claims)

    def _take(self, name: Hashable) -> _Lingering:
        call = self._lingering.pop(name)
        call.timer.cancel()
        self._lingering_jobs -= len(call.claims)
        self._lingering_bytes -= call.size_in_bytes
        return call

    def _start(self, name: Hashable) -> None:
        call = self._take(name)
        call.execution.kept_until = monotonic() + KEPT_FOR
        self._give([call.execution], call.pool, call.urgent)

    def _give(self, executions: list[Execution], pool: Pool, urgent: bool) -> None:
        self.calls |= dict.fromkeys(executions, pool)
        self._jobs_in_calls += sum([len(each.claims) for each in executions])
        pool.add(executions, urgent)

    def take_back(self, only_if_stopped: bool) -> list[Execution]:
        """Remove the calls that linger; if asked, only those that have been asked to stop."""
        return [
            self._take(name).execution
            for name, call in list(self._lingering.items())
            if not only_if_stopped or call.execution.stop is not None
        ]

    def split_failed(
        self, finished: list[Execution], may_run: Callable[[Execution], bool]
    ) -> list[Execution]:
        """Run each failed call again in parts. Returns the other executions, to be settled."""
        ended = []
        for execution in finished:
            if (pool := self.calls.pop(execution, None)) is not None:
                self._jobs_in_calls -= len(execution.claims)
                was_stopped = execution.stop not in (None, StopCause.TIMEOUT)
                if execution.must_split and not was_stopped and may_run(execution):
                    for part in (parts := parts_of(execution)):
                        self._note(part, part.claims)
                    self._give(parts, pool, urgent=True)
                    continue
                if execution.splits and execution.ends[0].given == Ended(Outcome.RELEASED):
                    execution.end_all(STOPPED)  # Its jobs have started, so they no longer expire.
            ended.append(execution)
        return ended
