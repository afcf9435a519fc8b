"""Makes child processes by forking, for tasks that cannot be imported, such as a script's.

A fork copies other threads' locks in their locked state, and nothing ever frees them. So the relay
is forked only once, if possible before its handlers start, and the copy is checked for stuck locks.
That copy, the fork server, has one thread and runs no handler. Each child is forked from it.
"""

import importlib
import os
import select
import signal
import socket
import stat
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from jobledger.engine.store import Store
from jobledger.errors import LedgerError
from jobledger.relay.forks import flush_streams
from jobledger.relay.workers import reaper as reaper
from jobledger.relay.workers.child import Worker
from jobledger.tuning import tuning

TRIES = 10
_READY = b"."


class ForkServer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._server: tuple[int, socket.socket] | None = None

    def open(self) -> None:
        """Blocks. Call it from a thread that runs no event loop."""
        with self._lock:
            self._open()

    @contextmanager
    def ready(self) -> Iterator[Callable[[list[int]], object]]:
        """Yields a function that starts a child, given its pipe, control pipe and lock, if any."""
        with self._lock:
            yield partial(socket.send_fds, self._open(), [b"."])

    def close(self) -> None:
        with self._lock:
            self._close()

    def _close(self) -> None:
        if self._server:
            (pid, requests), self._server = self._server, None
            requests.close()
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _open(self) -> socket.socket:
        if self._server and not _is_readable(self._server[1], 0):
            return self._server[1]
        for module in ("jobledger.db.runs.connections", "sqlalchemy.dialects.postgresql.psycopg"):
            importlib.import_module(module)
        for _ in range(TRIES):
            self._close()
            requests, theirs = socket.socketpair()
            flush_streams()
            with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._server = reaper.fork(partial(self._serve, theirs, os.getpid())), requests
            if _is_readable(requests, tuning.fork_check_timeout) and requests.recv(1) == _READY:
                return requests
        self._close()
        raise LedgerError(
            "each fork of this process caught another thread importing or writing; declare the "
            "task in a module, so that a child can import it instead"
        )

    def _serve(self, requests: socket.socket, relay: int) -> None:
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        _hang_up_channels(but=requests.fileno())
        # Each of these hangs if it needs a lock that was copied while held.
        flush_streams()
        for name in sys.modules.copy():
            with suppress(Exception):
                importlib.import_module(name)
        requests.send(_READY)
        while os.getppid() == relay:
            if _is_readable(requests, reaper.TICK):
                if not (descriptors := socket.recv_fds(requests, 1, 3)[1]):
                    return
                reaper.fork(partial(self._start_reaper, requests, *descriptors[:2]))
                for descriptor in descriptors:
                    os.close(descriptor)

    def _start_reaper(self, requests: socket.socket, pipe: int, control_pipe: int) -> None:
        requests.close()
        os.setsid()
        Worker(reaper.supervise(pipe, control_pipe), self._store).work()


def _is_readable(channel: socket.socket, seconds: float) -> bool:
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def _hang_up_channels(but: int) -> None:
    """Make the relay's sockets and pipes look hung up. Two processes on one connection would read
    each other's replies, and a pipe that stayed open here would never end for its reader."""
    hung_up, other_end = socket.socketpair()
    other_end.close()
    with hung_up:
        channels = {}
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                found = os.fstat(descriptor)
                if stat.S_ISSOCK(found.st_mode) or stat.S_ISFIFO(found.st_mode):
                    channels[descriptor] = found.st_ino
        kept = {channels.get(descriptor) for descriptor in (0, 1, 2, but, hung_up.fileno())}
        for descriptor, channel in channels.items():
            if channel not in kept:
                os.dup2(hung_up.fileno(), descriptor, inheritable=False)
