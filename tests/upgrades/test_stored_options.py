"""Recovery and repairs follow the options that a dead relay stored, whichever release it ran."""

import json

import pytest

from tests.upgrades import app, catalog
from tests.waiting import wait_until


def crash(database, *requests):
    """A relay dies in these jobs, and in no other."""
    app.ledger.schedules.pause("each second")
    jobs = app.ledger.submit_many(requests)
    names = {job.snapshot().args["name"] for job in jobs}
    with database.relay(app.__name__) as relay:
        wait_until(lambda: names <= set(database.column("select name from starts")))
    database.sql("select jobledger.declare_dead(%s)", relay.incarnation)
    return jobs


def run_until_idle():
    app.ledger.relay().run(until_idle=True)


@pytest.mark.parametrize("recoverer", ["relay", "command"])
def test_missing_and_unknown_options_give_way_to_defaults(fresh, recoverer):
    tasks = (app.work, app.stepped, app.backs_off, app.limited, app.holds)
    *others, held = crash(fresh, *(task.request(task.name, ["hang"]) for task in tasks))

    table = catalog.private_table(fresh, "incarnation")
    stored = fresh.value(f"select tasks from {table}")
    stored["work"] = {}
    stored["stepped"] |= {"from_a_later_release": [1]}
    del stored["backs_off"]["backoff"]
    del stored["limited"]
    # The options that are there still count.
    stored["holds"] |= {"from_a_later_release": [1]}
    del stored["holds"]["backoff"]
    fresh.sql(f"update {table} set tasks = %s", json.dumps(stored))

    if recoverer == "command":
        assert fresh.cli("recover", "--apply", "--json")["done"] == {"rerun": 4, "hold": 1}
    with app.ledger.relay():
        wait_until(lambda: all(job.snapshot().state == "done" for job in others))
        wait_until(lambda: held.snapshot().waiting_on.startswith("held"))
    assert [(job.snapshot().failures, job.snapshot().crashes) for job in others] == [(0, 1)] * 4


@pytest.fixture
def two_on_a_key(fresh):
    """A crashed job that holds on a crash and on a failure, and the next job on its key."""
    (first,) = crash(fresh, app.holds.using(key="k").request("first", ["hang"]))
    return first, app.work.using(key="k").submit("second")


@pytest.mark.parametrize("marked_by_a_relay", [True, False])
def test_failing_a_held_job_keeps_its_key_shut(fresh, two_on_a_key, marked_by_a_relay):
    first, second = two_on_a_key
    if marked_by_a_relay:
        run_until_idle()
        assert first.snapshot().waiting_on.startswith("held")
    fresh.cli("recover", "--apply", "--held", "--fail")
    run_until_idle()
    assert (first.snapshot().state, second.snapshot().state) == ("failed", "pending")
    assert fresh.column("select kind from jobledger.faults where key = 'k'") == ["held_key"]

    assert fresh.value("select jobledger.release_key('k')") == "released"
    run_until_idle()
    assert second.result(0) == "second"


def test_releasing_the_key_of_a_held_job_opens_it(fresh, two_on_a_key):
    first, second = two_on_a_key
    run_until_idle()
    assert first.snapshot().waiting_on.startswith("held")
    assert fresh.value("select jobledger.release_key('k')") == "released"
    run_until_idle()
    assert (first.snapshot().state, second.result(0)) == ("failed", "second")
