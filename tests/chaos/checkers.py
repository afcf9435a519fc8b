"""The promises. Each checker reads the evidence and yields what breaks its promise.

They import nothing from jobledger, so that they cannot share its mistakes.
"""

import math
from bisect import bisect_left
from collections import Counter
from itertools import pairwise

from tests.chaos.records import (
    CHUNKS,
    CONCURRENCY,
    GROUP_CONCURRENCY,
    GROUP_RATE,
    PARTS,
    RATE,
    grouped,
)

CHECKERS = []

_STEPS = ["result", "step 1", "step 2"]
_ONLY_FOLLOW_UP = ("only_follows_up", "publishes", "follows_up_in_a_step", "records_in_child")
_FOLLOW_UPS = ("follow_up", "topic:follow.up")
_PARTS = [f"part {number}" for number in range(PARTS)]
# Only one release has `audit`, and a workflow that is cancelled keeps what its steps wrote.
_WORKFLOW_MAY_WRITE = {"audit", "reserve", "ship", *_PARTS}
# The rows that each task leaves when it is done.
_WRITES = {
    "in_child": ["result"],
    "writes_late": ["result"],
    "writes_early": ["result"],
    "fails_once": ["result"],
    "overruns_once": ["result"],
    "runs_until_stopped": ["result"],
    "has_follow_up": ["follow-up", "result"],
    **dict.fromkeys(_ONLY_FOLLOW_UP, ("follow-up",)),
    "in_bulk": ["bulk"],
    "has_steps": _STEPS,
    "has_async_steps": _STEPS,
    "workflow": ["result", "reserve", "ship", *_PARTS],
    "final": ["result"],
    "message": ["message"],
}
_FAILING = ("fails", "overruns", "kills_its_process", "kills_its_relay")
# A run with one of these outcomes was worked on and written down by its own relay.
_WORKED = ("done", "failed", "fatal", "timed_out", "abandoned")


def checker(function):
    CHECKERS.append(function)
    return function


@checker
def no_job_is_lost(evidence):
    for order in evidence.orders:
        job = evidence.job.get(order.job_id)
        if order.fate == "accepted" and (job is None or job.n != order.n):
            yield f"{order} is not in the ledger"


@checker
def no_job_is_doubled_or_rolled_back_yet_kept(evidence):
    accepted = {order.job_id for order, _ in evidence.accepted}
    for job in evidence.jobs:
        derived = job.task in (*_FOLLOW_UPS, "tick", "part") or job.task.startswith("deliver:")
        if job.id not in accepted and not derived:
            yield f"{job} answers to no accepted order"


@checker
def every_job_ends_as_it_should(evidence):
    allowed = {}
    for order, job in evidence.accepted:
        if order.cancel in ("cancelled", "stopping"):
            allowed[job.id] = {"cancelled"}
        elif order.cancel == "unknown" or order.on_busy == "replace" or order.wake:
            allowed[job.id] = {"cancelled", "done"}
        elif order.task in _FAILING:
            allowed[job.id] = {"failed"}
    cancelled = {job.n for job in evidence.jobs if job.state == "cancelled" and job.task != "part"}
    for job in evidence.jobs:
        if job.task == "part" and job.n in cancelled:
            allowed[job.id] = {"cancelled", "done"}
        if job.state not in (states := allowed.get(job.id, {"done"})):
            yield f"{job} should be {' or '.join(sorted(states))}"


@checker
def no_job_settles_twice(evidence):
    for job_id, runs in grouped(evidence.runs, lambda run: run.job_id).items():
        final = [run for run in runs if run.outcome in ("done", "fatal", "abandoned")]
        if final and final != [max(runs, key=lambda run: run.generation)]:
            yield f"job {job_id} ran on after it had settled: {runs}"


@checker
def each_result_is_from_the_settling_run(evidence):
    for order, job in evidence.accepted:
        if (
            job.state == "done"
            and order.task not in ("message", "in_bulk")
            and order.on_busy != "coalesce"
        ):
            n, generation = job.result
            run = evidence.run.get((job.id, generation))
            if n != order.n or run is None or run.outcome != "done":
                yield f"{job} has the result of {run}"


@checker
def each_call_is_one_recorded_run(evidence):
    for run, calls in Counter((call.job_id, call.generation) for call in evidence.calls).items():
        if calls > 1 or run not in evidence.run:
            yield f"job {run[0]}, generation {run[1]}: {calls} calls for {evidence.run.get(run)}"


