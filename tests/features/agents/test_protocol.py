import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobledger.core.retry import FREE_AGENT_CRASHES
from tests.features.agents.clients import TOKEN, ok, problem, server_sent
from tests.waiting import wait_until

RUNNING = {"agent": "running", "delivery": "none", "resource": "attached", "recovery": "none"}


def session(api, run):
    return api.sql("select * from sessions where job_id = %s", run.job_id)[0]


def faults(api, run):
    return api.sql("select * from faults where job_id = %s", run.job_id)


def successor(api, run):
    api.sql("select declare_dead(%s)", run.agent.id)
    (later,) = api.agent().claim(run.task, wait=20)
    assert later.job_id == run.job_id and later.generation > run.generation
    return later


def test_values_come_back_as_they_went_in(api):
    value = {"z": 2**70, "a": [1e22, "é\u2028\x1e", None], "self": {}}
    run = api.running(args=value)
    assert (run.sequence, run.generation, run.seq, run.attempt) == (1, 1, 0, 1)
    assert session(api, run).lifecycle == "created"
    assert run.finish(result=value) == {"job_id": run.job_id, "outcome": "done", "state": "done"}
    job = api.job(run.job_id)
    assert json.dumps(run.args) == json.dumps(job["result"]) == json.dumps(value)
    assert (session(api, run).delivery, session(api, run).lifecycle) == ("accepted", "exited")


def test_null_and_empty_stand_for_left_out(api):
    job_id, agent = api.submit(args=None, key=None), api.agent()
    (run,) = agent.claim(limit=None, wait=None)
    assert (run.job_id, run.args) == (job_id, {})
    events = run.event("ready", 1, id=None, body={}), run.event("turn_started", 2, body=None)
    assert run.send(*events) == ["applied", "applied"]
    assert run.finish(result=None, error="x", fatal=None, retry_after=None)["state"] == "pending"


def test_a_heartbeat_may_name_runs_as_the_claim_did(api):
    job_id, agent = api.submit(), api.agent()
    (claimed,) = ok(agent.post("claim", tasks=["work"]))["runs"]
    for runs, stop in (([claimed], []), ([{"sequence": 1}, {"sequence": 9}], [9])):
        assert ok(agent.post("heartbeat", runs=runs))["stop"] == stop
        assert api.sql("select mismatches from sessions where job_id = %s", job_id) == [(0,)]


def test_a_cancel_that_races_a_finish_tells_the_truth(api):
    with ThreadPoolExecutor(3) as pool:
        for _ in range(15):
            run = api.running()
            reporting = pool.submit(run.report, "ready", "turn_started")
            cancelling = pool.submit(api.http.post, f"/jobs/{run.job_id}/cancel")
            state = run.finish(result=1)["state"]
            reporting.result()
            told = ok(cancelling.result())["answer"], state, api.job(run.job_id)["result"]
            assert told in [("stopping", "cancelled", None), ("already_settled", "done", 1)]


def test_submit_follows_event_ids_and_keys(api):
    request = {"task": "work", "args": {"n": 1}, "event_id": "once", "key": "taken"}
    first = ok(api.http.post("/jobs", json=request))
    assert ok(api.http.post("/jobs", json=request)) == {"id": first["id"], "duplicate": True}
    assert problem(api.http.post("/jobs", json=request | {"args": {}})) == (409, "event_conflict")
    rival = {"task": "work", "key": "taken", "on_busy": "reject"}
    assert problem(api.http.post("/jobs", json=rival)) == (409, "busy")
    assert ok(api.http.post(f"/jobs/{first['id']}/cancel")) == {"answer": "cancelled"}


def test_a_replayed_finish_gets_the_same_reply_and_another_is_refused(api):
    run = api.running()
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: run.finish(result=1), range(4)))
    assert replies == [run.finish(result=1)] * 4
    assert problem(run.post("finish", result=2)) == (409, "already_finished")
    assert api.job(run.job_id)["result"] == 1


def test_an_error_is_retried_by_the_tasks_rules(api):
    first = api.running()
    reply = first.finish(error="no\0")
    assert (reply["outcome"], reply["state"]) == ("failed", "pending")
    (second,) = first.agent.claim(wait=20)
    assert (second.sequence, second.generation, second.attempt) == (2, 2, 2)
    assert second.idempotency_key == first.idempotency_key
    assert second.finish(error="no\0")["state"] == "failed"
    assert first.finish(error="no\0") == reply
    assert api.job(first.job_id)["error"] == "no\\x00"
    assert api.running().finish(error="never", fatal=True)["state"] == "failed"


def test_a_replaced_run_changes_nothing(api):
    old = api.running()
    new = successor(api, old)
    assert problem(old.post("finish", result="old")) == (409, "run_replaced")
    assert problem(old.post("chunks", chunks=["old"])) == (409, "run_replaced")
    assert problem(old.agent.post("heartbeat")) == (409, "incarnation_ended")
    assert problem(old.agent.post("claim", tasks=["work"])) == (409, "incarnation_ended")
    assert old.send(old.event("ready", 1), new.event("agent_gone", 1)) == [
        "stale_generation",
        "duplicate_live_generation",
    ]
    assert (session(api, new).seq, session(api, new).agent) == (0, "booting")
    assert new.finish(result="new")["state"] == "done"
    assert new.report("turn_started") == ["generation_finished"]


