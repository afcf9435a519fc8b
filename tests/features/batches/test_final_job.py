"""The final job is suspended from the seal until its batch has finished."""

import io

import pytest

from jobledger import Busy, LedgerError, QueueFull, ResultTimeout, current_run
from jobledger.testing import advance, drain


@pytest.fixture
def seal(ledger, echo):
    """Seals a batch whose one member is due in a minute, and gives its final job."""

    def seal(**options):
        batch = ledger.batch("b")
        batch.add([echo.using(delay=60).request("member")])
        batch.seal(echo.using(**options).request("final"))
        return ledger.job(batch.snapshot().final_job_id)

    return seal


@pytest.fixture
def after(ledger):
    def after(seconds):
        advance(ledger, seconds)
        return [ran.result for ran in drain(ledger)]

    return after


def test_it_shows_as_waiting_and_a_signal_does_not_release_it(ledger, seal, after, sql):
    final = seal()
    assert seal() == final and final.snapshot().waiting_on == "batch b"
    assert [job.id for job in ledger.admin.jobs(waiting_on="batch")] == [final.id]
    assert sql("select kind from outbox where stage = 'batch'") == [("start",)]
    final.send("early")
    assert (final.retry(), after(0)) == ("already_pending", [])
    assert after(60) == ["member", "final"]
    assert ledger.admin.waits(final.id)[0].ended_at and sql("table outbox") == []


@pytest.mark.parametrize("retried_first", [True, False])
def test_cancelled_and_retried_it_still_follows_the_members(ledger, seal, after, retried_first):
    final = seal()
    assert final.cancel() == "cancelled"
    if not retried_first:
        assert after(60) == ["member"] and ledger.batch("b").wait(0).state == "finished"
    assert final.retry() == "retried"
    assert [after(0), after(60)] == (
        [[], ["member", "final"]] if retried_first else [["final"], []]
    )


@pytest.mark.parametrize("change", ["cancel", "retry"])
def test_the_batch_finishes_only_once_a_repair_of_it_has_ended(ledger, seal, connect, sql, change):
    final, batch = seal(), ledger.batch("b")
    if change == "retry":
        final.cancel()
    with connect() as operator:
        operator.execute(f"select {change}(%s)", [final.id])
        batch.cancel()
        assert sql("select _count_batches(10)") == [(0,)]
        with pytest.raises(ResultTimeout):
            batch.wait(0)
    assert [ran.result for ran in drain(ledger)] == ["final"] * (change == "retry")
    assert batch.wait(0).final_job_id == final.id


def test_its_delay_and_expiry_count_from_its_release(ledger, seal, after):
    final = seal(delay=30, expires=10)
    assert [after(45), after(600), after(25), after(6)] == [[], ["member"], [], ["final"]]
    assert final.snapshot().state == "done"


@pytest.mark.parametrize("options", [{"on_busy": "replace"}, {"wake": "w"}])
def test_it_displaces_others_on_its_key_only_at_its_release(ledger, seal, after, options):
    rival = ledger.ref("unserved").using(key="k", **options).submit()
    seal(key="k", **options)
    assert (after(0), rival.snapshot().state) == ([], "pending")
    assert (after(60), rival.snapshot().state) == (["member", "final"], "cancelled")


def test_it_waits_for_its_prerequisites_too(echo, seal, after):
    early, late = (echo.using(delay=delay).submit(str(delay)) for delay in (30, 90))
    seal(depends_on=[early, late])
    assert [after(30) for _ in range(3)] == [["30"], ["member"], ["90", "final"]]


def test_a_batch_that_was_sealed_without_accepting_it_gets_it_once(ledger, seal, after, sql):
    final = seal()
    for table in "_outbox", "_wait":
        sql(f"delete from {table} where job_id = %s", final.id)
    sql("delete from _job where id = %s", final.id)
    sql("update _batch set final_job_id = null")
    assert [after(0), after(60)] == [[], ["member", "final"]]


@pytest.mark.parametrize("second", [None, "one", "two"])
def test_an_import_that_grows_before_it_finishes_runs_one_final_job(ledger, echo, after, second):
    for rows, then in (1, "one"), (2, second):
        source = io.BytesIO(b'{"value": "member"}\n' * rows)
        ledger.batch("b").add_file(echo, source, then=then and echo.request(then))
    assert after(0) == ["member", "member", second or "one"]
    assert ledger.admin.count(state="pending") == 0


def test_its_prerequisites_must_exist_and_are_kept_from_pruning(ledger, echo, seal, after):
    with pytest.raises(LedgerError, match="987654"):
        seal(depends_on=[987654])
    seal(depends_on=[echo.submit("early")])
    assert after(0) == ["early"]
    advance(ledger, 30)
    ledger.admin.prune(older_than=1)
    assert after(30) == ["member", "final"]


@pytest.fixture
def grow(ledger, echo):
    def grow(rows, then=None):
        source = io.BytesIO(b'{"value": "member"}\n' * rows)
        return ledger.batch("b").add_file(echo, source, then=then).added

    return grow


def test_released_but_not_started_it_runs_once_after_longer_input(echo, grow, after):
    grow(1, echo.using(delay=30).request("final"))
    assert (after(0), grow(2)) == (["member"], 1)
    assert [after(0), after(60)] == [["member"], ["final"]]


def test_longer_input_is_refused_while_it_runs_or_is_suspended(ledger, grow, after):
    @ledger.task
    def final():
        with pytest.raises(Busy, match="under way"):
            grow(2)
        current_run().sleep("rest", 30)
        return "final"

    grow(1, final.request())
    after(0)
    with pytest.raises(Busy, match="under way"):
        grow(2)
    assert (after(30), grow(2)) == (["final"], 1)


def test_longer_input_that_adds_nothing_does_not_run_it_again(ledger, echo, grow, after):
    grow(1, echo.request("final"))
    assert after(0) == ["member", "final"]
    ledger.queue("default", max_pending=1)
    echo.submit("other")
    with pytest.raises(QueueFull):
        grow(2)
    assert (grow(1), after(0)) == (0, ["other"])


def test_it_is_released_if_the_batch_is_cancelled_while_it_grows(ledger, echo, grow, after):
    grow(1, echo.request("final"))
    ledger.queue("default", max_pending=4)
    with pytest.raises(QueueFull):
        grow(9)
    assert set(after(0)) == {"member"}
    ledger.batch("b").cancel()
    assert after(0) == ["final"] and ledger.batch("b").wait(0).state == "cancelled"