@checker
def no_write_is_missing_or_doubled(evidence):
    writes = grouped(evidence.writes, lambda write: write.n)
    for order, job in evidence.accepted:
        found = writes.pop(order.n, [])
        labels = Counter(write.label for write in found)
        expected = Counter(_WRITES.get(order.task, []) if job.state == "done" else [])
        if order.task == "workflow":
            expected |= Counter(_WORKFLOW_MAY_WRITE & labels.keys())
        if missing := expected - labels:
            yield f"missing write: {job} lacks {list(missing)}"
        if extra := labels - expected:
            sort = "doubled" if extra.keys() <= expected.keys() else "stray"
            yield f"{sort} write: {job} has {found}"
        elif any(w.label == "result" and w.generation != job.result[1] for w in found):
            yield f"stray write: {job} did not commit with {found}"
    for found in writes.values():
        yield f"stray write: no job accounts for {found}"


@checker
def each_follow_up_is_submitted_once(evidence):
    found = Counter(job.n for job in evidence.jobs if job.task in _FOLLOW_UPS)
    parents = {
        job.n
        for job in evidence.jobs
        if job.task in ("has_follow_up", *_ONLY_FOLLOW_UP) and job.state == "done"
    }
    for n in found.keys() | parents:
        if found[n] != (n in parents):
            yield f"order {n} has {found[n]} follow-ups"


@checker
def no_replaced_run_records_anything(evidence):
    for record in evidence.records:
        run = evidence.run[record.job_id, record.generation]
        if record.at is None and run.outcome != "done":
            yield f"late progress: {run} reported last"
        elif record.at is not None and record.at > (run.ended_at or math.inf):
            yield f"late checkpoint: {run} recorded a step at {record.at}"


@checker
def no_replay_gets_another_answer(evidence):
    allowed = {"first": {"1"}, "second": {"2", "timeout"}, "parts": {"[0,1]"}}
    for (job_id, name), answers in grouped(evidence.answers, lambda answer: answer[:2]).items():
        values = {answer.value for answer in answers}
        if len(values) > 1 or not values <= allowed.get(name, values):
            yield f"job {job_id} got {sorted(values)} from {name}"


@checker
def children_come_once_and_end_before_their_parent(evidence):
    parts = grouped((job for job in evidence.jobs if job.task == "part"), lambda job: job.n)
    for order, job in evidence.accepted:
        its_parts = parts.pop(order.n, []) if order.task == "workflow" else []
        is_late = any((part.settled_at or math.inf) > (job.settled_at or 0) for part in its_parts)
        if is_late or len(its_parts) not in (0, PARTS):
            yield f"{job} has the children {its_parts}"
    for its_parts in parts.values():
        yield f"no workflow accounts for {its_parts}"


@checker
def no_dependant_starts_early(evidence):
    for order, job in evidence.accepted:
        for prerequisite in map(evidence.job.get, order.depends_on or ()):
            ended_at = prerequisite.settled_at or math.inf
            if any(call.began_at < ended_at for call in evidence.calls_of[job.id]):
                yield f"{job} began before {prerequisite} was done"


@checker
def a_held_task_is_never_rerun(evidence):
    for job in evidence.jobs:
        if job.task == "at_most_once" and len(calls := evidence.calls_of[job.id]) > 1:
            yield f"{job} was called again: {calls}"


def _live_calls(evidence, jobs):
    """The jobs' calls by their start, each cut off where its relay's lease ran out.

    Past that a call may overlap its successor, and only its writes are kept out.
    """
    live = []
    for job in jobs:
        for call in evidence.calls_of[job.id]:
            if run := evidence.run.get((call.job_id, call.generation)):
                end = min(call.ended_at or run.ended_at or math.inf, run.lapsed_at or math.inf)
                if call.began_at < end:
                    live.append(call._replace(ended_at=end))
    return sorted(live, key=lambda call: call.began_at)


def _by_key(evidence, wanted=lambda order: True):
    keyed = [
        (o, job) for o, job in evidence.accepted if o.key and o.task != "message" and wanted(o)
    ]
    return grouped(keyed, lambda pair: pair[0].key).items()


@checker
def no_key_is_out_of_order(evidence):
    for key, line in _by_key(evidence):
        for earlier, later in pairwise(_live_calls(evidence, [job for _, job in line])):
            if later.n < earlier.n:
                yield f"{key}: {later} came after {earlier}"


