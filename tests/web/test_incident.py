"""The pages of an incident: what their counts open, and what their repairs take."""

import html
import json
import re
from threading import Event

import pytest
from starlette.testclient import TestClient

from jobledger import Fail, Ledger, Retry, current_run
from jobledger.testing import drain
from jobledger.web import create_app
from jobledger.web.dashboard import routes
from jobledger.web.dashboard.progress import Work
from tests.waiting import wait_until
from tests.web.serving import BEARER, PAGES, TOKEN


@pytest.fixture
def http(ledger):
    return TestClient(create_app(ledger, TOKEN), headers=BEARER)


def follow(http, page, label):
    """The page behind the first link with this text."""
    found = re.search(rf'href="([^"]+)"[^>]*>{re.escape(label)}<', page.text)
    return http.get(html.unescape(found[1]))


def send(http, page, **fields):
    """Posts the page's form, with its hidden fields."""
    form = page.text[page.text.index('<form method="post"') :]
    hidden = re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', form)
    action = html.unescape(re.search(r' action="(.+?)"', form)[1])
    return http.post(action, data={name: html.unescape(text) for name, text in hidden} | fields)


def rows_behind(http, path, row=r"<tr data-key="):
    """Counts the rows of every page, none of which may be empty."""
    found = 0
    while path:
        page = http.get(html.unescape(path)).text
        rows = len(re.findall(row, page.rpartition('id="jobs"')[2]))
        assert rows, path
        found, following = found + rows, re.search(r'rel="next" href="(.+?)"', page)
        path = following and following[1]
    return found


def test_each_count_opens_exactly_its_jobs(postgres_url, schema):
    ledger = Ledger(postgres_url, schema)
    ledger.migrate()

    @ledger.task(backoff=600, on_failure="hold")
    def work(how: str) -> None:
        if how:
            raise Fail("no") if how == "fail" else OSError("down")

    batch = ledger.batch("all sorts")
    batch.add(map(work.request, ["", "", "fail", "raise", "raise", "raise"]))
    batch.seal()
    for how in ("fail", "", ""):
        work.using(key="k", group="g", queue="quiet").submit(how)
    work.using(delay=600, group="g").submit("")
    work.using(delay=600).submit("").cancel()
    mended = work.submit("fail")
    with ledger.relay():
        wait_until(lambda: ledger.admin.error_counts() == {"causes": 3, "retrying": 3, "failed": 3})
        ledger.admin.retry_job(mended.id, args={"how": ""})
        wait_until(lambda: batch.snapshot().done == 2 and ledger.admin.count(state="done") == 3)
    ledger.submit_many(work.using(group="h").request("") for _ in range(60))
    ledger.admin.cancel(ledger.admin.job_ids(group="h")[:2])
    http, counts = TestClient(create_app(ledger, TOKEN), headers=BEARER), {}
    for path in [*PAGES, "/batches/1", "/?queue=quiet"]:
        pattern = r'href="(/jobs\?[^"]+)">(?:[\w ]+<b id="\w+">)?(\d+)(?: jobs| retrying| failed)?<'
        counts |= dict(re.findall(pattern, http.get(path).text))
    assert len(counts) > 30
    shown = {path: int(count) for path, count in counts.items() if count != "0"}
    assert {path: rows_behind(http, path) for path in shown} == shown
    ledger.close()


def test_long_lists_are_paged_and_runs_are_counted(http, ledger, broken, sql):
    @ledger.task
    def long() -> None:
        run = current_run()
        if run.generation <= 52:
            raise Retry(after=0)
        for n in range(60):
            run.step(f"step {n}", int)

    job = long.submit()
    ledger.submit_many(broken.using(key=f"held {n}").request() for n in range(55))
    with ledger.relay():
        job.result(30)
        wait_until(lambda: ledger.admin.fault_counts().get("held_key") == 55)
    page = http.get(f"/jobs/{job.id}").text
    assert "Run 53 ended" in page and ">53 runs<" in page and "step 59" in page
    assert [rows_behind(http, f"/jobs/{job.id}/{it}") for it in ("runs", "steps")] == [53, 60]
    assert rows_behind(http, "/faults?kind=held_key", "<article") == 55


def test_a_stale_page_retries_and_mends_nothing(http, ledger, broken):
    job = broken.submit()
    drain(ledger, raise_errors=False)
    page, mending = http.get(f"/jobs/{job.id}"), http.get(f"/repairs/mend/{job.id}")
    assert "retried" in send(http, page).text
    drain(ledger, raise_errors=False)
    assert "has changed since you saw it" in send(http, page).text
    refused = send(http, mending, args='{"value": "typed"}').text
    assert "has changed since you saw it" in refused and "typed" in refused
    assert len(ledger.admin.job(job.id).audit) == 1


def test_arguments_that_were_not_edited_stay_as_they_are(http, ledger, broken):
    job = broken.submit("\n\x7f\u202e</textarea>&amp;" + "é" * 30_000)
    drain(ledger, raise_errors=False)
    page = http.get(f"/repairs/mend/{job.id}")
    text = html.unescape(re.search(r"<textarea.*?>(.*?)</textarea>", page.text, re.S)[1])
    assert "retried" in send(http, page, args=text.replace("\n", "\r\n")).text
    assert ledger.admin.job(job.id).audit[0].old_values is None


