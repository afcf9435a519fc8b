"""`depends_on`."""

from contextlib import closing
from types import SimpleNamespace

import psycopg
import pytest
from sqlalchemy import text

from jobledger import Fail, InvalidRequest, JobNotFound, Ledger, current_run, testing
from jobledger.engine.wait import review


@pytest.fixture
def note(ledger):
    @ledger.task
    def note(name: str) -> None:
        if name in note.broken:
            raise Fail(name)
        note.ran.append(name)

    note.ran, note.broken = [], set()
    return note


@pytest.fixture
def run_all(ledger):
    return lambda **options: testing.drain(ledger, raise_errors=False, **options)


def test_a_dependant_starts_once_all_are_done(ledger, note, run_all, sql):
    done, late = note.submit("done"), note.using(delay=60).submit("late")
    run_all()
    job = note.using(depends_on=[done, late.id, late]).submit("python")
    sql("""select submit('note', '{"name": "sql"}', depends_on => array[%s]::bigint[])""", job.id)
    note.using(depends_on=[]).submit("free")
    run_all()
    assert job.snapshot().waiting_on == f"depends on job {late.id}"
    testing.advance(ledger, 60)
    run_all()
    assert note.ran == ["done", "free", "late", "python", "sql"]
    assert sql("select 1 from outbox") == []


def test_a_failure_cancels_the_chain_and_a_retry_looks_again(note, run_all):
    note.broken = {"first"}
    slow, first = note.using(delay=3600).submit("slow"), note.submit("first")
    second = note.using(depends_on=[slow, first]).submit("second")
    third = note.using(depends_on=[second]).submit("third")
    for _ in range(2):
        run_all()
        assert second.snapshot().error == f"it depends on job {first.id}, which failed"
        assert third.snapshot().error == f"it depends on job {second.id}, which was cancelled"
        assert second.retry() == "retried"
    note.broken = set()
    first.retry(), third.retry()
    run_all()
    assert note.ran == ["first"] and second.snapshot().waiting_on == f"depends on job {slow.id}"


def test_it_joins_its_key_and_begins_to_expire_when_it_is_released(ledger, note, run_all):
    gate = note.using(delay=3600).submit("gate")
    job = note.using(depends_on=[gate], key="k", expires=60, on_busy="reject").submit("dependant")
    delayed = note.using(depends_on=[gate], delay=7200).submit("delayed")
    note.using(key="k", on_busy="reject").submit("later on its key")
    run_all()
    testing.advance(ledger, 3600)
    run_all()
    assert note.ran == ["later on its key", "gate", "dependant"] and job.result(0) is None
    assert delayed.snapshot().waiting_on.startswith("not due until")


def test_bad_prerequisites_are_refused_and_the_transaction_goes_on(note, connect, sql):
    db = connect()
    with pytest.raises(JobNotFound, match="no job 999 to depend on"):
        note.using(depends_on=[999], event_id="e", tx=db).submit("a")
    assert not note.using(event_id="e", tx=db).submit("a").duplicate
    for options, cause in (
        ({"depends_on": 7}, "a list of jobs or their IDs"),
        ({"depends_on": ["7"]}, "must be a whole number"),
        ({"depends_on": [SimpleNamespace(id=1)]}, "not a SimpleNamespace"),
        ({"depends_on": range(1, 10**12)}, "at most 10,000"),
        ({"depends_on": [1], "key": "k", "wake": "w"}, "depends_on or wake"),
    ):
        with pytest.raises(InvalidRequest, match=cause):
            note.using(**options)
    for ids, cause in (("{999}", "no job 999"), ("{null}", "holds a null"), ("{{1},{2}}", "flat")):
        with pytest.raises(psycopg.Error, match=cause):
            sql("select submit('note', depends_on => %s::bigint[])", ids)


