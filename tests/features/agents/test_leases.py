import asyncio
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from urllib.parse import urlsplit

import httpx2
import psycopg
from starlette.applications import Starlette
from starlette.routing import Mount

from jobledger.web.api import create_api
from tests.chaos.proxy import Proxy
from tests.features.agents.clients import TOKEN, Server, ok, problem
from tests.features.agents.served import SHORT_LEASE
from tests.waiting import wait_until

LEASE = timedelta(seconds=SHORT_LEASE)
DASHBOARD = ("jobledger", "serve")
LONE = (*DASHBOARD, "tests.features.agents.lone:ledger")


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


def test_an_agent_is_told_a_pace_that_holds_for_whatever_it_claims(api):
    opened = ok(api.http.post("/incarnations"))
    path = f"/incarnations/{opened['id']}"
    assert opened["lease"] == ok(api.http.post(f"{path}/heartbeat"))["lease"] == SHORT_LEASE
    assert api.sql("select lease from incarnations where id = %s", opened["id"])[0].lease > LEASE
    assert ok(api.http.post(f"{path}/claim", json={"tasks": ["work"]}))["lease"] == 600
    assert ok(api.http.post(f"{path}/heartbeat"))["lease"] == 600


def test_a_heartbeat_is_answered_only_once_it_has_renewed(api, postgres_url):
    run, other = api.running(), api.agent()
    schema = api.env["JOBLEDGER_SCHEMA"]
    # A claim of the agent's own takes the same lock.
    lock = f"select from {schema}._incarnation where id = %s for no key update"
    with psycopg.connect(postgres_url) as locker, ThreadPoolExecutor() as pool:
        locker.execute(lock, [run.agent.id])
        assert problem(run.agent.post("heartbeat", runs=[1])) == (503, "unavailable")
        beating = pool.submit(run.agent.post, "heartbeat", runs=[1])
        assert other.beat() == other.beat() == []
        ((locked_until,),) = api.sql("select now()")
        locker.rollback()
        # A slow test may have used up the server's patience.
        if beating.result().status_code == 503:
            run.agent.beat(run)
    assert incarnation(api.sql, run.agent).renewed_at > locked_until


def test_a_lease_is_judged_only_after_a_server_was_there_for_all_of_it(postgres_url, ledger, sql):
    """Four servers, each with a task of its own, are away at once, each in its own way."""

    def serve(task, url=postgres_url):
        return stack.enter_context(Server(url, ledger.schema, LONE, TASK=task))

    def state(task):
        return incarnation(sql, agents[task])

    with ExitStack() as stack:
        # Neither a relay nor a server without the agent's tasks could have heard it.
        stack.enter_context(ledger.relay())
        stack.enter_context(Server(postgres_url, ledger.schema, DASHBOARD))
        proxy = stack.enter_context(Proxy(urlsplit(postgres_url).port))
        killed, frozen, closing = serve("killed"), serve("frozen"), serve("closing")
        cut_off = serve("cut_off", proxy.reroute(postgres_url))

        agents = {"killed": killed.running("killed").agent}
        killed.kill()
        agents["frozen"] = frozen.running("frozen").agent
        frozen.process.send_signal(signal.SIGSTOP)
        agents["cut_off"] = cut_off.running("cut_off").agent
        proxy.stall()
        # An unfinished request keeps a process going after its signal has closed its port.
        slow = stack.enter_context(socket.create_connection(("127.0.0.1", closing.port)))
        head = f"POST /api/jobs HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKEN}"
        slow.sendall(f"{head}\r\ncontent-length: 9\r\n\r\n".encode())
        agents["closing"] = closing.running("closing").agent
        closing.process.terminate()

        wait_until(lambda: all(state(task).silence > LEASE * 1.2 for task in agents))
        ((back,),) = sql("select now()")
        frozen.process.send_signal(signal.SIGCONT)
        proxy.cut()
        proxy.heal()
        killed.start()
        returned = ("killed", "frozen", "cut_off")
        wait_until(lambda: all(state(task).ended_at for task in returned))
        assert [task for task in returned if state(task).ended_at < back + LEASE] == []
        closing.process.wait(20)
        assert state("closing").ended_at is None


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


def test_a_mounted_api_starts_at_its_first_request(ledger, sql, cli):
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

    # No server is left to end the agent's lease.
    sql("update _incarnation set renewed_at = renewed_at - interval '1 hour' where kind = 'agent'")
    (fault,) = ledger.admin.faults(kind="unrecovered_runs")
    assert "Start a server" in fault.detail
    assert "Sessions" in cli("show", job.id)
