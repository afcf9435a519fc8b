"""Runs handlers in child processes. Each has a thread here that starts it and watches over it."""

import json
import logging
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Pipe, wait
from typing import Any, cast

from jobledger.clock import monotonic
from jobledger.core.decisions import Ended
from jobledger.core.outcomes import Outcome
from jobledger.db.operation import array, run_call
from jobledger.engine.settle.writing import Change, lane_heads
from jobledger.errors import LedgerError
from jobledger.relay import forks
from jobledger.relay.execution import Execution
from jobledger.relay.failures import record_death, record_failure
from jobledger.relay.lifespans import lifespans_of
from jobledger.relay.liveness_lock import LivenessLock
from jobledger.relay.recorders import QueuedRecorder
from jobledger.relay.workers import child
from jobledger.relay.workers import reaper as reaper
from jobledger.relay.workers.child_limits import ChildLimits
from jobledger.relay.workers.child_records import pass_on
from jobledger.relay.workers.fork_server import ForkServer
from jobledger.relay.workers.pool import OnFinished
from jobledger.relay.workers.threads import ThreadPool
from jobledger.tuning import tuning

log = logging.getLogger("jobledger.relay")

START_TIMEOUT = 60.0
_TICK = 0.05


def leave_timeout(lifespans: int) -> float:
    """How long a child gets to leave its lifespans and run its `atexit` functions."""
    return (1 + lifespans) * tuning.lifespan_exit_timeout


class Child:
    """A child process: a new interpreter or, for a task that cannot be imported, a fork."""

    def __init__(
        self, execution: Execution, liveness_lock: LivenessLock, fork_server: ForkServer
    ) -> None:
        self._context = execution.context
        self._spawned: subprocess.Popen[bytes] | None = None
        self._sending = threading.Lock()
        self.has_started = False
        # Whether its present run has been asked to stop.
        self.gave_up: Callable[[], bool] = execution.sees_stop
        # How it ended, once it has.
        self.exit_reason = ""
        # How many jobs it has run, and its size in bytes after the last, if that was asked for.
        self.jobs = self.size = 0
        is_fork = self._context.store.registry.needs_fork(execution.spec)
        with fork_server.ready() if is_fork else nullcontext(self._spawn) as start, forks.postponed:
            (self._pipe, pipe), (self._control_pipe, control_pipe) = Pipe(), Pipe()
            with pipe, control_pipe, liveness_lock.shared() as lock:
                start([pipe.fileno(), control_pipe.fileno(), *lock])
        # Kept, since `wait` and `Connection.poll` build a selector for each call.
        self._poller = select.poll()
        for end in (self._pipe, self._control_pipe):
            self._poller.register(end, select.POLLIN)

    def _spawn(self, descriptors: list[int]) -> None:
        command = [sys.executable, "-P", "-m", reaper.__name__, *map(str, descriptors[:2])]
        self._spawned = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True
        )

    def send(self, message: dict[str, Any]) -> None:
        with self._sending, suppress(OSError):
            self._pipe.send_bytes(json.dumps(message).encode())

    def receive(self, overdue: Callable[[], bool]) -> Any:
        """The child's next message, or None if it has died. It is killed once `overdue`."""
        with suppress(EOFError, OSError):
            while self._has_message(overdue):
                message = json.loads(self._pipe.recv_bytes())
                if not isinstance(message, dict) or "record" not in message:
                    return message
                recorder = cast(QueuedRecorder, self._context.recorder)
                pass_on(message, recorder, self.gave_up, self.send)
        self.close()
        return None

    def _has_message(self, overdue: Callable[[], bool]) -> bool:
        while not self.exit_reason:
            if overdue():
                self._end()
            elif ready := dict(self._poller.poll(_TICK * 1000)):
                if self._pipe.fileno() in ready:
                    return True
                break
        # Even a child that has just been killed may have answered first.
        return self._pipe.poll()

    def retire(self) -> None:
        """Let it leave its lifespans, and then end it."""
        if not self.exit_reason:
            self.send({"leave": True})
            seconds = leave_timeout(len(lifespans_of(self._context.store.registry)))
            if not wait([self._pipe, self._control_pipe], seconds):
                log.warning("killing a child process that did not end within %g s", seconds)
        self.close()

    def close(self) -> None:
        self._end()
        with self._sending:
            self._pipe.close()

    def _end(self) -> None:
        """Return once it is dead, with whatever it started."""
        if self.exit_reason:
            return
        self.exit_reason = "was killed"
        with suppress(OSError):
            self._control_pipe.send_bytes(b"")
        with self._control_pipe, suppress(EOFError, OSError, ValueError):
            status = int(self._control_pipe.recv_bytes())
            # The reaper's end closes as it kills its group.
            self._control_pipe.poll(None)
            if status >= 0:
                self.exit_reason = f"exited with {status}"
            else:
                self.exit_reason = f"was killed by {signal.Signals(-status).name}"
        if self._spawned:
            self._spawned.wait()

    def can_run(self, execution: Execution) -> bool:
        # A fork runs only tasks that need one, and a new interpreter only those it can import.
        alike = (self._spawned is None) == self._context.store.registry.needs_fork(execution.spec)
        alive = not self.exit_reason and not self._poller.poll(0)
        return alike and alive and self._context is execution.context


