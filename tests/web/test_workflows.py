"""Signals and prerequisites over HTTP, and a workflow on the job's page."""

import html
import re

import pytest
from psycopg.errors import NoDataFound
from starlette.testclient import TestClient

from jobledger import current_run
from jobledger.testing import drain
from jobledger.web import create_app
from tests.features.agents.clients import Agent, ok, problem, server_sent
from tests.web.serving import TOKEN
from tests.web.test_tokens import Holder


@pytest.fixture
def http(ledger):
    for task in ("ours", "theirs"):
        ledger.external_task(task, lease=600)
    with TestClient(create_app(ledger, TOKEN)) as http:
        yield http


def test_a_signal_reaches_only_the_tokens_tasks(ledger, http):
    @ledger.task(name="approve")
    def approve():
        return current_run().receive("approval")

    hook = Holder(ledger, http, "signal", tasks=["approve"])
    job, other = approve.submit(), ledger.ref("theirs").submit()
    path = f"/jobs/{job.id}/signals"
    body = {"signal": "approval", "value": {"z": 2**70, "a": 1}, "event_id": "hook:9"}
    assert [ok(hook.post(path, body)) for _ in "12"] == [{"answer": "sent"}] * 2
    assert problem(hook.post(path, body | {"value": 1})) == (409, "event_conflict")
    for bad in {}, {"signal": ""}, {"signal": "a\0"}, {"signal": "s", "valeu": 1}:
        assert problem(hook.post(path, bad)) == (422, "invalid_request")
    for job_id in other.id, other.id + 1000:
        assert problem(hook.post(f"/jobs/{job_id}/signals", body)) == (404, "not_found")
    assert (len(ledger.admin.signals(job.id)), ledger.admin.signals(other.id)) == (1, [])

    drain(ledger)
    assert repr(job.result(0)) == repr(body["value"])
    assert ok(hook.post(path, {"signal": "late"})) == {"answer": "already_settled"}
    assert problem(Holder(ledger, http, "signal").post("/jobs/9999/signals", body))[0] == 404


def test_a_webhook_addresses_a_job_by_its_event_id(ledger, http, sql):
    hook = Holder(ledger, http, "signal", tasks=["ours"])
    other, job = (ledger.ref(task).using(event_id="order:42").submit() for task in ("x", "ours"))
    body = {"task": "ours", "job_event_id": "order:42", "signal": "paid", "event_id": "hook:9"}
    assert [ok(hook.post("/signals", body)) for _ in "12"] == [{"answer": "sent"}] * 2
    assert problem(hook.post("/signals", body | {"task": "x"})) == (403, "forbidden")
    assert problem(hook.post("/signals", body | {"job_event_id": "43"})) == (404, "not_found")
    for bad in None, "", "a\0":
        assert problem(hook.post("/signals", body | {"job_event_id": bad}))[0] == 422
    assert (len(ledger.admin.signals(job.id)), ledger.admin.signals(other.id)) == (1, [])
    assert sql("select find_job('ours', 'order:42')") == [(job.id,)]
    with pytest.raises(NoDataFound, match="event ID '43'"):
        sql("select find_job('ours', '43')")


def test_another_tasks_job_is_unknown_as_a_prerequisite(ledger, http):
    client = Holder(ledger, http, "submit", tasks=["ours"])
    ours, theirs = ledger.ref("ours").submit(), ledger.ref("theirs").submit()

    def submit(*ids, by=client, **more):
        return by.post("/jobs", {"task": "ours", "depends_on": ids, **more})

    first = ok(submit(ours.id, event_id="e"))["id"]
    assert ledger.job(first).snapshot().waiting_on.startswith("depends on")
    hidden, unknown = submit(ours.id, theirs.id), submit(ours.id, 99999)
    assert problem(hidden) == problem(unknown) == (404, "not_found")
    assert hidden.text == unknown.text.replace("99999", str(theirs.id))
    # A replay is one even once its prerequisite has been pruned.
    assert ok(submit(99999, event_id="e")) == {"id": first, "duplicate": True}
    assert problem(submit(0)) == problem(submit("1")) == (422, "invalid_request")
    assert ledger.admin.jobs(1)[0].id == first

    wide = Holder(ledger, http, "submit")
    assert submit(theirs.id, by=wide).status_code == 200
    assert submit(ledger.ref("undeclared").submit().id, by=wide).status_code == 404