def test_an_agent_can_neither_adopt_nor_supersede(api):
    run = api.running()
    assert run.send(
        run.event("adopt_new_generation", 1, generation=2),
        run.event("supersede", 1, generation=2, old_generation_dead=True, body=RUNNING),
        run.event("ready", 1, generation=2),
        run.event("ready", 1),
    ) == ["duplicate_live_generation", "old_generation_live", "unadopted_generation", "applied"]
    run.finish(error="again")
    assert run.send(run.event("adopt_new_generation", 0, generation=2)) == ["unadopted_generation"]
    assert session(api, run).generation == 1


def test_the_gate_drops_replays_and_late_events(api):
    run = api.running()
    ready, started = run.event("ready", 1, id="a"), run.event("turn_started", 3, id="b")
    assert run.send(ready, ready, started) == ["applied", "duplicate_event", "applied"]
    assert run.send(
        started | {"seq": 9}, run.event("turn_ended", 2), run.event("turn_started", 4)
    ) == ["duplicate_event", "stale_or_duplicate_seq", "no_op"]
    assert (session(api, run).seq, session(api, run).agent) == (4, "running")
    found = api.sql("select reason from diagnostics where job_id = %s order by at", run.job_id)
    assert [row.reason for row in found][1:] == [
        "duplicate_event",
        "stale_or_duplicate_seq",
        "no_op",
    ]
    host = {"machine": "m", "process": 7, "handle": None}
    assert run.send(run.event("heartbeat", 5, body=RUNNING | {"host": host})) == ["applied"]
    assert session(api, run).host == host


