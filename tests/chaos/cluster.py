"""A primary and its streaming standby, which change places at each failover."""

import secrets
import subprocess
import time
from contextlib import suppress

import psycopg

from jobledger.db.postgres_server import PostgresServer
from jobledger.testing.postgres import free_port
from tests.waiting import wait_until

# Relays have a role of their own, since no connection limit binds a superuser.
SUPERUSER, RELAY_ROLE = "harness", "relay"

_SETTINGS = {
    "fsync": "on",
    "max_connections": 500,
    "max_wal_size": "128MB",
    "wal_keep_size": "128MB",
    "wal_retrieve_retry_interval": "50ms",
}
_CATCH_UP_WITHIN = 120


class Cluster:
    def __init__(self, folder, synchronous):
        self.synchronous = synchronous
        self._primary, self._standby = (
            PostgresServer(folder / f"postgres-{number}", settings=_SETTINGS, port=free_port())
            for number in (1, 2)
        )
        # Their order never changes, so after every other failover the standby is listed first.
        self.ports = [self._primary.port, self._standby.port]
        self._password = secrets.token_hex(16)

    def url(self, role=SUPERUSER, ports=None):
        """It names both nodes, and not which is writable. In clear text, for the proxies' sake."""
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports or self.ports)
        return f"postgresql://{role}:{self._password}@{hosts}/postgres?sslmode=disable"

    def connect(self, role=SUPERUSER):
        """To the primary, through no proxy."""
        url = self.url(role, [self._primary.port])
        return psycopg.connect(url, autocommit=True, options="-c statement_timeout=120s")

    def query(self, statement, role=SUPERUSER):
        with self.connect(role) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description is not None else None

    def start(self):
        self._primary.start()
        with psycopg.connect(self._primary.url, autocommit=True) as connection:
            connection.execute(
                f"create role {SUPERUSER} login superuser password '{self._password}';"
                f"create role {RELAY_ROLE} login password '{self._password}';"
                f"alter database postgres owner to {RELAY_ROLE}"
            )
            if self.synchronous:
                # Each standby copies this, and so once promoted commits nothing without its own.
                connection.execute("alter system set synchronous_standby_names = 'walreceiver'")
                connection.execute("select pg_reload_conf()")
        self._make_standby()

    def close(self):
        for node in (self._primary, self._standby):
            node.stop("immediate")

    def crash(self, seconds):
        self._primary.stop("immediate")
        time.sleep(seconds)
        self._primary.start()
        self._wait_for_standby()

    def fail_over(self, lag):
        """Crash the primary, promote the standby, and bring the old primary back as a standby.

        An asynchronous standby misses the commits of the last `lag` seconds.
        """
        if not self.synchronous:
            self._standby.stop("immediate")
            time.sleep(lag)
        self._primary.stop("immediate")
        if not self.synchronous:
            self._start_standby()
        self._primary, self._standby = self._standby, self._primary
        # A statement that waited would block the replay of the log, and be cancelled for it.
        self.query("select pg_promote(wait => false)")
        wait_until(lambda: self.query("select pg_is_in_recovery()") == [(False,)], _CATCH_UP_WITHIN)
        self._make_standby()

    def _make_standby(self):
        data, source = self._standby.directory / "data", self.url(ports=[self._primary.port])
        # By programs, since Python's own calls would wait for the proxies' threads at each file.
        _run("rm", "-rf", data)
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        _run(self._primary.binaries / "pg_basebackup", "-D", data, "-d", source, *options)
        for lock in data.glob(".s.PGSQL.*"):  # The process ID in it may be in use again.
            lock.unlink()
        # Under root, the servers run as another user.
        owner = (self._primary.directory / "data").stat()
        _run("chown", "-R", f"{owner.st_uid}:{owner.st_gid}", data)
        self._start_standby()
        self._wait_for_standby()

    def _start_standby(self):
        # Once the server is up, `start` sets a password. A standby refuses that, and needs none.
        with suppress(psycopg.errors.ReadOnlySqlTransaction):
            self._standby.start()

    def _wait_for_standby(self):
        """Until it has all that the primary has shown to anyone, so that it may be promoted."""
        deadline = time.monotonic() + _CATCH_UP_WITHIN
        caught_up = """select from pg_stat_replication
            where state = 'streaming' and sync_state = %s and flush_lsn >= %s::pg_lsn"""
        with self.connect() as connection:
            (written,) = connection.execute("select pg_current_wal_flush_lsn()").fetchone()
            wanted = ["sync" if self.synchronous else "async", written]
            while not connection.execute(caught_up, wanted).rowcount:
                if time.monotonic() > deadline:
                    raise TimeoutError("the standby did not catch up")
                time.sleep(0.02)


def _run(*command):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=_CATCH_UP_WITHIN)
    if ended.returncode:
        raise RuntimeError(f"{command[0]} failed: {ended.stderr}")
