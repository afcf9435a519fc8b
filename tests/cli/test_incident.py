"""From an alert to its repair, on the command line."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import click
import pytest

from jobledger import Fail, current_run
from jobledger.admin import Admin
from jobledger.cli import repairs
from jobledger.cli.parsing import parse_age, parse_time, split_names
from jobledger.testing import advance
from tests.commands import invoke


def test_durations_and_times_as_people_write_them():
    ages = {
        "30 days": 30 * 86400,
        "1h30m": 5400,
        "1 Hour, 30 MIN": 5400,
        "500ms": 0.5,
        "2W": 1209600,
    }
    ages |= {"1 day 12:00:00": 129600, "00:00:01.5": 1.5}
    assert {text: parse_age(text) for text in ages} == ages
    for text in ("30", "", "3M", "1 month", "1h30", "-1h", "h", "1h x", "1,5h", "1:30"):
        with pytest.raises(click.BadParameter):
            parse_age(text)
    times = (
        "2030-01-31 09:00:00",
        "2030-01-31 09:00:00 UTC",
        "2030-01-31t09:00z",
        "2030-01-31 10:00+01",
    )
    assert set(map(parse_time, times)) == {datetime(2030, 1, 31, 9, tzinfo=UTC)}
    assert parse_time("2 hours ago") < parse_time("now") - timedelta(hours=2)
    assert split_names(None, None, ["a,b", r"c\,d"]) == ("a", "b", "c,d")


def test_one_cause_is_found_and_retried(ledger, cli, drain, monkeypatch, postgres_url):
    @ledger.task(backoff=600)
    async def charge(customer: int):
        raise (OSError, KeyError)[customer % 2](f"customer {customer}")

    ledger.submit_many([charge.request(n) for n in range(5)])
    drain()
    assert "OSError: customer #" in cli("errors") and "OSError: customer #" in cli("status")
    assert "--skip 1" in cli("errors", "--limit", 1)
    assert "backoff until" in cli("jobs", "--state", "RETRYING", "--arg", "customer=3")
    assert cli("jobs", "--count", "--since", "1 hour ago") == "5\n"
    assert cli("tasks", "--json")[0]["failed_runs"] == 5
    assert "charge" in cli("tasks") and "run_p99" in cli("tasks", "charge", "--last", "1d")
    cause = cli("errors", "--json")[0]["fingerprint"]
    assert cli("find", cause) == f"jobledger jobs --cause {cause}\n"

    monkeypatch.setattr(repairs, "_has_terminal", lambda: True)
    words = ["retry", "--cause", cause, "--url", postgres_url, "--schema", ledger.schema]
    refused, agreed = (invoke(words, input=answer) for answer in "ny")
    assert (refused.exit_code, agreed.exit_code) == (1, 0)
    assert "Retry 3 jobs?" in refused.output and "3 retried" in agreed.output
    assert [(row["action"], row["jobs"]) for row in cli("audit", "--json")] == [("retry", 3)]
    assert len(cli("jobs", "--repair", 1, "--json")) == 3


def test_a_yes_is_for_the_jobs_that_were_counted(ledger, cli, broken, drain, monkeypatch):
    seen, later = broken.submit(), broken.using(delay=60).submit()
    drain()

    def think_it_over(question, **_):
        assert question == "Retry 1 job?"
        advance(ledger, 120)
        drain()

    monkeypatch.setattr(repairs, "_has_terminal", lambda: True)
    monkeypatch.setattr(click, "confirm", think_it_over)
    assert cli("retry", "--task", "broken") == "1 retried.\n"
    assert [job.snapshot().state for job in (seen, later)] == ["pending", "failed"]


def test_no_job_takes_the_place_of_one_that_the_prompt_counted(ledger, cli, monkeypatch):
    unseen, counted = ledger.submit_many([ledger.ref("t").request()] * 2)
    unseen.cancel()

    def swap(*_, **__):
        counted.cancel(), ledger.admin.retry([unseen.id])

    monkeypatch.setattr(repairs, "_has_terminal", lambda: True)
    monkeypatch.setattr(click, "confirm", swap)
    assert cli("cancel", "--task", "t") == "1 no longer matching.\n"
    assert unseen.snapshot().state == "pending"


def test_names_add_up_and_typos_are_refused(ledger, cli):
    for name in ("alpha", "beta", "gamma", "delta"):
        ledger.ref(name).submit()
    for words in (["cancel", "--task", "alpha", "--task", "betta"], ["recover", "--task", "betta"]):
        assert "did you mean 'beta'" in cli(*words, code=2)
    assert "did you mean 'backoff'" in cli("cancel", "--waiting-on", "bakoff", code=2)
    assert "pass --task" in cli("pause", "beta", code=2)
    assert cli("cancel", "--task", "alpha", "--task", "beta,gamma") == "3 cancelled.\n"
    assert cli("Prune", "--older_than", "30 days", "--state", "Canceled,DONE").startswith(
        "Pruned 0"
    )
    first = cli("jobs", "--limit", 3)
    assert "There are more" in first and "--after 2" in first
    assert [job["task"] for job in cli("jobs", "--after", 2, "--json")] == ["alpha"]


def test_a_stopped_search_shows_what_it_found(ledger, cli, monkeypatch, tune):
    ledger.submit_many([ledger.ref("t").request(customer=n) for n in (7, 1, 1, 1, 7)])
    tune(search_rows=2, search_page_seconds=0)
    monkeypatch.setattr("jobledger.cli.jobs.PAGE", 2)
    page = Admin.job_page

    def interrupted(self, after, *more, **filters):
        if after:
            raise KeyboardInterrupt
        return page(self, after, *more, **filters)

    monkeypatch.setattr(Admin, "job_page", interrupted)
    said = cli("jobs", "--has", "customer=7", code=130)
    assert "\n5 " in said and "To go on, pass --after 4" in said


def test_mending_and_stale_repairs(ledger, cli, drain):
    @ledger.task(on_failure="hold")
    def ship(postcode: str, boxes: int):
        for name in ("pay", "label"):
            current_run().step(name, str)
        raise Fail

    job = ship.using(key="k").submit("00000", 1)
    drain()
    seen = job.snapshot().revision
    assert "raise --limit" in cli("show", job.id, "--limit", 1)
    assert "one job's ID" in cli("retry", "--task", "ship", "--set", "boxes=2", code=2)
    cli("retry", job.id, "--set", "postcode=12345", "--set", "boxes=2", "--from-step", "label")
    assert job.snapshot().args == {"postcode": "12345", "boxes": 2}
    assert "00000" in cli("show", job.id)
    drain()
    for words in (["retry", job.id], ["cancel", job.id], ["release-key", "k", "--job", job.id]):
        assert "changed since you looked" in cli(*words, "--revision", seen, code=1)
    assert "held_key" in cli("faults", "--kind", "Held-Key")
    assert cli("release-key", "k", "--job", job.id) == "Key k: released.\n"


def test_one_job_is_submitted_by_hand(ledger, cli, echo):
    with ledger.relay():
        said = cli("submit", "echo", "--args", '{"value": "hi"}', "--key", "k", "--wait", "--json")
    assert said == {"id": 1, "result": "hi"} and ledger.job(1).snapshot().key == "k"
    assert cli("submit", "echo", "--args", "{}", "--delay", "1h", "--why", "lost") == "Job 2.\n"
    assert (cli("audit", "--json")[0]["why"], ledger.admin.count(state="scheduled")) == ("lost", 1)
    assert "did you mean 'echo'" in cli("submit", "ecko", "--args", "{}", code=2)
    assert "needs --from" in cli("submit", "echo", "--args", "{}", "--dry-run", code=2)
    assert "is for one job" in cli("submit", "echo", "--from", __file__, "--key", "k", code=2)
    assert "--args" in cli("submit", "echo", code=2)


def test_one_task_is_paused(ledger, cli, echo, add, drain):
    paused, grouped, other = echo.submit(), echo.using(group="g").submit(), add.submit(1)
    assert cli("pause", "--task", "echo") == "Task echo: paused.\n"
    drain()
    assert other.result(0) == 1
    assert paused.snapshot().waiting_on == grouped.snapshot().waiting_on == "paused task:echo"
    seen = {task.name: task.paused_at for task in ledger.admin.tasks()}
    assert seen["echo"] and not seen["add"]
    cli("resume", "--task", "echo")
    cli("pause", "task:echo")
    assert ledger.admin.repair("resume", "task:echo", paused_at=seen["echo"]) == "stale"
    cli("resume", "task:echo")
    drain()
    assert paused.result(0) == grouped.result(0) == ""
    assert [queue.name for queue in ledger.admin.queues()] == ["default"]


@pytest.mark.parametrize("command", ["status", "jobs", "doctor", "serve"])
def test_looking_makes_no_embedded_database(command, tmp_path):
    done = invoke([command, "--url", f"embedded:{tmp_path / 'typo'}"])
    assert (done.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "there is no database in" in done.output


def test_a_relay_takes_other_spellings_and_says_that_jobs_failed(ledger, postgres_url, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/shop.py").write_text(f"""
from jobledger import Ledger
ledger = Ledger(schema="{ledger.schema}")
@ledger.task(backoff=600)
def invert(n: int): return 1 / n
""")
    words = "relay app/shop.py --until-idle --queue a,b --lease 30s --log-level WARNING --url"
    command = [sys.executable, "-m", "jobledger", *words.split(), postgres_url]
    for numbers, code in ([0, 1], 1), ([1, 1], 0):
        for queue, n in zip("ab", numbers, strict=True):
            ledger.ref("invert").using(queue=queue).submit(n=n)
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, "jobledger errors" in done.stderr) == (code, bool(code)), (
            done.stderr
        )
    assert ledger.admin.count(state="done") == 3
