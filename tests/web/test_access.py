"""Who may look, who may repair, and what bad requests get."""

import re
import time

import pytest

from tests.web.serving import BEARER, PAGES, PREFIX, TOKEN, Client, mounted, serving


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer wrong", f"Basic {TOKEN}", "Bearer é"])
def test_nothing_shows_without_the_token(client, ledger, header):
    job = ledger.ref("private_task").submit()
    others = [f"/jobs/{job.id}", "/find?q=1", "/repairs/pause?subject=q", "/health?task=a"]
    for path in [*PAGES, *others, "/metrics", f"/api/jobs/{job.id}", f"/?token={TOKEN}"]:
        response = client.get(path, {"Authorization": header})
        assert response.status == 401, path
        assert "private_task" not in response.text


def test_pages_forbid_inline_code_frames_and_caches(client):
    for path in PAGES:
        response = client.get(path, BEARER)
        policy = response.headers["content-security-policy"]
        assert response.status == 200, path
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert response.headers["cache-control"] == "no-store"
        assert not re.search(r'(href|src|action)="(?!/\w|/["?]|#)', response.text)


def test_signing_in_and_out(client):
    assert client.post("/sign-in", token="wrong").status == 401
    assert client.get("/").status == 401
    cookie = client.post("/sign-in", token=TOKEN).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and TOKEN not in cookie
    csrf = client.sign_in()
    assert client.post("/sign-out").status == 403
    assert client.get("/").status == 200
    assert client.post("/sign-out", csrf=csrf).status == 303
    assert client.get("/").status == 401


def test_a_changed_cookie_signs_no_one_in(client):
    client.sign_in()
    ((name, value),) = client.cookies.items()
    for changed in [f"9{value}", value[:-1], value.rpartition(".")[0], "..", "é"]:
        client.cookies[name] = changed
        assert client.get("/").status == 401


def test_a_cookie_lasts_twelve_hours(ledger, monkeypatch):
    with mounted(ledger) as port:
        client, now = Client(port), time.time()
        client.post(f"{PREFIX}/sign-in", token=TOKEN)
        for hours, status in [(11.9, 200), (12.1, 401)]:
            monkeypatch.setattr(time, "time", lambda hours=hours: now + hours * 3600)
            assert client.get(f"{PREFIX}/audit").status == status


def test_a_new_token_voids_a_cookie(client, postgres_url, ledger, tmp_path):
    client.sign_in()
    (value,) = client.cookies.values()
    where = "--url", postgres_url, "--schema", ledger.schema
    with serving(tmp_path, *where, token="another-token-for-tests") as server:
        other = Client(server.port)
        other.post("/sign-in", token="another-token-for-tests")
        assert other.get("/").status == 200
        other.cookies = dict.fromkeys(other.cookies, value)
        assert other.get("/").status == 401


@pytest.mark.parametrize(
    "back", ["//elsewhere.test", "/\\elsewhere.test", "http://x.test", "\t//x"]
)
def test_signing_in_leads_to_no_other_site(client, back):
    location = client.post("/sign-in", token=TOKEN, back=back).headers["location"]
    assert re.fullmatch(r"/[\w%][\w%/.]*", location)


def test_a_repair_needs_this_sign_in_s_form(client, server, ledger, sql):
    job = ledger.ref("task").submit()
    path = f"/repairs/cancel?subject={job.id}"
    assert client.post(path).status == 401
    csrf = client.sign_in()
    assert client.post(path).status == 403
    assert client.post(path, csrf=Client(server.port).sign_in()).status == 403
    for site in ("cross-site", "same-site"):
        assert client.post(path, {"Sec-Fetch-Site": site}, csrf=csrf).status == 403
    assert client.get(path).status == 200
    assert job.snapshot().state == "pending"

    assert client.post(path, csrf=csrf, why="sent twice").status == 303
    assert job.snapshot().state == "cancelled"
    assert sql("select action, who, why from audit where job_id = %s", job.id) == [
        ("cancel", "night shift (dashboard)", "sent twice")
    ]
    assert f"Job {job.id}: cancelled." in client.get("/faults").text
    assert f"Job {job.id}: cancelled." not in client.get("/faults").text


def test_a_token_given_as_the_name_is_not_stored(client, sql):
    client.post("/repairs/pause?subject=named", csrf=client.sign_in(name=TOKEN))
    assert sql("select who from audit where subject = 'named'") == [("dashboard",)]


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/jobs/999999", 404, "no job 999999"),
        ("/jobs/seven", 400, "whole number"),
        (f"/jobs/{2**63}", 400, "whole number"),
        ("/jobs?state=lost", 400, "no state"),
        ("/jobs?key=%00", 400, "NUL"),
        ("/jobs?after=x", 400, "not a place"),
        ("/jobs?batch_id=%C2%B2", 400, "whole number"),
        ("/jobs?task=nowhere", 400, "no task"),
        ("/jobs?has=7", 400, "as in customer=7"),
        ("/jobs?since=soon", 400, "neither an age"),
        ("/jobs/1/other", 400, "must be one of"),
        ("/tasks/timings?name=nowhere", 400, "no task"),
        ("/repairs/many/cancel", 400, "Tick some jobs"),
        ("/repairs/many/cancel?state=done", 400, "changes no job"),
        ("/keys?after=%00", 400, "NUL"),
        ("/audit?after=-1", 400, "whole number"),
        ("/?span=year", 400, "must be one of"),
        ("/?queue=%00", 400, "NUL"),
        ("/find?q=nothing", 404, "No job has"),
        ("/health?hots=a", 400, "the filters are"),
        ("/nowhere", 404, "Not found"),
    ],
)
def test_a_bad_address_names_its_cause(client, path, status, cause):
    response = client.get(path, BEARER)
    assert response.status == status and cause in response.text


@pytest.mark.parametrize(
    ("path", "why", "status"),
    [
        ("prune?subject=1", "", 400),
        ("retry?subject=x", "", 400),
        ("retry?subject=999999", "", 404),
        ("declare_dead?subject=x", "", 400),
        ("many/cancel?state=pending", "", 400),
        ("pause", "", 400),
        ("pause?subject=refused", "\0", 400),
        ("pause?subject=refused", "x" * 70_000, 413),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_repair_changes_nothing(client, sql, path, why, status):
    before = sql("select count(*) from audit")
    assert client.post(f"/repairs/{path}", BEARER, why=why).status == status
    assert sql("select count(*) from audit") == before
