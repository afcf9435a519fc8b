from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from click.testing import CliRunner

from jobledger import InvalidRequest, Ledger, SchemaError
from jobledger.cli import main
from jobledger.db.migrate import load_revisions, upgrade
from jobledger.db.release import REVISION
from jobledger.engine.settle.lookups import RELEASE
from tests.waiting import wait_until


@pytest.fixture
def unmigrated(postgres_url, schema):
    ledger = Ledger(postgres_url, schema)
    yield ledger
    ledger.close()


def works(ledger):
    return ledger.ref("t").submit().snapshot().state == "pending"


def test_the_code_knows_the_newest_revision():
    assert load_revisions().get_heads() == [REVISION]


def test_the_command_migrates_and_can_be_repeated(unmigrated, postgres_url):
    for _ in range(2):
        command = ["migrate", "--url", postgres_url, "--schema", unmigrated.schema]
        assert CliRunner().invoke(main, command).exit_code == 0
        assert works(unmigrated)


def test_racing_migrators_wait_for_the_first(unmigrated, engine_for):
    blocked = "select count(*) from pg_locks where pg_backend_pid() = any(pg_blocking_pids(pid))"
    with ThreadPoolExecutor() as threads, engine_for().begin() as first:
        upgrade(first, unmigrated.schema, RELEASE)
        others = [threads.submit(unmigrated.migrate) for _ in range(3)]
        wait_until(lambda: first.exec_driver_sql(blocked).scalar() >= 3)
    assert [other.result() for other in others] == [None] * 3
    assert works(unmigrated)


def test_a_missing_schema_says_what_to_do_and_spares_the_caller(unmigrated, postgres_url):
    with psycopg.connect(postgres_url) as tx:
        with pytest.raises(SchemaError, match="jobledger migrate"):
            unmigrated.ref("t").using(tx=tx).submit()
        assert tx.execute("select 1").fetchone() == (1,)
    with pytest.raises(SchemaError, match="jobledger migrate"):
        unmigrated.relay().run()
    unmigrated.migrate()
    assert works(unmigrated)


@pytest.mark.parametrize(
    ("revision", "fix"),
    [
        ("0000", r"\(revision 0000, not \d+\); run `jobledger migrate`"),
        (REVISION, "this version of jobledger; run `jobledger migrate`"),
        ("9999", "upgrade jobledger"),
    ],
)
def test_another_revision_says_what_to_do(ledger, sql, revision, fix):
    sql("update jobledger_version set version_num = %s", revision)
    # This revision or a later one is refused only once this release's routines are gone.
    if revision >= REVISION:
        sql("drop function _is_migrated")
    with pytest.raises(SchemaError, match=fix):
        works(ledger)


def test_migrating_destroys_nothing_that_was_in_the_schema(unmigrated, postgres_url, schema):
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute(f"""create schema {schema}; set search_path = {schema};
            create type decision as enum ('yes'); create table loans as select 'yes'::decision;
            create function _rate_0123abcd() returns integer return 7;
            create view history as table loans""")
        with pytest.raises(SchemaError, match="already has history"):
            unmigrated.migrate()
        admin.execute("alter view history rename to loan_history")
        unmigrated.migrate()
        kept = admin.execute("select *, _rate_0123abcd() from loan_history")
        assert kept.fetchall() == [("yes", 7)]
    assert works(unmigrated)


def test_a_migration_that_never_gets_its_locks_names_the_holder(ledger, sql, connect, tune):
    tune(migrate_timeout=1.5)
    sql("drop function cancel")
    with connect(application_name="report") as reader:
        reader.execute("table jobs")
        holder = rf"in use by backend {reader.info.backend_pid} \(report\); end"
        with pytest.raises(SchemaError, match=holder):
            ledger.migrate()
    ledger.migrate()
    assert ledger.ref("t").submit().cancel() == "cancelled"


def test_only_tests_refuse_ambiguous_names(ledger, sql, tune):
    refusing = """select proname from pg_proc p join pg_language l on l.oid = prolang
        where pronamespace = current_schema()::regnamespace and lanname = 'plpgsql'
            and prosrc !~ '#variable_conflict'"""
    assert ("cancel",) in sql(refusing)
    tune(refuse_ambiguous_sql=False)
    sql("drop function cancel")
    ledger.migrate()
    assert sql(refusing) == []


def test_a_schema_name_is_quoted_or_refused(new_database):
    ledger = Ledger(new_database(), "My-Jobs")
    ledger.migrate()
    assert works(ledger)
    ledger.close()
    with pytest.raises(InvalidRequest, match="schema"):
        Ledger(schema='a"; drop')
