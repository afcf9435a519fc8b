"""One life of a relay on one event loop: its parts, wired together, and their orderly end."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from jobledger.core.retry import Outcome
from jobledger.core.step import Ended
from jobledger.errors import LedgerError
from jobledger.relay import rota
from jobledger.relay.catalog import Catalog
from jobledger.relay.chores import Chores
from jobledger.relay.claimer import Claimer
from jobledger.relay.crew import Crew
from jobledger.relay.duty import STATEMENT_TIMEOUT, Duty
from jobledger.relay.lease import Lease
from jobledger.relay.run import Run, Stop
from jobledger.relay.settler import Settler
from jobledger.store.deciding import Opened, Written
from jobledger.store.query import Operation, call, value_of
from jobledger.store.recovering import recover_orphans

log = logging.getLogger("jobledger.relay")

TICK = 0.05
# `until_idle` waits for retries that are due within this many seconds.
RETRY_HORIZON = 10
# After the grace: how long runs get to stop, and how long their ends get to be written.
STOP_WAIT, WRITE_WAIT = 1.0, 5.0


class Settings(NamedTuple):
    queues: list[str] | None = None
    concurrency: int | None = None
    lease: float = 15.0
    grace: float = 20.0
    db_connections: int = 10
    # A "server" runs no handlers, and judges the leases of outside agents.
    kind: str = "relay"


class Shift:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog, self._settings = catalog, settings
        self._tasks = dict(catalog.tasks) if settings.kind == "relay" else {}

    async def begin(self) -> None:
        settings, database = self._settings, self._catalog.database
        for spec in self._tasks.values():
            # An annotation that cannot be stored should fail now, not on the first job.
            _ = spec.signature.arguments, spec.signature.result
        await database.arun(rota.declare(self._catalog, settings.kind))
        self.lease = lease = Lease(
            self._catalog,
            settings.kind,
            {name: spec.stored for name, spec in self._tasks.items()},
            settings.queues,
            settings.lease,
            settings.db_connections,
        )
        self._settler = Settler(lease, self._on_written)
        self.crew = self._settler.crew = Crew(lease, settings.concurrency, self._on_finished)
        self._outbox = Chores(lease, rota.outbox_chores(), {}, self._on_progress)
        self._recovery = Chores(
            lease,
            {"recover": self._recover, "connections": self._cut_half_open},
            {"connections": 1},
            self._on_progress,
        )
        upkeep = Chores(lease, *rota.upkeep_chores(self._catalog, settings.kind), self._on_progress)
        self._claimer = Claimer(lease, self.crew, self._tasks, settings.queues, self._on_chores)
        loop = asyncio.get_running_loop()
        await asyncio.to_thread(
            lease.begin, lambda: loop.call_soon_threadsafe(self._recovery.ask, ["recover"])
        )
        self._stations = [lease.station]
        self._duties: list[Duty] = [
            self._claimer,
            self._settler,
            self._outbox,
            self._recovery,
            upkeep,
        ]
        self._serving = [asyncio.create_task(duty.serve()) for duty in self._duties]
        self._watching = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch())]
        log.info(
            "%s %s serves %d tasks in %s",
            *(settings.kind, lease.station.incarnation, len(self._tasks)),
            "queues " + ", ".join(settings.queues) if settings.queues else "every queue",
        )

    def _recover(self) -> Operation[Written]:
        written = yield from recover_orphans(self.lease.dead)
        if written.count:
            log.warning("recovered %d runs of dead incarnations", written.count)
        return written

    def _cut_half_open(self) -> Operation[None]:
        for station in self._stations:
            if station.made_engines:
                yield from station.engines.cut_half_open()

    def _on_chores(self, kinds: Iterable[str]) -> None:
        self._outbox.ask(kinds)

    def _on_finished(self, runs: list[Run]) -> None:
        self._settler.add(runs)
        self._claimer.wake()

    def _on_written(self, lanes: Iterable[Opened], limit_lifted: bool) -> None:
        self._claimer.offer(lanes, limit_lifted)

    def _on_progress(self, written: Written) -> None:
        self._claimer.offer(written.lanes)
        self._claimer.prompt(guess=False)

    async def _listen(self) -> None:
        line = self._catalog.database.async_line(timeout=STATEMENT_TIMEOUT)
        try:
            while not line.pooled:
                try:
                    await line.listen(self._claimer.prompt)
                except LedgerError:
                    await asyncio.sleep(0.25)
        finally:
            line.close()

    async def _watch(self) -> None:
        """Enforce timeouts, and stop what this relay has no right to go on with."""
        while True:
            await asyncio.sleep(TICK)
            for run in self.crew.take_overdue():
                if run.stop is None and not run.closed:
                    run.ask_to_stop(Stop.TIMEOUT)
                    self._settler.time_out(run)
            station = self.lease.station
            if station is not self._stations[-1]:
                self._stations.append(station)
                self.crew.stop_all(lambda run: run.station is not self.lease.station)
            elif not self.lease.is_sound:
                # Their successors would overlap them. A task that holds gets no successor.
                self.crew.stop_all(
                    lambda run: run.key is not None and not run.spec.rules.policy.hold_on_crash
                )
            self.crew.hand_back(only_if_stuck=True)
            old = self._stations[0]
            if old is not station and all(
                run.station is not old for run in self.crew.runs.values()
            ):
                await self._stations.pop(0).close()

    async def wait_until_idle(self) -> None:
        """Until no job for this relay is ready, running here, orphaned or about to retry."""
        coming = f"{RETRY_HORIZON} s"
        while True:
            await self._until(lambda: not self.crew.runs and not self._outbox.busy)
            with suppress(LedgerError):
                query = call("work_is_coming", self.lease.station.incarnation, coming)
                is_coming = await self._catalog.database.arun(value_of(query))
                if not is_coming and await self._claimer.finds_nothing() and not self.crew.runs:
                    return
            await asyncio.sleep(TICK / 2)

    async def end(self, hurry: asyncio.Event, exiting: bool) -> None:
        """Finish what can be within the grace, and hand back the rest. `exiting` promises that the
        process ends next, and any thread that will not stop with it."""
        crew = self.crew
        self._claimer.claiming = False
        crew.hand_back()
        if crew.working:
            log.info("finishing %d runs, for up to %g s", crew.working, self._settings.grace)
        await self._until(lambda: not crew.working or hurry.is_set(), self._settings.grace)
        crew.stop_all()
        await self._until(lambda: not crew.working, STOP_WAIT)
        crew.close()
        await self._until(lambda: not crew.working, STOP_WAIT / 4)
        overlapping = self._abandon_stuck(exiting)
        await self._until(
            lambda: len(crew.runs) <= overlapping and not self._claimer.has_lost_claim, WRITE_WAIT
        )
        for duty in self._duties:
            duty.finish()
        await asyncio.wait(self._serving, timeout=STOP_WAIT)
        for task in (*self._serving, *self._watching):
            task.cancel()
        await asyncio.wait([*self._serving, *self._watching], timeout=STOP_WAIT)
        await asyncio.to_thread(self.lease.end, bool(crew.runs))
        for station in self._stations:
            await station.close()
        for spec in self._tasks.values():
            if spec.close:
                await spec.close()
        self._catalog.database.waker.wake()
        log.info("%s %s has stopped", self._settings.kind, self.lease.station.incarnation)

    def _abandon_stuck(self, exiting: bool) -> int:
        """Hand back the runs that ignore their stop. Returns how many must wait for the lease."""
        stuck = [run for run in self.crew.runs.values() if not run.closed and run.ended is None]
        kept = 0
        for run in stuck:
            log.warning("job %d (%s) did not stop", run.job_id, run.spec.name)
            exclusive = run.key is not None or run.spec.rules.limited
            if exclusive and not exiting:
                kept += 1
            else:
                self._settler.abandon(run, Ended(Outcome.STOPPED, STOP_WAIT * 2 * exclusive))
        return kept

    @staticmethod
    async def _until(condition: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = monotonic() + seconds
        while not condition() and monotonic() < deadline:
            await asyncio.sleep(0.01)
