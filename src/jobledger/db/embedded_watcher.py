"""A process that stops an embedded Postgres whose last user died without stopping it."""

import fcntl
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    directory, watcher_lock, users_lock = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    # Fork and exit, so that the process that started us has no child left to wait for.
    if os.fork() == 0:
        fcntl.flock(users_lock, fcntl.LOCK_EX)
        os.close(watcher_lock)
        if (directory / "data" / "postmaster.pid").exists():
            from jobledger.db.postgres_server import PostgresServer

            PostgresServer(directory).stop()
