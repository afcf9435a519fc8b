"""One run: inject faults while jobs are submitted, heal, demand progress, gather the evidence."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

from tests.chaos import app, faults
from tests.chaos.evidence import gather, logged_errors
from tests.chaos.rig import Rig
from tests.chaos.submitter import Submitter

# Once all is healed, the ledger may go this long without settling a job. It is above the longest
# wait on a half-open connection, since healing leaves those as they are.
_PATIENCE = 75
_REPORT_EVERY = 30

_PENDING = """
select task, waiting_on, count(*) from jobledger.jobs where state = 'pending' and task <> 'tick'
group by task, waiting_on
union all
select name, 'its final job', 1 from jobledger.batches where final_job_id is null"""
_HELD = "select id from jobledger.jobs where task = 'at_most_once' and waiting_on ~ '^held'"
_ENDS = (
    "select ended_by, count(*) from jobledger.incarnations where ended_by is not null group by 1"
)


class Harness:
    def __init__(self, options, folder):
        self._options, self._rig = options, Rig(folder)
        # The plan and the work follow from the seed. How they interleave is up to the machine.
        self._lanes = faults.plan_lanes(
            Random(f"faults {options.seed}"), options.faults, options.kinds, options.destinations
        )
        self._over = threading.Event()
        self._began = self._reported = time.monotonic()
        self._deadline = self._began + 3 * options.jobs / options.rate + 180
        self._injected = []

    @property
    def injected(self):
        return Counter(self._injected)

    def run(self):
        options, rig = self._options, self._rig
        with rig:
            rig.start(options.destinations, fenced=not options.without_fence)
            url = rig.submitter_proxy.reroute(rig.postgres.url)
            random = Random(f"work {options.seed}")
            self.submitter = Submitter(random, url, options.work, rig.incidents)
            rig.callback(app.ledger.close)
            self._wait_until(lambda: all(relay.has_begun for relay in rig.relays))
            self._storm()
            self._say("healed")
            self._drain()
            self._say("checking")
            self.incarnation_ends = Counter(dict(rig.query(_ENDS)))
            evidence = gather(rig, self.submitter.orders)
        evidence.incidents += logged_errors(rig.folder)
        return evidence

    def _storm(self):
        with ThreadPoolExecutor(len(self._lanes) + 1) as pool:
            try:
                lanes = [pool.submit(self._follow, *lane) for lane in self._lanes.items()]

                def enough():
                    faults_are_over = all(lane.done() for lane in lanes)
                    return faults_are_over and self.submitter.accepted >= self._options.jobs

                # A daemon, since a submit that hangs must not keep the harness from stopping.
                submitting = threading.Thread(
                    target=self.submitter.submit_until,
                    args=(lambda: self._over.is_set() or enough(), self._options.rate),
                    daemon=True,
                )
                submitting.start()
                self._wait_until(lambda: _raise_failures(lanes) or not submitting.is_alive())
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
                if faults.inject(self._rig, lane, fault):
                    self._injected.append(fault.kind)
                    with (self._rig.folder / "faults.log").open("a") as log:
                        print(f"{time.time():.3f} healed {lane} {fault}", file=log)
                    break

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
                raise TimeoutError("the run has taken three times as long as planned")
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
