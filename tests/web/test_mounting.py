"""Behind a host's sign-in, and behind a proxy."""

import re
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from jobledger import InvalidRequest
from jobledger.web import User, create_app, create_dashboard
from jobledger.web.proxies import check_prefix, under_prefix
from tests.web.serving import BEARER, TOKEN

USERS = {"ann": User("Ann"), "bo": User("Bo"), "cy": User("Cy", "read")}


def plain_user(request):
    return USERS.get(request.headers.get("user"))


async def async_user(request):
    return plain_user(request)


def client_of(app, **options):
    return TestClient(app, follow_redirects=False, **options)


@pytest.mark.parametrize("user", [plain_user, async_user])
def test_a_hosts_users_repair_under_their_own_names(ledger, user):
    dashboard = create_dashboard(ledger, user, secret=TOKEN, sign_in_url="/login?app=1")
    host = Starlette(routes=[Mount("/ops", dashboard)])
    ann, bo, cy, stranger = (client_of(host, headers={"user": name}) for name in [*USERS, "x"])
    job = ledger.ref("t").submit(value="hunter2")
    page, cancel = f"/ops/jobs/{job.id}", f"/ops/repairs/cancel?subject={job.id}"
    sent_to = stranger.get("/ops/jobs?task=t", headers=BEARER).headers["location"]
    assert sent_to == "/login?app=1&next=%2Fops%2Fjobs%3Ftask%3Dt"
    assert "hunter2" not in cy.get(page).text and "Sign out" not in ann.get(page).text
    form = {"csrf": re.search(r'name="csrf" value="(.+?)"', ann.get(page).text)[1]}
    refused = ann.post(cancel), bo.post(cancel, data=form), cy.post(cancel, data=form)
    assert [response.status_code for response in refused] == [403] * 3
    assert ann.post(cancel, data=form).status_code == 303
    assert [row.who for row in ledger.admin.job(job.id).audit] == ["Ann (dashboard)"]
    assert ann.get("/ops/metrics").status_code == 404


@pytest.mark.parametrize(("hours", "status"), [(6, 303), (12, 403)])
def test_a_form_behind_a_hosts_sign_in_expires(ledger, monkeypatch, hours, status):
    clock = SimpleNamespace(time=lambda: 1e9)
    monkeypatch.setattr("jobledger.web.dashboard.signing_in.time", clock)
    ann = client_of(create_dashboard(ledger, plain_user, secret=TOKEN), headers={"user": "ann"})
    resume = "/repairs/resume?subject=q"
    form = {"csrf": re.search(r'name="csrf" value="(.+?)"', ann.get(resume).text)[1]}
    clock.time = lambda: 1e9 + hours * 3600
    assert ann.post(resume, data=form).status_code == status


def test_a_dashboard_with_no_sign_in_page_refuses_strangers(ledger):
    assert client_of(create_dashboard(ledger, plain_user, secret=TOKEN)).get("/").status_code == 403
    with pytest.raises(InvalidRequest, match="16 characters"):
        create_dashboard(ledger, plain_user, secret="short")


@pytest.mark.parametrize(
    ("headers", "is_secure"),
    [
        ({}, False),
        ({"x-forwarded-proto": "http"}, False),
        ({"x-forwarded-proto": "https, http"}, True),
        ({"forwarded": 'for=192.0.2.1;proto="https"'}, True),
        ({"origin": "https://ops.test"}, True),
    ],
)
def test_the_cookie_is_secure_behind_tls(ledger, headers, is_secure):
    response = client_of(create_app(ledger, TOKEN), headers=headers).post(
        "/sign-in", data={"token": TOKEN}
    )
    assert ("; Secure" in response.headers["set-cookie"]) == is_secure


@pytest.mark.parametrize(("prefix", "removed"), [("/jobs", ""), ("", "/jobs")])
def test_every_link_and_redirect_stays_under_the_prefix(ledger, prefix, removed):
    app = under_prefix(create_app(ledger, TOKEN), prefix)
    http = client_of(app, headers=BEARER | {"x-forwarded-prefix": removed})
    signed_in = http.post(f"{prefix}/sign-in", data={"token": TOKEN, "back": "/keys"})
    assert signed_in.headers["location"] == "/jobs/keys"
    assert "Path=/jobs;" in signed_in.headers["set-cookie"]
    assert http.get(f"{prefix}/keys/?after=a").headers["location"] == "/jobs/keys?after=a"
    page = http.get(f"{prefix}/jobs").text
    assert "<title>Jobs" in page and not re.search(r'(href|src|action)="(?!/jobs/|#)', page)
    assert http.get(f"{prefix}/api/openapi.json").json()["servers"] == [{"url": "/jobs/api"}]


def test_what_is_outside_the_prefix(ledger):
    http = client_of(under_prefix(create_app(ledger, TOKEN), check_prefix("ops/")))
    assert [http.get(path).headers["location"] for path in ("/", "/ops")] == ["/ops/"] * 2
    assert "X-Forwarded-Prefix" in http.get("/faults").text
    for bad in ("/a//b.test", "/..", "/a b", "/\\b.test"):
        assert http.get("/ops/", headers={"x-forwarded-prefix": bad}).status_code == 400
