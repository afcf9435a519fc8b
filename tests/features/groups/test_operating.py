"""Seeing groups, pausing them and overriding their limits."""

import json

import psycopg
import pytest
from click.testing import CliRunner

from jobledger import InvalidRequest, current_run, testing
from jobledger.cli import main
from tests.waiting import wait_until


def test_each_groups_backlog_and_limits_are_listed(ledger, declare, fill, claimer):
    task = declare(group_concurrency=2, group_rate=(10, 60))
    fill(task, "aaaab-")
    fill(task, "a", delay=60)
    fill(task, "aa", key="k")
    claimer().claim(9)
    ledger.admin.limit_group("b", rate=5, task="sync")
    ledger.admin.pause_group("c")
    a, b, c = ledger.admin.groups()
    assert a.oldest_ready_at < ledger.admin.now()
    assert a[:8] == ("a", "sync", False, 7, 2, 2, 1, 2)
    assert a[9:] == (2, 10, 60, False, "group_concurrency", 0, 0)
    assert b == ("b", "sync", False, 1, 0, 1, 0, 0, None, 2, 5, 1, True, None, 0, 0)
    assert (c.name, c.task, c.paused, c.pending) == ("c", None, True, 0)
    assert ledger.admin.groups(group="b") == [b] and ledger.admin.groups(1, task="sync") == [a]


def test_a_group_counts_its_jobs_as_its_queue_does(ledger, fill, drain):
    @ledger.task(backoff=600)
    def varied(how: str):
        if how == "sleep":
            current_run().sleep("nap", 600)
        elif how == "signal":
            current_run().receive("word", timeout=600)
        raise OSError

    for how in ("fail", "fail", "fail", "sleep", "signal", "signal"):
        varied.using(group="a").submit(how)
    drain()
    for (row,) in ledger.admin.groups(), ledger.admin.queues():
        assert (row.pending, row.backoff, row.scheduled, row.waiting) == (6, 3, 1, 2)


def test_a_paused_group_accepts_jobs_and_starts_none(ledger, declare, fill, drain):
    task, other, admin = declare(), declare("other"), ledger.admin
    assert [admin.pause_group("a"), admin.pause_group("a")] == ["paused", "already_paused"]
    waiting, elsewhere = fill(task, "a")[0], fill(other, "a")[0]
    free = fill(task, "b-")
    drain()
    assert [job.snapshot().state for job in free] == ["done", "done"]
    with ledger.relay():
        assert {waiting.snapshot().waiting_on, elsewhere.snapshot().waiting_on} == {"paused group"}
        with pytest.raises(InvalidRequest, match="paused in every task"):
            admin.resume_group("a", task="sync")
        assert admin.resume_group("a", why="mended", who="ann") == "resumed"
        waiting.result(20), elsewhere.result(20)
    assert (admin.resume_group("a"), admin.groups()) == ("not_paused", [])
    last, first = admin.audit()
    assert (first.action, last.action, last.subject) == ("pause_group", "resume_group", "a")
    assert (last.why, last.who) == ("mended", "ann")


def test_a_pause_can_be_for_one_task(ledger, declare, fill, claimer):
    task, other = declare(), declare("other")
    relay = claimer()
    ledger.admin.pause_group("a", task="sync")
    waiting, elsewhere = fill(task, "a")[0], fill(other, "a")[0]
    assert [claim.job_id for claim in relay.claim(9)] == [elsewhere.id]
    ledger.admin.resume_group("a")
    assert [claim.job_id for claim in relay.claim(9)] == [waiting.id]


def test_a_resume_that_commits_after_a_claim_blocked_the_group_still_frees_it(
    ledger, declare, fill, claimer, connect
):
    task = declare()
    relay = claimer()
    ledger.admin.pause_group("a")
    with connect() as operator:
        operator.execute("select resume_group('a')")
        fill(task, "ab")
        assert relay.groups(9) == "b"
    assert relay.groups(9) == "a"


def test_a_resume_reaches_a_task_that_was_declared_before_it_committed(
    ledger, declare, fill, claimer, connect
):
    ledger.admin.pause_group("a")
    with connect() as operator:
        operator.execute("select resume_group('a')")
        fill(declare(), "ab")
        relay = claimer()
        assert relay.groups(9) == "b"
    assert relay.groups(9) == "a"


def test_an_override_raises_or_lowers_a_limit_at_once(ledger, declare, fill, claimer):
    fill(declare(group_concurrency=2), "ab" * 9)
    relay, limit = claimer(), ledger.admin.limit_group
    assert [limit("a", concurrency=1), limit("a", concurrency=1)] == ["limited", "unchanged"]
    assert relay.groups(20) == "abb"
    limit("a", concurrency=5, task="sync")
    assert relay.groups(20) == "aaaa"
    limit("b", concurrency=9, rate=(3, 60))
    assert relay.groups(20) == "bbb"
    assert ledger.admin.audit()[0].subject == "b: 9 at once, 3 in 60 s"
    assert [limit("b"), limit("b")] == ["cleared", "unchanged"]
    assert ledger.admin.groups(group="b")[0][9:13] == (2, None, None, False)


def test_a_new_limit_counts_the_runs_that_started_without_one(ledger, declare, fill, claimer):
    fill(declare(), "aaaa")
    relay = claimer()
    running = relay.claim(2)
    ledger.admin.limit_group("a", concurrency=2)
    assert relay.groups(9) == ""
    relay.end(running[:1])
    assert wait_until(lambda: relay.groups(9)) == "a"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("pause_group('')", "1 to 200 bytes"),
        ("resume_group(null)", "1 to 200 bytes"),
        ("pause_group('a', task => 'typo')", "no relay has declared a task 'typo'"),
        ("limit_group('a', concurrency => 0)", "use pause_group"),
        ("limit_group('a', period => '1 s')", "period needs a rate"),
        ("limit_group('a', rate => 1, period => '0')", "above 0"),
    ],
)
def test_a_bad_call_is_refused(sql, call, cause):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=cause):
        sql(f"select {call}")


def test_the_commands(ledger, declare, fill, postgres_url):
    def run(*words, code=0):
        result = CliRunner().invoke(
            main, [*words, "--url", postgres_url, "--schema", ledger.schema]
        )
        assert result.exit_code == code, result.output
        return result.output

    fill(declare(), ["acme", "acme", "\x1b[2J"])
    assert "pass --new" in run("pause-group", "acne", code=2)
    assert run("pause-group", "acme", "--why", "abuse") == "Group acme: paused.\n"
    assert "--clear" in run("limit-group", "acme", code=2)
    assert "10/1s" in run("limit-group", "acme", "--rate", "fast", code=2)
    run("limit-group", "acme", "--rate", "1/2h", "--concurrency", "3")
    shown = run("groups")
    assert " ".join(shown.splitlines()[1].split()) == "acme sync 2 2 0 0 0 0 0 3 1/7200s yes pause"
    assert "\x1b" not in shown
    assert json.loads(run("resume-group", "acme", "--json"))["answer"] == "resumed"
    assert len(testing.drain(ledger)) == 2
    run("limit-group", "acme", "--clear")
    (row,) = json.loads(run("groups", "acme", "--json"))
    assert (row["pending"], row["rate"], row["paused"]) == (1, None, False)
