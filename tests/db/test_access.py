from contextlib import closing

import psycopg
import pytest
from psycopg.errors import InsufficientPrivilege

from jobledger import AccessDenied, JobCancelled, Ledger, LedgerError, current_run
from jobledger.engine.settle.lookups import RELEASE

SECRET = "hunter2"


def connect_as(url, schema):
    return psycopg.connect(url, autocommit=True, options=f"-c search_path={schema}")


def callable_entries(connection):
    """The functions that would run with the owner's rights, without the release's hash."""
    rows = connection.execute("""select proname from pg_proc
        where pronamespace = current_schema()::regnamespace and prosecdef
            and has_function_privilege(oid, 'execute')""")
    return {name.removesuffix(f"_{RELEASE.hash}") for (name,) in rows}


def readable(connection):
    rows = connection.execute("""select relname from pg_class
        where relnamespace = current_schema()::regnamespace and relkind in ('r', 'v')
            and has_any_column_privilege(oid, 'select')""")
    return {name for (name,) in rows}


@pytest.fixture
def secrets(ledger, sql, broken, drain):
    """Puts the secret everywhere that a job can leave text."""

    @ledger.task
    def leaky(value: str) -> str:
        current_run().step("s", lambda: value)
        current_run().emit(value)
        return value

    jobs = leaky.submit(SECRET), broken.using(key="k").submit(SECRET)
    ledger.publish("a", SECRET)
    sql(
        "insert into _subscription (name, pattern, regex, queue) values ('s', 'job.#', '^job', 'q')"
    )
    ledger.batch("b").seal(leaky.request(SECRET))
    drain()
    return jobs


def test_submitter(role, schema, sql):
    url = role("submit")
    theirs = Ledger(url, schema)
    theirs.queue("default", max_pending=100)
    job = theirs.ref("t").using(key="k", event_id="e").submit()
    theirs.publish("a", 1)
    theirs.batch("b").add([theirs.ref("t").request()])
    with connect_as(url, schema) as connection:
        connection.execute("select submit('t'), publish('a', '1')")
        with connection.transaction():
            theirs.ref("t").using(tx=connection).submit()
        assert readable(connection) == set()
        assert not {name for name in callable_entries(connection) if name.startswith("_read_")}
    for refused in (job.cancel, job.snapshot, job.result, theirs.queue("default").pause):
        with pytest.raises(LedgerError, match="permission denied"):
            refused()
    theirs.close()
    assert sql("select count(*) from jobs") == [(6,)]


def test_nothing_with_the_owners_rights_is_open_to_everyone(sql):
    entries = sql("""select proname, proconfig, has_function_privilege('public', oid, 'execute'),
            'anyelement'::regtype = any(proargtypes) as casts
        from pg_proc where pronamespace = current_schema()::regnamespace and prosecdef""")
    assert {"submit", "publish", "cancel"} <= {entry.proname for entry in entries}
    for name, settings, is_open, casts in entries:
        assert not is_open and not casts, name
        assert any(s.startswith("search_path=") and s.endswith("pg_temp") for s in settings), name


def test_every_granted_name_exists():
    # `grant_access` skips what is missing, so a misspelt name would go unnoticed.
    names = {routine.name for routine in RELEASE.routines} | {*RELEASE.table_names}
    assert {grant["name"] for grant in RELEASE.grants} - names == set()


def test_follower_waits_and_cancels_but_repairs_nothing(role, schema, echo, drain):
    role("submit")
    url = role("follow")
    theirs = Ledger(url, schema)
    ref = theirs.ref("echo")
    job, unwanted = ref.submit(value="hello"), ref.submit()
    batch, dropped = theirs.batch("b"), theirs.batch("dropped")
    batch.add([ref.request(value="member")])
    batch.seal()
    dropped.add([ref.request()])
    assert job.snapshot().waiting_on.startswith("unserved")
    assert (unwanted.cancel(), dropped.cancel()) == ("cancelled", 1)
    drain()
    assert (job.result(0), job.snapshot().result, list(job.stream())) == ("hello", "hello", [])
    assert (batch.wait(0).done, [m.result for m in batch.outcomes()]) == (1, ["member"])
    with pytest.raises(JobCancelled):
        unwanted.result(0)
    for refused in (unwanted.retry, theirs.queue("default").pause):
        with pytest.raises(LedgerError, match="permission denied"):
            refused()
    theirs.close()
    with connect_as(url, schema) as connection:
        repairs = {"_repair_jobs", "declare_dead", "release_key", "set_retention", "_prune_jobs"}
        assert not callable_entries(connection) & repairs


