"""Named tokens. tests/test_every_access.py tries each route with each access."""

import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from starlette.testclient import TestClient

from jobledger import AccessDenied, Fail, InvalidRequest, Ledger, current_run
from jobledger.web import create_app
from tests.features.agents.clients import Agent, ok, problem
from tests.waiting import wait_until
from tests.web.serving import TOKEN

SECRET = "hunter2"


@pytest.fixture
def http(ledger, tune):
    tune(token_memory=0.05)
    for task in ("ours", "theirs"):
        ledger.external_task(task, lease=600)
    with TestClient(create_app(ledger, TOKEN)) as http:
        yield http


class Holder:
    """Sends requests with a new token."""

    def __init__(self, ledger, http, *access, tasks=None):
        self.name, self._http = uuid.uuid4().hex[:8], http
        self.secret = ledger.admin.create_token(self.name, access, tasks=tasks)
        self.headers = {"authorization": f"Bearer {self.secret}"}

    def page(self, path):
        return self._http.get(path, headers=self.headers)

    def get(self, path):
        return self.page(f"/api{path}")

    def post(self, path, json=None):
        return self._http.post(f"/api{path}", json=json, headers=self.headers)


@pytest.fixture
def holder(ledger, http):
    return lambda *access, **options: Holder(ledger, http, *access, **options)


def test_the_commands(cli, sql):
    made = cli("token", "create", "ci", "--access", "Submit,agent", "--task", "a", "--json")
    assert "there is a token 'ci'" in cli("token", "create", "ci", "--access", "read", code=2)
    (listed,) = [row for row in cli("token", "list", "--json") if row["name"] == "ci"]
    assert (listed["access"], listed["tasks"]) == (["agent", "submit"], ["a"])
    assert "agent, submit" in cli("token", "list")
    assert made["token"][3:] not in str(sql("select t::text from _token t") + sql("table audit"))
    assert made["token"] not in cli("token", "revoke", made["token"], code=2)
    assert cli("token", "revoke", "ci", "--why", "leaked") == "Token ci: revoked.\n"
    assert "no token 'ci'" in cli("token", "revoke", "ci", code=1)
    audit = sql("select action, why from audit where subject = 'ci' order by id")
    assert audit == [("create_token", None), ("revoke_token", "leaked")]


@pytest.mark.parametrize(
    ("name", "access", "tasks", "cause"),
    [
        ("a", "admin", None, "one of metrics"),
        ("a", [], None, "some access"),
        ("a", ["submit", "read"], ["t"], "read covers the whole ledger"),
        ("a", "agent", [], "tasks is empty"),
        ("\x1b[2J", "read", None, "printable"),
    ],
)
def test_a_bad_token_is_refused(ledger, name, access, tasks, cause):
    with pytest.raises(InvalidRequest, match=cause):
        ledger.admin.create_token(name, access, tasks=tasks)


def test_a_token_of_some_tasks_reaches_no_other_job_or_key(ledger, holder):
    scoped = holder("submit", tasks=["ours"])
    theirs = ledger.ref("theirs").using(key="taken").submit(value=SECRET)
    timer = ledger.ref("theirs").using(key="timed", wake="w", delay=600).submit()
    assert problem(scoped.post("/jobs", {"task": "theirs"})) == (403, "forbidden")
    for options in ({"key": "taken", "on_busy": "replace"}, {"key": "timed", "wake": "w"}):
        assert problem(scoped.post("/jobs", {"task": "ours", **options})) == (403, "forbidden")
    path = f"/jobs/{theirs.id}"
    for response in (scoped.get(path), scoped.get(f"{path}/stream"), scoped.post(f"{path}/cancel")):
        assert problem(response) == (404, "not_found")
    assert (theirs.cancel(), timer.cancel()) == ("cancelled", "cancelled")

    own = ok(scoped.post("/jobs", {"task": "ours", "key": "taken", "args": {"n": 1}}))["id"]
    assert ok(scoped.get(f"/jobs/{own}"))["args"] == {"n": 1}
    assert ok(scoped.post(f"/jobs/{own}/cancel")) == {"answer": "cancelled"}
    assert ledger.admin.job(own).audit[0].who == f"token {scoped.name}"
    message = ledger.publish("a", SECRET)
    assert problem(holder("submit").get(f"/jobs/{message.id}")) == (404, "not_found")


def test_a_replacement_of_another_tasks_job_names_the_token(ledger, holder):
    wide, theirs = holder("submit"), ledger.ref("theirs").using(key="shared", queue="q").submit()
    ok(wide.post("/jobs", {"task": "ours", "key": "shared", "on_busy": "replace", "queue": "q"}))
    (row,) = wait_until(lambda: ledger.admin.job(theirs.id).audit)
    assert (row.action, row.who) == ("replace", f"token {wide.name}")


