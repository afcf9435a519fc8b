import subprocess
import sys
import uuid

import jsonschema_rs
import pytest

from tests.features.agents.clients import TOKEN, ok, problem
from tests.waiting import wait_until

EVERYTHING = """select array[(select count(*) from jobs), (select count(*) from diagnostics),
    (select count(*) from incarnations), (select sum(revision) from jobs)]"""
GOOD = '{"kind": "ready", "generation": 1, "seq": 1}'

CASES = [
    ("/jobs", "{", 400, "JSON"),
    ("/jobs", b"\xff", 400, "JSON"),
    ("/jobs", '{"task": "work", "key": "\\ud800"}', 400, "JSON"),
    ("/jobs", '{"task": "work", "args": {"a": ' + "[" * 100_000, 400, "recursion"),
    ("/jobs", '{"task": "work", "args": {"a": ' + "[" * 99 + "]" * 99 + "}}", 422, "nested"),
    ("/jobs", "[]", 422, "object"),
    ("/jobs", '{"task": "wrok"}', 422, "wrok"),
    ("/jobs", '{"task": "work", "kye": "k"}', 422, "kye"),
    ("/jobs", '{"task": "work", "key": "k", "on_busy": "shove"}', 422, "on_busy"),
    ("/jobs", '{"task": "work", "key": "\\u0000"}', 422, "NUL"),
    ("/jobs", '{"task": "work", "args": {"a": NaN}}', 422, "NaN"),
    ("/jobs", '{"task": "work", "run_at": "2030-01-01T00:00:00"}', 422, "run_at"),
    ("/jobs", '{"task": "double", "args": {"n": "two"}}', 422, "n: "),
    ("/jobs", " " * 6_000_000, 413, "limit"),
    ("/jobs/99999999/cancel", "", 404, "no job"),
    (f"/jobs/{'9' * 5000}/cancel", "", 404, "job_id"),
    ("/nowhere", "", 404, "openapi.json"),
    ("/incarnations", '{"host": "\\u001b[2J"}', 422, "host"),
    ("/incarnations/me/heartbeat", "", 404, "incarnation"),
    (f"/incarnations/{uuid.UUID(int=1)}/heartbeat", "", 404, "no agent"),
    ("AGENT/claim", '{"tasks": ["double"]}', 422, "external task"),
    ("AGENT/claim", '{"tasks": ["work"], "limit": 0}', 422, "limit"),
    ("AGENT/claim", '{"tasks": ["work"], "wait": NaN}', 422, "wait"),
    ("AGENT/heartbeat", '{"runs": ["1"]}', 422, "runs.0"),
    ("AGENT/heartbeat", '{"held": [1]}', 422, "takes runs"),
    ("AGENT/heartbeat", '{"runs": [{"job_id": 1}]}', 422, "sequence"),
    ("AGENT/heartbeat", '{"runs": [{"sequence": 1, "agent": "idle"}]}', 422, "as events"),
    ("RUN/chunks", '["a"]', 422, "takes chunks, offset"),
    ("RUN/events", f'{{"events": [{GOOD[:-1]}, "body": []}}]}}', 422, "events.0.body"),
    ("AGENT/runs/2/finish", '{"result": 1}', 404, "no run 2"),
    ("RUN/events", f'{{"events": [{GOOD}, {GOOD.replace("ready", "up")}]}}', 422, "events.1.kind"),
    ("RUN/events", f'{{"events": [{GOOD[:-2]}{2**63}}}]}}', 422, "events.0.seq"),
    ("RUN/events", f'{{"events": [{",".join([GOOD] * 1001)}]}}', 422, "1000"),
    ("RUN/chunks", '{"chunks": ["fine", 1e999]}', 422, "infinity"),
    ("AGENT/claim", '{"tasks": ["work"], "queues": []}', 422, "queues"),
    ("AGENT/claim", '{"tasks": ["work"], "claim_id": "\\u0000"}', 422, "claim_id"),
    ("RUN/progress", '{"done": -1}', 422, "done"),
    ("RUN/steps", '{"name": "\\u0000", "result": 1}', 422, "NUL"),
    ("AGENT/runs/2/steps", '{"name": "a"}', 404, "no run 2"),
    ("RUN/finish", '{"retry": true, "hand_back": true}', 422, "not both"),
    ("RUN/finish", '{"result": 1, "retry_after": 5}', 422, "retry_after goes"),
    ("RUN/finish", '{"result": null, "started": false}', 422, "started goes"),
    ("RUN/finish", "{}", 422, "result"),
    ("RUN/finish", '{"result": 1, "error": "x"}', 422, "not both"),
    ("RUN/finish", f'{{"result": "{"x" * 4_500_000}"}}', 422, "limit"),
]


