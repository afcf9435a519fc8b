"""`embedded:DIR`: a private Postgres that runs for as long as some process uses it.

Each user holds a shared lock on `users.lock`. The kernel hands it on to forked children and frees
it at any death, so whoever gets the exclusive lock on leaving is the last, and stops the server.
"""

import atexit
import fcntl
import logging
import multiprocessing.util
import os
import subprocess
import sys
import threading
from io import FileIO
from pathlib import Path

from jobledger.db import embedded_watcher
from jobledger.db.postgres_server import PostgresServer, try_lock
from jobledger.errors import LedgerError

log = logging.getLogger("jobledger")

_user_locks: dict[Path, FileIO] = {}
_changing = threading.RLock()
# A child that was forked during a start or stop would keep the file locks until it exits.
os.register_at_fork(
    before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_changing.release
)


def connect_url(directory: Path) -> str:
    """Make, start or join the server in this folder, and return its URL.

    Calling it again is cheap, and brings a server that has died back at the same URL.
    """
    server = PostgresServer(directory)
    with _changing:
        try:
            if server.directory not in _user_locks:
                _join(server)
            server.start()
        except OSError as error:
            raise LedgerError(f"cannot keep a database in {server.directory}: {error}") from error
    return server.url


def revive(directory: Path) -> None:
    """Bring back a server that has died, unless this process has left it, as it does at exit."""
    with _changing:
        if directory in _user_locks:
            connect_url(directory)


def leave(directory: Path) -> None:
    """Stop using the server in this folder, and stop it if no other process uses it.

    This happens by itself at exit. Call it to delete or move the folder before then.
    """
    directory = directory.resolve()
    with _changing:
        if user_lock := _user_locks.pop(directory, None):
            user_lock.close()  # Not an unlock, which would free it for forked processes too.
        if (directory / "users.lock").exists():
            server = PostgresServer(directory)
            with server.open_lock("users.lock") as users:
                if try_lock(users):
                    server.stop()
                else:
                    fcntl.flock(users, fcntl.LOCK_SH)  # Waits if the watcher is stopping it.


def _join(server: PostgresServer) -> None:
    user_lock = server.open_lock("users.lock")
    fcntl.flock(user_lock, fcntl.LOCK_SH)  # Waits if the last user is stopping the server.
    _user_locks[server.directory] = user_lock
    try:
        _start_watcher(server)
    except OSError as error:  # As after dropping the right to run this interpreter.
        log.warning("a signal to this process will leave its embedded Postgres up: %s", error)
    atexit.register(leave, server.directory)
    # multiprocessing skips atexit in its children, and may end them only after it in the parent.
    multiprocessing.util.Finalize(None, leave, (server.directory,), exitpriority=-1000)


def _start_watcher(server: PostgresServer) -> None:
    """Start the watcher unless one is running. A process that a signal ends runs no `atexit`."""
    with (
        server.open_lock("watcher.lock") as watcher,
        server.open_lock("users.lock") as users,
        server.open_lock("server.log") as output,
    ):
        if try_lock(watcher):
            locks = watcher.fileno(), users.fileno()
            subprocess.run(
                [
                    sys.executable,
                    "-P",
                    embedded_watcher.__file__,
                    server.directory,
                    *map(str, locks),
                ],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                pass_fds=locks,
                start_new_session=True,
            )
