"""Each checker passes a sound record, and fails one that is doctored against its promise."""

from collections import Counter
from random import Random

import pytest

from tests.chaos import checkers
from tests.chaos.faults import KINDS, plan_lanes
from tests.chaos.records import (
    Answer,
    Arrival,
    Call,
    Chunk,
    Evidence,
    Injection,
    Job,
    Order,
    Record,
    Report,
    Run,
    Write,
)
from tests.chaos.rig import DESTINATIONS

PLAIN, WRITER, PARENT, HELD, CANCELLED, FIRST, SECOND, TIMER, STREAM = range(1, 10)
REJECT, REPLACE, COALESCE, WAKE, MESSAGE = 10, 12, 14, 16, 18  # and the number after each
MEMBER, FINAL, ROLLED_BACK, FOLLOW_UP, TICK = range(20, 25)
FEW, METERED, POISON = 30, 40, 60
IN_GROUP, GROUP_METERED, FILLING = 70, 80, 90
WORKFLOW, PART, DEPENDANT = 110, 111, 113
HEALED, REPORTED = "freeze", "table-lock"


def add(evidence, n, task="in_thread", state="done", ran=True, **options):
    """Order `n` is job `n`. It is accepted at second n, and runs from n + 0.2 to n + 0.4."""
    evidence.orders.append(Order(n, task, job_id=n, acknowledged_at=n + 0.1, **options))
    result = [n, 1] if state == "done" else None
    evidence.jobs.append(Job(n, task, n, state, result, None, n, n + 0.5))
    if ran:
        evidence.runs.append(Run(n, 1, "done", n + 0.1, n + 0.5, None, "relay-0", task))
        evidence.calls.append(Call(n, 1, n, n + 0.2, n + 0.4))


def change(records, number, **fields):
    (index,) = [index for index, record in enumerate(records) if record[0] == number]
    records[index] = records[index]._replace(**fields)


def remove(records, number):
    records[:] = [record for record in records if record[0] != number]


def sound():
    e = Evidence()
    add(e, PLAIN)
    add(e, WRITER, "writes_late")
    add(e, PARENT, "has_follow_up")
    add(e, HELD, "at_most_once")
    add(e, CANCELLED, "writes_late", "cancelled", ran=False, cancel="cancelled")
    add(e, FIRST, key="k")
    add(e, SECOND, key="k")
    add(e, TIMER, delay=0.1)
    add(e, STREAM, "streams")
    for n in (REJECT, REJECT + 1):
        add(e, n, key="reject", on_busy="reject")
    add(e, REPLACE, state="cancelled", ran=False, key="replace", on_busy="replace")
    add(e, REPLACE + 1, key="replace", on_busy="replace")
    add(e, COALESCE, ran=False, key="coalesce", on_busy="coalesce")
    add(e, COALESCE + 1, key="coalesce", on_busy="coalesce")
    change(e.jobs, COALESCE, result=[COALESCE + 1, 1])
    add(e, WAKE, state="cancelled", ran=False, key="wake", wake="alarm", delay=5)
    add(e, WAKE + 1, key="wake", wake="alarm", delay=0.1)
    for n in (MESSAGE, MESSAGE + 1):
        add(e, n, "message", ran=False, key="m")
        e.writes.append(Write(n, "message", 1))
    add(e, MEMBER, batch="b")
    add(e, FINAL, "final", batch="b")
    e.orders.append(Order(ROLLED_BACK, "message", "m", fate="rolled back"))
    e.jobs.append(Job(FOLLOW_UP, "follow_up", PARENT, "done", None, None, 4, 5))
    e.jobs.append(Job(TICK, "tick", None, "done", None, None, 7.1, 8, slot=7))
    for n in range(FEW, FEW + 4):
        add(e, n, "few_at_once")
    for n in range(METERED, METERED + 11):
        add(e, n, "few_a_second")
    # Each limit is passed by two groups together, and by neither alone.
    for n in range(IN_GROUP, IN_GROUP + 4):
        add(e, n, "few_in_a_group", group="aabb"[n - IN_GROUP])
        change(e.calls, n, ended_at=IN_GROUP + 5)
    for n in range(GROUP_METERED, GROUP_METERED + 4):
        add(e, n, "few_a_second_in_a_group", group="aaab"[n - GROUP_METERED])
        change(e.runs, n, started_at=GROUP_METERED)
    for n in (FILLING, FILLING + 1):
        add(e, n, "few_in_a_group", group="a", fills_group=True)
        change(e.runs, n, started_at=FILLING)
    add(e, POISON, "kills_its_relay", "failed", ran=False)
    add(e, WORKFLOW, "workflow")
    e.jobs += [Job(PART + n, "part", WORKFLOW, "done", n, None, 110.2, 110.3) for n in range(2)]
    labels = ("result", "reserve", "ship", "part 0", "part 1")
    e.writes += [Write(WORKFLOW, label, 1) for label in labels]
    e.answers += [Answer(WORKFLOW, "second", "timeout")] * 2
    add(e, DEPENDANT, depends_on=[WORKFLOW])
    e.injections.append(Injection(HEALED, 0, 1, deadline=2, relay="relay-0", task="in_thread"))
    e.injections.append(Injection(REPORTED, 200, 240, deadline=230, cause="lock"))
    e.reports += [Report("relay-1", 203, "lock timeout"), Report("doctor", 201, "has locked")]
    e.writes += [Write(n, "result", 1) for n in (WRITER, PARENT, FINAL)]
    e.writes.append(Write(PARENT, "follow-up", 1))
    e.arrivals["redis"] = [Arrival(n, "m", f"id {n}") for n in (MESSAGE, MESSAGE + 1, MESSAGE)]
    e.chunks[STREAM] = [Chunk(1, [1, n]) for n in range(3)]
    e.records += [Record(PLAIN, 1, PLAIN + 0.3), Record(STREAM, 1, None)]
    return e


