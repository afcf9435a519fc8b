"""Letting jobs through to the relays: due timers, turns on keys, and messages."""

from jobledger.core import step as core
from jobledger.core.owner import OnBusy
from jobledger.core.step import Command, Input, JobFacts, step
from jobledger.store.deciding import Loaded, Written, decide, opened_lanes
from jobledger.store.query import Operation, array, call

BATCH = 1000
ROUTED_BYTES = 8 * 1024 * 1024


def admit_jobs() -> Operation[Written]:
    ((handled, lanes),) = yield call("admit_jobs", BATCH)
    return Written(handled, lanes=opened_lanes(lanes))


def route_messages() -> Operation[Written]:
    ((routed,),) = yield call("route_messages", BATCH, ROUTED_BYTES)
    written = yield from admit_jobs()
    written.count += routed
    return written


def decide_contests() -> Operation[Written]:
    """Apply `replace` and `coalesce`, and cancel timers whose tag was set again."""
    ((signal_ids, contests),) = yield call("find_contests", BATCH)
    if not signal_ids:
        return Written()
    orders: dict[int, tuple[Command, str, str]] = {}
    timers: set[int] = set()
    for contest in contests or ():
        key, rivals = contest["key"], contest["rivals"]
        if contest["kind"] == "wake":
            newest = max([contest["job_id"], *rivals])
            superseded = set(rivals) - {newest} - orders.keys()
            timers |= superseded
            orders |= dict.fromkeys(
                superseded, (Command.CANCEL, f"superseded by job {newest}", key)
            )
            continue
        effect = step(JobFacts(), core.TAKEN, None, core.Join(OnBusy(contest["on_busy"]))).effect
        if isinstance(effect, core.Displace):
            merges = effect.command is Command.MERGE
            note = str(contest["job_id"]) if merges else f"replaced by job {contest['job_id']}"
            for rival in rivals:
                if not merges or rival not in orders:
                    orders[rival] = (effect.command, note, key)
            timers -= set(rivals)

    def choose(job: Loaded) -> tuple[Input, str] | None:
        # A held job may still be running, and a timer that has started has fired.
        if job.situation.stage == "held" or (job.job_id in timers and job.situation.session):
            return None
        return orders[job.job_id][:2]

    written, job_ids = Written(), list(orders)
    for start in range(0, len(job_ids), 5 * BATCH):
        written.add((yield from decide(job_ids[start : start + 5 * BATCH], choose)))
    undecided = list({orders[job_id][2] for job_id in written.missed})
    ((lanes,),) = yield call("close_contests", array(signal_ids), undecided)
    written.lanes += opened_lanes(lanes)
    written.count += not undecided
    return written


def add_subscription(name: str, pattern: str, queue: str) -> Operation[None]:
    words = {"*": "[^.]+", "#": ".+"}
    regex = r"\.".join(words.get(word, word) for word in pattern.split("."))
    yield call("add_subscription", name, pattern, f"^{regex}$", queue)
