import signal
import tempfile

import pytest

from jobledger import JobFailed
from jobledger.core.retry import FAIL_AFTER_CRASHES, SEPARATE_AFTER_CRASHES
from tests.waiting import wait_until


@pytest.fixture
def recover(ledger, fleet, monkeypatch):
    """Requeues a dead relay's jobs at once, so that the next relay cannot claim them apart."""
    monkeypatch.setattr(tempfile, "tempdir", str(fleet.folder / "here"))
    return lambda: wait_until(ledger.admin.recovery().apply)


def test_a_neighbour_proves_a_death_and_finished_steps_stay(ledger, fleet, sql, writes, outcomes):
    victim = fleet.start()
    job = ledger.ref("stepping").using(key="k").submit(name="first")
    behind = ledger.ref("gated").using(key="k").submit(name="second")
    fleet.started("first")
    fleet.open("second")
    fleet.start()
    victim.kill()
    assert job.result(20) == [1, 2]
    assert behind.result(20) == 1
    assert job.snapshot().settled_at < behind.snapshot().settled_at
    assert outcomes(job) == ["crashed", "done"]
    assert (job.snapshot().failures, job.snapshot().crashes) == (0, 1)
    assert writes() == [("first", 2), ("second", 1), ("step", 1)]
    ended = sql("select ended_by from incarnations where id = %s", victim.incarnation)
    assert ended == [("proven_dead",)]


def test_on_another_host_the_lease_decides(ledger, fleet, sql, writes):
    victim = fleet.start(lease=1)
    job = ledger.ref("gated").submit(name="job")
    fleet.started("job")
    victim.kill()
    fleet.start(host="elsewhere")
    assert job.result(20) == 2
    assert writes() == [("job", 2)]
    query = "select ended_by, ended_at >= expires_at as late from incarnations where id = %s"
    assert sql(query, victim.incarnation) == [("lease_expired", True)]


def test_a_frozen_relay_blocks_no_one_and_changes_nothing(ledger, fleet, sql, writes, outcomes):
    frozen = fleet.start(lease=2)
    locking = ledger.ref("locking").submit(name="locking")
    late = ledger.ref("gated").submit(name="late")
    fleet.started("locking"), fleet.started("late")
    frozen.send_signal(signal.SIGSTOP)
    successor = fleet.start()
    assert (locking.result(20), late.result(20)) == (2, 2)
    successor.terminate()

    fleet.open("locking"), fleet.open("late"), fleet.open("after")
    frozen.send_signal(signal.SIGCONT)
    assert successor.wait(20) == 0
    assert ledger.ref("gated").submit(name="after").result(20) == 1
    frozen.terminate()
    assert frozen.wait(20) == 0
    assert writes() == [("after", 1), ("late", 2), ("locking", 2)]
    assert sql("select n from counter") == [(1,)]
    assert outcomes(locking) == outcomes(late) == ["crashed", "done"]
    lives = sql("select ended_by from incarnations where pid = %s order by started_at", frozen.pid)
    assert lives == [("lease_expired",), ("left",)]


def test_a_job_that_holds_is_not_prefetched_or_rerun_unasked(ledger, fleet, sql, writes):
    victim = fleet.start("--concurrency", 1)
    fleet.open("quick")
    quick = ledger.submit_many(ledger.ref("once").request(name="quick") for _ in range(20))
    held, waiting = ledger.submit_many(
        ledger.ref("once").request(name=n) for n in ("held", "quick")
    )
    fleet.started("held")
    quick[-1].result(20)
    victim.kill()
    fleet.start()
    assert waiting.result(20) == 1
    wait_until(lambda: held.snapshot().waiting_on.startswith("held"))
    assert sql("select 1 as found from faults where job_id = %s", held.id)
    assert ("held", 2) not in writes()
    assert held.retry() == "retried"
    assert held.result(20) == 2


@pytest.mark.parametrize("script", [False, True], ids=["spawned", "forked"])
def test_a_poison_job_fails_and_its_neighbours_finish(
    ledger, fleet, writes, outcomes, recover, script
):
    # One claim takes all of them, so they die together.
    requests = [ledger.ref("bystander").request(name=f"n{n}") for n in range(3)]
    *neighbours, poison = ledger.submit_many([*requests, ledger.ref("poison").request()])
    for _ in range(2):
        assert fleet.start(wait=False).wait(30) == -signal.SIGKILL
        recover()
    survivor = fleet.start(script=script)
    with pytest.raises(JobFailed, match="(?s)poison job.*3 times.*SIGKILL"):
        poison.result(40)
    assert outcomes(poison) == ["crashed", "crashed", "died", "died", "died"]
    for job in neighbours:
        job.result(20)
        assert job.snapshot().failures == 0
    assert writes() == [("n0", 3), ("n1", 3), ("n2", 3)]
    assert survivor.poll() is None


def test_a_job_that_ends_its_container_fails_and_its_neighbour_does_not(
    ledger, fleet, outcomes, recover
):
    poison, neighbour = ledger.submit_many(
        ledger.ref(task).request() for task in ("ends_its_container", "outlasts_relays")
    )
    for _ in range(FAIL_AFTER_CRASHES):
        relay = fleet.start(wait=False)
        (fleet.folder / "relay").write_text(str(relay.pid))
        assert relay.wait(30) == -signal.SIGKILL
        recover()
    with pytest.raises(JobFailed, match="poison job: 10 relays died"):
        poison.result(0)
    fleet.start()
    neighbour.result(20)
    assert outcomes(neighbour) == ["crashed"] * SEPARATE_AFTER_CRASHES + ["done"]


def test_sigterm_finishes_what_it_can_and_hands_back_the_rest(ledger, fleet, sql, outcomes):
    relay = fleet.start("--grace", 60)
    jobs = {
        name: ledger.ref(task).using(key=key).submit(name=name)
        for name, task, key in [
            ("finishes", "gated", None),
            ("thread", "locking", None),
            ("keyed", "gated", "a"),
            ("coroutine", "deaf", "b"),
            ("holds", "once", None),
        ]
    }
    for name in jobs:
        fleet.started(name)
    relay.terminate()
    fleet.open("finishes")
    assert jobs.pop("finishes").result(20) == 1
    relay.send_signal(signal.SIGINT)
    assert relay.wait(20) == 0
    assert [outcomes(job) for job in jobs.values()] == [["stopped"]] * 4
    assert sql("select ended_by from incarnations") == [("left",)]
    assert jobs.pop("holds").snapshot().waiting_on.startswith("held")
    fleet.start()
    assert [job.result(20) for job in jobs.values()] == [2, 2, 2]
