"""How soon a dead relay's jobs run again."""

import os
import tempfile
import time
import uuid

from benchmarks import bench
from benchmarks.draining import JOBS, drain_plain
from benchmarks.latency import read_start
from benchmarks.workload import SCHEMA, ledger, linger, on_coroutine
from jobledger.engine.claim.claims import claim_jobs
from jobledger.engine.claim.lanes import Lane
from jobledger.engine.leases.incarnations import Description, open_incarnation


def rerun_seconds(same_host: bool) -> float:
    """A relay with a temporary folder of its own sees no lock files, as on another host."""
    bench.reset()
    with bench.relay() as doomed, tempfile.TemporaryDirectory() as elsewhere:
        linger.submit(0)
        read_start(doomed)
        env = os.environ if same_host else os.environ | {"TMPDIR": elsewhere}
        with bench.relay("--grace", 0, env=env) as heir:
            doomed.kill()
            killed = time.monotonic()
            return read_start(heir) - killed


def recovery_rate() -> float:
    """No relay holds 100,000 runs, so an incarnation that never was claims them.

    The time starts when a relay finds that its lease has run out.
    """
    bench.reset()
    bench.fill(bench.plain(on_coroutine, JOBS))
    ghost, rules = str(uuid.uuid4()), on_coroutine._spec.rules
    run = ledger._database.run
    run(open_incarnation(ghost, Description("relay", host=None, pid=None, lease=1)))
    lane = Lane("on_coroutine", "default", 0, rules, (0, 0), quota=JOBS)
    run(claim_jobs(ghost, 1, [lane.as_parameter(0)], 2**40))
    with bench.relay("--queue", "another"):
        cleared = f"""select date_part('epoch', clock_timestamp() - ended_at)
            from {SCHEMA}._incarnation where cleared"""
        bench.until(lambda: bench.sql(cleared))
        ((seconds,),) = bench.sql(cleared)
    if bench.sql(f"select count(*) from {SCHEMA}.runs where outcome = 'crashed'") != [(JOBS,)]:
        raise RuntimeError("not every orphan was recovered")
    return JOBS / seconds


def main() -> None:
    bench.report("kill -9 to rerun, a relay on the same host", rerun_seconds(True), "s")
    bench.report("kill -9 to rerun, by the 15 s lease", rerun_seconds(False), "s")
    bench.compare(
        "recover 100,000 orphaned runs", recovery_rate, drain=lambda: drain_plain(on_coroutine)
    )
