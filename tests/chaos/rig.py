"""The processes under test: the cluster, the relays, each behind a proxy, and the destinations."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path
from random import Random

from jobledger import Ledger
from jobledger.engine.settle.lookups import RELEASE
from tests.chaos import app
from tests.chaos.cluster import RELAY_ROLE, Cluster
from tests.chaos.proxy import Proxy
from tests.chaos.records import RELEASES
from tests.chaos.reports import Reports
from tests.chaos.submitter import Submitter
from tests.delivery.servers import HttpReceiver, RabbitServer, RedisServer

LEASE = 2.0
RELAYS = 4
DESTINATIONS = ("webhook", "redis", "rabbitmq")

_ROOT = Path(__file__).parents[2]
_EXIT_WITHIN = 45

# A run that has been replaced is told that its settling went through, and so commits its writes and
# its follow-ups. Its records are written too.
_REMOVE_FENCE = """
alter function jobledger._write_decision rename to fenced_write_decision;
create function jobledger._write_decision(
    decision json, job_ids bigint[], sequences bigint[] default null, results text default null,
    errors text default null, min_waits float8[] default null, merge_targets bigint[] default null,
    wait_for_locks boolean default false, follow_ups text default null,
    failed_waits text default null, out missed bigint[], out lanes json
) language plpgsql set search_path = jobledger as $$
begin
    select * into missed, lanes from fenced_write_decision(
        decision, job_ids, sequences, results, errors, min_waits, merge_targets, wait_for_locks);
    perform _append_follow_ups(string_agg(its_jobs, ','), false)
    from string_to_table(follow_ups, e'\\x1e') its_jobs where its_jobs <> '';
    if wait_for_locks or follow_ups is not null then
        missed := '{}';
    end if;
end $$;
create or replace function jobledger._fence_runs(
    run_incarnation uuid, job_ids bigint[], sequences bigint[], wait_for_locks boolean,
    out generations bigint[], out missed bigint[], out locked bigint[]
) language sql as $$
    select array_agg(generation order by place), '{}'::bigint[], '{}'::bigint[]
    from unnest(job_ids, sequences) with ordinality as i (id, run_sequence, place)
    left join jobledger.runs
        on (job_id, incarnation, sequence) = (id, run_incarnation, run_sequence)