def test_reader_sees_everything_but_payloads(role, schema, sql, secrets, cli):
    url = role("read")
    assert all(SECRET in str(sql(f"table {view}")) for view in ("jobs", "runs", "steps"))
    with connect_as(url, schema) as connection:
        assert readable(connection) >= {"jobs", "faults", "queues", "audit", "batches"}
        for view in readable(connection):
            assert SECRET not in str(connection.execute(f"table {view}").fetchall()), view
        probe = "select from jobs where concat(args, result, error) ~ %s"
        assert connection.execute(probe, [SECRET]).fetchall() == []
        assert callable_entries(connection) == {
            "_list_relatives",
            "describe_ledger",
            "_is_migrated",
            "_find_token",
            "_read_clock",
            "_count_backlog",
            "_count_batch_errors",
            "_count_groups",
            "_group_wait",
            "_find_faults",
            "_read_health",
            *("_find_jobs", "_count_jobs", "_last_job_id", "_list_names", "_sample_job"),
            *("_describe_runs", "_read_tasks", "_read_task_history", "_read_histograms"),
            "_served_queues",
            "_reached_limits",
            "_read_pauses",
            "_view_labels",
            "_read_batches",
            "_watch_batches",
        }
    for words in (["status"], ["jobs"], *(["show", job.id] for job in secrets)):
        assert SECRET not in cli(*words, url=url)
    assert "(hidden)" in cli("show", secrets[1].id, url=url)
    assert "held_key" in cli("doctor", url=url, code=1)
    assert "permission denied" in cli("retry", secrets[1].id, url=url, code=1)


def test_signaller_connects_and_reads_nothing(role, schema):
    url = role("signal")
    with closing(Ledger(url, schema)) as theirs, connect_as(url, schema) as connection:
        theirs.admin.check_schema()
        assert readable(connection) == set()


def test_the_audit_keeps_the_role_beside_a_given_name(role, schema, sql):
    with connect_as(role("repair"), schema) as connection:
        connection.execute("select pause('q', who => 'someone else')")
    assert sql("select who, role from audit") == [("someone else", role.name)]


def test_acting_for_someone_narrows_the_owner_and_ends_with_its_block(ledger, secrets):
    admin, job, request = ledger.admin, secrets[0], ledger.ref("t").request()
    with admin.acting_as("o'neil 100%s", payloads=False, access="repair"):
        with admin.acting_as(None, access=["submit", "repair"]):
            assert job.snapshot().args is None
            with pytest.raises(AccessDenied, match="o'neil"):
                ledger.schedules.put("s", request, every=60)
        admin.pause("q")
    assert admin.audit()[0].who == "o'neil 100%s"
    assert job.snapshot().args == {"value": SECRET}
    admin.resume("q")
    assert admin.audit()[0].who == admin.audit()[0].role


def test_repairer(role, schema, sql, secrets, cli):
    url = role("repair")
    assert SECRET in cli("show", secrets[0].id, url=url)
    with connect_as(url, schema) as connection:
        for (remedy,) in connection.execute("select remedy from faults").fetchall():
            connection.execute(remedy)
        assert sql("select * from faults where action is not null") == []
        assert sql("select distinct who from audit") == [(role.name,)]
        for refused in ("select submit('t')", "delete from _job", "update _outcome set error = ''"):
            with pytest.raises(InsufficientPrivilege):
                connection.execute(refused)
        cli("pause", "default", url=url)
        cli("retention", "done=1d", url=url)
        assert cli("prune", "--older-than", "0s", "--json", url=url)["pruned"] > 0
        sql("select revoke_access(%s)", role.name)
        with pytest.raises(InsufficientPrivilege):
            connection.execute(f"table {schema}.jobs")
    sql("select grant_access(%s, 'read')", role.name)
    assert SECRET not in cli("show", secrets[1].id, url=url)