def test_diagnostics_are_bounded(api):
    run = api.running()
    for first in (0, 150, 300):
        run.send(*(run.event("ready", first + n, generation=0) for n in range(150 - first // 3)))
    found = api.sql("select seq from diagnostics where job_id = %s order by seq", run.job_id)
    assert [row.seq for row in found] == [*range(200, 250), *range(300, 350)]


def test_racing_batches_apply_each_event_once(api):
    run = api.running()
    kinds = ["turn_started", "turn_ended"]
    events = [run.event(kinds[n % 2], n + 1, id=f"e{n}") for n in range(40)]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda n: run.send(*events[: 10 + 6 * n]), range(6)))
    assert sum(reply.count("applied") for reply in replies) == session(api, run).seq == 40


def test_a_gone_agent_ends_its_run(api):
    run = api.running()
    assert run.report("agent_gone", "ready") == ["applied", "generation_finished"]
    assert run.agent.beat(run) == [run.sequence]
    assert run.agent.claim(wait=20)[0].generation == 2


def test_an_agreeing_heartbeat_writes_no_session(api):
    run = api.running()
    version = "select xmin::text, ctid from _live_run where job_id = %s"
    before = api.sql(version, run.job_id)
    assert run.agent.beat(run) == []
    ok(run.agent.post("heartbeat"))
    assert api.sql(version, run.job_id) == before


def test_mismatches_isolate_and_then_end_a_session(api):
    run = api.running()
    run.report("turn_started", "turn_ended")
    run.agent.beat()
    assert (session(api, run).mismatches, session(api, run).recovery) == (1, "idle_fault")
    assert faults(api, run)
    run.agent.beat(run)
    assert (session(api, run).mismatches, session(api, run).recovery) == (0, "none")
    assert not faults(api, run)
    assert run.report("turn_started") == ["applied"], "reconciling used up the agent's seq"
    for agent in ("running", "running", "gone"):
        run.agent.beat()
        assert session(api, run).agent == agent
    assert problem(run.post("finish", result=1)) == (409, "run_replaced")
    assert run.agent.claim(wait=20)[0].generation == 2


@pytest.mark.parametrize(
    ("kinds", "recovery", "is_fault"),
    [
        (["complete", "turn_ended"], "idle_waiting", False),
        (["turn_ended", "complete"], "draining", False),
        (["complete", "turn_ended", "intent_exhausted"], "idle_fault", True),
        (["complete", "intent_exhausted"], "none", True),
    ],
)
def test_an_undelivered_completion_shows(api, kinds, recovery, is_fault):
    run = api.running()
    run.report("turn_started", *kinds)
    assert (session(api, run).recovery, bool(faults(api, run))) == (recovery, is_fault)
    assert run.finish(result=None)["state"] == "done"
    assert not faults(api, run)


def test_a_replacing_job_starts_once_the_running_one_has_ended(api):
    run = api.running(key="chat")
    newer = api.submit(key="chat", on_busy="replace")
    wait_until(lambda: run.agent.beat(run) == [run.sequence])
    assert ok(run.post("chunks", chunks=[]))["stop"]
    assert run.agent.claim() == []
    assert run.finish(result="unused")["state"] == "cancelled"
    assert (api.job(run.job_id)["result"], api.job(run.job_id)["error"]) == (None, None)
    assert run.agent.claim(wait=20)[0].job_id == newer


def test_the_server_enforces_timeouts(api):
    run = api.running("timed")
    wait_until(lambda: run.agent.beat(run) == [run.sequence])
    assert run.finish(result="late")["outcome"] == "timed_out"
    assert api.job(run.job_id)["error"] == "timed out after 0.1 s"


def test_a_timeout_does_not_count_the_claims_wait_for_a_lock(server, connect, sql):
    server.submit("slow")
    agent = server.agent()
    waiting = "select 1 from pg_locks where relation = '_rate_window'::regclass and not granted"
    with ThreadPoolExecutor(1) as pool, connect() as operator:
        operator.execute("lock table _rate_window")
        claiming = pool.submit(agent.claim, "slow", wait=20)
        wait_until(lambda: sql(waiting))
    assert len(claiming.result()) == 1
    whole = "select deadline - started_at >= '300 s' from _agent_run join _live_run using (job_id)"
    assert sql(whole) == [(True,)]


def test_limits_pauses_and_priorities_hold(api):
    jobs = [api.submit("limited", priority=n) for n in range(4)]
    agent = api.agent()
    api.sql("select pause('default')")
    assert agent.claim("limited", limit=9) == []
    api.sql("select resume('default')")
    runs = agent.claim("limited", limit=9)
    assert [run.job_id for run in runs] == [jobs[3], jobs[2]]
    assert api.agent().claim("limited", limit=9) == []
    runs[0].finish(result=None)
    assert [run.job_id for run in agent.claim("limited", limit=9, wait=20)] == [jobs[1]]


def test_leaving_recovers_runs_by_their_tasks_rules(api):
    run = api.running("held")
    ok(api.http.delete(run.agent.path))
    wait_until(lambda: api.job(run.job_id)["waiting_on"].startswith("held"))


def test_a_job_that_kills_every_agent_fails_in_the_end(api):
    job_id, attempts = api.submit(), []
    for _ in range(FREE_AGENT_CRASHES + 2):
        (run,) = api.agent().claim(wait=20)
        attempts.append(run.attempt)
        api.sql("select declare_dead(%s)", run.agent.id)
    assert attempts == [1] * FREE_AGENT_CRASHES + [1, 2]
    wait_until(lambda: api.job(job_id)["state"] == "failed")
    assert "dead" in api.job(job_id)["error"]


def test_waiting_claims_share_a_burst_and_repeat_no_sequence(api):
    agent = api.agent()
    with ThreadPoolExecutor(12) as pool:
        polls = [pool.submit(agent.claim, "routed", "work", wait=20) for _ in range(12)]
        jobs = api.sql("select submit('routed', '{}') as id from generate_series(1, 12)")
        runs = [run for poll in polls for run in poll.result()]
    assert sorted(run.job_id for run in runs) == [job.id for job in jobs]
    assert sorted(run.sequence for run in runs) == list(range(1, 13))


def test_a_poll_whose_client_has_gone_keeps_no_job(api):
    gone, body = api.agent(), json.dumps({"tasks": ["brief"], "wait": 30})
    with socket.create_connection(("127.0.0.1", api.port)) as connection:
        head = f"POST /api{gone.path}/claim HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKEN}"
        connection.sendall(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        short = "select 1 from incarnations where id = %s and lease < '10 s'"
        wait_until(lambda: api.sql(short, gone.id))
    run = api.running("brief")
    assert api.job(run.job_id)["crashes"] == 0


def test_a_stream_resumes_and_a_replayed_chunk_adds_nothing(api):
    run = api.running()
    path = f"/jobs/{run.job_id}/stream"
    with api.http.stream("GET", path) as response:
        assert ok(run.post("chunks", chunks=["a\n\nb"], offset=0)) == {"offset": 1, "stop": False}
        first = next(server_sent(response))
    assert first["data"] == {"generation": 1, "value": "a\n\nb"}
    for _ in range(2):
        assert ok(run.post("chunks", chunks=["a\n\nb", {"c": 1}], offset=0))["offset"] == 2
    assert problem(run.post("chunks", chunks=["gap"], offset=3)) == (422, "invalid_request")
    assert ok(run.post("chunks", chunks=[None]))["offset"] == 3
    run.finish(result=5)
    with api.http.stream("GET", path, headers={"last-event-id": first["id"]}) as response:
        *rest, end = server_sent(response)
    assert [event["data"]["value"] for event in rest] == [{"c": 1}, None]
    assert end == {"event": "end", "data": {"state": "done", "result": 5, "error": None}}


def test_a_context_goes_from_the_submit_to_the_agent(api):
    run = api.running(context={"tenant": "acme"})
    assert run.context == {"tenant": "acme"}
    assert api.sql("select context from jobs where id = %s", run.job_id) == [(run.context,)]
