"""Detaches a process that a handler forks, as `multiprocessing` does, from the relay.

Otherwise the fork would ignore SIGTERM and pass it to the relay, keep the relay's liveness lock
after the relay's death, and share the run's connection.
"""

import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from jobledger.engine.store import running
from jobledger.relay.execution import Execution, inner_scope

STOP_SIGNALS: dict[signal.Signals, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}

# Keeps forks waiting while a child's pipes are made. A copy in a fork would keep them open.
postponed = threading.RLock()

# For each relay or child in this process: the signals whose handlers a fork must not have.
_rules: list[Callable[[], list[signal.Signals]]] = []
_forking = threading.local()
# The parent's transactions. Collecting one would roll it back, on the parent's connection.
_inherited: list[object] = []


@contextmanager
def in_relay(owns_signals: bool) -> Iterator[None]:
    """Resets forks' signal handlers, for the block. Forks of a host's main thread keep theirs."""

    def rule() -> list[signal.Signals]:
        is_hosts = threading.current_thread() is threading.main_thread() and running.get() is None
        return [] if is_hosts and not owns_signals else list(STOP_SIGNALS)

    _rules.append(rule)
    try:
        yield
    finally:
        with suppress(ValueError):  # This is a fork.
            _rules.remove(rule)


def in_child() -> None:
    """Resets forks' SIGTERM handler, unless the application sets its own after this call."""
    ours = signal.getsignal(signal.SIGTERM)
    _rules.append(lambda: [signal.SIGTERM] if signal.getsignal(signal.SIGTERM) is ours else [])


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, *logging.root.handlers):
        with suppress(Exception):
            stream.flush()


def end_fork(error: BaseException | None) -> NoReturn:
    """Exit a fork that has returned or raised out of its handler, as a script would exit."""
    code = error.code if isinstance(error, SystemExit) else int(error is not None)
    try:
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        elif not isinstance(error, SystemExit | None):
            traceback.print_exception(error)
        flush_streams()
    finally:
        os._exit(code if isinstance(code, int) else int(code is not None))


def kill_multiprocessing_children() -> None:
    """The interpreter would wait for them at its exit."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        for process in multiprocessing.active_children():
            process.kill()


def _before() -> None:
    postponed.acquire()
    _forking.signals = numbers = {number for rule in _rules.copy() for number in rule()}
    # A pool may signal its new worker before that has run a line.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _after_in_parent() -> None:
    # The fork may have been under way when these hooks were registered.
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        postponed.release()


def _after_in_child() -> None:
    _rules.clear()
    if numbers := getattr(_forking, "signals", ()):
        signal.set_wakeup_fd(-1)
    for number in numbers:
        if callable(signal.getsignal(number)):
            signal.signal(number, STOP_SIGNALS[number])
    if isinstance(execution := running.get(), Execution):
        running.set(None)
        execution.in_fork = True
        innermost = inner_scope.get() or execution
        for scope in (*innermost.outer, innermost):
            _inherited.append(scope.opened)
            scope.opened, scope.closed = None, True
    _after_in_parent()


os.register_at_fork(
    before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child
)
