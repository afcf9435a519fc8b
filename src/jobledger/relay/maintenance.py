"""Runs one piece of background work as a service."""

import logging
from collections.abc import Callable

from jobledger.db.operation import Operation
from jobledger.engine.settle.writing import WriteResult
from jobledger.engine.store import BackgroundWork
from jobledger.errors import LedgerError
from jobledger.relay.connections import RelayConnections
from jobledger.relay.refusals import SetAside, raise_if_general
from jobledger.service import Service, Stalled

log = logging.getLogger("jobledger.relay")

MAX_NAMED = 5


class Maintenance:
    def __init__(
        self,
        work: BackgroundWork,
        connections: RelayConnections,
        on_progress: Callable[[WriteResult], None],
    ) -> None:
        self.service, self.work = Service(work.name), work
        self._connections, self._on_progress = connections, on_progress
        self._is_wanted = self._is_working = False
        self.refusals = Service(f"{work.name} (refused items)")
        self._set_aside = [SetAside(each) for each in work.by_item]

    @property
    def is_busy(self) -> bool:
        return self._is_wanted or self._is_working

    def run_soon(self) -> None:
        self._is_wanted = True
        self.service.trigger()

    async def turn(self) -> float | None:
        if self._is_wanted or self.work.every is not None or self.service.failure:
            self._is_wanted, self._is_working = False, True
            try:
                await (self._run_in_parts() if self._has_refusals else self._run_whole())
            finally:
                self._is_working = False
        return self.work.every

    async def retry_refused(self) -> None:
        """The turn of `refusals`, which fails for as long as there are any."""
        for each in self._set_aside:
            if each.items:
                await self._run(each.retry())
        refused = {item: why for each in self._set_aside for item, why in each.items.items()}
        if refused:
            first = sorted(refused, key=lambda item: item.id)[:MAX_NAMED]
            more = f" and {len(refused) - MAX_NAMED} more" if len(refused) > MAX_NAMED else ""
            names = ", ".join(item.name for item in first)
            raise Stalled(f"it has set aside {names}{more}: {refused[first[0]].error}")

    @property
    def _has_refusals(self) -> bool:
        return any(each.items for each in self._set_aside)

    async def _run_whole(self) -> None:
        try:
            await self._run(self.work.run())
        except LedgerError as error:
            raise_if_general(error)
            has_moved = await self._run_in_parts()
            if not self._has_refusals:
                if not has_moved:
                    raise
                log.warning("%s could work only in smaller groups: %s", self.work.name, error)

    async def _run_in_parts(self) -> bool:
        try:
            has_moved = any([await self._run(each.run_others()) for each in self._set_aside])
        finally:
            if self._has_refusals:
                self.refusals.trigger()
        if has_moved:
            self.run_soon()
        return has_moved

    async def _run(self, operation: Operation[WriteResult | None]) -> bool:
        """Returns whether it changed anything."""
        async with self._connections.background:
            written = await self._connections.run(operation)
        if written and written.count:
            self._on_progress(written)
            return True
        return False
