"""Who may use each HTTP route, public SQL function and view. Each is tried with every access.

To add one, add its line to ROUTES or SQL: the thing, then the accesses that may use it. `a+b` needs
both, and `-` is only the server's own token or the schema's owner. A final `!` says that it shows
SECRET, which `fill` leaves wherever a job can leave text, and which `read` must never see.
"""

import re
import uuid
from contextlib import closing

import psycopg
import pytest
from psycopg.errors import InsufficientPrivilege, NoDataFound
from starlette.routing import Mount
from starlette.testclient import TestClient

from jobledger import Fail, Ledger, current_run
from jobledger.admin.access import TOKEN_ACCESSES
from jobledger.testing import drain
from jobledger.web import create_app

# Each is sent with no body, and counts as allowed unless it gets 401 or 403, or 404 for want of a
# job. A token with `repair` has `read` too, and one with `read` has `metrics`.
ROUTES = """
GET /api/openapi.json                                       anyone
GET /api/schemas/event.json                                 anyone
GET /api/schemas/observation.json                           anyone
GET /api/schemas/verdict.json                               anyone
POST /api/jobs                                              submit
GET /api/jobs/{job_id}                                      submit read repair !
POST /api/jobs/{job_id}/cancel                              submit repair
POST /api/jobs/{job_id}/signals                             signal
POST /api/signals                                           signal
GET /api/jobs/{job_id}/stream                               submit repair !
POST /api/incarnations                                      agent
DELETE /api/incarnations/{incarnation}                      agent
POST /api/incarnations/{incarnation}/claim                  agent
POST /api/incarnations/{incarnation}/heartbeat              agent
POST /api/incarnations/{incarnation}/runs/{sequence}/events     agent
POST /api/incarnations/{incarnation}/runs/{sequence}/chunks     agent
POST /api/incarnations/{incarnation}/runs/{sequence}/progress   agent
POST /api/incarnations/{incarnation}/runs/{sequence}/steps      agent
POST /api/incarnations/{incarnation}/runs/{sequence}/finish     agent
GET /metrics                                                metrics read repair
GET /health                                                 anyone
GET /health?task=leaky                                      metrics read repair
GET /static/*                                               anyone
GET /sign-in                                                anyone
POST /sign-in                                               read repair
POST /sign-out                                              metrics read repair submit agent signal
GET /                                                       read repair !
GET /find                                                   read repair
GET /errors                                                 read repair !
GET /tasks                                                  read repair
GET /tasks/timings?name=leaky                               read repair !
GET /groups                                                 read repair
GET /jobs/{id}/{kind}                                       read repair !
GET /jobs                                                   read repair !
GET /jobs/{id}                                              read repair !
GET /faults                                                 read repair
GET /keys                                                   read repair
GET /relays                                                 read repair
GET /batches                                                read repair
GET /batches/{id}                                           read repair
GET /schedules                                              read repair
GET /audit                                                  read repair !
GET /repairs/{action}                                       repair
POST /repairs/{action}                                      repair
GET /repairs/many/{action}                                  repair
POST /repairs/many/{action}                                 repair
GET /repairs/mend/{id}                                      repair !
POST /repairs/mend/{id}                                     repair !
GET /groups/limits                                          repair
POST /groups/limits                                         repair
GET /submit                                                 submit+repair
POST /submit                                                submit+repair
"""

