"""Groups take turns, however their jobs became ready."""

import re
from collections import Counter
from dataclasses import dataclass
from threading import Event

import pytest

from jobledger import current_run, testing
from jobledger.db.release import PACKAGE
from jobledger.engine.claim import lanes
from jobledger.engine.needs import ALL_NEEDS, Needs
from tests.waiting import wait_until


@pytest.mark.parametrize("room", [1, 2, 3, 7])
def test_each_group_gets_as_many_starts_and_no_group_counts_as_one(declare, fill, claimer, room):
    fill(declare(), "-" * 30 + "a" * 30 + "b" * 30 + "c" * 30)
    relay, served = claimer(), Counter()
    for _ in range(12):
        served.update(relay.groups(room))
        assert max(served.values()) - min(served[group] for group in "abc-") <= 1
    assert served == dict.fromkeys("abc-", 3 * room)


def test_a_groups_jobs_start_in_order_and_a_long_backlog_fills_the_room(declare, fill, claimer):
    jobs = fill(declare(), "a" * 50 + "bc")
    claims = claimer().claim(40)
    assert [claim.group for claim in claims[:3]] == ["a", "b", "c"]
    assert [c.job_id for c in claims if c.group == "a"] == [job.id for job in jobs[:38]]


@pytest.mark.parametrize("big", "a-")
def test_a_newcomer_gets_the_next_slot_but_newcomers_starve_no_one(declare, fill, claimer, big):
    fill(task := declare(), big * 50)
    relay = claimer()
    assert relay.groups(3) == big * 3
    fill(task, "n")
    assert relay.groups(1) + relay.groups(1) == "n" + big
    order = ""
    for newcomer in "pqrstu":
        fill(task, newcomer)
        order += relay.groups(1)
    assert big in order


def test_priority_comes_before_turns(declare, fill, claimer):
    task, other = declare(), declare("other")
    fill(task, "ab-")
    fill(task, "cc", priority=9)
    fill(other, "o", priority=7)
    fill(task, "-", priority=5)
    fill(task, "aa", priority=3)
    fill(task, "c", priority=-1)
    order = claimer().groups(20)
    assert (order[:6], sorted(order[6:9]), order[9:]) == ("cco-aa", ["-", "a", "b"], "c")


def test_a_priority_for_each_job_is_kept_to(ledger, declare, claimer):
    task = declare()
    priorities = [n * 37 % 101 for n in range(101)]
    ledger.submit_many(task.using(group=f"g{n % 4}", priority=n).request() for n in priorities)
    relay = claimer()
    assert [-c.rank for _ in range(6) for c in relay.claim(20)] == sorted(priorities, reverse=True)


def test_a_cancelled_job_lends_its_priority_to_no_other(declare, fill, claimer):
    task, other = declare(), declare("other")
    (urgent,) = fill(task, "a", priority=9)
    fill(task, "a", priority=-1)
    fill(task, "b")
    fill(other, "-", priority=5)
    relay = claimer()
    relay.admit()
    urgent.cancel()
    assert [relay.groups(1) for _ in range(4)] == ["-", "b", "a", ""]


def test_groups_whose_jobs_were_cancelled_hide_no_other(declare, fill, claimer, sql):
    fill(task := declare(), [f"gone {n}" for n in range(300)])
    relay = claimer()
    relay.admit()
    sql("select _repair_jobs('cancel', array_agg(id), null, null) from jobs")
    fill(task, "a")
    assert relay.groups(1) == "a"
    assert sql("select 1 from _group_turn") == []


def test_a_locked_job_delays_no_other_and_is_not_lost(ledger, declare, fill, claimer, connect):
    jobs = fill(declare(), "aaab")
    relay = claimer()
    with connect() as operator:
        operator.execute("select cancel(%s), cancel(%s)", (jobs[0].id, jobs[3].id))
        taken = [claim.job_id for _ in range(3) for claim in relay.claim(1)]
        assert taken == [jobs[1].id, jobs[2].id]
        operator.rollback()
    testing.advance(ledger, 1)
    assert {claim.job_id for claim in relay.claim(5)} == {jobs[0].id, jobs[3].id}


def test_a_job_that_commits_late_is_found(declare, fill, claimer, connect):
    task = declare()
    relay = claimer()
    with connect() as caller:
        late = [task.using(group=group, tx=caller).submit() for group in "ab"]
        fill(task, "aab")
        assert relay.groups(2) == "ab"
    assert {job.id for job in late} < {claim.job_id for claim in relay.claim(5)}


