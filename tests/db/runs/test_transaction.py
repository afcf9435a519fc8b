import asyncio
import threading
from contextlib import nullcontext, suppress

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from jobledger import Fail, JobCancelled, JobFailed, current_run
from tests.waiting import wait_until


def drain(ledger, **options):
    ledger.relay(**options).run(until_idle=True)


def test_writes_follow_ups_and_result_commit_together(ledger, sql, write, writes):
    @ledger.task
    def follow(generation: int): ...

    @ledger.task(backoff=0)
    def blocking() -> int:
        run = current_run()
        run.db.execute(*write("blocking"))
        follow.submit(run.generation)
        run.db.commit()
        return 1 // (run.attempt - 1)

    @ledger.task(backoff=0)
    async def awaiting() -> int:
        run = current_run()
        await run.async_db.execute(*write("awaiting"))
        await asyncio.gather(follow.asubmit(run.generation), follow.asubmit(run.generation))
        await run.async_db.commit()
        return 1 // (run.attempt - 1)

    jobs = [blocking.submit(), awaiting.submit()]
    drain(ledger)
    assert [job.result(0) for job in jobs] == [1, 1]
    assert writes() == [("awaiting", 2), ("blocking", 2)]
    followers = sql("select args from jobs where task = 'follow'")
    assert [row.args for row in followers] == [{"generation": 2}] * 3


def test_a_swallowed_sql_error_fails_the_run_and_a_savepoint_does_not(ledger, write, writes):
    @ledger.task(max_attempts=1)
    def swallow(name: str):
        db = current_run().db
        db.execute(*write(name))
        if name == "after commit":
            db.commit()
        with suppress(DBAPIError), db.begin_nested() if name == "savepoint" else nullcontext():
            db.execute(text("select 1 / 0"))

    *careless, careful = map(swallow.submit, ["bare", "after commit", "savepoint"])
    drain(ledger)
    for job in careless:
        with pytest.raises(JobFailed, match="begin_nested"):
            job.result(0)
    assert careful.result(0) is None
    assert writes() == [("savepoint", 1)]


COMMITS = {
    "session": lambda db: db.commit(),
    "connection": lambda db: db.connection().commit(),
    "driver": lambda db: db.connection().connection.commit(),
    "statement": lambda db: db.execute(text("COMMIT")),
    "second statement": lambda db: db.execute(text("select ';'; end")),
    "after a comment": lambda db: db.execute(text("/* now */ -- go\n commit")),
}


def test_no_commit_gets_around_the_fence(ledger, write, writes):
    @ledger.task(max_attempts=1)
    def eager(way: str):
        db = current_run().db
        db.execute(*write(way))
        COMMITS[way](db)
        raise ValueError

    jobs = [eager.submit(way) for way in COMMITS]
    drain(ledger)
    assert {job.snapshot().state for job in jobs} == {"failed"}
    assert writes() == []


def test_a_swallowed_refusal_never_settles_a_job_without_its_writes(ledger, write, writes):
    @ledger.task(max_attempts=1)
    def eager(way: str):
        db = current_run().db
        db.execute(*write(way))
        with suppress(Exception):
            COMMITS[way](db)

    jobs = {way: eager.submit(way) for way in COMMITS}
    drain(ledger)
    done = sorted((way, 1) for way, job in jobs.items() if job.snapshot().state == "done")
    assert writes() == done
    assert ("session", 1) in done


def test_statements_that_only_mention_commit_are_run(ledger):
    @ledger.task
    def wordy() -> str:
        db = current_run().db
        db.execute(text("do $x$ begin perform 1; end $x$; -- ; commit"))
        return db.scalar(text("select case when true then 'a; commit' end;"))

    job = wordy.submit()
    drain(ledger)
    assert job.result(0) == "a; commit"


def test_a_rollback_keeps_what_the_handler_committed(ledger, write, writes):
    @ledger.task
    def wavering():
        db = current_run().db
        with db.begin():
            db.execute(*write("kept"))
        db.execute(*write("undone"))
        db.rollback()
        db.execute(*write("later"))

    wavering.submit()
    drain(ledger)
    assert writes() == [("kept", 1), ("later", 1)]


