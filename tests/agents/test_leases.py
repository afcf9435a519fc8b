import asyncio
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from urllib.parse import urlsplit

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from jobledger.web.api import create_api
from tests.agents.clients import TOKEN, Server, ok, problem
from tests.agents.served import SHORT_LEASE
from tests.chaos.proxy import Proxy
from tests.waiting import wait_until

LEASE = timedelta(seconds=SHORT_LEASE)
DASHBOARD = ("jobledger", "serve")


def incarnation(sql, agent):
    return sql("select *, now() - renewed_at as silence from incarnations where id = %s", agent.id)[
        0
    ]


def test_only_a_silent_agent_loses_its_runs(api):
    silent, beating, idle = api.running("brief"), api.running("brief"), api.agent()
    assert incarnation(api.sql, silent.agent).lease == LEASE
    wait_until(lambda: beating.agent.beat(beating) or incarnation(api.sql, silent.agent).ended_at)
    assert incarnation(api.sql, silent.agent).ended_by == "lease_expired"
    assert beating.finish(result=None)["state"] == "done"
    (rerun,) = idle.claim("brief", wait=20)
    assert (rerun.job_id, rerun.generation, rerun.attempt) == (silent.job_id, 2, 1)


def test_a_long_poll_keeps_the_lease_only_of_an_agent_that_holds_nothing(api):
    api.submit("work")
    idle, busy = api.agent(), api.agent()
    assert busy.claim("work", "brief") and not idle.claim("brief")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(idle.claim, "timed", wait=SHORT_LEASE * 1.5)
        assert problem(busy.post("claim", tasks=["timed"], wait=30)) == (409, "incarnation_ended")
        assert waiting.result() == idle.beat() == []


@contextmanager
def killed(server):
    server.kill()
    yield
    server.start()


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    yield
    server.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("away", [killed, frozen])
def test_a_lease_is_judged_only_after_a_server_was_there_for_all_of_it(server, ledger, sql, away):
    # Neither a relay nor a server without the agent's tasks could have heard it.
    with ledger.relay(), Server(server.env["JOBLEDGER_URL"], ledger.schema, DASHBOARD):
        run = server.running("brief")
        with away(server):
            wait_until(lambda: incarnation(sql, run.agent).silence > LEASE * 1.2)
            ((back,),) = sql("select now()")
        assert wait_until(lambda: incarnation(sql, run.agent).ended_at) >= back + LEASE


def test_an_outage_of_the_database_is_not_held_against_an_agent(postgres_url, schema, sql):
    with (
        Proxy(urlsplit(postgres_url).port) as proxy,
        Server(proxy.reroute(postgres_url), schema) as server,
    ):
        run = server.running("brief")
        proxy.stall()
        wait_until(lambda: incarnation(sql, run.agent).silence > LEASE * 1.2)
        ((back,),) = sql("select now()")
        proxy.cut()
        proxy.heal()
        assert wait_until(lambda: incarnation(sql, run.agent).ended_at) >= back + LEASE


def test_a_server_that_has_closed_its_port_judges_no_one(server, sql):
    run = server.running("brief")
    with socket.create_connection(("127.0.0.1", server.port)) as slow:
        # An unfinished request keeps the process going after its signal.
        head = f"POST /api/jobs HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKEN}"
        slow.sendall(f"{head}\r\ncontent-length: 9\r\n\r\n".encode())
        run.agent.beat(run)
        wait_until(lambda: incarnation(sql, run.agent).silence > LEASE / 3)
        server.process.terminate()
        server.process.wait(20)
    assert incarnation(sql, run.agent).ended_at is None


def test_an_agent_carries_on_at_another_server(server, postgres_url, schema):
    run, done = server.running(), server.running()
    ready, reply = run.event("ready", 1, id="e1"), done.finish(result=1)
    assert run.send(ready) == ["applied"]
    server.kill()
    with Server(postgres_url, schema) as other:
        run.agent.http = done.agent.http = other.http
        assert run.send(ready | {"seq": 2}, run.event("turn_started", 1)) == [
            "duplicate_event",
            "stale_or_duplicate_seq",
        ]
        assert done.finish(result=1) == reply
        other.submit()
        assert [later.sequence for later in run.agent.claim()] == [2]
        assert run.finish(result=2)["state"] == "done"


def test_a_mounted_api_starts_at_its_first_request(ledger, sql):
    job = ledger.external_task("work").submit()
    app = Starlette(routes=[Mount("/x/{tenant}/api", create_api(ledger, TOKEN))])

    async def claim():
        async with httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app),
            base_url="http://test/x/a/api",
            headers={"authorization": f"Bearer {TOKEN}"},
        ) as http:
            first, _ = await asyncio.gather(http.post("/incarnations"), http.post("/incarnations"))
            path = f"/incarnations/{ok(first)['id']}/claim"
            return ok(await http.post(path, json={"tasks": ["work"]}))["runs"]

    assert [run["job_id"] for run in asyncio.run(claim())] == [job.id]
    assert asyncio.run(claim()) == []
    servers = sql("select ended_by from incarnations where kind = 'server'")
    assert [row.ended_by for row in servers] == ["left", "left"]
