"""`group_concurrency` and `group_rate`."""

import asyncio
import random
from collections import Counter, defaultdict
from threading import Event, Timer

import pytest

from jobledger import InvalidRequest, Ledger, current_run, testing
from jobledger.core.outcomes import Outcome
from tests.features.agents.clients import Server
from tests.waiting import wait_until


def test_concurrency_is_reached_and_never_passed_by_three_relays(ledger):
    inside, most, gate = Counter(), Counter(), Event()

    @ledger.task(group_concurrency=2, backoff=0)
    async def sync(n: int):
        group = current_run().group
        inside[group] += 1
        most[group] = max(most[group], inside[group])
        while not gate.is_set():
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.002)
        inside[group] -= 1
        if n % 7 == 0 and current_run().attempt == 1:
            raise ValueError

    with ledger.relay(), ledger.relay(), ledger.relay():
        jobs = ledger.submit_many(
            sync.using(group=("a", "b", None)[n % 3], queue=f"q{n % 2}").request(n)
            for n in range(60)
        )
        wait_until(lambda: inside == {"a": 2, "b": 2, None: 20})
        gate.set()
        for job in jobs:
            job.result(30)
    assert (most["a"], most["b"]) == (2, 2)


def test_a_rate_holds_in_every_window_and_an_idle_exit_waits_for_it(ledger, declare, fill, sql):
    task = declare(group_rate=(3, 0.2))
    for queue in ("q", "r"):
        fill(task, "ab" * 5, queue=queue)
    with ledger.relay():
        ledger.relay().run(until_idle=True)
        assert sql("select 1 from jobs where generation = 0") == []
    for group in "ab":
        query = "select started_at from runs join jobs on id = job_id where group_name = %s"
        starts = sorted(at.timestamp() for (at,) in sql(query, group))
        assert min(b - a for a, b in zip(starts, starts[3:], strict=False)) >= 0.2


def test_the_window_slides(ledger, declare, fill, claimer):
    fill(task := declare(group_rate=(3, 100)), "aa")
    relay = claimer()
    assert relay.groups(9) == "aa"
    testing.advance(ledger, 60)
    jobs = fill(task, "aaaaa")
    assert relay.groups(9) == "a"
    assert jobs[-1].snapshot().waiting_on == "limit: group_rate"
    for seconds, started in (30, ""), (11, "aa"), (60, "a"):
        testing.advance(ledger, seconds)
        assert relay.groups(9) == started


def test_old_starts_are_forgotten_and_a_clock_that_steps_back_stalls_no_group(
    ledger, declare, fill, claimer, sql
):
    fill(declare(group_rate=(1, 100)), "aa")
    relay = claimer()
    assert relay.groups(9) == "a"
    sql("select _shift_clock(-86400)")
    sql("select _forget_group_starts(10)")
    assert relay.groups(9) == ""
    testing.advance(ledger, 101)
    sql("select _forget_group_starts(10)")
    assert sql("select 1 from _group_start") == []
    assert relay.groups(9) == "a"


@pytest.mark.parametrize("outcome", [Outcome.DONE, Outcome.FAILED, Outcome.RELEASED])
def test_any_end_frees_the_slot(declare, fill, claimer, outcome):
    jobs = fill(declare(group_concurrency=1, backoff=60), "aa")
    relay = claimer()
    running = relay.claim(9)
    assert (len(running), jobs[1].snapshot().waiting_on) == (1, "limit: group_concurrency")
    relay.end(running, outcome)
    assert relay.groups(9) == "a"


def test_a_job_that_is_handed_back_uses_none_of_the_rate(ledger, declare, fill, claimer):
    fill(declare(group_rate=(4, 100)), "a" * 12)
    relay = claimer()
    first, second = relay.claim(1), relay.claim(2)
    testing.advance(ledger, 50)
    relay.claim(1)
    relay.end(first + second[:1], Outcome.RELEASED)
    assert relay.groups(9) == "aa"
    # Of the first three claims, only one start is left to leave the window.
    testing.advance(ledger, 51)
    assert relay.groups(9) == "a"
    relay.end(second[1:], Outcome.RELEASED)
    assert relay.groups(9) == ""


@pytest.mark.parametrize("group", ["a", "-"])
def test_nor_does_it_use_the_fleets_rate(ledger, declare, fill, claimer, group):
    fill(declare(global_rate=(4, 100)), group * 12)
    relay = claimer()
    first, second = relay.claim(1), relay.claim(3)
    testing.advance(ledger, 50)
    relay.end(first + second[:1], Outcome.RELEASED)
    relay.end(second[1:2], Outcome.STOPPED)
    assert len(relay.claim(9)) == 2
    # A start that has left the window makes no room a second time.
    testing.advance(ledger, 51)
    assert len(relay.claim(9)) == 2
    relay.end(second[2:], Outcome.RELEASED)
    assert relay.claim(9) == []


def test_slots_that_died_with_a_relay_come_back(declare, fill, claimer, sql, drain):
    fill(declare(group_concurrency=2), "aaaa")
    relay = claimer()
    assert relay.groups(9) == "aa"
    sql("select declare_dead(%s)", relay.id)
    drain()
    assert sql("select distinct state from jobs") == [("done",)]