def rerun(e, n):
    e.runs.append(Run(n, 2, "done", 99, 100))
    e.calls.append(Call(n, 2, n, 99, 100))


def overlap_all(e):
    for n in range(FEW, FEW + 4):
        change(e.calls, n, ended_at=99)


def bunch_starts(e):
    for n in range(METERED, METERED + 11):
        change(e.runs, n, started_at=n / 20)


def move_to_group(e, n, group):
    next(order for order in e.orders if order.n == n).group = group


DOCTORED = {
    "no_job_is_lost": [lambda e: remove(e.jobs, PLAIN), lambda e: change(e.jobs, PLAIN, n=99)],
    "no_job_is_doubled_or_rolled_back_yet_kept": [
        lambda e: e.jobs.append(e.jobs[0]._replace(id=99)),
        lambda e: e.jobs.append(e.jobs[0]._replace(id=99, n=ROLLED_BACK)),
    ],
    "every_job_ends_as_it_should": [
        lambda e: change(e.jobs, PLAIN, state="pending"),
        lambda e: change(e.jobs, FOLLOW_UP, state="failed"),
        lambda e: change(e.jobs, CANCELLED, state="done"),
        lambda e: change(e.jobs, POISON, state="pending"),
    ],
    "no_replay_gets_another_answer": [
        lambda e: e.answers.append(Answer(WORKFLOW, "second", "2")),
        lambda e: e.answers.append(Answer(WORKFLOW, "first", "2")),
    ],
    "children_come_once_and_end_before_their_parent": [
        lambda e: change(e.jobs, PART, settled_at=199),
        lambda e: change(e.jobs, PART, n=PLAIN),
        lambda e: e.jobs.append(Job(99, "part", WORKFLOW, "done", 0, None, 110.2, 110.3)),
    ],
    "no_dependant_starts_early": [lambda e: change(e.calls, DEPENDANT, began_at=WORKFLOW)],
    "no_job_settles_twice": [lambda e: rerun(e, PLAIN)],
    "each_result_is_from_the_settling_run": [
        lambda e: change(e.runs, PLAIN, outcome="crashed"),
        lambda e: change(e.jobs, PLAIN, result=[WRITER, 1]),
    ],
    "each_call_is_one_recorded_run": [
        lambda e: e.calls.append(e.calls[0]),
        lambda e: remove(e.runs, PLAIN),
    ],
    "no_write_is_missing_or_doubled": [
        lambda e: e.writes.append(Write(WORKFLOW, "reserve", 2)),
        lambda e: remove(e.writes, WRITER),
        lambda e: e.writes.append(Write(WRITER, "result", 2)),
        lambda e: change(e.writes, WRITER, generation=2),
        lambda e: e.writes.append(Write(CANCELLED, "result", 1)),
        lambda e: e.writes.append(Write(ROLLED_BACK, "message", 1)),
    ],
    "each_follow_up_is_submitted_once": [
        lambda e: remove(e.jobs, FOLLOW_UP),
        lambda e: e.jobs.append(Job(99, "follow_up", PARENT, "done", None, None, 4, 5)),
        lambda e: change(e.jobs, PARENT, state="failed"),
    ],
    "no_replaced_run_records_anything": [
        lambda e: change(e.records, PLAIN, at=PLAIN + 0.6),
        lambda e: change(e.runs, STREAM, outcome="crashed"),
    ],
    "a_held_task_is_never_rerun": [lambda e: rerun(e, HELD)],
    "no_key_is_out_of_order": [lambda e: change(e.calls, SECOND, began_at=0, ended_at=1)],
    "no_key_has_two_live_runs": [lambda e: change(e.calls, FIRST, ended_at=SECOND + 0.3)],
    "reject_admits_one_job_at_a_time": [lambda e: change(e.jobs, REJECT, settled_at=99)],
    "the_newest_replacement_or_timer_runs": [
        lambda e: change(e.jobs, REPLACE + 1, state="cancelled"),
        lambda e: change(e.jobs, WAKE + 1, state="cancelled"),
    ],
    "a_coalesced_job_gets_a_later_result": [
        lambda e: change(e.jobs, COALESCE + 1, result=[COALESCE, 1]),
        lambda e: change(e.jobs, COALESCE, result=[COALESCE, 1]),
        lambda e: rerun(e, COALESCE),
    ],
    "no_timer_fires_early_or_once_superseded": [
        lambda e: change(e.calls, TIMER, began_at=TIMER + 0.05),
        lambda e: rerun(e, WAKE),
    ],
    "no_limit_is_exceeded": [overlap_all, bunch_starts],
    "no_group_passes_its_limits": [
        lambda e: move_to_group(e, IN_GROUP + 3, "a"),
        lambda e: move_to_group(e, GROUP_METERED + 3, "a"),
    ],
    "every_group_gets_all_of_its_slots_back": [
        lambda e: change(e.runs, FILLING + 1, started_at=FILLING + 1),
        lambda e: remove(e.runs, FILLING),
    ],
    "each_final_job_comes_once_and_last": [
        lambda e: remove(e.jobs, FINAL),
        lambda e: e.jobs.append(Job(99, "final", FINAL, "done", None, None, 98, 99)),
        lambda e: change(e.jobs, MEMBER, settled_at=99),
    ],
    "each_slot_has_one_job": [
        lambda e: remove(e.jobs, TICK),
        lambda e: e.jobs.append(Job(99, "tick", None, "done", None, None, 7.2, 8, slot=7)),
        lambda e: change(e.jobs, TICK, accepted_at=6.9),
    ],
    "a_stream_ends_with_the_whole_of_its_last_run": [
        lambda e: e.chunks[STREAM].pop(),
        lambda e: e.chunks[STREAM].append(Chunk(0, [0, 0])),
    ],
    "exactly_the_committed_messages_arrive": [
        lambda e: remove(e.arrivals["redis"], MESSAGE + 1),
        lambda e: e.arrivals["redis"].append(Arrival(ROLLED_BACK, "m", "id")),
    ],
    "first_arrivals_are_in_order": [lambda e: e.arrivals["redis"].pop(0)],
    "repeats_carry_the_same_id": [
        lambda e: e.arrivals["redis"].append(Arrival(MESSAGE, "m", "another")),
        lambda e: change(e.arrivals["redis"], MESSAGE + 1, id=f"id {MESSAGE}"),
    ],
    "every_fault_heals_or_is_reported": [
        lambda e: change(e.runs, PLAIN, ended_at=2.1),
        lambda e: change(e.runs, PLAIN, started_at=0.9),
        lambda e: change(e.runs, PLAIN, outcome="crashed"),
        lambda e: change(e.runs, PLAIN, relay="relay-1"),
        lambda e: change(e.runs, PLAIN, task="tick"),
        lambda e: remove(e.reports, "relay-1"),
        lambda e: remove(e.reports, "doctor"),
        lambda e: change(e.reports, "doctor", at=231),
        lambda e: change(e.reports, "relay-1", at=199),
        lambda e: change(e.reports, "relay-1", text="connection refused"),
        lambda e: change(e.injections, REPORTED, relay="relay-0"),
    ],
    "relays_ride_it_out_and_the_ledger_drains": [lambda e: e.incidents.append("a relay left")],
}