# A view's name, or a call. Job 1 has failed, and job 2 is done. Every try is rolled back.
SQL = """
describe_ledger()                                           submit follow signal read repair
submit('t')                                                 submit
submit('t', '{}'::jsonb)                                    submit
publish('a', '1')                                           submit
publish('a', 1)                                             submit
bound_queue('q', 5)                                         submit
send(1, 's')                                                signal
send(1, 's', 1)                                             signal
find_job('t', 'e')                                          submit follow signal repair
cancel(1)                                                   follow repair
cancel_batch('b')                                           follow repair
retry(1)                                                    repair
retry(1, args => '{}')                                      submit+repair
cancel_jobs('{1}')                                          repair
retry_jobs('{1}')                                           repair
release_key('k')                                            repair
declare_dead(gen_random_uuid())                             repair
pause('q')                                                  repair
resume('q')                                                 repair
unsubscribe('s')                                            repair
set_retention('done', '1 day')                              repair
pause_schedule('s')                                         repair
resume_schedule('s')                                        repair
trigger_schedule('s')                                       repair
delete_schedule('s')                                        repair
pause_group('g')                                            repair
resume_group('g')                                           repair
limit_group('g', 1)                                         repair
grant_access(current_user, 'repair')                        -
revoke_access(current_user)                                 -
jobs                                                        follow read repair !
progress                                                    follow read repair
batches                                                     follow read repair
runs                                                        read repair !
steps                                                       read repair !
schedules                                                   read repair !
errors                                                      read repair !
tasks                                                       read repair
task_stats                                                  read repair
repaired_jobs                                               read repair
signals                                                     read repair !
waits                                                       read repair
awaited_jobs                                                read repair
sessions                                                    read repair
diagnostics                                                 read repair
owners                                                      read repair
outbox                                                      read repair
incarnations                                                read repair
queues                                                      read repair
totals                                                      read repair
history                                                     read repair
faults                                                      read repair
audit                                                       read repair !
retention                                                   read repair
subscriptions                                               read repair
groups                                                      read repair
tokens                                                      read repair
"""

SECRET, OWN_TOKEN = "hushhush", "a-token-for-tests"
ROLE_ACCESSES = ("submit", "follow", "signal", "read", "repair")
BOTH = "submit+repair"


def fill(ledger):
    @ledger.task(on_failure="hold")
    def leaky(value: str, fails: bool = False) -> str:
        current_run().step("s", lambda: value)
        ledger.job(current_run().job_id).send("s", value, tx=None)
        current_run().emit(value)
        if fails:
            raise Fail(value)
        return value

    with_context = leaky.using(context={"a": SECRET})
    with_context.using(key="k").submit(SECRET, fails=True)
    with_context.submit(SECRET)
    ledger.publish("a", SECRET)
    ledger.batch("b").seal(leaky.request(SECRET))
    ledger.schedules.put("s", with_context.request(SECRET), cron="0 0 1 1 *")
    drain(ledger, raise_errors=False)
    ledger.admin.retry_job(1, args={"value": SECRET, "fails": True}, from_step="s")
    drain(ledger, raise_errors=False)


def parse(table):
    """For each line: the thing, its accesses, and whether it shows the secret."""
    lines = (re.split(r"\s{2,}", line) for line in table.strip().splitlines())
    return [
        pytest.param(thing, set(words.split()) - {"-", "!"}, "!" in words, id=thing)
        for thing, words in lines
    ]


def has(held, allowed):
    return any(set(each.split("+")) <= set(held.split("+")) for each in allowed)


def check_listed(found, listed, table, example):
    assert not found - listed, (
        f"Say who may use {', '.join(sorted(found - listed))}: add a line for each to {table} in "
        f"tests/test_every_access.py, such as\n{example}"
    )
    assert not listed - found, f"Remove {', '.join(sorted(listed - found))} from {table}."


@pytest.fixture(scope="module")
def filled(postgres_url):
    """A ledger, and its owner's connection. A role `SCHEMA ACCESS` has each access."""
    schema = f"test_{uuid.uuid4().hex[:12]}"
    roles = {access: f"{schema} {access}" for access in (*ROLE_ACCESSES, BOTH, "none")}
    connecting = psycopg.connect(postgres_url, autocommit=True, options=f"-c search_path={schema}")
    with closing(Ledger(postgres_url, schema)) as ledger, connecting as owner:
        ledger.migrate()
        fill(ledger)
        for access, role in roles.items():
            owner.execute(f'create role "{role}"; grant "{role}" to current_user')
            owner.execute(f'grant usage on schema {schema} to "{role}"')
            for each in set(access.split("+")) - {"none"}:
                owner.execute("select grant_access(%s, %s)", [role, each])
        yield ledger, owner
        ledger.close()
        owner.execute(f"drop schema {schema} cascade")
        for role in roles.values():
            owner.execute(f'drop role "{role}"')