@checker
def no_key_has_two_live_runs(evidence):
    for key, line in _by_key(evidence):
        for earlier, later in pairwise(_live_calls(evidence, [job for _, job in line])):
            if later.began_at < earlier.ended_at:
                yield f"{key}: {later} overlaps {earlier}"


@checker
def reject_admits_one_job_at_a_time(evidence):
    for key, line in _by_key(evidence, lambda order: order.on_busy == "reject"):
        for (_, earlier), (_, later) in pairwise(line):
            if later.accepted_at < (earlier.settled_at or math.inf):
                yield f"{key}: {later} was accepted while {earlier} was pending"


@checker
def the_newest_replacement_or_timer_runs(evidence):
    for key, line in _by_key(evidence, lambda order: order.on_busy == "replace" or order.wake):
        if (newest := line[-1][1]).state != "done":
            yield f"{key}: nothing replaced {newest}"


@checker
def a_coalesced_job_gets_a_later_result(evidence):
    for key, line in _by_key(evidence, lambda order: order.on_busy == "coalesce"):
        results = {job.n: job.result for _, job in line if evidence.calls_of[job.id]}
        for _, job in line:
            if job.state != "done":
                continue
            leader = job.result[0]
            started_then_merged = job.n in results and leader != job.n
            if leader < job.n or results.get(leader) != job.result or started_then_merged:
                yield f"{key}: {job} has a result that is not its due"


@checker
def no_timer_fires_early_or_once_superseded(evidence):
    for order, job in evidence.accepted:
        for call in evidence.calls_of[job.id] if order.delay else ():
            if call.began_at < job.accepted_at + order.delay:
                yield f"{call} began before {job} was due"
    for key, line in _by_key(evidence, lambda order: order.wake):
        for (order, job), (newer, _) in pairwise(line):
            superseded = newer.acknowledged_at < job.accepted_at + order.delay
            if superseded and (job.state != "cancelled" or evidence.calls_of[job.id]):
                yield f"{key}: {job} fired after order {newer.n} had superseded it"


def _too_many_at_once(evidence, jobs, most):
    running = []
    for call in _live_calls(evidence, jobs):
        running = [other for other in running if other.ended_at > call.began_at] + [call]
        if len(running) > most:
            yield f"{len(running)} calls at once: {running}"


def _too_many_starts(evidence, jobs, most, period):
    # By the claims, since a frozen relay calls its handlers late. A claim is dated to within the
    # length of its statement, hence the tenth.
    metered = {job.id for job in jobs}
    runs = [run for run in evidence.runs if run.job_id in metered]
    # One that was handed back never started, and its place in the window went to another.
    starts = sorted(run.started_at for run in runs if run.outcome != "released")
    for first, one_too_many in zip(starts, starts[most:], strict=False):
        if one_too_many - first < period * 0.9:
            yield f"{most + 1} starts in the {one_too_many - first:.3f} s from {first}"


@checker
def no_limit_is_exceeded(evidence):
    jobs = grouped(evidence.jobs, lambda job: job.task)
    yield from _too_many_at_once(evidence, jobs["few_at_once"], CONCURRENCY)
    yield from _too_many_starts(evidence, jobs["few_a_second"], *RATE)


def _by_group(evidence, wanted):
    chosen = [(order, job) for order, job in evidence.accepted if wanted(order)]
    for pairs in grouped(chosen, lambda pair: pair[0].group).values():
        yield [job for _, job in pairs]


@checker
def no_group_passes_its_limits(evidence):
    for jobs in _by_group(evidence, lambda order: order.task == "few_in_a_group"):
        yield from _too_many_at_once(evidence, jobs, GROUP_CONCURRENCY)
    for jobs in _by_group(evidence, lambda order: order.task == "few_a_second_in_a_group"):
        yield from _too_many_starts(evidence, jobs, *GROUP_RATE)


@checker
def every_group_gets_all_of_its_slots_back(evidence):
    for jobs in _by_group(evidence, lambda order: order.fills_group):
        runs = [evidence.run.get((job.id, 1)) for job in jobs]
        if None in runs or max(r.started_at for r in runs) > min(
            r.ended_at or math.inf for r in runs
        ):
            yield f"these should have run together: {jobs}"


