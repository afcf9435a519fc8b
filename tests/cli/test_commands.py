import json
import signal
import subprocess
import sys
from functools import partial

import pytest

from jobledger import current_run
from jobledger.testing import advance
from jobledger.testing.postgres import free_port
from tests.waiting import wait_until

HOSTILE = "\x1b]0;x\x07\x1b[2J\x9b1m\r\u202e[/red][link=x]:smile:"


def test_help_imports_nothing_heavy():
    script = """
import sys
from jobledger.cli import main
main(["--help"], standalone_mode=False)
heavy = {"sqlalchemy", "psycopg", "pydantic", "rich", "alembic", "starlette", "asyncio"}
sys.exit(sorted(heavy & sys.modules.keys()) or None)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "doctor" in done.stdout


def test_looking(ledger, cli, broken, drain):
    @ledger.task(backoff=0)
    def flaky(n: int) -> int:
        run = current_run()
        run.step("fetch", lambda: "fetched")
        run.progress(3, 4)
        if run.attempt == 1:
            raise ValueError("first try")
        return n + 1

    job, failed = flaky.using(event_id="e").submit(41), broken.using(key="k").submit()
    ledger.batch("b").add([flaky.request(1)])
    drain()
    told = cli("show", job.id)
    for part in ('{"n": 41}', "42", "ValueError: first try", "fetched", "Progress"):
        assert part in told
    assert "Sessions" not in told
    story = cli("show", job.id, "--json")
    assert [run["outcome"] for run in story["runs"]] == ["failed", "done"]
    assert story["diagnostics"] == []
    assert "release_key('k', job_id => 2" in cli("show", failed.id)
    assert "release_key('k', job_id => 2" in cli("status")
    assert cli("jobs", "--state", "failed").rstrip().endswith("Fail: broken")
    assert cli("status", "--json")["fault_counts"] == {"held_key": 1}

    def listed(*words):
        return [row["id"] for row in cli("jobs", "--json", *words)]

    assert listed() == [3, 2, 1]
    assert listed("--limit", 1) == listed("--batch", "b") == [3]
    assert listed("--state", "failed") == listed("--key", "k") == [failed.id]
    assert listed("--event-id", "e", "--since", "1h") == [job.id]
    assert listed("--until", "2001-01-01") == []


def test_job_text_stays_text(ledger, cli, broken, drain):
    job = broken.using(key=HOSTILE, queue=HOSTILE).submit(HOSTILE)
    ledger.ref(HOSTILE).submit()
    drain()
    for words, code in [
        (["status"], 0),
        (["jobs"], 0),
        (["pause", HOSTILE], 0),
        (["pause", "typo"], 2),
        (["doctor"], 1),
        (["show", job.id], 0),
    ]:
        printed = cli(*words, code=code)
        assert "[/red][link=x]:smile:" in printed, words
        assert not any(bad in printed for bad in ("\x1b]", "\x1b[2J", "\x9b", "\r", "\u202e")), (
            words
        )


def test_repairing(ledger, sql, cli):
    ledger.submit_many([ledger.ref(name).request() for name in "aaab"])
    assert cli("cancel", "--task", "a", "--dry-run", "--json") == {"matched": 3}
    assert cli("cancel", 1, 99, "--dry-run", "--json", code=1) == {"matched": 1, "not_found": 1}
    assert sql("table audit") == []
    assert cli("cancel", "--task", "a", "--why", "typo") == "3 cancelled.\n"
    assert cli("cancel", 1, "--json", code=1) == {"already_settled": 1}
    assert cli("retry", "--task", "b") == "No job matches.\n"
    assert cli("retry", 1) == "1 retried.\n"
    assert cli("retry", "--state", "cancelled", "--json") == {"retried": 2}
    assert sql("select jobs from audit where why = 'typo'") == [(3,)]
    assert cli("pause", "next", "--new", "--json")["answer"] == "paused"
    assert "next (paused)" in cli("status")
    assert cli("resume", "next") == "Queue next: resumed.\n"


def test_pruning(cli, echo, broken, drain):
    echo.submit()
    broken.submit()
    drain()
    assert cli("prune", "--older-than", "1h") == "Pruned 0 done jobs.\n"
    assert cli("prune", "--older-than", "0s", "--dry-run") == "Would prune 1 done job.\n"
    assert cli("prune", "--older-than", "0s", "--json")["pruned"] == 1
    assert [job["state"] for job in cli("jobs", "--json")] == ["failed"]
    assert cli("retention", "done=1w", "failed=1h", "--json") == {
        "done": "7 days",
        "failed": "01:00:00",
        "cancelled": None,
        "event_ids": "30 days",
    }
    assert cli("retention", "done=default", "--json")["done"] is None


def test_json_has_the_views_columns_and_postgres_intervals(ledger, sql, cli, stranger):
    job = ledger.ref("t").submit()
    stranger("t")
    status = cli("status", "--json")
    for row, view in [
        (status["queues"][0], "queues"),
        (status["incarnations"][0], "incarnations"),
        (cli("show", job.id, "--json")["job"], "jobs"),
    ]:
        assert tuple(row) == sql(f"table {view}")[0]._fields
    assert status["incarnations"][0]["lease"] == "00:10:00"
    assert status["now"].endswith("+00:00")
    for age in ("0s", "1.5s", "10s", "1d", "36h", "2w"):
        shown = cli("retention", f"done={age}", "--json")["done"]
        assert [(shown,)] == sql("select keep::text from retention where subject = 'done'")


def test_mistakes_have_exit_codes(cli):
    for words in (
        ["cancel"],
        ["cancel", 1, "--task", "a"],
        ["cancel", "--task", ""],
        ["show", "x"],
        ["show", 2**63],
        ["jobs", "--since", "yesterday"],
        ["jobs", "--key", "\udcff"],
        ["prune"],
        ["prune", "--older-than", "30"],
        ["prune", "--older-than", "999999999w"],
        ["prune", "--older-than", "1d", "--state", "pending"],
        ["retention", "pending=1d"],
        ["cancel", 1, "--dry-run", "--why", ""],
        ["jobs", "--batch", "\udcff"],
        ["recover", "--incarnation", "x"],
        ["recover", "--task", ""],
    ):
        assert "Error" in cli(*words, code=2)
    assert "there is no job 5" in cli("show", 5, code=1)
    assert "jobledger migrate" in cli("status", schema="absent", code=1)
    assert "jobledger migrate" in cli("doctor", schema="absent", code=1)
    cli("status", url=f"postgresql://127.0.0.1:{free_port()}/none", code=3)


def test_watch_goes_on_until_interrupted(ledger, postgres_url):
    words = ["status", "--watch", "--interval", "0.1", "--json", "--schema", ledger.schema]
    command = [sys.executable, "-m", "jobledger", *words, "--url", postgres_url]
    # A suite that a shell started in the background ignores SIGINT, and so would its children.
    takes_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=takes_interrupts) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["queues"] == []
            ledger.ref("t").submit()
            wait_until(lambda: json.loads(watcher.stdout.readline())["queues"])
            watcher.send_signal(signal.SIGINT)
            assert watcher.wait(20) == 0
        finally:
            watcher.kill()


@pytest.fixture
def examine(cli):
    def examine(check, code, **options):
        findings = cli("doctor", "--json", code=code, **options)
        return " ".join(f["detail"] for f in findings if f["check"] == check and f["level"] != "ok")

    return examine


def test_doctor_on_relays_and_settings(ledger, postgres_url, examine, stranger):
    assert examine("relays", 1) == "none is alive"
    stranger("t")
    assert examine("relays", 0) == ""
    careless = (
        f"{postgres_url}{'&' if '?' in postgres_url else '?'}options=-csynchronous_commit%3Doff"
    )
    assert "synchronous_commit is off" in examine("settings", 1, url=careless)
    advance(ledger, 3600)
    assert "process 7 on far has been silent" in examine("relays", 1)


def test_doctor_names_what_holds_vacuum_back(sql, connect, examine, stranger, tune):
    tune(bloat_rows=50)
    stranger("t")
    connect().execute("select pg_current_xact_id()")
    sql("select submit('t') from generate_series(1, 100)")
    sql("select cancel(id), pg_stat_force_next_flush() from jobs")
    said = wait_until(lambda: examine("bloat", 0))
    assert "table _outbox has" in said
    assert "vacuum cannot pass backend" in said
