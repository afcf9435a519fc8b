"""Agents' claims, which may wait for a job. One survey of the outbox serves all that wait."""

import asyncio
import json
import uuid
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice

from jobledger.db.operation import Operation
from jobledger.engine.claim.claims import (
    MAX_CLAIM_BYTES,
    Claim,
    Survey,
    assign_queues,
    survey_outbox,
)
from jobledger.engine.claim.lanes import Lanes
from jobledger.engine.groups.lines import admit_groups
from jobledger.engine.settle.writing import RunRef, change_runs
from jobledger.engine.store import Store
from jobledger.errors import DatabaseUnavailable, InvalidRequest, LedgerError
from jobledger.features.agents.leases import Leases
from jobledger.features.agents.operations import Claimant, claim_for_agent, read_claimed_runs
from jobledger.registry import ExternalSpec
from jobledger.relay.handler import RELEASED
from jobledger.tuning import tuning

# Each claim with the name of its task.
Taken = list[tuple[str, Claim]]


class Poll:
    """One claim request."""

    def __init__(
        self,
        incarnation: str,
        specs: list[ExternalSpec],
        limit: int,
        queues: list[str] | None,
        claim_id: str | None,
    ) -> None:
        self.incarnation, self.specs, self.limit = incarnation, specs, limit
        self.claimant = Claimant(incarnation, queues, claim_id, str(uuid.uuid4()))
        # An earlier request under its `claim_id` has taken the runs.
        self.is_repeat = False
        self.resumed = asyncio.Event()
        self.abandoned = False
        self.lease = 0.0

    def serves(self, queue: str) -> bool:
        return self.claimant.queues is None or queue in self.claimant.queues

    def abandon(self) -> None:
        """Call this when the client has disconnected."""
        self.abandoned = True
        self.resumed.set()


