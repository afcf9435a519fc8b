"""Takes up what the application declares while its relay runs, as when it imports a module late."""

import logging
from collections.abc import Callable, Iterable

from jobledger.db.operation import Operation
from jobledger.engine.leases.incarnations import add_tasks
from jobledger.engine.store import BackgroundWork
from jobledger.registry import TaskSpec
from jobledger.relay.lease import Lease

log = logging.getLogger("jobledger.relay")


class LateDeclarations:
    """`tasks` is the relay's own mapping, which this extends. It is None for a server."""

    def __init__(
        self, lease: Lease, tasks: dict[str, TaskSpec] | None, work: Iterable[BackgroundWork]
    ) -> None:
        self._lease, self._store, self._tasks = lease, lease.store, tasks
        # Periodic work sees new declarations by itself.
        self._work = [each for each in work if each.every is None]
        self._served, self._external = set(tasks or ()), len(self._store.registry.external)

    def take_up(self, serve: Callable[[list[TaskSpec]], None]) -> Operation[None]:
        """`serve` gets new tasks once the database knows of them."""
        registry, tasks = self._store.registry, self._tasks
        yield from self._store.declare_bounds()
        new, external = [], len(registry.external)
        if tasks is not None and len(registry.tasks) > len(self._served):
            tasks |= registry.tasks
            new = [spec for name, spec in tasks.items() if name not in self._served]
        if new or external != self._external:
            yield from self._store.declare(new, self._work)
            self._external = external
        if new:
            incarnation = None
            while incarnation != self._lease.context.incarnation:
                yield from add_tasks(incarnation := self._lease.context.incarnation, new)
            self._served |= {spec.name for spec in new}
            serve(new)
            log.info("now also serving %s", ", ".join(spec.name for spec in new))
