"""A job that replaces or supersedes one of another task."""

from contextlib import closing

import pytest

from jobledger import Ledger
from jobledger.db.callers import acting_as
from jobledger.engine.admit.admission import decide_conflicts

AUDIT = "select action, job_id, subject, who, role, why from audit order by job_id"


@pytest.fixture
def decide(run):
    def decide():
        while run(decide_conflicts()).count:
            pass

    return decide


def states(*jobs):
    return [job.snapshot().state for job in jobs]


def test_only_another_tasks_jobs_go_into_the_audit(ledger, sql, role, decide, stranger, claim):
    theirs, ours = (ledger.ref(task).using(key="k") for task in ("theirs", "ours"))
    running = theirs.submit()
    claim(stranger("theirs"), "theirs")
    waiting, own = theirs.submit(), ours.submit()
    timer = theirs.using(key="t", wake="w", delay=600).submit()
    with closing(Ledger(role("submit"), ledger.schema)) as submitter:
        ref = submitter.ref("ours")
        newcomer = ref.using(key="k", on_busy="replace").submit()
        later = ref.using(key="t", wake="w", delay=600).submit()
    decide()
    assert running.snapshot().waiting_on == "stopping: cancel"
    assert states(waiting, own, timer) == ["cancelled"] * 3
    assert waiting.snapshot().error == f"replaced by job {newcomer.id}"
    assert sql(AUDIT) == [
        ("replace", running.id, "k", role.name, role.name, f"replaced by job {newcomer.id}"),
        ("replace", waiting.id, "k", role.name, role.name, f"replaced by job {newcomer.id}"),
        ("supersede", timer.id, "t", role.name, role.name, f"superseded by job {later.id}"),
    ]


def test_a_caller_who_is_held_to_tasks_displaces_no_other(ledger, sql, decide):
    theirs, ours = (ledger.ref(task).using(key="k") for task in ("theirs", "ours"))
    timer = {"key": "t", "wake": "w", "delay": 600}
    replaced = theirs.submit()
    spared = theirs.using(on_busy="replace").submit(), theirs.using(**timer).submit()
    with acting_as("a token", tasks=["ours"]):
        own = ours.submit(), ours.using(**timer).submit()
        newest = ours.using(on_busy="replace").submit(), ours.using(**timer).submit()
    decide()
    assert states(*spared, *newest) == ["pending"] * 4
    assert states(replaced, *own) == ["cancelled"] * 3
    assert sql(AUDIT) == []