def test_an_agents_token_reaches_only_its_tasks_and_their_agents(ledger, holder):
    scoped, rotated = (holder("agent", tasks=["ours"]) for _ in range(2))
    ours, wide = Agent(scoped), Agent(holder("agent"))
    job = ledger.ref("theirs").submit()
    assert problem(ours.post("claim", tasks=["ours", "theirs"])) == (403, "forbidden")
    (run,) = wide.claim("theirs", wait=20)
    for path in ("heartbeat", f"runs/{run.sequence}/finish"):
        assert problem(scoped.post(f"{wide.path}/{path}", {})) == (404, "not_found")
    assert ok(rotated.post(f"{ours.path}/heartbeat"))["stop"] == []
    run.finish(result=1)
    assert job.result(0) == 1


def test_a_revoked_token_loses_its_session_stream_and_claim(ledger, http, holder, sql):
    token, job = holder("repair", "agent"), ledger.ref("never").submit()
    agent = Agent(token)
    assert http.post("/sign-in", data={"token": token.secret, "name": "ann"}).status_code == 200
    csrf = re.search(r'name="csrf" value="(.+?)"', http.get("/audit").text)[1]
    http.post("/repairs/pause?subject=named", data={"csrf": csrf})
    assert ledger.admin.audit()[0].who == f"ann (dashboard, token {token.name})"
    with ThreadPoolExecutor() as pool:
        streaming = pool.submit(token.get, f"/jobs/{job.id}/stream")
        claiming = pool.submit(agent.claim, "theirs", wait=60)
        wait_until(
            lambda: sql("select 1 from incarnations where id = %s and tasks <> '{}'", agent.id)
        )
        ledger.admin.revoke_token(token.name)
        assert claiming.result(20) == [] and "event: end" not in streaming.result(20).text
    ledger.admin.create_token(token.name, "repair")
    assert (http.get("/").status_code, token.page("/metrics").status_code) == (401, 401)


def test_an_agent_keeps_its_lease_while_its_token_cannot_be_checked(ledger, connect, sql, tune):
    tune(token_memory=0.01)
    ledger.external_task("brief", lease=0.6).submit()
    with TestClient(create_app(ledger, TOKEN)) as http, ThreadPoolExecutor() as pool:
        agent = Agent(Holder(ledger, http, "agent"))
        with connect() as operator:
            (run,) = agent.claim("brief", wait=20)
            beating = pool.submit(wait_until, lambda: agent.beat(run) or operator.closed)
            operator.execute("lock table _token")
            overdue = "select 1 from incarnations where id = %s and now() > expires_at + lease"
            wait_until(lambda: sql(overdue, agent.id))
        assert beating.result() is True and run.finish(result=1)["state"] == "done"


def test_read_hides_payloads_although_the_server_is_the_owner(ledger, http, holder, drain):
    @ledger.task
    def leaky(value: str, fails: bool) -> str:
        current_run().step("s", lambda: value)
        if fails:
            raise Fail(value)
        return value

    jobs = [leaky.using(context={"a": SECRET}).submit(SECRET, fails) for fails in (False, True)]
    drain()
    reader, repairer = holder("read"), holder("repair")
    for path in [f"{root}/jobs/{job.id}" for job in jobs for root in ("", "/api")] + ["/jobs"]:
        hidden, shown = reader.page(path), repairer.page(path)
        assert hidden.status_code == 200 and SECRET not in hidden.text, path
        assert SECRET in shown.text, path
    assert "/repairs/" not in reader.page(f"/jobs/{jobs[1].id}").text
    assert "/repairs/" in repairer.page(f"/jobs/{jobs[1].id}").text
    refused = http.post("/sign-in", data={"token": holder("metrics").secret})
    assert refused.status_code == 403 and "takes read or repair" in refused.text


@pytest.mark.parametrize("access", ["read", "repair"])
def test_a_server_has_no_more_than_its_roles_access(ledger, role, access, caplog):
    job = ledger.ref("ours").using(queue="q").submit(value=SECRET)
    metrics = {"authorization": f"Bearer {ledger.admin.create_token(access, 'metrics')}"}
    with closing(Ledger(role(access), ledger.schema)) as theirs:
        theirs.external_task("ours")
        with pytest.raises(AccessDenied):
            theirs.admin.create_token("mine", "submit")
        full = {"authorization": f"Bearer {TOKEN}"}
        with TestClient(create_app(theirs, TOKEN), headers=full, follow_redirects=False) as http:
            assert http.get("/metrics", headers=metrics).status_code == 200
            for path in (f"/jobs/{job.id}", f"/api/jobs/{job.id}"):
                page = http.get(path)
                assert (page.status_code, SECRET in page.text) == (200, access == "repair")
            cancelled = http.post(f"/repairs/cancel?subject={job.id}")
            assert cancelled.status_code == (303 if access == "repair" else 403)
            streamed = http.get(f"/api/jobs/{job.id}/stream")
            assert streamed.status_code == (200 if access == "repair" else 403)
            for path in ("/api/jobs", "/api/incarnations"):
                refused = http.post(path, content=json.dumps({"task": "ours"}))
                assert problem(refused) == (403, "forbidden") and "owner" in refused.text
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
