from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from jobledger import JobNotFound, current_run, testing
from jobledger.admin import retention
from jobledger.engine.settle.lookups import RELEASE
from jobledger.testing import advance
from tests.waiting import wait_until


@pytest.fixture
def prune(ledger, tune):
    tune(prune_chunk=3)

    def prune(age=0, states=retention.SETTLED, dry_run=False):
        return ledger.admin.prune(age, states=states, dry_run=dry_run)

    return prune


def ids(sql):
    return [row.id for row in sql("select id from jobs order by id")]


def test_only_old_jobs_in_the_given_states_go(ledger, sql, prune, echo, broken, drain):
    failed = ledger.submit_many([broken.request() for _ in range(4)])
    late = ledger.submit_many([echo.using(delay=3600).request() for _ in range(7)])
    ledger.submit_many([echo.request() for _ in range(7)])
    holder, pending = broken.using(key="k").submit(), echo.using(delay=86400).submit()
    drain()
    advance(ledger, timedelta(hours=2))
    drain()
    assert prune(3600, ["done"], dry_run=True) == 7
    assert len(ids(sql)) == 20
    assert prune(3600, ["done"]) == 7
    assert ids(sql) == [job.id for job in (*failed, *late, holder, pending)]
    assert prune() == 11
    assert ids(sql) == [holder.id, pending.id]
    with pytest.raises(JobNotFound, match="pruned"):
        late[0].snapshot()


def test_no_table_remembers_a_pruned_job(ledger, sql, prune, drain):
    @ledger.task(backoff=0)
    def busy():
        run = current_run()
        run.step("s", lambda: 1)
        run.emit("chunk")
        if run.attempt == 1:
            raise ValueError

    job = busy.using(key="k", on_busy="reject", event_id="e").submit()
    job.cancel()
    job.retry()
    drain()
    sql("insert into _agent_event values (%s, 1, 'e')", job.id)
    sql("insert into _agent_run values (gen_random_uuid(), 1, %s, 1)", job.id)
    sql(
        """insert into _diagnostic
            (job_id, incarnation, sequence, generation, seq, kind, verdict, reason)
        values (%s, gen_random_uuid(), 1, 1, 1, 'ready', 'ignored', 'no_op')""",
        job.id,
    )
    advance(ledger, timedelta(days=8))
    sql("select set_retention('event_ids', '0')")
    assert prune() == 1
    tables = sql("""select relname from pg_class c join pg_attribute on attrelid = c.oid
        where relnamespace = current_schema()::regnamespace and relkind = 'r'
            and attname = 'job_id'""")
    assert ("_outcome",) in tables
    for (name,) in tables:
        assert sql(f"select * from {name} where job_id is not null") == [], name
    assert sql("table _job") == sql("table _incarnation") == sql("table _pruned_chunk") == []


def test_an_event_id_outlives_its_job_by_thirty_days(ledger, sql, maintain, prune, echo, drain):
    submit = echo.using(event_id="e").submit
    first = submit()
    drain()
    advance(ledger, timedelta(days=365))
    assert prune() == 1
    advance(ledger, timedelta(days=29))
    maintain()
    assert (submit().id, ids(sql)) == (first.id, [])
    advance(ledger, timedelta(days=2))
    maintain()
    assert not submit().duplicate


def test_audit_rows_outlive_their_job_by_thirty_days(ledger, sql, maintain, prune, echo):
    job = echo.submit()
    job.cancel("a mistake")
    assert prune() == 1
    for days, kept in [(29, [("a mistake",)]), (2, [])]:
        advance(ledger, timedelta(days=days))
        maintain()
        assert sql("select why from audit where job_id = %s", job.id) == kept


def test_pending_work_needs_nothing_that_is_pruned(ledger, sql, connect, prune, echo, drain):
    ledger.subscribe("s", "a", echo)
    sql("select pause('default')")
    message = ledger.publish("a", {"value": "payload"})
    coalescing = echo.using(key="k", on_busy="coalesce")
    ahead = echo.using(key="k").submit()
    follower, leader = coalescing.submit("old"), coalescing.submit("new")
    drain()
    assert follower.snapshot().waiting_on == f"merged into job {leader.id}"
    assert prune() == 1
    assert message.id not in ids(sql) and ahead.id in ids(sql)
    sql("select resume('default')")
    drain()
    assert sql("select state from jobs where task = 'deliver:s' and args::text ~ 'payload'") == [
        ("done",)
    ]
    # This locks the follower, so the job that it was merged into goes without it.
    connect().execute("select retry(%s)", [follower.id])
    assert prune() == 3
    assert (ids(sql), follower.result(0)) == ([follower.id], "new")


