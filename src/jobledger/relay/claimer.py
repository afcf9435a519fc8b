"""Takes ready jobs from the outbox, as many as the workers will soon start."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from operator import attrgetter

from jobledger.clock import monotonic
from jobledger.core.outcomes import StopCause
from jobledger.db.operation import Operation, call
from jobledger.engine.claim.claims import (
    any_group_limited,
    assign_queues,
    claim_jobs,
    survey_outbox,
)
from jobledger.engine.claim.lanes import Lane, Lanes
from jobledger.engine.leases.incarnations import list_live_runs
from jobledger.engine.settle.writing import LaneHead, RunRef, change_runs
from jobledger.errors import DatabaseUnavailable, LedgerError, SchemaError
from jobledger.registry import TaskSpec
from jobledger.relay.connections import RelayConnections
from jobledger.relay.dispatcher import Dispatcher
from jobledger.relay.gatherer import call_size
from jobledger.relay.handler import RELEASED
from jobledger.relay.lease import Lease
from jobledger.relay.refused_claims import RefusedClaims
from jobledger.relay.workers.pool import Pool
from jobledger.service import Service
from jobledger.tuning import tuning

MAX_PER_CLAIM = 1000
# How fast claims from groups may grow. Such a claim takes longer than its jobs, if they are short.
GROUP_GROWTH = 3
# Once a pool has run only one task for this many seconds, its measured pace is that task's.
PACE_MEMORY = 0.25
# Polls come this soon after any activity, and then further apart.
FIRST_POLL = 0.002
# An idle relay puts off one survey by this long, so that the new job's handler gets the GIL first.
HANDLERS_FIRST = 0.001
# Where dead rows make a survey slow, surveys take no more than this share of the time.
SURVEY_SHARE = 0.05


class Claimer:
    """After each survey of the outbox, it calls `on_due_work` with the background work that is due.

    That returns the part of the work that this relay does.
    """

    def __init__(
        self,
        lease: Lease,
        connections: RelayConnections,
        dispatcher: Dispatcher,
        tasks: Mapping[str, TaskSpec],
        queues: list[str] | None,
        on_due_work: Callable[[Mapping[str, str]], Mapping[str, str]],
    ) -> None:
        self.service, self.refused = Service("claimer"), RefusedClaims()
        self.claiming = True
        # The incarnation and the run numbers of a claim statement that has had no reply.
        self.unanswered: tuple[str, range] | None = None
        self._lease, self._run, self._dispatcher = lease, connections.run, dispatcher
        self._tasks, self._on_due_work = tasks, on_due_work
        self._rules = {name: spec.rules for name, spec in tasks.items()}
        self._lanes = Lanes(self._rules, queues)
        self._offers: list[LaneHead] = []
        self._unassigned: list[LaneHead] = []
        self._due_work: Mapping[str, str] = {}
        self._survey_lanes: list[LaneHead] = []
        self._sequence = 1
        # The task of the last claimed job, and the time since which only that task has been
        # claimed.
        self._only_task = "", 0.0
        self._active_at = monotonic()
        self._survey_due = self._survey_allowed = self._checked_at = 0.0
        self._try_recent = self._survey_is_late = False
        self._surveyed_at, self._found_nothing, self._idle_at_sequence = 0.0, False, 0

    @property
    def dispatched_below(self) -> int:
        """Every run with a lower sequence has been given to the dispatcher, or released."""
        return self.unanswered[1].start if self.unanswered else self._sequence

    def serve(self, tasks: list[TaskSpec]) -> None:
        """Also claim jobs of these tasks. The caller has already added them to `tasks`."""
        self._rules |= {spec.name: spec.rules for spec in tasks}
        self.look_now(try_recent=False)

    def look_now(self, try_recent: bool = True) -> None:
        """Survey the outbox at once, because something has changed in the database."""
        self._active_at, self._survey_due = monotonic(), 0.0
        self._try_recent |= try_recent and not self._lanes.open
        self.service.trigger()

    def offer(self, lanes: Iterable[LaneHead], limit_lifted: bool = False) -> None:
        """Try these lanes: this relay has made jobs ready in them, or freed a limit's slot."""
        self._offers += lanes
        self._try_recent |= limit_lifted
        self.service.trigger()

    async def finds_nothing(self) -> bool:
        """Whether a new survey finds no work, and the relay has had no run since the last call.

        A run that ended in between may have made work that the caller has not seen.
        """
        asked = monotonic()
        self.look_now(try_recent=False)
        while self._surveyed_at < asked:
            await asyncio.sleep(FIRST_POLL)
        stayed_idle = self._idle_at_sequence == self._sequence
        self._idle_at_sequence = 0 if self._dispatcher.executions else self._sequence
        return stayed_idle and self._found_nothing

    async def turn(self) -> float | None:
        if self.unanswered:
            await self._run(self._release_unanswered(*self.unanswered))
        # Trying the lanes that last had work saves the first job the time of a survey.
        try_recent, self._try_recent = self._try_recent, False
        now = monotonic()
        if not try_recent and now >= self._survey_due:
            if now >= self._survey_allowed:
                await self._survey()
            else:
                try_recent, self._survey_due = (
                    True,
                    min(self._survey_allowed, now + self._poll_gap()),
                )
        if try_recent:
            self._lanes.reopen_recent()
        if self._offers:
            offers, self._offers = self._offers, []
            if not self._lanes.offer(offers):
                self._lease.database.notifier.notify()
        while (
            self.claiming
            and self._lease.is_valid
            and not self.unanswered
            and (plan := await self._plan())
        ):
            were_open = len(self._lanes.open)
            await self._claim(self.refused.narrow(plan))
            # If a lane ran empty, claim from the next ones before a survey can reopen it.
            if len(self._lanes.open) == were_open:
                return 0
        return max(0.0, self._survey_due - monotonic())

    def _poll_gap(self) -> float:
        # Through a pooler no notification arrives.
        longest = tuning.idle_poll / 2 if self._lease.database.pooled else tuning.idle_poll
        return min(max(monotonic() - self._active_at, FIRST_POLL), longest)

    async def _survey(self) -> None:
        began, self._survey_due, self._survey_is_late = monotonic(), float("inf"), False
        try:
            survey = await self._run(survey_outbox(self._lease.context.incarnation))
        except BaseException:
            self._survey_due = 0.0
            raise
        now = monotonic()
        self._lanes.reset(survey)
        self._survey_lanes = [head for head in survey.lanes if head[:3] in self._lanes.open]
        wait = self._poll_gap()
        if lanes := self._lanes.open.values():
            is_limited = any(lane.is_limited for lane in lanes)
            wait = tuning.busy_poll if is_limited else max(wait, tuning.busy_poll)
        if survey.seconds_to_timer is not None and survey.seconds_to_timer > 0:
            wait = min(wait, max(survey.seconds_to_timer, FIRST_POLL))
        self._due_work = self._on_due_work(survey.due_work)
        # `look_now` may have been called meanwhile.
        self._survey_due = min(self._survey_due, now + wait)
        gap = survey.seconds_taken / SURVEY_SHARE if survey.seconds_taken > 0.002 else 0
        self._survey_allowed = now + min(gap, tuning.max_survey_gap)
        for sequence in survey.stops:
            # A run that has timed out has a stop notice too.
            execution = self._dispatcher.executions.get(sequence)
            if execution and execution.stop is not StopCause.TIMEOUT:
                execution.ask_to_stop(StopCause.CANCEL)
        unassigned = await self._run(assign_queues(survey, self._tasks))
        # If the same jobs are still without a queue, they are locked. Leave them to the next poll.
        if unassigned and unassigned != self._unassigned:
            self._survey_due = 0.0
        self._unassigned = unassigned
        self._surveyed_at, self._found_nothing = began, not (lanes or self._due_work or unassigned)

    def oldest_items(self) -> dict[str, str]:
        """For the stall detector: the oldest item of each kind that this relay should move on."""
        oldest = dict(self._due_work)
        for task, queue, needs, _, job_id in self._survey_lanes:
            # It is no stall if the job waits for a limit or a worker, or the relay is stopping.
            pool, is_limited = self._pool_for(task, needs), self._tasks[task].rules.limited
            if (
                self.claiming
                and not is_limited
                and not pool.is_blocked
                and pool.had_room_since(self._checked_at)
            ):
                oldest[f"claiming {task} from queue {queue}"] = f"job {job_id}"
        self._checked_at = monotonic()
        return oldest

    def has_ready_jobs(self, pool: Pool) -> bool:
        """Whether the last survey found jobs that are ready for this pool."""
        return any(self._pool_for(task, needs) is pool for task, _, needs, *_ in self._survey_lanes)

    def _pool_for(self, task: str, needs: int) -> Pool:
        return self._dispatcher.pool_for(self._tasks[task], needs)

    async def _plan(self) -> list[tuple[Lane, Pool]]:
        if not self._lanes.open or self._dispatcher.room_in_bytes() <= 0:
            return []
        lanes_of: defaultdict[Pool, list[Lane]] = defaultdict(list)
        for lane in self.refused.usable(self._lanes.open.values()):
            if not (pool := self._pool_for(lane.task, lane.needs)).is_blocked:
                lanes_of[pool].append(lane)
        plan: list[tuple[Lane, Pool]] = []
        for pool, lanes in lanes_of.items():
            # A crash would hold an `on_crash="hold"` job even if it had not started. So claim no
            # more jobs than there are free slots.
            holds = any(lane.rules.policy.hold_on_crash for lane in lanes)
            growth = self._prepare_groups(lanes)
            ahead, free_slots = 0 if holds else pool.prefetch(growth), pool.slots - pool.unfinished
            # Wait for room for a batch that is worth a statement.
            if free_slots + ahead > ahead // 2:
                room = min(free_slots + ahead, MAX_PER_CLAIM)
                # If jobs are short, the front of the pool's queue counts as a free slot.
                at_once = max(free_slots, min(ahead, pool.slots) // 2)
                if any(lane.needs_peek for lane in lanes):
                    chosen = await self._run(self._lanes.peek_and_share(lanes, room, at_once))
                    self._survey_soon_if_drained()
                else:
                    chosen = self._lanes.share(lanes, room, at_once)
                for lane in chosen:
                    # Those quotas count calls, and a call of a bulk task takes many jobs.
                    if (size := call_size(self._tasks[lane.task], lane.needs)) > 1:
                        lane.quota = size * min(lane.quota, max(1, MAX_PER_CLAIM // size))
                        lane.call_size = size
                plan += [(lane, pool) for lane in chosen]
        return _one_lane_for_each_limit(plan) if len(lanes_of) > 1 else plan

    def _prepare_groups(self, lanes: list[Lane]) -> int:
        """Marks the lanes whose pace is known, and returns the `growth` for `Pool.prefetch`."""
        with_groups = [lane for lane in lanes if lane.has_groups]
        for lane in with_groups:
            task, since = self._only_task
            lane.is_pace_known = task == lane.task and monotonic() - since > PACE_MEMORY
        return GROUP_GROWTH if with_groups and not any(each.is_limited for each in lanes) else 1

    async def _claim(self, plan: list[tuple[Lane, Pool]]) -> None:
        context, max_bytes = self._lease.context, self._dispatcher.room_in_bytes()
        lanes = [lane for lane, _ in plan]
        first, asked = self._sequence, [lane.as_parameter(n) for n, lane in enumerate(lanes)]
        self._sequence += sum(lane.quota for lane in lanes)
        self.unanswered = context.incarnation, range(first, self._sequence)
        try:
            claims = await self._run(claim_jobs(context.incarnation, first, asked, max_bytes))
        except (DatabaseUnavailable, SchemaError):
            raise
        except LedgerError as error:
            return await self._run(self.refused.add(lanes, error))
        self.unanswered = None
        self._sequence = claims[-1].sequence + 1 if claims else first
        cut_short = bool(claims) and claims[-1].bytes_so_far >= max_bytes
        stop = not self.claiming or context is not self._lease.context
        was_idle = not self._dispatcher.executions
        self._lanes.advance(lanes, claims, cut_short)
        if len(plan) > 1:
            # Each pool gets its jobs together, and still in the order of their priorities.
            claims.sort(key=lambda claim: id(plan[claim.lane][1]))
        for number, of_lane in groupby(claims, attrgetter("lane")):
            (lane, pool), taken = plan[number], list(of_lane)
            spec = self._tasks[lane.task]
            if lane.task != self._only_task[0]:
                self._only_task = lane.task, monotonic()
            at_once = lane.starts_at_once
            if spec.bulk and not stop:
                size, at_once = call_size(spec, lane.needs), at_once or any_group_limited(taken)
                self._dispatcher.gather(context, spec, taken, pool, size, at_once)
            else:
                self._dispatcher.dispatch(context, spec, taken, pool, at_once, stop)
        if claims:
            self._active_at, self._found_nothing = monotonic(), False
            if was_idle and not self._survey_due and not self._survey_is_late:
                self._survey_due, self._survey_is_late = self._active_at + HANDLERS_FIRST, True
            self._survey_soon_if_drained()

    def _survey_soon_if_drained(self) -> None:
        if not self._lanes.open:
            self._survey_due = min(self._survey_due, self._active_at + 5 * FIRST_POLL)

    def _release_unanswered(self, incarnation: str, sequences: range) -> Operation[None]:
        """If that claim did commit, its jobs go back unharmed: none of them has started."""
        yield call("_cancel_claims", incarnation, sequences.stop)
        stored = yield from list_live_runs(incarnation, sequences.stop)
        lost = [
            RunRef(r.job_id, incarnation, r.sequence) for r in stored if r.sequence in sequences
        ]
        if not lost or not (yield from change_runs(dict.fromkeys(lost, RELEASED))).missed:
            self.unanswered = None
        self._survey_due = 0.0


def _one_lane_for_each_limit(plan: list[tuple[Lane, Pool]]) -> list[tuple[Lane, Pool]]:
    """Keeps one lane of each limited task, since each lane would be granted the whole limit.

    A task has two lanes when some of its jobs are suspects, which run in another pool.
    """
    oldest: dict[str, Lane] = {}
    for lane in sorted((lane for lane, _ in plan), key=attrgetter("cursor")):
        if lane.reads_limits:
            oldest.setdefault(lane.task, lane)
    return [each for each in plan if not each[0].reads_limits or oldest[each[0].task] is each[0]]