@checker
def each_final_job_comes_once_and_last(evidence):
    finals = grouped((job for job in evidence.jobs if job.task == "final"), lambda job: job.n)
    batches = grouped(evidence.accepted, lambda pair: pair[0].batch)
    for order in evidence.orders:
        if order.task == "final":
            members = [job for _, job in batches[order.batch] if job.task != "final"]
            last = max((job.settled_at or math.inf for job in members), default=0)
            found = finals[order.n]
            first_run = evidence.run.get((found[0].id, 1)) if len(found) == 1 else None
            if first_run is None or first_run.started_at < last:
                yield f"{order.batch} settled at {last}, and has the final jobs {found}"


@checker
def each_slot_has_one_job(evidence):
    ticks = [job for job in evidence.jobs if job.task == "tick"]
    if not ticks:
        yield "the schedule never fired"
    for slot, jobs in grouped(ticks, lambda job: job.slot).items():
        if len(jobs) > 1 or jobs[0].accepted_at < slot:
            yield f"the slot at {slot} has {jobs}"


@checker
def a_stream_ends_with_the_whole_of_its_last_run(evidence):
    for job_id, chunks in evidence.chunks.items():
        last = evidence.job[job_id].result[1]
        expected = []
        for generation, emitted in sorted(grouped(chunks, lambda c: c.generation).items()):
            if generation < last:
                expected += [(generation, [generation, n]) for n in range(len(emitted))]
        if chunks != expected + [(last, [last, n]) for n in range(CHUNKS)]:
            yield f"job {job_id}, done in generation {last}, has {chunks}"


@checker
def exactly_the_committed_messages_arrive(evidence):
    committed = {o.n for o in evidence.orders if o.task == "message" and o.fate == "accepted"}
    for name, arrivals in evidence.arrivals.items():
        arrived = {arrival.n for arrival in arrivals}
        yield from (f"{name}: message {n} never arrived" for n in committed - arrived)
        yield from (f"{name}: message {n} was never committed" for n in arrived - committed)


@checker
def first_arrivals_are_in_order(evidence):
    keys = {order.n: order.key for order in evidence.orders if order.task == "message"}
    for name, arrivals in evidence.arrivals.items():
        firsts = dict.fromkeys(arrival.n for arrival in arrivals)
        for key, line in grouped(firsts, keys.get).items():
            for earlier, later in pairwise(line):
                if key and later < earlier:
                    yield f"{name}, {key}: message {later} came after {earlier}"


@checker
def repeats_carry_the_same_id(evidence):
    for name, arrivals in evidence.arrivals.items():
        distinct = set(arrivals)
        for field in ("n", "id"):
            for value, count in Counter(getattr(arrival, field) for arrival in distinct).items():
                if count > 1:
                    yield f"{name}: {count} different messages have the {field} {value}"


def has_healed(fault, runs):
    """Whether what it stopped has since taken new work and finished it, in time."""
    return any(
        fault.ended_at <= run.started_at
        and run.outcome in _WORKED
        and run.ended_at <= fault.deadline
        and fault.relay in (None, run.relay)
        and fault.task in (None, run.task)
        for run in runs
    )


def missing_reports(fault, reports):
    sources = {
        report.source
        for report in reports
        if fault.began_at <= report.at <= fault.deadline and fault.cause in report.text
    }
    is_logged = fault.relay in sources if fault.relay else sources - {"doctor"}
    found = {"the log": is_logged, "doctor": "doctor" in sources}
    return [place for place in found if not found[place]]


@checker
def every_fault_heals_or_is_reported(evidence):
    runs = sorted(evidence.runs, key=lambda run: run.started_at)
    starts = [run.started_at for run in runs]
    for fault in evidence.injections:
        since = runs[bisect_left(starts, fault.ended_at) : bisect_left(starts, fault.deadline)]
        if not has_healed(fault, since) and (missing := missing_reports(fault, evidence.reports)):
            yield f"silent stall: nothing in {' or '.join(missing)} for {fault}"


@checker
def relays_ride_it_out_and_the_ledger_drains(evidence):
    yield from evidence.incidents


# What still holds for the jobs that an asynchronous standby had when it was promoted. The others
# count on calls and deliveries, which are not undone with the commits that were lost.
AFTER_LOST_COMMITS = [
    no_job_is_doubled_or_rolled_back_yet_kept,
    every_job_ends_as_it_should,
    no_job_settles_twice,
    each_result_is_from_the_settling_run,
    no_write_is_missing_or_doubled,
    each_follow_up_is_submitted_once,
    no_replaced_run_records_anything,
    each_slot_has_one_job,
    every_fault_heals_or_is_reported,
    relays_ride_it_out_and_the_ledger_drains,
]