def _take_ends(
    execution: Execution, ends: list[Any], committed: bool, lanes: list[Any], must_split: bool
) -> None:
    execution.must_split = must_split
    execution.ends = [Change(Ended(Outcome(given[0]), *given[1:]), *rest) for given, *rest in ends]
    execution.committed, execution.lanes, execution.closed = committed, lane_heads(lanes), True


def _split_only_if_live(execution: Execution) -> None:
    """Cancels the split if the dead child had already committed.

    Its jobs would otherwise run again, at the same time as the next jobs of their keys.
    """
    job_ids, sequences, *_ = zip(*execution.claims, strict=True)
    context = execution.context
    try:
        asking = run_call("_are_runs_live", context.incarnation, array(job_ids), array(sequences))
        execution.must_split = context.run(asking)
    except LedgerError as error:
        log.warning("%s goes back to the outbox unsplit: %s", str(execution), error)
        execution.must_split = False


class ProcessPool(ThreadPool):
    """It begins with `starts_at_once` slots, and gains one for each child that has started."""

    def __init__(
        self,
        slots: int,
        starts_at_once: int,
        on_finished: OnFinished,
        liveness_lock: LivenessLock,
        fork_server: ForkServer,
        limits: ChildLimits,
    ) -> None:
        super().__init__(min(slots, starts_at_once), on_finished)
        self._max_slots, self._limits = slots, limits
        self._between_runs = self._retire_if_due
        self._liveness_lock, self._fork_server = liveness_lock, fork_server
        self._per_thread = threading.local()
        self.children: set[Child] = set()

    def _execute(self, execution: Execution) -> None:
        try:
            if execution.stop is not None:
                raise LedgerError("it was asked to stop")
            self._supervise(execution, self._child_for(execution))
        except Exception as error:
            self._on_thread_exit()
            # A run that was stopped this early is only handed back.
            execution.started = execution.started or execution.stop is None
            record_failure(execution, LedgerError(f"its child process could not start: {error}"))
        finally:
            execution.interrupt, execution.closed = None, True
            self.deadlines.pop(execution, None)

    def _child_for(self, execution: Execution) -> Child:
        worker: Child | None = getattr(self._per_thread, "child", None)
        if worker is None or not worker.can_run(execution):
            self._on_thread_exit()
            worker = self._per_thread.child = Child(
                execution, self._liveness_lock, self._fork_server
            )
            self.children.add(worker)
            worker.send(child.settings_message(execution.context))
        return worker

    def _supervise(self, execution: Execution, worker: Child) -> None:
        rules, sequence = execution.spec.rules, execution.claims[0].sequence
        worker.send(
            {
                "module": execution.spec.module,
                "task": execution.spec.name,
                "claims": execution.claims,
                "measure": self._limits.memory is not None,
            }
        )
        start_by = monotonic() + START_TIMEOUT
        answer = worker.receive(lambda: monotonic() > start_by or self._closed)
        if answer == child.UNFIT:
            self._on_thread_exit()
            return self._supervise(execution, self._child_for(execution))
        if answer != child.STARTED:
            raise LedgerError(answer or f"it {worker.exit_reason}")
        execution.started, worker.gave_up = True, execution.sees_stop
        if not worker.has_started:
            worker.has_started = True
            with self._lock:
                self.slots = min(self.slots + 1, self._max_slots)

        kill_at = float("inf")

        def overdue() -> bool:
            nonlocal kill_at
            if execution.stop is not None:
                kill_at = min(kill_at, monotonic() + rules.stop_grace)
            return monotonic() > kill_at or self._closed

        if timeout := rules.policy.timeout:
            self.deadlines[execution] = monotonic() + timeout
        execution.interrupt = lambda: worker.send({"stop": execution.stop, "sequence": sequence})
        if execution.stop is not None:
            execution.ask_to_stop(execution.stop)
        while isinstance(answer := worker.receive(overdue), dict):
            execution.location = answer.get("location", execution.location)
            if "blocked" in answer:
                execution.note_blocked(*answer["blocked"])
            if "ended" in answer:
                _take_ends(execution, *answer["ended"])
        if answer is not None:
            *ended, worker.size = answer
            _take_ends(execution, *ended)
            worker.jobs += len(execution.ends)
        elif execution.ends:
            log.error(
                "%s: its child process %s in a middleware", str(execution), worker.exit_reason
            )
        elif execution.stop is not None:
            execution.saw_stop = True
            record_failure(execution, LedgerError("killed"))
        else:
            record_death(execution, f"its child process {worker.exit_reason}")
        if answer is None and execution.must_split:
            _split_only_if_live(execution)

    def _retire_if_due(self) -> None:
        worker: Child | None = getattr(self._per_thread, "child", None)
        if worker and (reason := self._limits.passed_by(worker.jobs, worker.size)):
            log.info("replacing a child process: %s", reason)
            self._on_thread_exit()

    def _on_thread_exit(self) -> None:
        if worker := self._per_thread.__dict__.pop("child", None):
            worker.retire()
            self.children.discard(worker)
