"""One life of a relay on one event loop: it starts the services, joins them up, and stops them."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from jobledger.db.operation import Operation, call, run_call
from jobledger.engine.leases.incarnations import Description
from jobledger.engine.leases.recovery import recover_orphans
from jobledger.engine.settle.writing import WriteResult
from jobledger.engine.store import BackgroundWork, ItemWork, Store
from jobledger.errors import DatabaseUnavailable, LedgerError
from jobledger.relay.blocked_workers import BlockedWorkers
from jobledger.relay.claimer import Claimer
from jobledger.relay.connections import RelayConnections
from jobledger.relay.dispatcher import Dispatcher
from jobledger.relay.execution import Execution
from jobledger.relay.failures import report_lost
from jobledger.relay.group_commit import GroupCommit
from jobledger.relay.late_declarations import LateDeclarations
from jobledger.relay.lease import Lease
from jobledger.relay.lifespans import Lifespans, lifespans_of
from jobledger.relay.maintenance import Maintenance
from jobledger.relay.monitor import Monitor
from jobledger.relay.run_context import check_run_db
from jobledger.relay.settler import Settler
from jobledger.relay.shutdown import STOP_WAIT, finish_runs, until
from jobledger.relay.stalls import StallDetector
from jobledger.relay.startup import wait_out_locks
from jobledger.relay.workers.child_limits import ChildLimits
from jobledger.relay.workers.handler_loop import HandlerLoop
from jobledger.service import Service
from jobledger.tuning import tuning

log = logging.getLogger("jobledger.relay")

# `until_idle` looks this often, and waits for retries that are due within the horizon.
IDLE_POLL, RETRY_HORIZON = 0.025, "10 s"
RECONCILE_AGAIN_AFTER = 0.25


class Settings(NamedTuple):
    queues: list[str] | None = None
    concurrency: int | None = None
    lease: float = 15.0
    grace: float = 20.0
    db_connections: int = 10
    child_limits: ChildLimits = ChildLimits()
    # A "server" runs no handlers.
    kind: str = "relay"


class Supervisor:
    def __init__(self, store: Store, settings: Settings, handler_loop: HandlerLoop) -> None:
        self._store, self._settings, self._handler_loop = store, settings, handler_loop
        self._tasks = dict(store.registry.tasks) if settings.kind == "relay" else {}
        self._work = store.background_work(is_relay=settings.kind == "relay")
        self.lifespans = Lifespans(
            lifespans_of(store.registry) if settings.kind == "relay" else (),
            lambda: handler_loop.loop,
        )
        self.services: dict[Service, asyncio.Task[None]] = {}
        self._recovery: list[Maintenance] = []
        self._loop = asyncio.get_running_loop()
        # For blocking calls. The loop's own executor may be filled by handlers.
        self._thread = ThreadPoolExecutor(1, "jobledger-supervisor")

    async def start(self, stopping: asyncio.Event, hurry: asyncio.Event) -> None:
        settings, tasks = self._settings, self._tasks.values()
        for spec in tasks:
            # An annotation that cannot be stored should fail now, not on the first job.
            _ = spec.signature.arguments, spec.signature.result
        in_thread = partial(self._loop.run_in_executor, self._thread)
        check = partial(self._store.database.check, tuning.lock_timeout)
        await wait_out_locks(lambda: in_thread(check), stopping)
        await check_run_db(self._store, {spec.is_async for spec in tasks})
        me = Description(
            settings.kind, socket.gethostname(), os.getpid(), settings.lease, tasks, settings.queues
        )
        on_dead = partial(self._loop.call_soon_threadsafe, self._on_dead)
        self.lease = Lease(self._store, me, settings.db_connections, on_dead)
        served = self._tasks if settings.kind == "relay" else None
        self._late = LateDeclarations(self.lease, served, self._work)
        self._monitoring = Service("monitor")
        self._dispatcher = Dispatcher(
            self.lease,
            self._handler_loop,
            settings.concurrency,
            settings.child_limits,
            self._on_finished,
            self._monitoring.trigger,
        )
        self._connections = RelayConnections(self.lease, lambda: bool(self._dispatcher.executions))
        self.lease.recorder = self._group_commit = GroupCommit(self._connections)
        try:
            # Fork now, before handlers take locks or lifespans open resources that a fork would
            # copy. Even a task that is not isolated may later run in a child, as a suspect.
            forked = filter(self._store.registry.needs_fork, tasks)
            if any(spec.rules.isolated or self.lifespans.declared for spec in forked):
                await self._loop.run_in_executor(self._thread, self._dispatcher.fork_server.open)
            await self._enter_lifespans(stopping, hurry)
            declare = partial(self._store.declare, tasks, self._work)
            await wait_out_locks(lambda: self._connections.run(declare()), stopping)
            await wait_out_locks(lambda: in_thread(self.lease.begin), stopping)
        except BaseException:
            self._release()
            await self.lifespans.leave()
            self._handler_loop.stop()
            raise
        self._start_services()
        log.info(
            "%s %s serves %d task%s in %s",
            *(settings.kind, self.lease.context.incarnation, len(tasks), "s" * (len(tasks) != 1)),
            "queues " + ", ".join(settings.queues) if settings.queues else "every queue",
        )

    async def _enter_lifespans(self, stopping: asyncio.Event, hurry: asyncio.Event) -> None:
        """Once the relay is asked to stop, they have the grace to get to their `yield`."""
        if not self.lifespans.declared:
            return
        entering = asyncio.create_task(self.lifespans.enter())
        await until(lambda: entering.done() or stopping.is_set())
        await until(lambda: entering.done() or hurry.is_set(), self._settings.grace)
        if entering.cancel():
            await asyncio.wait([entering])
            raise LedgerError("the relay was stopped before its lifespans had started")
        entering.result()

    def _start_services(self) -> None:
        lease, dispatcher, connections = self.lease, self._dispatcher, self._connections
        queues = self._settings.queues
        self._claimer = claimer = Claimer(
            lease, connections, dispatcher, self._tasks, queues, self._on_due_work
        )
        self._settler = settler = Settler(connections, dispatcher, claimer.offer)
        self._monitor = monitor = Monitor(lease, dispatcher, claimer, settler)
        self._start(claimer.service, claimer.turn)
        self._start(claimer.refused.service, claimer.refused.report)
        self._start(settler.service, settler.turn)
        self._start(settler.refusals, settler.retry_refused)
        for writer in self._group_commit.writers:
            self._start(writer, self._group_commit.turn)
        self._start(self._monitoring, monitor.check_runs)
        self._start(Service("handler loop"), self._handler_loop.check)
        blocked = BlockedWorkers(dispatcher, claimer)
        stalls = StallDetector([each.oldest_items for each in (claimer, settler, blocked)])
        self._start(Service("stall detector"), stalls.check)
        every = tuning.stalled_after / 5
        self._maintain(BackgroundWork("blocked runs", blocked.find_obstacles, every=every))
        listening = lease.database.async_connection(timeout=tuning.statement_timeout)
        self._start(listener := Service("listener"), partial(listening.listen, claimer.look_now))
        self._listener = self.services[listener]
        self._listener.add_done_callback(lambda _: listening.close())

        self._when_due = [self._maintain(work) for work in self._work if work.when_due]
        for work in self._work:
            if work.every is not None:
                self._maintain(work)
        self._take_up_late = partial(self._late.take_up, claimer.serve)
        self._maintain(BackgroundWork("late declarations", self._take_up_late, every=0.25))
        # Recover in two halves at once: one connection would be slower than the workers.
        for half in (0, 1):
            recover = partial(self._recover, half)
            by_item = ItemWork(partial(call, "_list_orphans", half), recover)
            work = BackgroundWork(f"recovery {half + 1}", recover, by_item=[by_item])
            self._recovery.append(self._maintain(work))
        self._maintain(BackgroundWork("connection check", monitor.check_connections, every=1))
        self._reconciler = self._maintain(
            BackgroundWork("reconciler", self._reconcile, every=tuning.reconcile_every)
        )
        connections.on_reconnect = self._reconciler.run_soon
        lease.services = list(self.services)

    def _reconcile(self) -> Operation[WriteResult]:
        written = yield from self._monitor.reconcile_runs()
        if written.count:
            # The core ends a run only after several mismatches.
            self._loop.call_later(RECONCILE_AGAIN_AFTER, self._reconciler.run_soon)
        return written

    def _start(self, service: Service, turn: Callable[[], Awaitable[float | None]]) -> None:
        self.services[service] = asyncio.create_task(service.run(turn))

    def _maintain(self, work: BackgroundWork) -> Maintenance:
        maintenance = Maintenance(work, self._connections, self._on_progress)
        self._start(maintenance.service, maintenance.turn)
        if work.by_item:
            self._start(maintenance.refusals, maintenance.retry_refused)
        return maintenance

    def _recover(self, half: int, chosen: list[int] | None = None) -> Operation[WriteResult]:
        written = yield from recover_orphans(self.lease.dead, half, report_lost, chosen)
        if written.count:
            log.warning("recovered %d runs of dead incarnations", written.count)
        return written

    def _on_dead(self) -> None:
        for recovery in self._recovery:
            recovery.run_soon()

    def _on_due_work(self, due: Mapping[str, str]) -> dict[str, str]:
        ours = {}
        for maintenance in self._when_due:
            for kind in due.keys() & maintenance.work.when_due:
                ours[f"{maintenance.work.name} ({kind})"] = due[kind]
                maintenance.run_soon()
        return ours

    def _on_finished(self, executions: list[Execution]) -> None:
        self._settler.add(executions)
        self._claimer.service.trigger()

    def _on_progress(self, written: WriteResult) -> None:
        # Jobs that this has made ready are claimed before the next survey.
        self._claimer.look_now(try_recent=bool(written.lanes))
        self._claimer.offer(written.lanes)

    async def wait_until_idle(self) -> None:
        """Until no job for this relay is ready, running here, orphaned or about to retry."""
        executions = self._dispatcher.executions
        while True:
            await until(lambda: not executions and not any(each.is_busy for each in self._when_due))
            with suppress(DatabaseUnavailable):  # The services log it.
                await self._connections.run(self._take_up_late())
                is_coming = run_call(
                    "_is_work_coming", self.lease.context.incarnation, RETRY_HORIZON
                )
                if (
                    not await self._connections.run(is_coming)
                    and await self._claimer.finds_nothing()
                    and not executions
                ):
                    return
            await asyncio.sleep(IDLE_POLL)

    async def stop(self, hurry: asyncio.Event, exiting: bool) -> None:
        """Finish what can be within the grace, and hand back the rest."""
        tasks, dispatcher = self.services.values(), self._dispatcher
        try:
            grace = self._settings.grace
            await finish_runs(
                self._claimer, dispatcher, self._settler, self.lifespans, grace, hurry, exiting
            )
            for service in self.services:
                service.stop()
            self._listener.cancel()
            await asyncio.wait(tasks, timeout=STOP_WAIT)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=STOP_WAIT)
            await self._loop.run_in_executor(
                self._thread, self.lease.end, bool(dispatcher.executions)
            )
        finally:
            # Even if this is cancelled: a lease that went on would keep its runs for ever.
            for task in tasks:
                task.cancel()
            self._release()
            await self.lifespans.leave()
        closes = [context.close for context in self._monitor.contexts]
        await self._handler_loop.close(
            closes + [spec.close for spec in self._tasks.values() if spec.close]
        )
        self._store.database.notifier.notify()
        log.info("%s %s has stopped", self._settings.kind, self.lease.context.incarnation)

    def _release(self) -> None:
        self.lease.stop_renewing()
        self._group_commit.close()
        self._connections.close()
        self._dispatcher.stop_all()
        self._dispatcher.close()
        self._thread.submit(self._dispatcher.fork_server.close)
        self._thread.shutdown(wait=False)