def test_each_task_has_its_own_limit_and_the_fleets_holds_as_well(declare, fill, claimer):
    fill(declare(group_concurrency=2, global_concurrency=5), "aaabbb---")
    fill(declare("other", group_concurrency=1), "aa")
    relay = claimer()
    assert Counter(relay.groups(20)) == {"a": 3, "b": 2, "-": 1}
    assert relay.groups(20) == ""


def test_a_blocked_groups_priority_starves_no_one(declare, fill, claimer):
    task, other = declare(group_concurrency=1), declare("other")
    fill(task, "aaa", priority=9)
    fill(other, "--", priority=5)
    fill(task, "b")
    relay = claimer()
    assert [relay.groups(1) for _ in range(5)] == ["a", "-", "-", "b", ""]


def test_a_deploy_that_raises_the_limit_unblocks_the_groups(
    ledger, declare, fill, claimer, postgres_url, sql
):
    fill(declare(group_rate=(1, 3600)), "aabb")
    assert claimer().groups(9) == "ab"
    deployed = Ledger(postgres_url, ledger.schema)
    deployed.task(name="sync")(lambda text="": None)
    assert len(testing.drain(deployed)) == 2
    deployed.close()


def test_outside_agents_take_turns_and_keep_the_limits(ledger, postgres_url):
    with Server(postgres_url, ledger.schema) as server:
        ledger.admin.limit_group("b", concurrency=1)
        for group in "aaaabb":
            server.submit(group_name=group)
        agent = server.agent()
        assert [run.group_name for run in agent.claim(limit=2, wait=20)] == ["a", "b"]
        assert [run.group_name for run in agent.claim(limit=9, wait=20)] == ["a"] * 3


def test_an_agent_s_claim_waits_out_another_claim_of_its_task(ledger, postgres_url, sql):
    with Server(postgres_url, ledger.schema) as server:
        sql("select pg_advisory_lock(_lock_id('limit work'))")
        job_id, agent = server.submit(group_name="a"), server.agent()
        assert agent.claim() == []
        unlock = Timer(0.3, sql, ["select pg_advisory_unlock_all()"])
        unlock.start()
        assert [run.job_id for run in agent.claim(wait=20)] == [job_id]
        unlock.join()


def test_seeded_events_pass_no_limit_and_leave_no_room_unused(ledger, declare, claimer):
    """After each step, a claim with room for all must start just what a count allows."""
    task, chance = declare(group_concurrency=3, group_rate=(5, 1000)), random.Random(16)
    relays, now = [claimer(), claimer()], 0
    ready, live, starts = defaultdict(set), [], defaultdict(list)
    paused, concurrency = set(), defaultdict(lambda: 3)
    for _ in range(150):
        group = chance.choice("abcd")
        match chance.randrange(8):
            case 0 | 1 | 2:
                for _ in range(chance.randrange(1, 5)):
                    options = {"queue": chance.choice("qr"), "priority": chance.randrange(3)}
                    ready[group].add(task.using(group=group, **options).submit().id)
            case 3:
                testing.advance(ledger, 600)
                now += 600
            case 4 if ready[group]:
                ledger.job(ready[group].pop()).cancel()
            case 5:
                (ledger.admin.resume_group if group in paused else ledger.admin.pause_group)(group)
                paused ^= {group}
            case 6:
                concurrency[group] = chance.randrange(1, 5)
                ledger.admin.limit_group(group, concurrency=concurrency[group])
        for relay, claim in chance.sample(live, len(live) // 3):
            relay.end([claim])
            live.remove((relay, claim))
        allowed = Counter()
        for group in set(ready) - paused:
            running = sum(claim.group == group for _, claim in live)
            recent = sum(at > now - 1000 for at in starts[group])
            allowed[group] = min(len(ready[group]), concurrency[group] - running, 5 - recent)
        relay = chance.choice(relays)
        claims = relay.claim(chance.randrange(1, 4)) + relay.claim(100)
        assert Counter(claim.group for claim in claims) == +allowed
        for claim in claims:
            ready[claim.group].remove(claim.job_id)
            starts[claim.group].append(now)
            live.append((relay, claim))
    assert sum(map(len, starts.values())) > 50


@pytest.mark.parametrize(
    "option", [{"group_concurrency": 0}, {"group_rate": 0}, {"group_rate": (1, 0)}]
)
def test_a_bad_limit_is_named(option):
    with pytest.raises(InvalidRequest, match=next(iter(option))):
        Ledger().task(**option)


def test_a_waiting_parent_leaves_its_slot_to_its_children(ledger, drain):
    @ledger.task(group_concurrency=1)
    def walk(depth: int) -> list[str]:
        run = current_run()
        run.sleep("rest", 0.01)
        below = run.call("below", walk.request(depth - 1)) if depth else []
        return [run.group, *below]

    first = walk.using(group="a").submit(2)
    second = walk.using(group="a", depends_on=[first]).submit(0)
    with ledger.relay():
        assert (first.result(20), second.result(20)) == (["a"] * 3, ["a"])
