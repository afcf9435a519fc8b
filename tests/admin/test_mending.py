"""Repairs that name what the operator saw, that change a job, and that take many at once."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from jobledger import Fail, InvalidRequest, QueueFull, current_run
from jobledger.testing import advance
from tests.waiting import wait_until


def test_a_second_release_skips_no_other_job(ledger, sql, broken, drain):
    admin = ledger.admin
    first, second, _ = ledger.submit_many([broken.using(key="k").request()] * 3)
    drain()
    (seen,) = admin.faults()
    assert sql(seen.remedy) == [("released",)]
    drain()
    assert sql(seen.remedy) == [("stale",)]
    assert admin.release_key("k", job_id=first.id) == "stale"

    (seen,) = admin.faults()
    second.retry()
    drain()
    assert admin.release_key("k", job_id=second.id, revision=seen.revision) == "stale"
    assert sql("select job_id, waiting from owners") == [(second.id, 1)]


def test_of_two_operators_at_once_one_is_refused(ledger, sql, connect, broken, drain):
    job = broken.submit()
    drain()
    revision, first = job.snapshot().revision, connect()
    first.execute("select retry(%s, revision => %s)", [job.id, revision])
    with ThreadPoolExecutor() as pool:
        second = pool.submit(ledger.admin.repair, "cancel", str(job.id), revision=revision)
        third = pool.submit(ledger.admin.retry_job, job.id, args={}, revision=revision)
        wait_until(lambda: sql("select pid from pg_locks where not granted"))
        first.commit()
        assert second.result() == third.result() == "stale"
    assert (job.snapshot().state, len(ledger.admin.audit())) == ("pending", 1)


def test_a_relay_that_came_back_is_not_declared_dead(ledger, sql, stranger, claim):
    ledger.ref("t").submit()
    claim(relay := stranger("t"), "t")
    advance(ledger, 3600)
    (seen,) = ledger.admin.faults(kind="unrecovered_runs")
    renewed_at = ledger.admin.incarnation(str(relay)).renewed_at
    sql("update _incarnation set renewed_at = _now()")
    assert sql(seen.remedy) == [("stale",)]
    assert ledger.admin.declare_dead(str(relay), renewed_at=renewed_at) == "stale"


def test_retry_with_new_arguments_and_from_a_step(ledger, sql, drain):
    calls = []

    @ledger.task
    def ship(to: str, weight: int = 0):
        for name in ("pay", "label", "post"):
            current_run().step(name, lambda name=name: calls.append(name) or to)
        if to == "nowhere":
            raise Fail(to)
        return weight

    admin, job = ledger.admin, ship.submit("nowhere")
    assert admin.retry_job(job.id, args={"to": "early"}) == "already_pending"
    drain()
    with pytest.raises(InvalidRequest, match="no step 'lable'; it has 'pay', 'label', 'post'"):
        admin.retry_job(job.id, args={"to": "lost"}, from_step="lable")
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="JSON object"):
        sql("select retry(%s, args => '[1]')", job.id)
    assert (job.snapshot().args, admin.audit()) == ({"to": "nowhere"}, [])

    assert (
        admin.retry_job(job.id, args={"to": "Oslo", "weight": 2**70}, from_step="label")
        == "retried"
    )
    drain()
    assert (job.result(0), calls[3:]) == (2**70, ["label", "post"])
    (entry,) = admin.job(job.id).audit
    assert entry.old_values == {
        "args": {"to": "nowhere"},
        "steps": {"label": "nowhere", "post": "nowhere"},
    }
    assert sql("select retry(%s, from_step => 'pay')", job.id) == [("already_settled",)]
    assert len(admin.steps(job.id)) == 3


def test_new_arguments_need_the_access_to_submit_and_old_ones_stay_hidden(connect, broken, drain):
    job, role = broken.submit("secret"), f"role_{uuid.uuid4().hex}"
    drain()
    connection = connect()
    connection.execute(f"create role {role}; create role {role}_reads")
    connection.execute(
        f"select grant_access('{role}', 'repair'), grant_access('{role}_reads', 'read')"
    )
    mend = f"set role {role}; select retry({job.id}, args => '{{}}')"
    with (
        pytest.raises(psycopg.errors.InsufficientPrivilege, match="submit"),
        connection.transaction(),
    ):
        connection.execute(mend)
    connection.execute(f"set role {role}_reads")
    assert connection.execute("select summary, failed from errors").fetchall() == [("(hidden)", 1)]
    assert connection.execute("select runs from task_stats, (select from tasks) t").fetchone() == (
        1,
    )
    connection.execute(f"reset role; select grant_access('{role}', 'submit'); {mend}")
    assert connection.execute("select old_values from audit").fetchone()[0]["args"]
    connection.execute(f"set role {role}_reads")
    assert connection.execute("select old_values from audit").fetchall() == [(None,)]
    connection.rollback()


def test_a_bulk_repair_is_one_entry_and_spares_what_came_after_its_preview(ledger, monkeypatch):
    monkeypatch.setattr("jobledger.admin.job_repairs.REPAIR_CHUNK", 2)
    admin, progress = ledger.admin, []
    admin.pause("earlier", who="bob")
    jobs = ledger.submit_many([ledger.ref("t").request()] * 5)
    seen, ids = admin.preview("cancel", task="t"), admin.job_ids(task="t")
    later = ledger.ref("t").submit()
    assert admin.cancel(id=later.id, among=ids) == {"no_longer_matching": 5}
    assert admin.cancel(task="t", last_id=seen.last_id, dry_run=True) == {"matched": 5}
    answers = admin.cancel(task="t", among=ids, on_progress=lambda *p: progress.append(p))
    assert (seen.jobs, answers, progress[-1]) == (5, {"cancelled": 5}, (5, 5))
    assert later.snapshot().state == "pending"
    entry, earlier = admin.audit()
    assert (entry.job_id, entry.jobs, entry.subject) == (None, 5, "task=t state=pending")
    assert admin.job(jobs[0].id).audit == admin.audit(action="cancel") == [entry]
    assert admin.audit(who="bob") == [earlier]
    assert admin.retry(audit_id=entry.id, state="cancelled") == {"retried": 5}


def test_a_bulk_retry_spares_a_job_that_was_cancelled_meanwhile(ledger, drain, monkeypatch):
    @ledger.task(backoff=600)
    async def charge():
        raise OSError

    monkeypatch.setattr("jobledger.admin.job_repairs.REPAIR_CHUNK", 2)
    *_, refunded = ledger.submit_many([charge.request()] * 4)
    drain()
    answers = ledger.admin.retry(task="charge", on_progress=lambda *_: refunded.cancel())
    assert answers == {"retried": 3, "no_longer_matching": 1}
    assert refunded.snapshot().state == "cancelled"


def test_mended_arguments_are_checked_where_the_task_is_known(ledger, broken, drain):
    job = broken.submit()
    drain()
    for args in {"value": 7}, {"valeu": "x"}:
        with pytest.raises(InvalidRequest, match="arguments of broken"):
            ledger.admin.retry_job(job.id, args=args)
    assert (job.snapshot().state, ledger.admin.audit()) == ("failed", [])


def test_a_task_of_this_ledger_is_known_before_any_relay_has_run(ledger, echo):
    ledger.admin.check_names(task="echo")
    with pytest.raises(InvalidRequest, match="did you mean 'echo'"):
        ledger.admin.check_names(task="ecko")


def test_cancelling_a_batch_is_one_entry(ledger):
    batch = ledger.batch("b")
    batch.add([ledger.ref("t").request(n=n) for n in range(2001)])
    assert batch.cancel() == 2001
    assert [(row.action, row.subject, row.jobs) for row in ledger.admin.audit()] == [
        ("cancel_batch", "b", 2001)
    ]


def test_a_job_by_hand_is_in_the_audit(ledger, sql, echo, drain):
    admin = ledger.admin
    given = {"key": "k", "event_id": "e", "context": {"by": "hand"}, "delay": 0, "priority": 3}
    id_ = admin.submit("echo", {"value": "hi"}, why="lost order", **given)
    assert admin.submit("echo", {"value": "hi"}, **given) == id_
    drain()
    assert ledger.job(id_).result(0) == "hi"
    assert [(row.action, row.job_id, row.why) for row in admin.audit()] == [
        ("submit", id_, "lost order")
    ]
    sql("select bound_queue('small', 1), submit('t', queue => 'small')")
    with pytest.raises(QueueFull):
        admin.submit("t", queue="small")