def test_a_claim_that_is_cut_short_by_its_bytes_loses_no_job(ledger, declare, claimer):
    task = declare(group_rate=(2, 3600))
    ledger.submit_many(task.using(group=group).request("x" * 1000) for group in "aabb")
    relay = claimer()
    assert [claim.group for claim in relay.claim(4, max_bytes=1500)] == ["a", "b"]
    assert sorted(relay.groups(4)) == ["a", "b"]


@pytest.mark.parametrize("runner", ["relay", "drain"])
def test_every_way_to_become_ready_reaches_the_line(ledger, sql, drain, runner):
    @ledger.task(backoff=0, group_concurrency=1)
    def sync(fails: bool = False):
        if fails and current_run().attempt == 1:
            raise ValueError

    sql("select submit(%s, group_name => 'before any relay')", sync.name)
    sync.using(group="timer", delay=60).submit()
    sync.using(group="backoff").submit(True)
    for group in ("key", "same key"):
        sync.using(group=group, key="k").submit()
    retried = sync.using(group="retried").submit()
    assert (retried.cancel(), retried.retry()) == ("cancelled", "retried")
    suspended = sync.using(group="resumed").submit()
    sql("select _suspend_jobs(%s::bigint[], 'test')", [suspended.id])
    batch = ledger.batch("members")
    batch.add(sync.using(group=f"member {n % 2}").request() for n in range(4))
    batch.seal(then=sync.using(group="final").request())
    testing.advance(ledger, 60)
    run_all = drain if runner == "relay" else lambda: testing.drain(ledger, raise_errors=False)
    run_all()
    assert sql("select id from jobs where state <> 'done'") == [(suspended.id,)]
    sql("select _resume_jobs(%s::bigint[], 'test')", [suspended.id])
    run_all()
    assert sql("select count(*) from jobs where state = 'done' and group_name <> ''") == [(12,)]
    assert sql("select 1 from _group_turn") == []


def test_each_function_that_makes_jobs_ready_announces_those_with_a_group():
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.sql"))
    bodies = dict(re.findall(r"(?ms)^create function (\w+)(.*?)\$\$;", source))
    makes_ready = r"_stage_for\(|set stage = 'ready'"
    silent = {n for n, sql in bodies.items() if re.search(makes_ready, sql)} - {
        name for name, sql in bodies.items() if "_announce_grouped" in sql
    }
    assert silent == {"_append_plain_jobs"}


def test_drain_takes_turns_too(ledger, declare, fill):
    jobs = fill(declare(), "--aaab")
    group_of = {job.id: group for job, group in zip(jobs, "--aaab", strict=True)}
    assert "".join(group_of[ran.job_id] for ran in testing.drain(ledger)) == "ab-a-a"


def test_a_relay_gives_its_next_slot_to_a_new_group(ledger, fill):
    started, gate = [], Event()

    @ledger.task
    def sync():
        started.append(current_run().group)
        gate.wait(20)

    fill(sync, "a" * 20)
    with ledger.relay(concurrency=1):
        wait_until(lambda: started)
        (new,) = fill(sync, "n")
        gate.set()
        new.result(20)
    assert started[:2] == ["a", "n"]


@dataclass
class Row:
    n: int


@pytest.mark.parametrize("runner", ["relay", "drain"])
def test_a_bulk_call_has_one_group_and_a_turn_fills_it(ledger, drain, runner):
    calls = []

    @ledger.bulk_task(size=10, linger=0)
    def index(rows: list[Row]) -> None:
        calls.append((current_run().group, len(rows), {row.n % 3 for row in rows}))

    ledger.submit_many(index.using(group=f"g{n % 3}").request(Row(n)) for n in range(60))
    drain() if runner == "relay" else testing.drain(ledger)
    assert sorted(calls) == [(f"g{n}", 10, {n}) for n in (0, 0, 1, 1, 2, 2)]


def test_a_relay_that_knows_no_groups_leaves_them_alone(declare, fill, drain, monkeypatch, sql):
    monkeypatch.setattr(lanes, "ALL_NEEDS", ALL_NEEDS - Needs.GROUP)
    grouped, plain = fill(declare(), "a-")
    drain()
    assert (grouped.snapshot().generation, plain.snapshot().state) == (0, "done")
    assert sql("select needs from _outbox") == [(Needs.GROUP,)]
