"""Where to claim next. A lane is the ready jobs that share a task, a queue and their needs."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from jobledger.checks import MAX_COUNT
from jobledger.db.operation import Operation
from jobledger.engine.claim.claims import Claim, Survey, peek_lanes
from jobledger.engine.needs import ALL_NEEDS, Needs
from jobledger.engine.settle.writing import LaneHead
from jobledger.options import Rules

# At a notification, this many lanes that lately had jobs are tried first, which saves a survey.
_RECENT = 8


@dataclass(eq=False)
class Lane:
    """What one relay knows of a lane, and what it asks of that lane in its next claim."""

    task: str
    queue: str
    needs: int
    rules: Rules
    # No ready job is known before this (rank, job ID). Reading from here skips the dead rows that
    # vacuum has not removed; a survey finds whatever commits behind it.
    cursor: tuple[int, int]
    # The next claim takes up to `quota` jobs, with ranks up to `last_rank`.
    last_rank: int = MAX_COUNT
    quota: int = 0
    # Whether its last claim since the last survey found a job.
    gave_jobs: bool = False
    # It has no more jobs up to `last_rank`, so the rank of its next job must be looked up.
    needs_peek: bool = False
    was_peeked: bool = False
    # The next three are for a lane with groups. `call_size` is the jobs that a group gives in one
    # turn. `ungrouped` is the lane of the task's jobs with no group, which take turns as one more
    # group. `ungrouped_went_last` says that the last claim was from that lane alone.
    call_size: int = 1
    ungrouped: "Lane | None" = None
    ungrouped_went_last: bool = False
    # The relay has lately run only this task, so it knows how soon a job claimed ahead will start.
    is_pace_known: bool = False
    # Jobs to pass over, because the database has refused to start them.
    set_aside: Sequence[int] = ()

    @property
    def name(self) -> tuple[str, str, int]:
        return self.task, self.queue, self.needs

    @property
    def has_groups(self) -> bool:
        return bool(self.needs and self.needs & Needs.GROUP)

    @property
    def is_limited(self) -> bool:
        return self.rules.limited or (self.rules.group_limits is not None and self.has_groups)

    @property
    def reads_limits(self) -> bool:
        """Whether its claim reads the task's limits. A claim reads them once, so it can take only
        one such lane of each task. Any lane with groups counts: an operator may have limited one.
        """
        return self.rules.limited or self.has_groups

    @property
    def starts_at_once(self) -> bool:
        """Whether its jobs are claimed only for a free slot, because a claim counts as a start."""
        is_separated = bool(self.needs and self.needs & Needs.SEPARATION)
        is_limited = self.rules.limited if self.is_pace_known else self.is_limited
        return is_limited or self.rules.policy.hold_on_crash or is_separated

    def as_parameter(self, number: int) -> dict[str, Any]:
        """As `_claim_jobs` takes it."""
        parameter = {
            "lane": number,
            "task": self.task,
            "queue": self.queue,
            "needs": self.needs,
            "rank": self.cursor[0],
            "job_id": self.cursor[1],
            "last_rank": self.last_rank,
            "quota": self.quota,
            "concurrency": self.rules.concurrency,
            "rate": self.rules.rate,
            "period": self.rules.period,
        }
        if self.set_aside:
            parameter["set_aside"] = self.set_aside
        if self.has_groups:
            parameter["call_size"] = self.call_size
            parameter["ungrouped_went_last"] = self.ungrouped_went_last
            if self.ungrouped:
                parameter["ungrouped_rank"], parameter["ungrouped_job"] = self.ungrouped.cursor
        return parameter


def join_ungrouped(lanes: list[Lane]) -> list[Lane]:
    """Attach each lane without groups to the lane with groups of the same task, queue and priority,
    through which it is then claimed. Returns the lanes that were not attached."""
    with_groups = [lane for lane in lanes if lane.has_groups]
    if not with_groups:
        return lanes
    by_name = {(lane.task, lane.queue, lane.needs, lane.cursor[0]): lane for lane in lanes}
    for lane in with_groups:
        needs = lane.needs - Needs.GROUP
        lane.ungrouped = by_name.pop((lane.task, lane.queue, needs, lane.cursor[0]), None)
    return list(by_name.values())


class Lanes:
    """The lanes that one relay claims from. `open` has those that may have jobs."""

    def __init__(self, tasks: Mapping[str, Rules], queues: Collection[str] | None) -> None:
        self._tasks, self._queues = tasks, queues
        self.open: dict[tuple[str, str, int], Lane] = {}
        self._emptied: dict[tuple[str, str, int], Lane] = {}
        self._paused: Collection[tuple[str, str]] = ()
        self._turns: defaultdict[str, int] = defaultdict(int)
        self._clock = count(1)
        # Each task and queue whose last claim was from a lane with no groups.
        self._ungrouped_last: set[tuple[str, str]] = set()

    def offer(self, heads: Iterable[LaneHead]) -> bool:
        """Open the lanes that have jobs. Returns whether all of them are served here."""
        served = True
        for task, queue, needs, rank, job_id in heads:
            name, rules = (task, queue, needs), self._tasks.get(task)
            if lane := self.open.get(name):
                lane.cursor = min(lane.cursor, (rank, job_id))
            elif rules and not needs & ~ALL_NEEDS and self._serves(queue):
                if (task, queue) not in self._paused:
                    self.open[name] = Lane(task, queue, needs, rules, (rank, job_id))
            else:
                served = False
        return served

    def _serves(self, queue: str) -> bool:
        return bool(queue) and (self._queues is None or queue in self._queues)

    def reset(self, survey: Survey) -> None:
        self._paused = survey.paused
        for lane in self._emptied.values():
            lane.gave_jobs = False
        self.open.clear()
        self.offer(survey.lanes)

    def reopen_recent(self) -> None:
        self.open = self._emptied | self.open

    def share(self, lanes: list[Lane], room: int, free_slots: int) -> list[Lane]:
        """Set quotas for the lanes of one pool: highest priority first, queues taking turns."""
        lanes = [
            lane
            for lane in lanes
            if not lane.needs_peek and (free_slots > 0 or not lane.starts_at_once)
        ]
        if not lanes or room <= 0:
            return []
        best, last_rank, *_ = [*sorted({lane.cursor[0] for lane in lanes}), MAX_COUNT]
        if last_rank < MAX_COUNT and any(lane.has_groups for lane in lanes):
            # Exclude the next priority: a job taken there would bypass its group's turn.
            last_rank -= 1
        lanes = join_ungrouped([lane for lane in lanes if lane.cursor[0] == best])
        if len(lanes) > 1:
            # Stay at this priority: a lane's lower jobs must not overtake another's higher ones.
            last_rank = best
        lanes.sort(key=lambda lane: (self._turns[lane.queue], lane.cursor))
        chosen: list[Lane] = []
        for index, lane in enumerate(lanes[:room]):
            lane.last_rank, lane.quota = last_rank, -(-room // (len(lanes) - index))
            # A task's limit is read once in a claim, so one of its lanes goes at a time.
            goes_alone = lane.starts_at_once or lane.has_groups
            if goes_alone and any(other.task == lane.task for other in chosen):
                continue
            if lane.starts_at_once:
                lane.quota = min(lane.quota, free_slots)
                if not lane.quota:
                    continue
                free_slots -= lane.quota
            lane.ungrouped_went_last = (lane.task, lane.queue) in self._ungrouped_last
            room -= lane.quota
            self._turns[lane.queue] = next(self._clock)
            chosen.append(lane)
        return chosen

    def peek_and_share(
        self, lanes: list[Lane], room: int, free_slots: int
    ) -> Operation[list[Lane]]:
        """As `share`, but it reads the next ranks first, so one claim can take many priorities."""
        depth = min(room + 1, 2 * room // len(lanes) + 2)
        asked = [lane.as_parameter(number) for number, lane in enumerate(lanes)]
        ahead: dict[Lane, list[int]] = {}
        for lane, (ranks, job_id) in zip(lanes, (yield from peek_lanes(asked, depth)), strict=True):
            lane.needs_peek, lane.was_peeked = False, True
            if not ranks:
                self._close(lane)
            elif free_slots > 0 or not lane.starts_at_once:
                lane.cursor, ahead[lane] = (ranks[0], job_id), ranks
        # Take whole priorities. Stop before the first that does not fit, that may have more jobs
        # than were read, or that has a job which needs a free slot or a group's turn.
        ends = sorted(rank for ranks in ahead.values() for rank in ranks)[room : room + 1]
        ends += [ranks[-1] for ranks in ahead.values() if len(ranks) == depth]
        ends += [
            ranks[0] for lane, ranks in ahead.items() if lane.starts_at_once or lane.has_groups
        ]
        end = min(ends, default=MAX_COUNT + 1)
        chosen = [lane for lane, ranks in ahead.items() if ranks[0] < end]
        if len(chosen) < 2:
            return self.share(list(ahead), room, free_slots)
        chosen.sort(key=lambda lane: self._turns[lane.queue])
        for lane in chosen:
            lane.last_rank, lane.quota = end - 1, bisect_left(ahead[lane], end)
            lane.needs_peek, self._turns[lane.queue] = True, next(self._clock)
        return chosen

    def advance(self, lanes: list[Lane], claims: list[Claim], cut_short: bool) -> None:
        """Move each cursor past what was claimed."""
        taken: list[list[Claim]] = [claims] if len(lanes) == 1 else [[] for _ in lanes]
        if len(lanes) > 1:
            for claim in claims:
                taken[claim.lane].append(claim)
        for lane, its_claims in zip(lanes, taken, strict=True):
            had_jobs, lane.gave_jobs = lane.gave_jobs, bool(its_claims)
            if its_claims:
                self._move_cursor(lane, its_claims)
            if len(its_claims) < lane.quota and not cut_short:
                # Peek only if the lane has run out. A limited or locked lane would come first
                # again, and starve the others.
                ran_out = (had_jobs or lane.gave_jobs) and not lane.rules.limited
                lane.needs_peek = ran_out and lane.last_rank < MAX_COUNT
                if lane.has_groups:
                    # A short claim does not mean that the lane is empty. Each group gives only its
                    # share, and the line's rank may be that of a job which has since gone.
                    may_have_lower = lane.last_rank < MAX_COUNT and not lane.was_peeked
                    lane.needs_peek = ran_out if its_claims else may_have_lower
                if not lane.needs_peek:
                    self._close(lane)
            lane.was_peeked, lane.ungrouped = False, None

    def _move_cursor(self, lane: Lane, claims: list[Claim]) -> None:
        lane.cursor = (claims[-1].rank, claims[-1].job_id + 1)
        if not lane.has_groups:
            self._ungrouped_last.add((lane.task, lane.queue))
            return
        self._ungrouped_last.discard((lane.task, lane.queue))
        if lane.ungrouped and (own := [claim for claim in claims if claim.group is None]):
            lane.ungrouped.cursor = (own[-1].rank, own[-1].job_id + 1)

    def _close(self, lane: Lane) -> None:
        name = lane.name
        self.open.pop(name, None)
        self._emptied.pop(name, None)
        self._emptied[name] = lane
        if len(self._emptied) > _RECENT:
            del self._emptied[next(iter(self._emptied))]
