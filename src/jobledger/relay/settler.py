"""Writes the ends of runs, with one statement for each kind of end."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeAlias

from jobledger.clock import monotonic
from jobledger.core.decisions import Command, Ended
from jobledger.core.outcomes import Outcome
from jobledger.engine.claim.claims import Claim, any_group_limited
from jobledger.engine.settle.writing import Change, LaneHead, change_runs, write_changes
from jobledger.errors import LedgerError
from jobledger.plurals import count_of
from jobledger.relay.connections import RelayConnections
from jobledger.relay.dispatcher import Dispatcher
from jobledger.relay.error_text import printable
from jobledger.relay.execution import Execution
from jobledger.relay.refusals import raise_if_general, took_too_long
from jobledger.service import Service, Stalled

log = logging.getLogger("jobledger.relay")

MAX_RUNS, MAX_CHARACTERS = 2000, 8 * 1024 * 1024
# The time between tries for runs whose rows someone has locked.
RETRY_AFTER = 0.02
# In a backlog, ends that nothing waits for are gathered for this long, or up to this many.
LINGER, WORTH_A_WRITE = 0.01, 250

TIME_OUT = Change(Command.TIME_OUT)

# A change to one run.
Item: TypeAlias = tuple[Execution, Claim, Change]


class Settler:
    """The relay forgets a run only once its end is written, or its job is seen to have moved on."""

    def __init__(
        self,
        connections: RelayConnections,
        dispatcher: Dispatcher,
        on_written: Callable[[Iterable[LaneHead], bool], None],
    ) -> None:
        self.service, self.refusals = Service("settler"), Service("settling of refused runs")
        self._connections, self._dispatcher, self._on_written = connections, dispatcher, on_written
        self._finished: list[Execution] = []
        # Changes that need the job's present state to be read first, by sequence: the job had
        # changed, the write got no reply, or the run is still going.
        self._to_reload: dict[int, Item] = {}
        self._reload_at = self._write_at = 0.0
        # Changes that the database refuses, each with its error. Each is tried alone.
        self._refused: dict[int, tuple[Item, LedgerError]] = {}
        # Halves of groups that timed out. `refusals` writes them, so that other ends need not wait.
        self._slow: deque[tuple[list[Item], LedgerError]] = deque()

    def add(self, executions: list[Execution]) -> None:
        is_lingering = bool(self._finished)
        self._finished += executions
        if len(self._finished) >= WORTH_A_WRITE or not self._may_linger(executions):
            self._write_at = 0.0
        elif is_lingering:
            return
        self.service.trigger()

    def _may_linger(self, executions: list[Execution]) -> bool:
        return self._dispatcher.has_waiting and not any(each.is_exclusive for each in executions)

    def change_running(self, execution: Execution, change: Change) -> None:
        """Write this change for an execution whose handler is still going."""
        for claim in execution.claims:
            if change is not TIME_OUT or claim.sequence not in self._to_reload:
                self._to_reload[claim.sequence] = execution, claim, change
        self.service.trigger()

    def oldest_items(self) -> dict[str, str]:
        """The first of the runs whose end could not be written at once."""
        waiting = self._to_reload
        return {"settling": f"job {waiting[min(waiting)][1].job_id}"} if waiting else {}

    async def turn(self) -> float | None:
        if self._finished and not self._to_reload and (wait := self._write_at - monotonic()) > 0:
            return wait
        self._write_at = monotonic() + LINGER
        parts = [part for group in self._take_groups() for part in _split(group)]
        try:
            while parts:
                await self._write(parts[-1])
                parts.pop()
        finally:
            self._to_reload |= {item[1].sequence: item for part in parts for item in part}
        if self._to_reload and monotonic() >= self._reload_at:
            await self._reload_and_write(next(_split(list(self._to_reload.values()))))
            self._reload_at = monotonic() + RETRY_AFTER if self._to_reload else 0.0
        return 0 if self._finished else RETRY_AFTER if self._to_reload else None

    def _take_groups(self) -> Iterable[list[Item]]:
        """The finished runs, by situation and outcome."""
        finished, self._finished = self._finished, []
        groups: defaultdict[Any, list[Item]] = defaultdict(list)
        for execution in finished:
            if execution.committed:
                self._dispatcher.forget(execution.claims)
                self._on_written(execution.lanes, execution.is_limited)
                continue
            for number, claim in enumerate(execution.claims):
                change, counts = execution.ends[number], claim.counts and tuple(claim.counts)
                groups[
                    change.given,
                    execution.spec,
                    execution.context,
                    claim.generation,
                    claim.revision,
                    counts,
                ].append((execution, claim, change))
        return groups.values()

    async def _write(self, items: list[Item]) -> None:
        executions, claims, changes = zip(*items, strict=True)
        rules, incarnation = executions[0].spec.rules, executions[0].context.incarnation
        job_ids, sequences = (
            [claim.job_id for claim in claims],
            [claim.sequence for claim in claims],
        )
        before = claims[0].situation(rules.policy, incarnation)
        try:
            written = await self._connections.run(
                write_changes(before, job_ids, sequences, changes, by_run=True)
            )
        except LedgerError as error:
            raise_if_general(error)
            await self._write_apart(items, error)
            if not self._refused and not took_too_long(error):
                log.warning(
                    "%d runs could be settled only in smaller groups: %s", len(items), error
                )
            return
        if missed := set(written.missed):
            self._to_reload |= {
                item[1].sequence: item for item in items if item[1].job_id in missed
            }
            claims = tuple(claim for claim in claims if claim.job_id not in missed)
        self._dispatcher.forget(claims)
        self._on_written(written.lanes, rules.limited or any_group_limited(claims))

    async def _reload_and_write(self, items: list[Item]) -> None:
        changes = {execution.run_ref(claim): change for execution, claim, change in items}
        try:
            written = await self._connections.run(change_runs(changes))
        except LedgerError as error:
            raise_if_general(error)
            return await self._write_apart(items, error)
        missed = set(written.missed)
        for item in items:
            _, claim, change = item
            # To the back, so that locked rows hide no others.
            latest = self._to_reload.pop(claim.sequence, item)
            if claim.job_id in missed or latest[2] is not change:
                self._to_reload[claim.sequence] = latest
            elif change is not TIME_OUT:
                self._dispatcher.forget([claim])
        self._on_written(written.lanes, True)

    async def _write_apart(self, items: list[Item], error: LedgerError) -> None:
        """Halve a group that the database refused, until the item that it refuses is alone."""
        if is_slow := took_too_long(error):
            log.warning("settling %s took too long: %s", count_of(len(items), "run"), error)
        if len(items) > 1 and is_slow:
            items = [self._to_reload.pop(item[1].sequence, item) for item in items]
            self._slow += (items[: len(items) // 2], error), (items[len(items) // 2 :], error)
            self.refusals.trigger()
        elif len(items) > 1:
            await self._reload_and_write(items[: len(items) // 2])
            await self._reload_and_write(items[len(items) // 2 :])
        elif items[0][2].follow_ups and not is_slow:
            # Its follow-ups cannot be stored, so treat the run as if its transaction had been lost.
            execution, claim, _ = items[0]
            log.warning("%s: the jobs that it submitted were refused: %s", execution, error)
            lost = Change(Ended(Outcome.INTERRUPTED), error=printable(str(error)))
            self._to_reload[claim.sequence] = execution, claim, lost
        else:
            sequence = items[0][1].sequence
            self._refused[sequence] = self._to_reload.pop(sequence, items[0]), error
            self.refusals.trigger()

    async def retry_refused(self) -> float | None:
        """The turn of `refusals`, which fails for as long as there are any."""
        for _ in range(len(self._slow)):
            await self._reload_and_write(self._slow[0][0])
            self._slow.popleft()
        for sequence in list(islice(self._refused, 100)):
            item, _ = waiting = self._refused.pop(sequence)
            try:
                await self._reload_and_write([item])
            except BaseException:
                self._refused[sequence] = waiting
                raise
        if self._to_reload:
            self.service.trigger()
        if self._refused:
            (_, claim, _), error = self._refused[min(self._refused)]
            runs = count_of(len(self._refused), "run")
            raise Stalled(f"{runs} cannot be settled, such as that of job {claim.job_id}: {error}")
        if self._slow:
            raise Stalled(f"it is settling runs in smaller groups: {self._slow[0][1]}")
        return None


def _split(items: list[Item]) -> Iterator[list[Item]]:
    """Into parts that fit one statement."""
    for start in range(0, len(items), MAX_RUNS):
        part = items[start : start + MAX_RUNS]
        if (
            len(part) > 1
            and sum([len(c.result or c.error) + len(c.follow_ups) for _, _, c in part])
            > MAX_CHARACTERS
        ):
            yield from _split(part[: len(part) // 2])
            yield from _split(part[len(part) // 2 :])
        else:
            yield part
