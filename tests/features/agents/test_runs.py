"""Lost claims, queues, the ends of a run, progress and steps."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobledger.db.operation import drive, rows_of
from jobledger.features.agents.operations import end_agent
from tests.features.agents.clients import ROOT, ok, problem
from tests.waiting import wait_until


def age(api, run):
    """As if its agent had been beating for a lease since the claim."""
    for table, column in (("_live_run", "started_at"), ("_incarnation", "last_claim_at")):
        whose = "id" if table == "_incarnation" else "incarnation"
        earlier = f"update {table} set {column} = {column} - interval '11 minutes'"
        api.sql(f"{earlier} where {whose} = %s returning 1", run.agent.id)


def beat_silently(agent):
    for _ in range(3):
        ok(agent.post("heartbeat"))


def outcomes(api, run):
    rows = api.sql("select outcome from runs where job_id = %s order by generation", run.job_id)
    return [row.outcome for row in rows]


def test_a_repeated_claim_gives_the_same_runs(api):
    api.running(args={"n": 2**70}, key="k", context={"a": 1}, group_name="g").finish(error="once")
    api.submit("routed")
    wait_until(lambda: api.sql("select count(*) from outbox where stage = 'ready'") == [(2,)])
    # The claim would pass over the grouped job while the server is giving its group a turn.
    wait_until(lambda: not api.sql("select from _group_notice where task = 'work'"))
    agent, claim = api.agent(), {"tasks": ["work", "routed"], "limit": 3, "claim_id": "a"}
    first = ok(agent.post("claim", **claim))
    later = api.submit()
    assert len(first["runs"]) == 2 and ok(agent.post("claim", **claim)) == first
    assert {run["is_last_attempt"] for run in first["runs"]} == {True, False}
    for count, run in enumerate(first["runs"], 1):
        ok(agent.post(f"runs/{run['sequence']}/finish", result=None))
        assert ok(agent.post("claim", **claim, wait=60))["runs"] == first["runs"][count:]
    assert [run.job_id for run in agent.claim(claim_id="b")] == [later]


def test_a_claim_that_is_still_waiting_takes_nothing_after_its_repeat(api):
    agent, asked = api.agent(), "select 1 from _agent_claim where incarnation = %s"
    with ThreadPoolExecutor() as pool:
        first = pool.submit(agent.post, "claim", tasks=["work"], wait=20, claim_id="a")
        wait_until(lambda: api.sql(asked, agent.id))
        assert agent.claim(claim_id="a") == []
        job_id = api.submit()
        assert problem(first.result()) == (503, "unavailable")
    assert [run.job_id for run in agent.claim(claim_id="b")] == [job_id]


def test_a_lost_reply_strands_no_run_when_heartbeats_list_nothing(api):
    lost = api.running()
    age(api, lost)
    assert lost.agent.claim() == []
    beat_silently(lost.agent)
    (again,) = lost.agent.claim(wait=20)
    assert (again.job_id, again.attempt) == (lost.job_id, 1)
    assert (
        "claim_id"
        in api.sql("select error from runs where job_id = %s and outcome = 'died'", lost.job_id)[
            0
        ].error
    )


@pytest.mark.parametrize(
    "sign", ["young", "no later claim", "claim_id", "listed", "event", "chunk", "step", "progress"]
)
def test_a_quiet_run_is_kept_on_any_sign_that_its_agent_has_it(api, sign):
    api.submit()
    agent = api.agent()
    (run,) = agent.claim(wait=20, claim_id="a" if sign == "claim_id" else None)
    if sign != "young":
        age(api, run)
    if sign != "no later claim":
        agent.claim()
    {
        "listed": lambda: agent.beat(run),
        "event": lambda: run.report("ready"),
        "chunk": lambda: run.post("chunks", chunks=[1]),
        "step": lambda: run.post("steps", name="a"),
        "progress": lambda: run.post("progress", done=1),
    }.get(sign, list)()
    beat_silently(agent)
    assert outcomes(api, run) == [None]


def test_an_agent_takes_only_its_queues(api):
    fast, slow = api.agent(), api.agent()
    serving = "select 1 from incarnations where id = %s and queues = '{fast}'"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(fast.claim, wait=20, queues=["fast"])
        wait_until(lambda: api.sql(serving, fast.id))
        behind = pool.submit(slow.claim, wait=20, queues=["slow"])
        unserved, job_id = api.submit(), api.submit(queue="slow")
        assert [(run.job_id, run.queue) for run in behind.result()] == [(job_id, "slow")]
        assert api.job(unserved)["waiting_on"].startswith("unserved")
        job_id = api.submit(queue="fast")
        assert [run.job_id for run in waiting.result()] == [job_id]
    assert [run.job_id for run in fast.claim()] == [unserved]
    assert not api.sql(serving, fast.id)


@pytest.mark.parametrize(
    ("task", "body", "outcome", "waiting_on"),
    [
        ("routed", {"retry": True}, "snoozed", "backoff"),
        ("routed", {"retry_after": 0}, "snoozed", "ready"),
        ("work", {"retry": True, "retry_after": 600}, "snoozed", "backoff"),
        ("work", {"hand_back": True}, "stopped", "ready"),
        ("held", {"hand_back": True}, "stopped", "held"),
        ("held", {"hand_back": True, "started": False}, "released", "ready"),
    ],
)
def test_an_end_that_costs_nothing(api, task, body, outcome, waiting_on):
    run = api.running(task)
    reply = {"job_id": run.job_id, "outcome": outcome, "state": "pending"}
    assert run.finish(**body) == run.finish(**body) == reply
    job = api.job(run.job_id)
    assert (job["failures"], job["crashes"]) == (0, 0)
    if body == {"retry": True}:  # Its backoff is short, and may be over.
        waited = "select due_at > ended_at from jobs join runs on job_id = id where id = %s"
        assert api.sql(waited, run.job_id) == [(True,)]
    else:
        assert job["waiting_on"].startswith(waiting_on)


def test_leaving_hands_runs_back(api):
    run = api.running()
    ok(api.http.delete(run.agent.path))
    assert (outcomes(api, run), api.job(run.job_id)["crashes"]) == (["stopped"], 0)
    assert api.agent().claim(wait=20)[0].attempt == 1


def test_a_run_that_is_claimed_while_its_agent_leaves_is_handed_back_too(server, ledger, sql):
    run, late = server.running(), []

    def execute(query):
        if "_end_agent" in query.sql and not late:
            late.extend(run.agent.claim(wait=20))
        return ledger._database.run(rows_of(query))

    drive(end_agent(run.agent.id), execute)
    assert sql("select outcome from runs") == [("stopped",)] * 2
    assert sql("select ended_at is not null from incarnations where kind = 'agent'") == [(True,)]


def test_steps_and_progress_outlive_a_run_and_are_fenced(api):
    run, name, value = api.running(), 'a/"b"\x1e', {"z": 2**70, "a": 1e22}
    recorded = {"recorded": True, "result": value, "stop": False}
    assert ok(run.post("steps", name=name)) == {"recorded": False, "result": None, "stop": False}
    for result in (value, "another"):
        assert ok(run.post("steps", name=name, result=result)) == recorded
    assert ok(run.post("steps", name="empty", result=None))["recorded"]
    progress = "select done, total from progress where job_id = %s"
    for total in (None, 9):
        assert ok(run.post("progress", done=3, total=total)) == {"stop": False}
        assert api.sql(progress, run.job_id) == [(3, total)]
    assert api.job(run.job_id)["progress"] == {"done": 3, "total": 9, "generation": 1}

    run.finish(hand_back=True)
    (later,) = run.agent.claim(wait=20)
    assert problem(run.post("steps", name="late", result=1)) == (409, "run_replaced")
    assert problem(run.post("progress", done=9)) == (409, "run_replaced")
    assert ok(later.post("steps", name=name)) == recorded
    assert not ok(later.post("steps", name="late"))["recorded"]
    ok(api.http.post(f"/jobs/{run.job_id}/cancel"))
    assert ok(later.post("progress", done=4)) == {"stop": True}


def test_the_manual_lists_each_operation_with_its_fields(api):
    spec, page = ok(api.http.get("/openapi.json")), (ROOT / "docs/guides/agents.md").read_text()
    schemas = spec["components"]["schemas"]
    rows = re.findall(r"^\| `([A-Z]+ /\S+)` \|(.*)\|(.*)\|$", page, re.M)
    listed = {request: cells for request, *cells in rows}
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            request = f"{method.upper()} {re.sub('{(job_id|incarnation)}', '{id}', path)}"
            assert request in listed, f"add {request} to the table in docs/guides/agents.md"
            parts = operation.get("requestBody"), operation["responses"]["200"]
            for part, cell in zip(parts, listed.pop(request), strict=True):
                if (model := re.search(r"schemas/(\w+)", str(part))) and "..." not in cell:
                    missing = [f for f in schemas[model[1]]["properties"] if f"`{f}`" not in cell]
                    assert not missing, f"add {missing} to {request} in docs/guides/agents.md"
    assert listed == {}
    run_fields = re.findall(r"`(\w+)`", re.search(r"A run has (.+?)\. ", page, re.S)[1])
    sent = vars(api.running()).keys() - {"agent"}
    assert set(run_fields) == set(schemas["Run"]["properties"]) == sent
