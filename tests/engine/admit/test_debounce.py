from datetime import timedelta

import psycopg
import pytest

from jobledger import InvalidRequest, testing


@pytest.fixture
def touch(ledger):
    """Sets the timer again, and then lets time pass."""

    @ledger.task
    def save(n: int) -> int:
        return n

    def touch(n, then=0, **options):
        timer = {"key": "k", "wake": "idle", "delay": 600, "max_delay": 1000} | options
        job = save.using(**timer).submit(n)
        testing.advance(ledger, then)
        return job

    return touch


def results(ledger):
    return [ran.result for ran in testing.drain(ledger)]


@pytest.mark.parametrize(("max_delay", "ran"), [(1000, [2, 5]), (None, [])])
def test_a_timer_that_is_always_set_again_still_fires(ledger, touch, max_delay, ran):
    seen = []
    for n in range(7):
        touch(n, then=400, max_delay=max_delay)
        seen += results(ledger)
    assert seen == ran


def test_a_series_has_one_deadline_and_other_keys_and_tags_their_own(ledger, touch, sql):
    touch(0, then=500)
    touch(1, expires=60), touch(2, key="j"), touch(3, wake="other")
    sql("""select submit('save', '{"n": 4}', key => 'k', wake => 'idle', delay => '10 min',
        max_delay => '1 h', expires => '1 min')""")
    jobs = sql(
        "select due_at, accepted_at, expires_at from _outbox o join _job using (expires_at) "
        "where id = job_id order by id"
    )
    (first,) = sql("select min(accepted_at) from jobs")[0]
    assert [(job.due_at - first, job.expires_at - job.due_at) for job in jobs] == [
        (timedelta(seconds=1000), timedelta(seconds=60))
    ] * 2
    testing.advance(ledger, 510)
    assert results(ledger) == [4]
    testing.advance(ledger, 100)
    assert sorted(results(ledger)) == [2, 3]


def test_one_that_is_overdue_keeps_its_place_and_no_more_pile_up(ledger, touch):
    for n in range(10):
        touch(n, then=400)
        testing.drain(ledger, tasks=[])
    assert results(ledger) == [2]
    testing.advance(ledger, 600)
    assert results(ledger) == [9]


def test_the_next_series_does_not_keep_the_key_from_it(touch, sql):
    overdue = touch(0, then=1001)
    sql("delete from _notice")
    touch(1)
    sql("select _admit_jobs(10)")
    assert sql("select job_id from owners") == [(overdue.id,)]


def test_a_plain_timer_or_a_cancel_ends_the_series(ledger, touch):
    touch(0, then=1001)
    touch(1, max_delay=None)
    assert results(ledger) == []
    touch(2, then=550).cancel()
    touch(3, then=550)
    assert results(ledger) == []


def test_bad_bounds_are_refused(touch, sql):
    for options in ({"key": None}, {"wake": None}, {"delay": None}, {"max_delay": 599}):
        with pytest.raises(InvalidRequest, match="max_delay"):
            touch(0, **options)
    for options in ("key => 'k'", "key => 'k', wake => 'w', delay => '2 min'"):
        with pytest.raises(psycopg.errors.InvalidParameterValue, match="max_delay"):
            sql(f"select submit('t', max_delay => '1 min', {options})")


def test_setting_a_timer_reads_few_rows_however_many_wait(ledger, touch, connect):
    timer, tx = ledger.ref("save").using(key="k", wake="idle", delay=9, max_delay=1000), connect()

    def rows_read(count):
        read = """select seq_tup_read + idx_tup_fetch from pg_stat_xact_user_tables
            where relid = '_outbox'::regclass"""
        (before,) = tx.execute(read).fetchone()
        ledger.submit_many([timer.request(n=0)] * count, tx=tx)
        return tx.execute(read).fetchone()[0] - before

    assert rows_read(1000) < 10_000
    testing.advance(ledger, 1001)
    rows_read(1)
    assert rows_read(1) < 20