$$"""


class Relay:
    """A `jobledger relay` process that is started again when it exits, as by a service manager.

    Neighbours share a TMPDIR, and so can prove each other's death. The others get a new one for
    each life, as if on a new host, so only their lease can tell.
    """

    def __init__(self, number, rig):
        self.name, self._rig = f"relay-{number}", rig
        self._is_neighbour = number < RELAYS / 2
        # Child processes are slow to start, so only every other relay serves their queue.
        self._queues = "--queue default" if number % 2 else ""
        self.proxy = Proxy(*rig.cluster.ports)
        self.journal = rig.folder / f"{self.name}.journal"
        self.journal.touch()
        self.lives, self._releases = 0, count(number)
        self.restarted_at = []
        self._lock = threading.RLock()
        self._closed = False
        self._start()

    def _start(self):
        self.lives += 1
        life = f"{self.name}.{self.lives}"
        host = self._rig.folder / "hosts" / ("shared" if self._is_neighbour else life)
        host.mkdir(parents=True, exist_ok=True)
        environment = {
            f"CHAOS_{name.upper()}": to.url for name, to in self._rig.destinations.items()
        }
        environment |= {
            "JOBLEDGER_URL": self._rig.cluster.url(RELAY_ROLE, self.proxy.ports),
            "CHAOS_JOURNAL": str(self.journal),
            "CHAOS_RELEASE": str(next(self._releases) % len(RELEASES)),
            "CHAOS_WITHOUT_WARNINGS": "yes" if self._rig.options.without_warnings else "",
            "TMPDIR": str(host),
        }
        options = f"--lease {LEASE} --grace 0.3 --db-connections 4 {self._queues}".split()
        self._log, self._last_signal = self._rig.folder / f"{life}.log", None
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "jobledger", "relay", f"{app.__name__}:ledger", *options],
                env=os.environ | environment,
                cwd=_ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.journal.with_suffix(".pid").write_text(str(self._process.pid))
        self._rig.relay_names[self._process.pid] = self.name

    @property
    def has_begun(self):
        return " serves " in self._log.read_text()

    @property
    def _was_poisoned(self):
        return (self._rig.folder / f"poisoned-{self._process.pid}").exists()

    def signal(self, number):
        with self._lock:
            self._last_signal = number
            self._process.send_signal(number)

    def end(self, number):
        """Send the signal and wait for the exit."""
        with self._lock:
            had_begun = self.has_begun
            self.signal(number)
            try:
                status = self._process.wait(_EXIT_WITHIN)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
                self._report(f"was still there {_EXIT_WITHIN} s after SIGTERM")
            else:
                if number == signal.SIGTERM and had_begun and status and not self._was_poisoned:
                    self._report(f"exited with status {status} at SIGTERM")

    def keep_up(self):
        if not self._lock.acquire(blocking=False):
            return
        try:
            if not self._closed and (status := self._process.poll()) is not None:
                # A relay may refuse to start without its database, but not leave once started.
                was_ended = self._last_signal in (signal.SIGKILL, signal.SIGTERM)
                if self.has_begun and not (was_ended or self._was_poisoned):
                    self._report(f"exited by itself with status {status}")
                self.restarted_at.append(time.time())
                self._start()
        finally:
            self._lock.release()

    def close(self):
        self._closed = True
        self._process.kill()
        self.end(signal.SIGKILL)
        self.proxy.close()

    def _report(self, what):
        self._rig.incidents.append(f"{self._log.stem} {what}")


class Rig(ExitStack):
    """Leaving it ends every process that it started."""

    def __init__(self, options, folder):
        super().__init__()
        self.options, self.folder = options, folder
        self.incidents = []
        # Set when no more faults or jobs are wanted.
        self.over = threading.Event()
        self.destinations = {}
        self.relays = []
        # By the process ID of each life.
        self.relay_names = {}
        self.cluster = Cluster(folder, synchronous=not options.asynchronous)
        self.query = self.cluster.query

    def start(self):
        options, cluster = self.options, self.cluster
        self.callback(cluster.close)
        cluster.start()
        ledger = Ledger(cluster.url(RELAY_ROLE))
        ledger.migrate()
        ledger.close()
        self.query(app.TABLES, RELAY_ROLE)
        if options.without_fence:
            self.query(RELEASE.versioned(_REMOVE_FENCE), RELAY_ROLE)
        self.reports = self.enter_context(closing(Reports(self.folder, cluster.url())))
        self.submitter_proxy = self.enter_context(Proxy(*cluster.ports))
        url, random = cluster.url(ports=self.submitter_proxy.ports), Random(f"work {options.seed}")
        self.submitter = Submitter(random, url, options.work, self.incidents)
        self.callback(app.ledger.close)

        servers = {
            "webhook": HttpReceiver,
            "redis": lambda: RedisServer(self.folder / "redis"),
            "rabbitmq": lambda: RabbitServer(self.folder / "rabbitmq"),
        }
        for name in options.destinations:
            self.destinations[name] = self.enter_context(servers[name]())
        if rabbit := self.destinations.get("rabbitmq"):
            rabbit.declare(app.QUEUE, "order.*")

        self.callback(self._end_orphans)
        for number in range(RELAYS):
            self.relays.append(Relay(number, self))
            self.callback(self.relays[-1].close)

    def keep_relays_up(self):
        for relay in self.relays:
            relay.keep_up()

    def journal_lines(self):
        for relay in self.relays:
            with relay.journal.open() as lines:
                yield from (line.split() for line in lines if line.endswith("\n"))

    def _end_orphans(self):
        """A relay's children must die with it. They are known by their notes in its journal."""
        orphans = {int(pid) for *_, pid, _ in self.journal_lines()}
        deadline = time.monotonic() + 5
        while (orphans := set(filter(self._is_ours, orphans))) and time.monotonic() < deadline:
            time.sleep(0.05)
        for pid in orphans:
            self.incidents.append(f"process {pid} outlived its relay")
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _is_ours(self, pid):
        # Its ID may have gone to a stranger since.
        with suppress(OSError):
            mark = f"CHAOS_JOURNAL={self.folder}/".encode()
            return mark in Path(f"/proc/{pid}/environ").read_bytes()