def test_bad_input_is_named_and_changes_nothing(api):
    # The server ends the runs of earlier tests in the background, which changes their revisions.
    wait_until(lambda: not api.sql("select 1 from jobs where state = 'pending'"))
    run = api.running()
    before = api.sql(EVERYTHING)
    for path, body, status, cause in CASES:
        path = path.replace("RUN", "AGENT/runs/1").replace("AGENT", run.agent.path)
        response = api.http.post(path, content=body)
        assert response.status_code == status, (path[:99], body[:99], response.text)
        assert cause in response.json()["message"]
    endless = (b" " * 100_000 for _ in range(60))
    assert problem(api.http.post("/jobs", content=endless)) == (413, "too_large")
    resuming = api.http.get(f"/jobs/{run.job_id}/stream", headers={"last-event-id": "x"})
    assert problem(resuming) == (422, "invalid_request")
    assert problem(api.http.get("/jobs/99999999/stream")) == (404, "not_found")
    assert api.sql(EVERYTHING) == before
    assert ok(run.post("chunks", chunks=[]))["offset"] == 0


@pytest.mark.parametrize("header", ["", "Bearer wrong", f"Basic {TOKEN}", b"Bearer \xff"])
def test_every_operation_needs_the_token(api, header):
    for path, operations in ok(api.http.get("/openapi.json"))["paths"].items():
        for method in operations:
            response = api.http.request(method, path, headers={"authorization": header})
            assert problem(response) == (401, "unauthorized")


def test_a_relays_incarnation_is_no_agent(api):
    ((id_,),) = api.sql("select id from incarnations where kind = 'server' and ended_at is null")
    path = f"/incarnations/{id_}"
    assert problem(api.http.post(f"{path}/claim", json={"tasks": ["work"]})) == (404, "not_found")
    assert problem(api.http.post(f"{path}/heartbeat")) == (404, "not_found")
    assert problem(api.http.delete(path)) == (404, "not_found")


def test_the_json_schemas_describe_what_is_sent(api):
    event, observation, verdict = (
        jsonschema_rs.validator_for(ok(api.http.get(f"/schemas/{name}.json")))
        for name in ("event", "observation", "verdict")
    )
    run = api.running()
    body = {"agent": "idle", "delivery": "none", "resource": "attached", "recovery": "none"}
    sent = run.event("heartbeat", 1, id="e", body=body)
    assert event.is_valid(sent) and not event.is_valid(sent | {"kind": "pulse"})
    assert observation.is_valid(body) and not observation.is_valid(body | {"agent": "asleep"})
    assert all(map(verdict.is_valid, ok(run.post("events", events=[sent, sent]))["verdicts"]))


def test_openapi_says_which_bodies_are_optional_and_that_errors_are_json(api):
    run, optional = api.running(), set()
    for path, operations in ok(api.http.get("/openapi.json"))["paths"].items():
        for operation in operations.values():
            assert operation["security"] == [{"token": []}]
            assert operation["responses"]["404"]["content"].keys() == {"application/json"}
            if body := operation.get("requestBody"):
                url = path.format(job_id=run.job_id, incarnation=run.agent.id, sequence=1)
                assert api.http.post(url).status_code == (422 if body["required"] else 200), path
                if not body["required"]:
                    optional.add(operation["operationId"])
    assert optional == {"cancel_job", "open_incarnation", "send_heartbeat"}


def test_schemathesis_finds_no_error_and_no_reply_outside_the_spec(server, tmp_path):
    # Paths name a real agent and run, so that requests get past the 404.
    run, settled = server.running(), server.running()
    settled.finish(result=None)
    (tmp_path / "schemathesis.toml").write_text(f"""
        [parameters]
        incarnation = "{run.agent.id}"
        sequence = {run.sequence}
        job_id = {settled.job_id}
    """)
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    options = f"""--url {server.api} --checks {checks} --phases fuzzing --max-examples 25 --seed 7
        --exclude-method DELETE --generation-database none --suppress-health-check all"""
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.api}/openapi.json"]
    command += [*options.split(), "--header", f"Authorization: Bearer {TOKEN}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=110)
    paths = ok(server.http.get("/openapi.json"))["paths"].values()
    tested = sum(method != "delete" for methods in paths for method in methods)
    assert done.returncode == 0 and f"Tested: {tested}" in done.stdout, done.stdout + done.stderr