def test_an_agents_chunks_name_their_step(ledger, http):
    job = ledger.ref("ours").submit()
    api = TestClient(
        http.app, "http://testserver/api", headers={"authorization": f"Bearer {TOKEN}"}
    )
    api.portal = http.portal
    while (run := Agent(api).claim("ours")[0]).job_id != job.id:
        pass
    ok(run.post("chunks", chunks=["a"]))
    ok(run.post("chunks", chunks=["a", "b", "c"], offset=0, step="turn\x1e1", repeat=2))
    assert problem(run.post("chunks", chunks=["d"], step="\0")) == (422, "invalid_request")
    run.finish(result=None)
    sent = [event["data"] for event in server_sent(api.get(f"/jobs/{job.id}/stream"))]
    assert sent[:3] == [
        {"generation": 1, "value": "a"},
        *({"generation": 1, "value": each, "step": "turn\x1e1", "repeat": 2} for each in "bc"),
    ]


def link_to(page, label):
    return html.unescape(re.search(rf'href="([^"#]+)[^"]*">{label}', page)[1])


def test_the_page_shows_waits_signals_and_the_tree(ledger, http, echo):
    @ledger.task
    def parent():
        run = current_run()
        run.gather("<i>fan", [echo.request(str(n)) for n in range(25)])
        run.receive("approval", "<i>job x", timeout=3600)

    job = parent.using(depends_on=[before := echo.submit()]).submit()
    after = echo.using(depends_on=[job]).submit()
    for n in range(21):
        job.send("note", f"<i>secret {n}")
    drain(ledger, tasks=[echo, parent])
    reader = Holder(ledger, http, "read")
    page = Holder(ledger, http, "repair").page(f"/jobs/{job.id}").text
    until = f"{ledger.admin.waits(job.id)[0].until:%F %T} UTC"
    assert page.count(until) >= 2 and "secret 20" in page and "secret 0" not in page
    assert "<i>" not in page and "/jobs/x" not in page
    assert f'/jobs/{before.id}"' in page and f'/jobs/{after.id}"' in page

    older = reader.page(link_to(page, "Older signals")).text
    assert older.count(">unread<") == 1 and "secret" not in older
    assert page.count("<svg class=") == 23
    assert reader.page(link_to(page, "More children")).text.count("<svg class=") == 6
    assert reader.page(f"/jobs?parent_id={job.id}").text.count('href="/jobs/') == 25
    for query in "relation=uncles", "relatives_after=1", "skip_waits=x":
        assert reader.page(f"/jobs/{job.id}?{query}").status_code == 400


def test_a_deadlocks_button_ends_it(ledger, http, echo):
    @ledger.task
    def transfer(to: str):
        return current_run().call("credit", echo.using(key=to).request())

    jobs = [transfer.using(key=key).submit(to) for key, to in ("ab", "ba")]
    drain(ledger, tasks=[echo, transfer])
    http.post("/sign-in", data={"token": TOKEN})
    page = http.get("/faults").text
    (fault,) = [each for each in page.split("<article")[1:] if ">deadlock<" in each]
    action = html.unescape(re.search(r'formaction="([^"]+)"', fault)[1])
    form = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', fault))
    assert http.post(action, data=form).status_code == 200
    drain(ledger, tasks=[echo, transfer], raise_errors=False)
    assert {job.snapshot().state for job in jobs} == {"done", "failed"}
    assert "deadlock" not in ledger.admin.fault_counts()
