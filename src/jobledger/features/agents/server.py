"""What a server does between requests: a relay's background work, leases, timeouts and surveys."""

import asyncio
import logging
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

from jobledger.db.operation import run_call
from jobledger.engine.store import Store
from jobledger.errors import AccessDenied
from jobledger.features.agents.claims import Claims
from jobledger.features.agents.leases import Leases
from jobledger.features.agents.operations import time_out_runs
from jobledger.relay.relay import Relay
from jobledger.relay.supervisor import Settings
from jobledger.service import Service

log = logging.getLogger("jobledger.api")

CHECK_TIMEOUTS_EVERY = 0.25


class AgentServer:
    """The background work of the API, from its start to its stop, on one event loop."""

    def __init__(self, store: Store) -> None:
        self.store, self.database = store, store.database
        self.loop = asyncio.get_running_loop()
        self.leases = Leases(store)
        self.claims = Claims(store, self.leases)
        self.closing = asyncio.Event()
        self._is_owner = False

    def check_serves_agents(self) -> None:
        if not self._is_owner:
            raise AccessDenied(
                "this server's database role does not own the ledger's schema, so it serves no "
                "agents; send them to a server that connects as the owner"
            )

    def _begin_closing(self) -> None:
        """End long-polls and streams, and stop expiring leases."""
        self.closing.set()
        self.claims.end_polls()

    def announce_jobs(self) -> None:
        self.claims.look_now()
        self.database.notifier.notify()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        access = await self.database.arun(run_call("_list_access"))
        self._is_owner = "owner" in access
        if not self._is_owner:
            log.info(
                "serving with the role's access, %s: no agents and no background work",
                ", ".join(access),
            )
        async with self._working() if self._is_owner else nullcontext():
            try:
                with _before_exit_signals(
                    partial(self.loop.call_soon_threadsafe, self._begin_closing)
                ):
                    yield
            finally:
                self._begin_closing()

    @asynccontextmanager
    async def _working(self) -> AsyncIterator[None]:
        turns: dict[str, Callable[[], Awaitable[float | None]]] = {
            "agent renewal": self.leases.renew,
            "agent expiry": self._expire,
            "agent timeouts": self._time_out,
            "agent survey": self.claims.survey,
            "agent listener": self.claims.listen,
        }
        async with Relay(self.store, Settings(kind="server")):
            tasks = [
                asyncio.create_task(Service(name, "jobledger.api").run(turn))
                for name, turn in turns.items()
            ]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=1)
                self.leases.close()
                self.claims.close()

    async def _expire(self) -> float | None:
        return None if self.closing.is_set() else await self.leases.expire()

    async def _time_out(self) -> float:
        await self.database.arun(time_out_runs())
        return CHECK_TIMEOUTS_EVERY


@contextmanager
def _before_exit_signals(warn: Callable[[], object]) -> Iterator[None]:
    """Call `warn` at SIGTERM or SIGINT, before the ASGI server's own handler. That server closes
    its port at once, but tells the app only when every request has ended, long-polls too."""

    def handle(number: int, frame: FrameType | None) -> None:
        warn()
        hosts[number](number, frame)

    hosts: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            if callable(signal.getsignal(number)):
                hosts[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for hooked, host in hosts.items():
            if signal.getsignal(hooked) is handle:
                signal.signal(hooked, host)