class Claims:
    def __init__(self, store: Store, leases: Leases) -> None:
        self._store, self._database, self._leases = store, store.database, leases
        self._surveying = self._database.async_connection(timeout=tuning.statement_timeout)
        self._listening = self._database.async_connection(timeout=tuning.statement_timeout)
        self.listen = partial(self._listening.listen, self.look_now)
        # By task, the longest waiting first.
        self._waiting: defaultdict[str, OrderedDict[Poll, None]] = defaultdict(OrderedDict)
        self._survey_wanted, self._surveyed = asyncio.Event(), asyncio.Event()
        self._survey: Survey | None = None
        self._closing = False

    def close(self) -> None:
        self._surveying.close()
        self._listening.close()

    def end_polls(self) -> None:
        """End every long-poll."""
        self._closing = True
        for polls in self._waiting.values():
            for poll in polls:
                poll.resumed.set()

    def look_now(self) -> None:
        """Ask for a survey, because a job may have become ready."""
        if any(self._waiting.values()):
            self._survey_wanted.set()

    def specs(self, tasks: Iterable[str]) -> list[ExternalSpec]:
        try:
            return [self._store.registry.external[task] for task in dict.fromkeys(tasks)]
        except KeyError as error:
            raise InvalidRequest(
                f"there is no external task {error}; declare it with ledger.external_task()"
            ) from None

    async def claim(self, poll: Poll, wait: float) -> Taken:
        clock = asyncio.get_running_loop().time
        deadline, surveyed = clock() + wait, self._surveyed
        self._survey_wanted.set()
        await surveyed.wait()
        taken = await self._take(poll, is_first=True)
        if poll.is_repeat:
            return await self._database.arun(read_claimed_runs(poll.claimant))
        keep_at = clock() + poll.lease / 3
        while not (taken or poll.abandoned or self._closing) and clock() < deadline:
            if await self._wait(poll, min(deadline, keep_at)):
                taken = await self._take(poll, is_first=False)
            if not taken and clock() >= keep_at:
                await self._leases.keep_if_idle(poll.incarnation)
                keep_at = clock() + poll.lease / 3
        # Hand back the runs of a client that has gone. But with a `claim_id`, a repeat of the claim
        # may have been given them already.
        if taken and poll.abandoned and poll.claimant.claim_id is None:
            unseen = [RunRef(run.job_id, poll.incarnation, run.sequence) for _, run in taken]
            await self._database.arun(change_runs(dict.fromkeys(unseen, RELEASED)))
            return []
        # Each success resumes two more, so a burst of jobs reaches many agents in a few rounds.
        for task, queue in {(task, run.queue) for task, run in taken}:
            self._resume_polls(task, queue, 2)
        return taken

    async def _wait(self, poll: Poll, until: float) -> bool:
        """Wait until the poll is resumed, or until this time. Returns whether to try the claim
        again."""
        poll.resumed.clear()
        for spec in poll.specs:
            self._waiting[spec.name][poll] = None
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    await poll.resumed.wait()
        finally:
            for spec in poll.specs:
                self._waiting[spec.name].pop(poll, None)
        return poll.resumed.is_set() and not (poll.abandoned or self._closing)

    def _resume_polls(self, task: str, queue: str, count: int) -> None:
        polls = self._waiting.get(task) or OrderedDict()
        for poll in list(islice((each for each in polls if each.serves(queue)), count)):
            del polls[poll]
            poll.resumed.set()

    async def _take(self, poll: Poll, is_first: bool) -> Taken:
        if self._survey is None:
            raise DatabaseUnavailable("the outbox could not be read; try again")
        lanes = Lanes({spec.name: spec.rules for spec in poll.specs}, poll.claimant.queues)
        lanes.reset(self._survey)
        stored = json.dumps({spec.name: spec.stored for spec in poll.specs})
        taken: Taken = []
        byte_room = MAX_CLAIM_BYTES
        while byte_room > 0:
            room = 0 if poll.abandoned else poll.limit - len(taken)
            open_lanes = list(lanes.open.values())
            try:
                if room and any(lane.needs_peek and lane.has_groups for lane in open_lanes):
                    chosen = await self._database.arun(lanes.peek_and_share(open_lanes, room, room))
                else:
                    chosen = lanes.share(open_lanes, room, room)
                if not chosen and not is_first:
                    break
                asked = [lane.as_parameter(number) for number, lane in enumerate(chosen)]
                poll.lease, runs = await self._database.arun(
                    claim_for_agent(poll.claimant, stored, asked, byte_room, is_first)
                )
            except DatabaseUnavailable:
                # The failed statement may have claimed runs. With a `claim_id`, fail, so that the
                # agent repeats the claim and gets all of them.
                if not taken or poll.claimant.claim_id is not None:
                    raise
                break
            if runs is None:
                poll.is_repeat = True
                break
            is_first = False
            taken += [(chosen[run.lane].task, run) for run in runs]
            byte_room -= runs[-1].bytes_so_far if runs else 0
            lanes.advance(chosen, runs, byte_room <= 0)
        return taken

    async def survey(self) -> float:
        """Read the outbox if any claim needs that, and resume one waiting poll for each lane."""
        with suppress(TimeoutError):
            async with asyncio.timeout(tuning.idle_poll):
                await self._survey_wanted.wait()
        if not self._survey_wanted.is_set() and not any(self._waiting.values()):
            return 0
        self._survey_wanted.clear()
        surveyed, self._surveyed = self._surveyed, asyncio.Event()
        try:
            self._survey = survey = await self._surveying.run(self._read_outbox())
        except LedgerError:
            self._survey = None
            raise
        finally:
            surveyed.set()
        for lane in survey.lanes:
            if (lane.task, lane.queue) not in survey.paused:
                self._resume_polls(lane.task, lane.queue, 1)
        return 0

    def _read_outbox(self) -> Operation[Survey]:
        survey = yield from survey_outbox(None)
        unassigned = yield from assign_queues(survey, self._store.registry.external)
        has_news = unassigned or "group" in survey.due_work
        if has_news:
            yield from admit_groups()
        return (yield from survey_outbox(None)) if has_news else survey
