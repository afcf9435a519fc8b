"""Lanes whose priorities interleave are claimed together, and start in strict order."""

from random import Random

import pytest

from jobledger.engine.claim.claims import claim_jobs, survey_outbox
from jobledger.engine.claim.lanes import Lanes
from jobledger.relay import claimer

pytestmark = pytest.mark.usefixtures("keep_claimed_jobs")


@pytest.fixture
def started():
    return []


@pytest.fixture
def declare(ledger, started):
    def declare(name, **options):
        @ledger.task(name=name, **options)
        async def note(priority: int, padding: str = ""):
            started.append(priority)

        return note

    return declare


def test_a_claim_takes_many_priorities(ledger, declare, started, monkeypatch):
    sizes = []

    def counted(*arguments):
        claims = yield from claim_jobs(*arguments)
        sizes.append(len(claims))
        return claims

    monkeypatch.setattr(claimer, "claim_jobs", counted)
    tasks = declare("even"), declare("odd")
    ledger.submit_many(tasks[n % 2].using(priority=n).request(n) for n in range(2000))
    ledger.relay().run(until_idle=True)
    assert started == list(reversed(range(2000)))
    assert len([size for size in sizes if size]) < 200


@pytest.mark.parametrize("concurrency", [1, 7, None])
def test_uneven_lanes_start_in_order(ledger, declare, started, concurrency):
    random, tasks = Random(concurrency or 0), [declare(name) for name in "abcd"]
    priorities = [random.choice([50, random.randrange(100)]) for _ in range(300)]
    ledger.submit_many(
        random.choices(tasks, [20, 5, 1, 1])[0].using(priority=n).request(n) for n in priorities
    )
    ledger.relay(concurrency=concurrency).run(until_idle=True)
    assert started == sorted(priorities, reverse=True)


def test_a_claim_that_is_cut_short_takes_the_highest(ledger, declare, started):
    tasks, padding = (declare("even"), declare("odd")), "x" * 500_000
    for n in range(24):
        tasks[n % 2].using(priority=n).submit(n, padding)
    ledger.relay().run(until_idle=True)
    assert started == list(reversed(range(24)))


def test_nothing_is_claimed_past_a_job_that_needs_a_free_slot(ledger, declare):
    tasks = declare("a"), declare("b"), declare("limited", global_concurrency=5)
    for task, priority in zip([0, 1, 0, 2, 1, 0], range(6, 0, -1), strict=True):
        tasks[task].using(queue="q", priority=priority).submit(priority)
    lanes = Lanes({name: spec.rules for name, spec in ledger._registry.tasks.items()}, None)
    lanes.reset(ledger._database.run(survey_outbox(None)))
    chosen = ledger._database.run(lanes.peek_and_share(list(lanes.open.values()), 100, 100))
    assert {lane.task: lane.quota for lane in chosen} == {"a": 2, "b": 1}