@pytest.fixture(scope="module")
def http(filled):
    ledger, _ = filled
    with TestClient(create_app(ledger, OWN_TOKEN), follow_redirects=False) as http:
        http.tokens = {
            access: ledger.admin.create_token(access, access.split("+"))
            for access in (*TOKEN_ACCESSES, BOTH)
        }
        yield http


def routes_of(routes, prefix=""):
    for route in routes:
        if isinstance(route, Mount):
            yield from routes_of(route.app._router.routes, prefix + route.path)
        else:
            path = re.sub(r"^/static/.*", "/static/*", prefix + route.path)
            yield from (f"{method} {path}" for method in (route.methods or {"GET"}) - {"HEAD"})


def test_every_route_is_listed(http):
    listed = {line.id.partition("?")[0] for line in parse(ROUTES)}
    example = "POST /api/jobs/{job_id}/cancel    submit repair"
    check_listed(set(routes_of(http.app.routes)), listed, "ROUTES", example)


def test_every_function_and_view_is_listed(filled):
    _, owner = filled
    found = owner.execute(r"""
        select proname from pg_proc
        where pronamespace = current_schema()::regnamespace and proname not like '\_%'
        union all
        select viewname from pg_views
        where schemaname = current_schema() and viewname not like '\_%'""")
    listed = {line.id.partition("(")[0] for line in parse(SQL)}
    example = "pause('q')    repair\nqueues    read repair"
    check_listed({name for (name,) in found}, listed, "SQL", example)


@pytest.mark.parametrize(("route", "allowed", "is_secret"), parse(ROUTES))
def test_a_route(http, route, allowed, is_secret):
    method, template = route.replace("*", "icon.svg").split()

    def send(token):
        """Whether it was let through, and what it was shown."""
        http.cookies.clear()
        passed, shown = set(), ""
        # With a stand-in for each parameter that is not a job's ID.
        for path in {
            re.sub(r"{(job_)?id}", job_id, template).format_map(StandIns()) for job_id in "12"
        }:
            form = {"token": token} if route == "POST /sign-in" else None
            headers = {"authorization": f"Bearer {token}"}
            response = http.request(method, path, headers=headers, data=form)
            assert response.status_code < 500 or path.startswith("/health"), response.text
            is_hidden = response.status_code == 404 and "no job" in response.text
            passed.add(response.status_code not in (401, 403) and not is_hidden)
            shown += response.text
        (is_allowed,) = passed
        return is_allowed, SECRET in shown

    assert send(OWN_TOKEN) == (True, is_secret), "the server's own token"
    for stranger in ("", "wrong", "jl_" + "0" * 64):
        assert send(stranger) == (allowed == {"anyone"}, False), "no valid token"
    for access, token in http.tokens.items():
        may = has(f"{access}+anyone", allowed)
        assert send(token) == (may, may and is_secret and access != "read"), access


class StandIns(dict):
    def __missing__(self, name):
        return {"incarnation": uuid.UUID(int=1), "action": "pause", "kind": "steps"}.get(name, 1)


@pytest.mark.parametrize(("thing", "allowed", "is_secret"), parse(SQL))
def test_a_function_or_view(filled, thing, allowed, is_secret):
    ledger, owner = filled

    def use(setting):
        """Whether it was allowed, and whether it showed the secret."""
        try:
            with owner.transaction(force_rollback=True):
                owner.execute(f"set local {setting}")
                return True, SECRET in str(owner.execute(f"select * from {thing}").fetchall())
        except InsufficientPrivilege:
            return False, False
        except NoDataFound:
            return True, False

    assert use("role none") == (True, is_secret), "the owner"
    assert use("jobledger.hide_payloads = 'on'") == (True, False), "the owner, for a read token"
    for access in (*ROLE_ACCESSES, BOTH, "none"):
        may = has(access, allowed)
        used = use(f'role "{ledger.schema} {access}"')
        assert used == (may, may and is_secret and access != "read"), access
