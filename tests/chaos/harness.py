"""One run: inject faults while jobs are submitted, heal, demand progress, gather the evidence."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from random import Random

from tests.chaos import faults
from tests.chaos.checkers import has_healed
from tests.chaos.evidence import gather, logged_errors, read_runs
from tests.chaos.rig import Rig

# Once all is healed, the ledger may go this long without settling a job. It is above the longest
# wait on a half-open connection, since healing leaves those as they are.
_PATIENCE = 75
_REPORT_EVERY = 30

_PENDING = """
select task, waiting_on, count(*) from jobledger.jobs where state = 'pending' and task <> 'tick'
group by task, waiting_on
union all
select name, 'its final job', 1 from jobledger.batches where finished_at is null
union all
select 'tick', 'its first slot', 1
where not exists (select from jobledger.jobs where task = 'tick' and state <> 'pending')"""
_HELD = "select id from jobledger.jobs where task = 'at_most_once' and waiting_on ~ '^held'"
_ENDS = (
    "select ended_by, count(*) from jobledger.incarnations where ended_by is not null group by 1"
)


class Harness:
    def __init__(self, options, folder):
        self._options, self._rig = options, Rig(options, folder)
        # The plan and the work follow from the seed. How they interleave is up to the machine.
        self._lanes = faults.plan_lanes(
            Random(f"faults {options.seed}"), options.faults, options.kinds, options.destinations
        )
        self._over = self._rig.over
        self._began = self._reported = time.monotonic()
        self._deadline = self._began + 5 * options.jobs / options.rate + 180
        self._injected = []

    @property
    def injected(self):
        return Counter(fault.kind for fault in self._injected)

    def run(self):
        with self._rig as rig:
            rig.start()
            self.submitter = rig.submitter
            self._wait_until(lambda: all(relay.has_begun for relay in rig.relays))
            self._storm()
            self._say("healed")
            self._drain()
            if "group-concurrency" in self._options.work:
                self.submitter.fill_groups()
                self._drain()
            self._say("checking")
            self.incarnation_ends = Counter(dict(rig.query(_ENDS)))
            evidence = gather(rig, self._injections())
        evidence.incidents += logged_errors(rig.folder)
        return evidence

    def _storm(self):
        with ThreadPoolExecutor(len(self._lanes) + 2) as pool:
            try:
                lanes = [pool.submit(self._follow, *lane) for lane in self._lanes.items()]
                healing = pool.submit(self._wait_for_healing, lanes)
                doctor = pool.submit(self._rig.reports.keep_examining, self._over)

                def enough():
                    return healing.done() and self.submitter.accepted >= self._options.jobs

                # A daemon, since a submit that hangs must not keep the harness from stopping.
                submitting = threading.Thread(
                    target=self.submitter.submit_until,
                    args=(lambda: self._over.is_set() or enough(), self._options.rate),
                    daemon=True,
                )
                submitting.start()
                threads = [*lanes, healing, doctor]
                self._wait_until(lambda: _raise_failures(threads) or not submitting.is_alive())
                if not enough():
                    raise RuntimeError("the submitter failed")
            finally:
                self._over.set()

    def _follow(self, lane, planned):
        """Faults fall due by the jobs submitted, and submitting goes on until the last is over."""
        for fault in planned:
            while not self._over.wait(0.02):
                if self.submitter.accepted < fault.due * self._options.jobs:
                    continue
                if injection := faults.inject(self._rig, lane, fault):
                    self._injected.append(injection)
                    with (self._rig.folder / "faults.log").open("a") as log:
                        print(injection, file=log)
                    break

    def _injections(self):
        return [faults.allow_for_restarts(self._rig, each) for each in self._injected]

    def _wait_for_healing(self, lanes):
        """Submitting goes on meanwhile: only new work can show that the last faults healed."""
        wait(lanes)
        unhealed = self._injections()
        while unhealed := [fault for fault in unhealed if fault.deadline > time.time()]:
            if self._over.wait(0.5):
                return
            runs = read_runs(self._rig, since=min(fault.ended_at for fault in unhealed))
            unhealed = [fault for fault in unhealed if not has_healed(fault, runs)]

    def _drain(self):
        rig, orders = self._rig, {order.job_id: order for order in self.submitter.orders}
        fewest, since = float("inf"), time.monotonic()
        while pending := rig.query(_PENDING):
            rig.keep_relays_up()
            # These wait for an operator by design.
            for (job_id,) in rig.query(_HELD):
                self.submitter.cancel(orders[job_id])
            if (left := sum(count for *_, count in pending)) < fewest:
                fewest, since = left, time.monotonic()
            if time.monotonic() > min(since + _PATIENCE, self._deadline):
                rig.incidents.append(f"healed, yet these stay pending: {pending}")
                return
            time.sleep(0.5)

    def _wait_until(self, condition):
        while not condition():
            self._rig.keep_relays_up()
            if time.monotonic() > self._deadline:
                raise TimeoutError("the run has taken five times as long as planned")
            if time.monotonic() > self._reported + _REPORT_EVERY:
                self._say("running")
            time.sleep(0.05)

    def _say(self, phase):
        self._reported = time.monotonic()
        counts = f"{self.submitter.accepted:,} jobs, {len(self._injected):,} faults"
        print(f"{self._reported - self._began:4.0f} s  {phase}: {counts}", flush=True)


def _raise_failures(futures):
    for future in futures:
        if future.done():
            future.result()