@pytest.mark.parametrize("check", checkers.CHECKERS, ids=lambda check: check.__name__)
def test_a_checker_tells_sound_from_doctored(check):
    assert list(check(sound())) == []
    for number, doctor in enumerate(DOCTORED[check.__name__]):
        evidence = sound()
        doctor(evidence)
        assert list(check(evidence)), f"doctoring {number} went unnoticed"


@pytest.mark.parametrize(("lapsed_at", "allowed"), [(SECOND, True), (SECOND + 0.25, False)])
def test_a_run_may_overlap_its_successor_only_past_its_lease(lapsed_at, allowed):
    evidence = sound()
    change(evidence.calls, FIRST, ended_at=99)
    change(evidence.runs, FIRST, lapsed_at=lapsed_at)
    assert (not list(checkers.no_key_has_two_live_runs(evidence))) == allowed


def test_the_seed_decides_the_plan():
    def plan(seed):
        return plan_lanes(Random(seed), 100, KINDS, DESTINATIONS)

    assert plan(1) == plan(1) != plan(2)
    kinds = [fault.kind for lane in plan(1).values() for fault in lane]
    assert len(kinds) == 100
    assert set(kinds) == set(KINDS)


@pytest.mark.parametrize("seed", range(5))
def test_a_thousand_faults_hold_twenty_failovers(seed):
    lanes = plan_lanes(Random(seed), 1000, KINDS, DESTINATIONS)
    kinds = Counter(fault.kind for lane in lanes.values() for fault in lane)
    assert kinds.total() == 1000
    assert kinds["failover"] >= 20
