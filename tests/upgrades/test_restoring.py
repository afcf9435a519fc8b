"""Dumps and restores, with the programs of an installed Postgres, which has lz4."""

import re
import subprocess
from pathlib import Path

import pytest

from jobledger.testing import advance, postgres
from tests.manual.pages import DOCS, section
from tests.programs import require_program
from tests.upgrades import app, catalog
from tests.upgrades.access import check_access
from tests.upgrades.from_0_1_0 import saved
from tests.upgrades.server import open_server
from tests.waiting import wait_until

LARGE = "compressible " * 10_000

RESTORE_INTO_EMBEDDED = """
    import os, subprocess
    from jobledger import Ledger

    folder = "embedded:" + os.environ["FOLDER"]
    # Another schema, so that starting the server leaves this ledger's free.
    url = Ledger(folder, "other").url.set(drivername="postgresql").render_as_string(False)
    options = ["--no-owner", "--no-acl", "--exit-on-error", "--dbname", url]
    subprocess.run([os.environ["PG_RESTORE"], *options, os.environ["DUMP"]], check=True)
    print(len(Ledger(folder).job(int(os.environ["JOB"])).snapshot().args["text"]))
"""


@pytest.fixture(scope="module")
def programs():
    """The bin folder of Debian's newest Postgres, or else that of the one on the path."""
    found = Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")
    newest = max(found, key=lambda path: float(path.parts[-3]), default="pg_ctl")
    return Path(require_program(str(newest))).resolve().parent


@pytest.fixture(scope="module")
def server(programs):
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("JOBLEDGER_PG_BIN", str(programs))
        environment.delenv("JOBLEDGER_TEST_URL", raising=False)
        with postgres.postgres_url() as url, open_server(url) as server:
            environment.undo()
            yield server


@pytest.fixture
def dump(programs, tmp_path):
    def dump(database):
        path = tmp_path / "ledger.dump"
        subprocess.run([programs / "pg_dump", "-Fc", "--file", path, database.url], check=True)
        return path

    return dump


@pytest.fixture
def restored(fresh, server, programs, dump):
    """A copy of a ledger, without its grants and revokes."""
    with server.database() as copy:
        command = [programs / "pg_restore", "--no-acl", "--dbname", copy.url, dump(fresh)]
        subprocess.run(command, check=True)
        assert "cancel" in catalog.open_functions(copy)
        yield copy


def problems(database):
    # No relay is alive, so there is always one.
    findings = database.cli("doctor", "--json", code=1)
    return {finding["check"] for finding in findings if finding["level"] == "problem"}


def test_the_runbook_s_restore(fresh, server, programs, dump):
    steps = section(DOCS / "guides/runbook.md", "Backup and restore")
    migrate, recover, doctor = re.findall(r"`jobledger (.+?)`", steps)
    starts = "select idempotency_key from starts where name = %s"
    server.grant("read", fresh)
    fresh.ledger.admin.create_token("leaked", "read")
    app.ledger.schedules.pause("each second")  # Or the backup may catch its job running too.
    app.work.submit("finished before")
    running = app.work.submit("running", ["hang"])
    later = app.work.using(delay=3600).submit("finished since")
    with fresh.relay("tests.upgrades.app"):
        wait_until(lambda: fresh.column(starts, "running") and fresh.sql("table writes"))
        backup = dump(fresh)
        fresh.ledger.admin.revoke_token("leaked")
        advance(fresh.ledger, 3600)
        lost = app.work.using(event_id="order:42").submit("accepted since")
        later.result(20), lost.result(20)

    with server.database() as copy:
        subprocess.run([programs / "pg_restore", "--dbname", copy.url, backup], check=True)
        copy.cli(*migrate.split())
        (left,) = copy.cli(*recover.split(), "--json")["left"]
        assert (left["task"], left["jobs"], left["action"]) == ("work", 1, "rerun")
        assert copy.ledger.admin.revoke_token("leaked") == "revoked"
        advance(copy.ledger, 3600)
        again = copy.ledger.ref("work").using(event_id="order:42").submit(name="accepted since")
        with copy.relay("tests.upgrades.app"):
            for job in running, later, again:
                copy.ledger.job(job.id).result(20)
            copy.cli(*doctor.split())
        written = ["accepted since", "finished before", "finished since", "running"]
        assert sorted(copy.column("select name from writes")) == written
        for name in "running", "finished since":
            assert set(copy.column(starts, name)) == set(fresh.column(starts, name))
        assert copy.column(starts, "accepted since") != fresh.column(starts, "accepted since")
        with server.connect_as("read", copy) as reader:
            assert reader.ledger.admin.count(state="done", task="work") == 4


def test_doctor_reports_lost_revokes_until_they_are_back(restored):
    assert "access" in problems(restored)
    restored.ledger.migrate()
    assert "access" not in problems(restored)


def test_migrate_closes_every_function_again(restored, server):
    restored.ledger.migrate()
    assert catalog.open_functions(restored) == []
    server.grant("read", restored)
    with server.connect_as("read", restored) as reader:
        check_access(restored, reader, "read")


@pytest.mark.parametrize("origin", ["new", "0.1.0"])
def test_a_dump_restores_into_the_embedded_server(
    empty, server, programs, dump, python, tmp_path, origin
):
    if origin == "0.1.0":
        saved.load(empty, server.role_prefix)
    empty.ledger.migrate()
    job = empty.ledger.ref("t").submit(text=LARGE)
    printed = python(
        RESTORE_INTO_EMBEDDED,
        JOBLEDGER_PG_BIN="",
        FOLDER=str(tmp_path / "embedded"),
        PG_RESTORE=str(programs / "pg_restore"),
        DUMP=str(dump(empty)),
        JOB=str(job.id),
    )
    assert int(printed) == len(LARGE)


def test_large_arguments_are_stored_with_lz4(fresh):
    app.work.submit("alone", padding=LARGE)
    app.work.using(key="k", event_id="e").submit("with options", padding=LARGE)
    app.ledger.batch("b").add([app.work.request("member", padding=LARGE)])
    app.ledger.publish("a", LARGE)
    with fresh.connect() as tx:
        app.work.using(tx=tx).submit("in a transaction", padding=LARGE)
        tx.execute("select jobledger.submit('t', json_build_object('text', %s::text))", [LARGE])
        assert tx.execute("show default_toast_compression").fetchone() == ("pglz",)
    table = catalog.private_table(fresh, "job")
    assert fresh.column(f"select pg_column_compression(args) from {table}") == ["lz4"] * 6