def test_members_wait_for_their_final_job(ledger, sql, prune, echo, drain):
    batch = ledger.batch("b")
    batch.add([echo.request(str(n)) for n in range(7)])
    drain()
    assert prune() == 0
    batch.seal(ledger.ref("final").request())
    wait_until(lambda: drain() or sql("select finished_at from batches")[0].finished_at)
    assert prune() == 0
    sql("select cancel(final_job_id) from batches")
    # It may yet be retried, and would read no members.
    assert prune(states=["done"]) == 0
    assert prune(states=["cancelled"]) == 1
    assert prune() == 7
    assert batch.add([echo.request("0")]) == 0
    advance(ledger, timedelta(days=31))
    prune()
    assert sql("table batches") == sql("select 1 from _batch_request") == []


def test_jobs_that_wait_for_each_other_go_together(ledger, sql, prune, echo):
    @ledger.task
    def parent():
        run = current_run()
        run.gather("all", [echo.using(depends_on=[run.job_id]).request() for _ in range(7)])

    job = parent.submit()
    testing.drain(ledger)
    job.cancel()
    advance(ledger, 3600)
    young = echo.using(depends_on=[job.id + 7]).submit()
    young.cancel()
    assert sql("select state, count(*) from jobs group by state") == [("cancelled", 9)]
    # It may be retried, and so keeps its prerequisite, that job's own, and their children.
    assert prune(1800) == 0
    assert prune(dry_run=True) == prune() == 9
    assert ids(sql) == []


@pytest.mark.parametrize(("length", "chunk"), [(7, 3), (250, 60)])
def test_one_prune_takes_a_whole_chain(ledger, sql, prune, tune, length, chunk):
    tune(prune_chunk=chunk)
    sql(f"""do $$ declare last bigint := submit('t'); begin
        for n in 2..{length} loop last := submit('t', depends_on => array[last]); end loop;
        perform _repair_jobs('cancel', array(select id from _job), null, null); end $$""")
    assert prune() == length


def test_prerequisites_with_more_dependants_than_one_search_reads(ledger, sql, prune, tune):
    tune(prune_chunk=1000)
    sql("""select count(submit('t', depends_on => first.ids)) from generate_series(1, 160),
        (select array_agg(submit('t')) as ids from generate_series(1, 160)) first""")
    *others, last = ids(sql)
    sql("select _repair_jobs('cancel', %s::bigint[], null, null)", others)
    assert prune() == 159
    ledger.job(last).cancel()
    assert prune() == 161


def test_members_go_with_a_final_job_that_did_not_succeed(ledger, prune, echo, broken):
    batch = ledger.batch("b")
    batch.add([echo.request(str(n)) for n in range(4)])
    batch.seal(broken.request())
    testing.drain(ledger, raise_errors=False)
    assert prune(dry_run=True) == prune() == 5


def test_a_pruned_batch_does_not_pass_for_a_whole_one(ledger, prune, echo, broken, drain):
    batch = ledger.batch("b")
    batch.add([echo.request(), broken.request()])
    batch.seal()
    drain()
    assert len(list(batch.outcomes())) == 2
    assert prune(states=["done"]) == 1
    members = batch.outcomes()
    assert next(members).state == "failed"
    with pytest.raises(JobNotFound, match="pruned"):
        next(members)


def test_a_stream_pruned_under_its_reader_does_not_just_end(ledger, sql, connect, drain):
    @ledger.task
    def talk():
        current_run().emit("chunk")

    job = talk.submit()
    drain()
    pruner = connect()
    pruner.execute("lock table _chunk")
    pruner.execute(RELEASE.versioned("select _delete_jobs(array[%s]::bigint[])"), [job.id])
    with ThreadPoolExecutor(1) as reader:
        chunks = reader.submit(list, job.stream())
        try:
            blocked = "select 1 from pg_locks where relation = '_chunk'::regclass and not granted"
            wait_until(lambda: sql(blocked))
        finally:
            pruner.commit()
        with pytest.raises(JobNotFound):
            chunks.result()


def test_a_job_that_is_being_retried_is_skipped(sql, connect, prune, broken, drain):
    job = broken.submit()
    drain()
    operator = connect()
    operator.execute("select retry(%s)", [job.id])
    assert prune() == 0
    operator.commit()
    assert job.snapshot().state == "pending"


def test_relays_apply_retention_only_once_it_is_set(ledger, sql, maintain, tune, echo, broken):
    tune(retention_every=0.05, prune_chunk=7)
    failed = ledger.submit_many([broken.request() for _ in range(10)])
    ledger.submit_many([echo.request() for _ in range(40)])
    with ledger.relay():
        wait_until(lambda: not sql("select id from jobs where state = 'pending'"))
        maintain()
        assert len(ids(sql)) == 50
        sql("select set_retention('done', '0'), set_retention('failed', '1 day') as also")
        for _ in range(2):
            wait_until(lambda: ids(sql) == [job.id for job in failed])
            ledger.submit_many([echo.request() for _ in range(40)])
