"""Pages about unusual jobs, outside agents and a ledger in trouble."""

import html
import json
import re

from jobledger import Ledger
from tests.waiting import wait_until
from tests.web.serving import BEARER, PREFIX, Client, mounted


def test_a_large_value_is_cut_and_half_a_character_is_spelled_out(client, ledger, sql):
    large = ledger.ref("task").submit(text="x" * 500_000)
    page = client.get(f"/jobs/{large.id}", BEARER).text
    assert "characters left out" in page and len(page) < 50_000
    # Postgres keeps such an escape in a json value.
    sql("update _job set args = %s where id = %s", r'{"text": "\ud800\u0000"}', large.id)
    assert r"\ud800\u0000" in client.get(f"/jobs/{large.id}", BEARER).text


def test_the_search_box_finds_an_event_id_a_task_and_a_numeric_key(client, ledger):
    job = ledger.ref("sought").using(key="987654321", event_id="order:7&8").submit()
    for text in ("987654321", "order:7%268", "sought", f"%23{job.id}"):
        found = client.get(f"/find?q={text}", BEARER).headers["location"]
        assert "sought" in client.get(found, BEARER).text
    ledger.ref("t").using(key=str(job.id)).submit()
    both = client.get(f"/find?q={job.id}", BEARER).text
    assert f'href="/jobs/{job.id}"' in both and f'href="/jobs?key={job.id}"' in both


def test_keys_and_audit_page_through_everything(client, ledger, sql):
    ledger.submit_many([ledger.ref("t").using(key=f"k {n}&").request() for n in range(70)])
    sql("select pause('q' || n) from generate_series(1, 70) n")

    @ledger.task(name="t", queue="q1")
    def paused() -> None: ...

    with ledger.relay():
        wait_until(lambda: sql("select count(*) from owners where key like 'k %'") == [(70,)])
    for path, pattern in [("/keys", r">k \d+&amp;<"), ("/audit", r">q\d+<")]:
        first = client.get(path, BEARER).text
        following = html.unescape(re.search(r'rel="next" href="(.+?)"', first)[1])
        seen = re.findall(pattern, first + client.get(following, BEARER).text)
        assert len(seen) == len(set(seen)) == 70


def test_an_agent_is_declared_dead_and_its_held_job_cancelled(ledger):
    job = ledger.external_task("render", on_crash="hold").submit()
    with mounted(ledger) as port:
        client = Client(port)

        def call(path, **body):
            return json.loads(
                client.send("POST", f"{PREFIX}/api{path}", json.dumps(body), BEARER).text
            )

        def page(path):
            return client.get(PREFIX + path, BEARER).text

        agent = call("/incarnations", host="gpu-7", pid=41)["id"]
        (run,) = call(f"/incarnations/{agent}/claim", tasks=["render"], wait=10)["runs"]
        late = {"kind": "ready", "generation": run["generation"], "seq": 0}
        call(f"/incarnations/{agent}/runs/{run['sequence']}/events", events=[late])
        assert "ignored: stale_or_duplicate_seq" in page(f"/jobs/{job.id}")
        assert "<dt>Session" in page(f"/jobs/{job.id}")
        assert "gpu-7" in page("/relays")

        declare_dead = f"/repairs/declare_dead?subject={agent}"
        assert "gpu-7" in page(declare_dead)
        assert client.post(PREFIX + declare_dead, BEARER).status == 303
        cancel = f"{PREFIX}/repairs/cancel?subject={job.id}"
        wait_until(lambda: f'formaction="{cancel}&amp;revision=' in page("/faults"))
        assert client.post(cancel, BEARER).headers["location"] == f"{PREFIX}/faults"
    assert job.snapshot().state == "cancelled"


def test_a_ledger_that_cannot_be_read_is_explained(postgres_url, schema):
    with mounted(Ledger(postgres_url, schema)) as port:
        client = Client(port)
        page = client.get(f"{PREFIX}/", BEARER)
        assert page.status == 503 and "jobledger migrate" in page.text
        assert client.get(f"{PREFIX}/metrics", BEARER).status == 503
        health = client.get(f"{PREFIX}/health")
        assert (health.status, json.loads(health.text)) == (503, {"status": "no_database"})
