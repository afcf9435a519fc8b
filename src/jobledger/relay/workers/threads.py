"""Runs `def` handlers on threads, which take their own next run without the loop's help."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from jobledger.clock import monotonic
from jobledger.engine.submit.context import copy_without_carried
from jobledger.relay.execution import Execution
from jobledger.relay.handler import execute
from jobledger.relay.workers.pool import OnFinished, Pool

log = logging.getLogger("jobledger.relay")

# The time before asking again for a thread that the system has refused.
_RETRY_AFTER = 1.0


class ThreadPool(Pool):
    # Called on a thread once its run has been reported, and before it takes the next.
    _between_runs: Callable[[], None] | None = None

    def __init__(self, slots: int, on_finished: OnFinished) -> None:
        super().__init__(slots, on_finished)
        self._loop = asyncio.get_running_loop()
        self._context = copy_without_carried()
        self._lock = threading.Lock()
        self._threads = 0
        self._refused = False
        # Each idle thread waits on a lock of its own. The latest is woken first: it is warm.
        self._sleepers: list[threading.Lock] = []
        # A thread has been woken and has yet to take a run. It wakes another if more are waiting.
        self._worker_coming = False
        self._closed = False
        self._ended: deque[tuple[Execution, float]] = deque()
        self._collecting = False

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._sleepers:
                self._sleepers.pop().release()

    def _start_waiting(self) -> None:
        with self._lock:
            if self._worker_coming or not self.waiting:
                return
            if self._sleepers:
                self._worker_coming = True
                self._sleepers.pop().release()
            elif self._threads < self.slots and not self._refused:
                self._add_thread()

    def _add_thread(self) -> None:
        self._worker_coming = True
        try:
            threading.Thread(target=self._work, name="jobledger-worker", daemon=True).start()
        except RuntimeError as error:
            log.warning("going on with %d worker threads: %s", self._threads, error)
            self._worker_coming, self._refused = False, True
            with suppress(RuntimeError):  # The relay has gone.
                self._loop.call_soon_threadsafe(
                    self._loop.call_later, _RETRY_AFTER, self._retry_thread
                )
        else:
            self._threads += 1

    def _retry_thread(self) -> None:
        self._refused = False
        self._start_waiting()

    def _work(self) -> None:
        sleep = threading.Lock()
        sleep.acquire()
        try:
            while not self._closed:
                self._worker_coming = False
                self._run_waiting()
                while True:
                    with self._lock:
                        if self._closed or not self.waiting:
                            self._sleepers.append(sleep)
                            break
                    self._run_waiting()
                if not self._closed:
                    sleep.acquire()
        finally:
            self._on_thread_exit()

    def _run_waiting(self) -> None:
        waiting, between_runs = self.waiting, self._between_runs
        while True:
            try:
                execution = waiting.popleft()
            except IndexError:
                return
            # This run may take long, so wake another thread for the runs behind it.
            if (
                waiting
                and not self._worker_coming
                and (self._sleepers or self._threads < self.slots)
            ):
                self._start_waiting()
            began = monotonic()
            self._execute(execution)
            self._ended.append((execution, monotonic() - began))
            if not self._collecting:
                self._collecting = True
                with suppress(RuntimeError):  # The relay has gone, and handed the run back.
                    self._loop.call_soon_threadsafe(self._collect)
            if between_runs:
                between_runs()

    def _execute(self, execution: Execution) -> None:
        if timeout := execution.spec.rules.policy.timeout:
            self.deadlines[execution] = monotonic() + timeout
        self._context.copy().run(execute, execution)
        if timeout:
            self.deadlines.pop(execution, None)

    def _on_thread_exit(self) -> None:
        """Called on each thread as it ends."""

    def _collect(self) -> None:
        self._collecting = False
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        if ended:
            self._report(
                [execution for execution, _ in ended], sum([seconds for _, seconds in ended])
            )