def test_a_constraint_that_fails_at_commit_fails_the_run(ledger, sql, write, writes):
    sql("alter table writes add unique (name) deferrable initially deferred")

    @ledger.task(max_attempts=1)
    def twice():
        current_run().db.execute(*write("same"))
        current_run().db.execute(*write("same"))

    job = twice.submit()
    drain(ledger)
    with pytest.raises(JobFailed, match="duplicate key"):
        job.result(0)
    assert writes() == []


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.usefixtures("keep_claimed_jobs")
def test_a_distant_run_takes_two_round_trips(distant, proxy, write, writes, is_async):
    def work(db, name):
        if name == "undone":
            db.execute(*write("rolled back"))
            db.execute(text("rollback"))
            db.execute(*write("dropped"))
            raise Fail("no")
        db.execute(*write(name))

    def blocking(name: str):
        work(current_run().db, name)

    async def awaiting(name: str):
        await current_run().async_db.run_sync(work, name)

    task, proxy.latency = distant.task(awaiting if is_async else blocking), 0.002
    proxy.requests = []
    for name in ("first", "undone", "counted"):
        task.submit(name)
    distant.relay(concurrency=1).run(until_idle=True)
    assert writes() == [("counted", 1), ("first", 1)]
    (requests,) = [each for each in proxy.requests if any(b"rolled back" in one for one in each)]
    *_, first, last = [one for one in requests if not one.startswith(b"X")]
    assert b"begin" in first and b"counted" in first
    assert b"_write_decision" in last and b"COMMIT" in last


def test_an_idle_relay_gives_its_connections_back(ledger, sql, tune, write, writes):
    tune(close_idle_connection_after=0.2, close_extra_connection_after=0.2)

    @ledger.task
    def blocking():
        current_run().db.execute(*write("blocking"))

    @ledger.task
    async def awaiting():
        await current_run().async_db.execute(*write("awaiting"))

    with ledger.relay() as relay:
        tagged = f"select 1 from pg_stat_activity where application_name ~ '{relay.incarnation}'"
        for _ in range(2):
            for job in ledger.submit_many([blocking.request(), awaiting.request()] * 5):
                job.result(30)
            wait_until(lambda: len(sql(tagged)) == 1)
    assert len(writes()) == 20


@pytest.mark.usefixtures("keep_claimed_jobs")
def test_more_handlers_than_connections_wait(ledger, sql, write, writes):
    @ledger.task
    def blocking(name: str):
        run = current_run()
        run.db.execute(*write(name))
        run.step("inner", lambda: run.db.execute(*write(f"{name} step")).rowcount)

    @ledger.task
    async def awaiting(name: str):
        await current_run().async_db.execute(*write(name))
        await asyncio.sleep(0)

    ledger.submit_many(t.request(f"{t.name} {n}") for n in range(40) for t in (blocking, awaiting))
    drain(ledger, db_connections=1)
    assert len(set(writes())) == len(writes()) == 120
    assert {row.outcome for row in sql("select outcome from runs")} == {"done"}
    committers = "select xmin::text from _outcome union select xmin::text from _checkpoint"
    assert sql(f"select xmin::text from writes except ({committers})") == []


def test_waiting_on_ones_own_job_is_an_error(ledger):
    @ledger.task
    def child() -> int:
        return 7

    @ledger.task(max_attempts=1)
    def blocking():
        child.submit().result()

    @ledger.task(max_attempts=1)
    async def awaiting():
        await (await child.asubmit()).aresult()

    @ledger.task
    def committed_first() -> int:
        return child.using(tx=None).submit().result()

    *stuck, sound = blocking.submit(), awaiting.submit(), committed_first.submit()
    with ledger.relay():
        for job in stuck:
            with pytest.raises(JobFailed, match="your own transaction"):
                job.result(20)
        assert sound.result(20) == 7


def test_a_cancel_that_the_relay_has_not_heard_of_still_fences(ledger, write, writes):
    @ledger.task
    def doomed(uses_db: bool) -> str:
        run = current_run()
        if uses_db:
            run.db.execute(*write("doomed"))
        ledger.job(run.job_id).cancel()
        return "a private result"

    jobs = [doomed.submit(True), doomed.submit(False)]
    drain(ledger)
    for job in jobs:
        with pytest.raises(JobCancelled):
            job.result(0)
        assert job.snapshot().error is None
    assert writes() == []


