"""The ways to run a relay: in the foreground, on an application's loop, or on a thread."""

import asyncio
import contextvars
import signal
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import Any, Self

import uvloop

from jobledger.checks import Duration, check_count, check_name, check_seconds
from jobledger.db.green_threads import patching_library
from jobledger.engine.store import Store, owning_process
from jobledger.errors import InvalidRequest, LedgerError
from jobledger.relay import forks
from jobledger.relay.supervisor import Settings, Supervisor
from jobledger.relay.workers.child_limits import ChildLimits
from jobledger.relay.workers.handler_loop import HandlerLoop, run_loop

MIN_LEASE = 0.5


def settings_from(
    queues: Iterable[str] | None,
    concurrency: int | None,
    lease: Duration,
    grace: Duration,
    db_connections: int,
    max_jobs_per_child: int | None,
    max_memory_per_child: int | str | None,
) -> Settings:
    names = [queues] if isinstance(queues, str) else queues or ()
    if check_seconds("lease", lease) < MIN_LEASE:
        raise InvalidRequest(f"lease must be at least {MIN_LEASE} s, not {lease!r}")
    return Settings(
        [check_name("a queue name", name) for name in names] or None,
        None if concurrency is None else check_count("concurrency", concurrency, most=100_000),
        check_seconds("lease", lease),
        check_seconds("grace", grace),
        check_count("db_connections", db_connections),
        ChildLimits.checked(max_jobs_per_child, max_memory_per_child),
    )


def _refuse_green_threads() -> None:
    if library := patching_library():
        raise LedgerError(
            f"{library} has patched this process, and a relay needs real threads and sockets; run "
            "`jobledger relay` on a module that does not patch, and go on submitting from here"
        )


class Relay:
    """Claims a ledger's jobs and runs them. `ledger.relay()` returns one.

    `run()` works in the foreground. `with relay:` and `async with relay:` work in the background
    until the block ends. Any number of relays can serve one database.
    """

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._supervisor: Supervisor | None = None
        self._ask_to_stop: Callable[[], object] = lambda: None

    @property
    def incarnation(self) -> str:
        """The relay's present ID, as the views show it. Raises LedgerError unless it is running.

        It gets a new one at each start, and after others have taken it for dead.
        """
        if self._supervisor is None:
            raise LedgerError("the relay is not running")
        return self._supervisor.lease.context.incarnation

    @property
    def healthy(self) -> bool:
        """Whether the relay is running, renews its lease, and has nothing stuck or failing."""
        lease = self._supervisor and self._supervisor.lease
        return bool(
            lease and lease.is_valid and not any(each.lasting_failure for each in lease.services)
        )

    @property
    def failures(self) -> dict[str, str]:
        """The error of each background service that is failing now, by the service's name."""
        services = (
            [self._supervisor.lease.service, *self._supervisor.services] if self._supervisor else []
        )
        return {service.name: service.failure for service in services if service.failure}

    def run(self, *, until_idle: bool = False, exiting: bool = False) -> None:
        """Run jobs until `stop()` is called or, on the main thread, SIGTERM or SIGINT arrives.

        With `until_idle`, also return once no job is ready, running here, or about to be retried.

        Pass `exiting` if the process ends right after this returns. Then a job with a key or a
        limit whose thread will not stop is handed back to other relays, without waiting for the
        lease to run out.
        """
        signals = threading.current_thread() is threading.main_thread()
        _refuse_green_threads()
        work = self._work(HandlerLoop(), until_idle, signals=signals, exiting=exiting)
        with owning_process() if exiting else nullcontext():
            self._run(work, signals)

    async def arun(self, *, until_idle: bool = False) -> None:
        """Run jobs until `stop()` is called or this is cancelled. The async twin of `run`.

        `async def` handlers run on the current event loop. It does not handle signals.
        """
        await self._astart(until_idle)
        try:
            await asyncio.wrap_future(self._finished)
        finally:
            await self.__aexit__()

    def stop(self) -> None:
        """Ask the relay to stop, from any thread, and return at once.

        Its runs get `grace` seconds to finish. A second call ends that wait.
        """
        with suppress(RuntimeError):
            self._ask_to_stop()

    def __enter__(self) -> Self:
        self._start_thread(HandlerLoop()).result()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._finished.result()

    async def __aenter__(self) -> Self:
        await self._astart()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        try:
            await asyncio.wrap_future(self._finished)
        finally:
            self.stop()  # If this is cancelled, it cuts the grace short.

    async def _astart(self, until_idle: bool = False) -> None:
        started = self._start_thread(HandlerLoop(asyncio.get_running_loop()), until_idle)
        try:
            await asyncio.wrap_future(started)
        except asyncio.CancelledError:
            self.stop()  # A lifespan may never start.
            started.add_done_callback(lambda _: self.stop())
            raise

    def _start_thread(self, handler_loop: HandlerLoop, until_idle: bool = False) -> Future[None]:
        """Runs the services on a thread. The future is done once they have started."""
        _refuse_green_threads()
        started, finished = Future[None](), Future[None]()

        def on_start() -> None:
            self._finished = finished
            started.set_result(None)

        def work() -> None:
            try:
                self._run(self._work(handler_loop, until_idle, on_start=on_start))
                finished.set_result(None)
            except BaseException as error:
                (finished if started.done() else started).set_exception(error)

        # A future that is running cannot be cancelled by whoever waits for it.
        started.set_running_or_notify_cancel()
        finished.set_running_or_notify_cancel()
        in_context = contextvars.copy_context().run
        threading.Thread(
            target=in_context, args=[work], name="jobledger-relay", daemon=True
        ).start()
        return started

    def _run(self, work: Awaitable[None], owns_signals: bool = False) -> None:
        served = self._store.registry.served() if self._settings.kind == "relay" else nullcontext()
        with forks.in_relay(owns_signals), served:
            run_loop(uvloop.new_event_loop(), work)

    async def _work(
        self,
        handler_loop: HandlerLoop,
        until_idle: bool = False,
        *,
        signals: bool = False,
        exiting: bool = False,
        on_start: Callable[[], None] = lambda: None,
    ) -> None:
        if self._supervisor is not None:
            raise LedgerError("this relay is running already; ledger.relay() makes another")
        loop = asyncio.get_running_loop()
        stopping, hurry = asyncio.Event(), asyncio.Event()

        def ask() -> None:
            (hurry if stopping.is_set() else stopping).set()

        self._ask_to_stop = lambda: loop.call_soon_threadsafe(ask)
        handlers = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT) if signals}
        for number in handlers:
            loop.add_signal_handler(number, ask)
        try:
            supervisor = Supervisor(self._store, self._settings, handler_loop)
            await supervisor.start(stopping, hurry)
            self._supervisor = supervisor
            on_start()
            waits = [stopping.wait(), *([supervisor.wait_until_idle()] if until_idle else [])]
            tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(wait) for wait in waits]
            # Stop if a lifespan ends early: without what it had opened, every job could fail.
            tasks.append(asyncio.wrap_future(broken := supervisor.lifespans.broken))
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if broken.done():
                    raise broken.result()
                done.pop().result()
            finally:
                for task in tasks:
                    task.cancel()
                await supervisor.stop(hurry, exiting)
        finally:
            self._supervisor = None
            for number, handler in handlers.items():
                loop.remove_signal_handler(number)
                signal.signal(number, handler)
