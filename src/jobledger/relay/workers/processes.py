"""Runs handlers in child processes. Each has a thread here that starts it and watches over it."""

import importlib
import json
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Any

from jobledger.core.retry import Outcome
from jobledger.core.step import Ended
from jobledger.errors import LedgerError
from jobledger.relay.execution import record_failure
from jobledger.relay.run import Run
from jobledger.relay.workers import child
from jobledger.relay.workers.threads import ThreadPool
from jobledger.store.deciding import opened_lanes

START_TIMEOUT = 60.0
_TICK = 0.05


class Child:
    """A new interpreter or, for a task that no import declares, a fork of this one."""

    def __init__(self, run: Run, proof: int | None) -> None:
        self.station, self.forked = run.station, run.spec.home is None
        self._pipe, theirs = Pipe()
        self._sending = threading.Lock()
        self._status: int | None = None
        with theirs:
            self._pid = self._fork(theirs) if self.forked else self._spawn(theirs.fileno(), proof)

    def _fork(self, theirs: Any) -> int:
        # An import that another thread has half done would never finish in the child.
        for module in ("jobledger.store.run_engines", "sqlalchemy.dialects.postgresql.psycopg"):
            importlib.import_module(module)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if pid == 0:
            self._pipe.close()
            os.setsid()
            child.serve(theirs, self.station.catalog)
        return pid

    @staticmethod
    def _spawn(pipe: int, proof: int | None) -> int:
        # The child holds the relay's lock too, so the relay is not proven dead while it lives.
        kept = [pipe] if proof is None else [pipe, proof]
        return os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-m", child.__name__, str(pipe)],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, descriptor, descriptor) for descriptor in kept],
            setsid=True,
        )

    def send(self, message: dict[str, Any]) -> None:
        with self._sending, suppress(OSError):
            self._pipe.send_bytes(json.dumps(message).encode())

    def receive(self, overdue: Callable[[], bool]) -> Any:
        """The child's next message, or None if it has died. It is killed once `overdue`."""
        with suppress(EOFError, OSError):
            while True:
                exited = self.has_exited()
                if self._pipe.poll(0 if exited else _TICK):
                    return json.loads(self._pipe.recv_bytes())
                if exited or overdue():
                    break
        self.kill()
        return None

    def has_exited(self) -> bool:
        return bool(os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def kill(self) -> None:
        """End it, with whatever it started."""
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)
            with suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            with self._sending:
                self._pipe.close()

    def is_fit_for(self, run: Run) -> bool:
        able = self.forked or run.spec.home is not None
        return (
            able and self.station is run.station and self._status is None and not self.has_exited()
        )

    def fate(self) -> str:
        status = self._status or 0
        return (
            f"was killed by {signal.Signals(-status).name}"
            if status < 0
            else f"exited with {status}"
        )


class ProcessPool(ThreadPool):
    def __init__(
        self, slots: int, finished: Callable[[list[Run]], None], proof: Callable[[], int | None]
    ) -> None:
        super().__init__(slots, finished)
        self._proof = proof
        self._mine = threading.local()

    def _execute(self, run: Run) -> None:
        if run.stop is not None:
            return record_failure(run, LedgerError("stopped before it started"))
        try:
            self._supervise(run, self._child_for(run))
        except OSError as error:
            run.started = True
            record_failure(run, LedgerError(f"its child process could not start: {error}"))
        finally:
            run.interrupt, run.closed = None, True
            self.deadlines.pop(run, None)

    def _child_for(self, run: Run) -> Child:
        worker: Child | None = getattr(self._mine, "child", None)
        if worker is None or not worker.is_fit_for(run):
            self._leave()
            worker = self._mine.child = Child(run, self._proof())
            worker.send(child.greeting(run.station))
        return worker

    def _supervise(self, run: Run, worker: Child) -> None:
        rules, sequence = run.spec.rules, run.claim.sequence
        worker.send({"home": run.spec.home, "task": run.spec.name, "claim": run.claim})
        start_by = time.monotonic() + START_TIMEOUT
        answer = worker.receive(lambda: time.monotonic() > start_by or self._closed)
        run.started = True
        if answer != child.STARTED:
            worker.kill()
            cause = answer or f"it {worker.fate()}"
            return record_failure(run, LedgerError(f"its child process could not start: {cause}"))

        kill_at = float("inf")

        def overdue() -> bool:
            nonlocal kill_at
            if run.stop is not None:
                kill_at = min(kill_at, time.monotonic() + rules.stop_grace)
            return time.monotonic() > kill_at or self._closed

        if rules.timeout:
            self.deadlines[run] = time.monotonic() + rules.timeout
        run.interrupt = lambda: worker.send({"stop": run.stop, "sequence": sequence})
        if run.stop is not None:
            run.ask_to_stop(run.stop)
        if (answer := worker.receive(overdue)) is not None:
            ended, run.note, lanes = answer
            run.ended = ended and Ended(Outcome(ended[0]), ended[1])
            run.lanes = tuple(opened_lanes(lanes))
        elif run.stop is not None:
            run.noticed_stop = True
            record_failure(run, LedgerError("killed"))
        else:
            run.ended, run.note = Ended(Outcome.DIED), f"its child process {worker.fate()}"
            child.log.warning("job %d (%s): %s", run.job_id, run.spec.name, run.note)

    def _leave(self) -> None:
        if worker := self._mine.__dict__.pop("child", None):
            worker.kill()