def test_a_rerun_skips_finished_steps(ledger, write, writes):
    calls = []

    def note(name: str) -> tuple[str, int]:
        calls.append(name)
        current_run().db.execute(*write(name))
        if name == "shaky" and current_run().attempt == 1:
            raise ValueError
        return name, current_run().generation

    async def anote() -> None:
        calls.append("async")
        await current_run().async_db.execute(*write("async"))

    @ledger.task(backoff=0)
    def blocking() -> list[tuple[str, int]]:
        return [current_run().step(name, note, name) for name in ("sound", "shaky")]

    @ledger.task(backoff=0)
    async def awaiting():
        await current_run().astep("only", anote)
        return 1 // (current_run().attempt - 1)

    job, _ = blocking.submit(), awaiting.submit()
    drain(ledger)
    assert job.result(0) == [("sound", 1), ("shaky", 2)]
    assert sorted(calls) == ["async", "shaky", "shaky", "sound"]
    assert writes() == [("async", 1), ("shaky", 2), ("sound", 1)]


def test_a_step_is_recorded_while_stopping(ledger, sql, write, writes):
    def cancel_midway():
        run = current_run()
        run.db.execute(*write("step"))
        ledger.job(run.job_id).cancel()
        wait_until(lambda: run.stopping)

    @ledger.task
    def stopped():
        current_run().step("only", cancel_midway)
        current_run().db.execute(*write("run"))

    job = stopped.submit()
    drain(ledger)
    assert job.snapshot().state == "cancelled"
    assert writes() == [("step", 1)]
    job.retry()
    drain(ledger)
    assert writes() == [("run", 2), ("step", 1)]


def test_misused_steps_fail_with_the_fix(ledger, write, writes, tune):
    tune(suspect_connection_after=0.1)
    count = text(f"update {ledger.schema}.counter set n = n + 1")

    @ledger.task
    def misuse(how: str):
        run = current_run()
        outer = run.db
        if how == "comes twice":
            run.step("same", int)
            run.step("same", int)
        elif how == "belongs to another step":
            run.step("borrow", lambda: outer.execute(*write("borrowed")).rowcount)
        else:
            outer.execute(count)
            run.step("count", lambda: run.db.execute(count).rowcount)

    errors = ("comes twice", "belongs to another step", "lock that its own run holds")
    jobs = {error: misuse.submit(error) for error in errors}
    with ledger.relay():
        for error, job in jobs.items():
            with pytest.raises(JobFailed, match=error):
                job.result(20)
    assert writes() == []


def test_a_session_that_outlives_its_run_commits_nothing(ledger, writes):
    kept = []

    @ledger.task
    def leaky():
        kept.append(current_run().db)

    leaky.submit()
    drain(ledger)
    with pytest.raises(Fail, match="a run that is over"):
        kept[0].execute(text("select 1"))


def test_the_idempotency_key_follows_the_job_and_the_ledger(ledger, sql):
    keys = []

    @ledger.task(backoff=0, max_attempts=2)
    def failing():
        keys.append((current_run().job_id, current_run().idempotency_key))
        raise ValueError

    first, _ = failing.submit(), failing.submit()
    drain(ledger)
    assert len(keys) == 4
    assert len(set(keys)) == len({key for _, key in keys}) == 2
    sql("update _ledger set id = gen_random_uuid()")
    ledger._database.ledger_id = ""
    ledger.job(first.id).retry()
    drain(ledger)
    assert len({key for job_id, key in keys if job_id == first.id}) == 2


def test_a_thread_that_is_handed_back_loses_its_locks(ledger, sql, writes, outcomes):
    locked, release = threading.Event(), threading.Event()

    @ledger.task
    def stubborn():
        current_run().db.execute(text(f"update {ledger.schema}.counter set n = n + 1"))
        locked.set()
        release.wait(30)

    job = stubborn.submit()
    with ledger.relay(grace=0):
        assert locked.wait(20)
    sql("set lock_timeout = '10s'")
    assert sql("update counter set n = n + 10 returning n")[0].n == 10
    release.set()
    assert outcomes(job) == ["stopped"]
