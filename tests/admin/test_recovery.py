import json
import signal
import uuid
from datetime import UTC, datetime
from types import SimpleNamespace

import psycopg
import pytest

from jobledger.admin import recovery
from jobledger.engine.claim.claims import claim_jobs
from jobledger.engine.claim.lanes import Lane
from jobledger.engine.settle.lookups import RELEASE
from jobledger.options import rules_from, stored_options
from jobledger.testing import advance
from tests.commands import invoke
from tests.waiting import wait_until

TASKS = {"plain": {}, "other": {}, "once": {"max_attempts": 1}}


@pytest.fixture
def recover(postgres_url, ledger):
    def recover(*flags, code=0):
        arguments = ["recover", "--url", postgres_url, "--schema", ledger.schema, *flags]
        result = invoke(arguments, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in flags else result.output

    return recover


@pytest.fixture
def strand(ledger, sql, run):
    """Submits and claims jobs as a relay would, and returns that incarnation."""

    def strand(dead=True, lease=60, **counts):
        incarnation = str(uuid.uuid4())
        rules = {name: rules_from(options) for name, options in TASKS.items()}
        tasks = json.dumps({name: stored_options(its) for name, its in rules.items()})
        opening = "select _open_incarnation(%s, 'relay', %s, 1, %s, null, %s)"
        sql(opening, incarnation, "[b]\x1b", tasks, lease)
        lanes = []
        for task, count in counts.items():
            ledger.submit_many([ledger.ref(task).using(queue="default").request()] * count)
            lanes.append(Lane(task, "default", 0, rules[task], (0, 0), quota=count))
        asked = [lane.as_parameter(number) for number, lane in enumerate(lanes)]
        run(claim_jobs(incarnation, 1, asked, 2**30))
        if dead:
            sql("select _end_incarnations(%s, 'lease_expired')", [incarnation])
        return incarnation

    return strand


@pytest.fixture
def standing(sql):
    query = """select j.task, coalesce(o.stage, j.waiting_on, j.state), count(*)
        from jobs j left join outbox o on o.job_id = j.id and o.kind = 'start' group by 1, 2"""
    return lambda: {(task, state): count for task, state, count in sql(query)}


def test_the_repair_role_recovers_and_can_write_nothing_else_that_way(
    strand, standing, sql, role, cli, connect, schema
):
    dead, alive = strand(plain=2, once=1), strand(dead=False, other=1)
    assert "grant_access" in cli("recover", "--apply", url=role("read"), code=1)
    url = role("repair")
    frozen, working = (connect(application_name=f"jobledger {each}") for each in (dead, alive))
    frozen.execute("select from _live_run where incarnation = %s for update", [dead])
    working.execute("select")
    assert cli("recover", "--apply", "--json", url=url)["done"] == {"rerun": 2, "hold": 1}
    assert cli("recover", "--apply", "--held", "--fail", "--json", url=url)["done"] == {"fail": 1}
    assert sql("select distinct role from audit") == [(role.name,)]

    decision = {"source": "live_run", "target": "outcome", "state": "failed", "incarnation": alive}
    write = f"select {schema}._write_recovery(%s, '{{4}}', '{{1}}', '', 'recover_fail', null, null)"
    with psycopg.connect(url, autocommit=True) as theirs:
        theirs.execute(RELEASE.versioned(f"select {schema}._end_dead_backends(%s)"), [[alive]])
        with pytest.raises(psycopg.errors.InvalidParameterValue):
            theirs.execute(RELEASE.versioned(write), [json.dumps(decision)])
    working.rollback()
    assert standing() == {("plain", "ready"): 2, ("once", "failed"): 1, ("other", "running"): 1}


def test_it_shows_first_and_reruns_held_jobs_only_when_asked(recover, strand, standing, sql):
    assert recover() == "Nothing to recover.\n"
    dead = strand(plain=3, once=2)
    strand(dead=False, other=1)
    shown = recover()
    assert dead in shown and "--apply" in shown and "[b]\\x1b" in shown and "other" not in shown
    left = recover("--json")["left"]
    assert [(row["task"], row["action"], row["jobs"]) for row in left] == [
        ("once", "hold", 2),
        ("plain", "rerun", 3),
    ]
    assert {state for _, state in standing()} == {"running"}

    assert "2 held, 3 to run again" in recover("--apply", "--why", "power cut")
    assert recover("--apply", "--json")["done"] == {}
    assert standing() == {("plain", "ready"): 3, ("once", "held"): 2, ("other", "running"): 1}
    audit = sql("select action, subject, why, jobs from audit order by 1")
    assert audit == [
        ("recover_hold", dead, "power cut", 2),
        ("recover_rerun", dead, "power cut", 3),
    ]
    assert recover("--apply", "--held", "--json")["done"] == {"rerun": 2}
    assert standing()["once", "ready"] == 2


def test_a_terminal_gets_a_progress_bar(recover, strand, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    strand(plain=3)
    shown = recover("--apply")
    assert "Recovering" in shown and "3/3" in shown


def test_sentry_hears_of_each_job_that_a_recovery_fails(recover, strand, monkeypatch):
    events = []
    sdk = SimpleNamespace(capture_exception=lambda error, tags: events.append((tags, str(error))))
    monkeypatch.setattr("jobledger.sentry.active_sdk", lambda: sdk)
    strand(plain=1, other=1, once=1)
    recover("--apply", "--task", "other,once")
    assert events == []
    recover("--apply", "--fail", "--held", "--why", "obsolete")
    assert sorted((tags["job_id"], tags["task"], error[:8]) for tags, error in events) == [
        ("1", "plain", "obsolete"),
        ("3", "once", "obsolete"),
    ]


def test_filters_choose_what_fails_or_reruns(recover, strand, standing, sql, ledger):
    early = strand(plain=1, other=2, once=3)
    between = sql("select clock_timestamp() as at")[0].at.isoformat()
    strand(plain=4, once=5)

    def apply(*flags):
        return recover("--apply", "--json", *flags)["done"]

    assert apply("--since", datetime(2999, 1, 1, tzinfo=UTC).isoformat()) == {}
    assert apply("--fail", "--task", "other", "--why", "obsolete") == {"fail": 2}
    assert apply("--incarnation", early, "--task", "plain") == {"rerun": 1}
    assert apply("--since", between, "--held") == {"rerun": 9}
    assert apply("--until", between, "--fail") == {"hold": 3}
    assert apply("--until", between, "--fail", "--held") == {"fail": 3}
    assert standing() == {
        ("other", "failed"): 2,
        ("plain", "ready"): 5,
        ("once", "ready"): 5,
        ("once", "failed"): 3,
    }
    errors = sql("select distinct error from jobs where task = 'other'")
    assert errors == [("obsolete\nthe lease of its incarnation ran out",)]
    assert {row.outcome for row in sql("select outcome from runs")} == {"crashed"}
    assert "--since" in recover("--since", "yesterday", code=2)


def test_a_cancel_is_honoured_and_a_lock_is_reported(recover, strand, connect, sql, tune):
    tune(recover_tries=2)
    strand(plain=3)
    cancelled, locked, _ = (row.id for row in sql("select id from jobs order by id"))
    sql("select cancel(%s)", cancelled)
    operator = connect()
    operator.execute("select cancel(%s)", [locked])
    done = recover("--apply", "--json", code=1)["done"]
    assert done == {"cancel": 1, "rerun": 1, "locked": 1}
    operator.rollback()
    assert recover("--apply", "--json")["done"] == {"rerun": 1}


def test_an_overdue_lease_is_ended_only_if_no_relay_can_judge_it(
    ledger, recover, strand, sql, standing
):
    strand(dead=False, lease=0.3, plain=2)
    judge = strand(dead=False, other=1)
    advance(ledger, 1)
    assert recover("--apply", "--json")["left"] == []
    sql("select declare_dead(%s)", judge)
    assert [row["ended_by"] for row in recover("--json")["left"]] == ["overdue", "declared_dead"]
    assert recover("--apply", "--json")["done"] == {"rerun": 3}
    assert sql("select 1 as found from audit where action = 'lease_expired'")


def test_a_relay_that_was_only_cut_off_keeps_its_jobs(
    ledger, fleet, proxy, postgres_url, sql, outcomes
):
    fleet.start(lease=2, url=proxy.reroute(postgres_url))
    job = ledger.ref("gated").submit(name="job")
    fleet.started("job")
    proxy.stall()
    wait_until(lambda: sql("select 1 as found from incarnations where expires_at < now()"))
    command = fleet.launch("-m", "jobledger", "recover", "--apply", stdout=-1, stderr=-1, text=True)
    assert "Waiting up to 2 s" in command.stderr.readline()
    proxy.heal()
    assert command.communicate(timeout=20)[0] == "Nothing to recover.\n"
    fleet.open("job")
    assert job.result(20) == 1


def test_a_death_that_is_proven_here_needs_no_lease(ledger, fleet):
    victim = fleet.start()
    job = ledger.ref("gated").submit(name="job")
    fleet.started("job")
    victim.kill()
    victim.wait()
    for host, state in (("elsewhere", "pending"), ("here", "failed")):
        command = fleet.launch("-m", "jobledger", "recover", "--apply", "--fail", host=host)
        assert command.wait(20) == 0
        assert job.snapshot().state == state


def test_killing_it_half_way_is_safe(fleet, recover, strand, connect, sql, standing):
    total = 2 * recovery.PAGE + 1
    strand(plain=total)
    # This row would be the second page's: the command waits there, inside a write.
    blocker = connect()
    second_page = sql("select id from jobs order by id offset %s limit 1", recovery.PAGE)[0].id
    blocker.execute(
        "insert into _outcome (job_id, generation, revision, settled_at, state) "
        "values (%s, 1, 1, now(), 'done')",
        [second_page],
    )
    command = fleet.launch("-m", "jobledger", "recover", "--apply", "--fail")
    waiting = "select pid from pg_stat_activity where %s = any(pg_blocking_pids(pid))"
    ((backend,),) = wait_until(lambda: sql(waiting, blocker.info.backend_pid))
    command.kill()
    assert command.wait() == -signal.SIGKILL
    assert standing()["plain", "failed"] == recovery.PAGE
    blocker.rollback()
    # Its backend goes on with that page, and has the rows locked until it ends.
    wait_until(lambda: not sql("select pid from pg_stat_activity where pid = %s", backend))
    recover("--apply", "--fail")
    assert standing() == {("plain", "failed"): total}
    assert sql("select count(*) as n, count(distinct job_id) from repaired_jobs") == [
        (total, total)
    ]