@pytest.mark.parametrize("state", ["pending", "scheduled"])
def test_a_preview_takes_no_job_that_it_did_not_count(http, ledger, state):
    task = ledger.ref(f"counted {state}").using(delay=600)
    earlier, counted = task.submit(), task.submit()
    earlier.cancel()
    page = http.get("/repairs/many/cancel", params={"task": f"counted {state}", "state": state})
    later = task.submit()
    assert "1 job cancelled." in send(http, page).text
    assert [job.snapshot().state for job in (counted, later)] == ["cancelled", "pending"]


@pytest.mark.parametrize(("state", "count"), [("pending", 2), ("ready", 1001)])
def test_a_job_cannot_take_the_place_of_one_that_was_previewed(http, ledger, state, count):
    name = f"swapped {state}"
    unseen, gone, *_ = ledger.submit_many([ledger.ref(name).request()] * (count + 1))
    unseen.cancel()
    page = http.get("/repairs/many/cancel", params={"task": name, "state": state})
    gone.cancel(), ledger.admin.retry([unseen.id])
    assert "damaged" in send(http, page, listed="eJwz").text
    assert "Left alone: 1 job that" in send(http, page).text
    assert ledger.admin.job_ids(task=name, state="pending") == [unseen.id]


def test_long_work_shows_its_progress_and_then_its_end(http, ledger, monkeypatch):
    ledger.submit_many(ledger.ref("slow").request(customer=n % 2) for n in range(6))
    shown, steps = Event(), Work.steps

    def show_steps(work):
        for step in steps(work):
            yield step
            shown.set()

    monkeypatch.setattr(routes, "REPAIR_WAIT_SECONDS", 0)
    monkeypatch.setattr(Work, "steps", show_steps)
    for name in ("on_search", "on_progress"):
        monkeypatch.setattr(Work, name, lambda *_: shown.wait(20))
    page = http.get("/repairs/many/cancel?task=slow&has=customer%3D1")
    assert 0 < page.text.index("<progress") < page.text.index("Cancel 3 jobs")
    shown.clear()
    page = send(http, page)
    assert 0 < page.text.index("<progress") < page.text.index("3 jobs cancelled.")


def test_a_long_preview_shows_its_count_before_its_list_is_made(http, ledger, monkeypatch):
    ledger.submit_many(ledger.ref("listed").request() for _ in range(3))
    monkeypatch.setattr("jobledger.web.dashboard.bulk_repairs.LONG_LIST", 2)
    page = http.get("/repairs/many/cancel?task=listed").text
    assert 0 < page.index("Listing 3 jobs") < page.index("Cancel 3 jobs")


def test_work_that_fails_after_its_page_was_closed_is_logged(caplog):
    work = Work(lambda work: work.abandoned.wait(20) / 0)
    work.abandoned.set()
    assert work.ends_within(20) and "ZeroDivisionError" in caplog.text


def test_a_job_is_submitted_by_hand_once(http, ledger, echo):
    echo.submit()
    page = http.get("/submit")
    mistyped = send(http, page, task="ecko", args='{\r\n"value": "kept"}')
    assert mistyped.status_code == 400 and "did you mean" in mistyped.text
    assert '>{\n"value": "kept"}</textarea>' in html.unescape(mistyped.text)
    fields = {"task": "echo", "args": json.dumps({"value": "x"}), "delay": "90", "key": "by hand"}
    assert send(http, page, **fields).url == send(http, page, **fields).url
    (job,) = ledger.admin.jobs(key="by hand")
    assert ledger.admin.job(job.id).job.args == {"value": "x"}
    assert job.waiting_on.startswith("not due")


def test_a_task_a_subscription_and_a_group_are_paused_and_limited(http, ledger, sql):
    @ledger.task
    def steered(payload: int = 0) -> None: ...

    ledger.subscribe("listener", "steering.*", steered)
    steered.using(group="acme", delay=600).submit()
    with ledger.relay():
        wait_until(ledger.admin.subscriptions)
    for path in ("/tasks?name=steered", "/tasks?name=listener", "/groups?task=steered"):
        page = send(http, follow(http, http.get(path), "Pause…"))
        assert ": paused." in page.text
        assert ": resumed." in send(http, follow(http, page, "Resume…")).text
    paused = sql("select subject from audit where action = 'pause' order by id")
    assert paused == [("task:steered",), ("deliver:listener",)]
    page = send(http, follow(http, page, "Limits…"), concurrency="3", starts="10", period="0.5")
    assert "3 at once, 10 starts in 500 ms" in page.text
    assert send(http, follow(http, page, "Limits…"), concurrency="1.5").status_code == 400


def test_a_batch_whose_final_job_failed_says_so(http, ledger, echo, broken):
    ledger.batch("ends badly").seal(broken.request())
    drain(ledger, raise_errors=False)
    assert "final job failed" in http.get("/batches").text


def test_a_task_that_became_slow_is_named_and_charted(http, sql):
    # Twenty runs two hours ago in a low bucket, and twenty now in a high one.
    sql("""
        insert into _run_count (minutes, start, task, queue, measure, seconds, histogram)
        select minutes, _span_start(minutes, now() - age::interval), 'sluggish', 'default', measure,
            1, array[20::bigint * 128 + case measure when 'done' then bucket else 5 end]
        from (values ('3 hours', 5), ('0', 40)) v (age, bucket), unnest('{0,1,60}'::int[]) minutes,
            unnest('{wait,done}'::text[]) measure
        on conflict do nothing""")
    page = follow(http, http.get("/"), "sluggish").text
    assert ">slower<" in page and len(re.findall(r'class="line p\d\d" d="M', page)) == 6