def test_a_job_of_another_database_is_refused_though_its_id_exists(ledger, note, new_database):
    other = ledger.on(url := new_database())
    other.migrate()
    here, there = note.submit("here"), note.using(ledger=other).submit("there")
    assert here.id == there.id
    with pytest.raises(InvalidRequest, match="a job of another database"):
        ledger.submit_many([note.using(depends_on=[there]).request("a")])
    other.submit_many([note.using(depends_on=[there]).request("a")])
    other.close()

    with closing(Ledger(url, ledger.schema)) as never_connected:
        dependant = note.using(depends_on=[never_connected.job(there.id)])
    with pytest.raises(InvalidRequest, match="a job of another database"):
        dependant.submit("b")
    other.submit_many([dependant.request("b")])
    other.close()

    ledger.configure(url)
    with pytest.raises(JobNotFound, match="before configure"):
        note.using(depends_on=[here])


def test_a_batch_knows_a_dependant_however_its_prerequisite_is_given(ledger, note, run_all):
    first, batch = note.using(delay=60).submit("first"), ledger.batch("b")
    ways = first, first.id, first.snapshot()
    added = [batch.add([note.using(depends_on=[way]).request("member")]) for way in ways]
    assert added == [1, 0, 0]
    with pytest.raises(JobNotFound, match="no job 999 to depend on"):
        batch.add([note.using(depends_on=[999]).request("other")])
    with pytest.raises(InvalidRequest, match="not a BatchSnapshot"):
        note.using(depends_on=[batch.snapshot()])
    batch.seal(then=note.request("final"))
    assert run_all() == []
    testing.advance(ledger, 60)
    run_all()
    assert note.ran == ["first", "member", "final"]


def test_a_handler_can_chain_what_it_submits(ledger, note, run_all):
    @ledger.task
    def plan() -> None:
        first = note.submit("first")
        note.using(depends_on=[first, current_run().job_id], priority=9).submit("second")

    plan.submit()
    run_all()
    assert note.ran == ["first", "second"]


def test_a_prerequisite_is_not_pruned_under_its_dependant(ledger, note, connect, run_all):
    first, db = note.submit("first"), connect()
    job = note.using(depends_on=[first], tx=db, delay=60).submit("second")
    for end_transaction in (lambda: None, db.commit):
        end_transaction()
        run_all()
        ledger.admin.prune(0, states=["done"])
        assert first.snapshot().state == "done"
    testing.advance(ledger, 60)
    run_all()
    assert job.result(0) is None


def test_an_end_that_is_being_written_misses_no_dependant(note, connect, run_all):
    later, operator = note.using(delay=3600), connect()
    first, second = later.submit("first"), later.submit("second")
    operator.execute("select cancel(%s)", [second.id])
    job = note.using(depends_on=[first, second]).submit("dependant")
    run_all()
    operator.commit()
    run_all()
    assert job.snapshot().state == "cancelled"


def test_an_end_in_an_old_snapshot_misses_no_dependant(ledger, engine_for, sql):
    strict = Ledger(engine_for(isolation_level="REPEATABLE READ"), ledger.schema)
    later = strict.task(name="later")(lambda: None)

    @strict.task
    def first() -> None:
        run = current_run()
        run.db.execute(text("select 1"))
        later.using(depends_on=[run.job_id], tx=None).submit()
        strict._database.run(review.review_waits())

    first.submit()
    assert [ran.task for ran in testing.drain(strict)] == ["first", "later"]
    strict.close()


def test_many_dependants_of_one_job_are_released_in_pages(ledger, note, run_all, monkeypatch, sql):
    monkeypatch.setattr(review, "MAX_ROWS", 2)
    first = note.using(delay=60).submit("first")
    dependant = ledger.ref("elsewhere").using(depends_on=[first])
    ledger.submit_many([dependant.request()] * 35)
    run_all()
    testing.advance(ledger, 60)
    run_all()
    assert sql("select stage, count(*) from outbox group by 1") == [("ready", 35)]
