"""Outside agents against one `jobledger serve`: heartbeats of many sessions, and events.

JOBLEDGER_BENCH_SESSIONS and JOBLEDGER_BENCH_SECONDS change the size.
"""

import asyncio
import json
import os
import resource
import statistics
import subprocess
import time
from urllib.parse import urlsplit

import uvloop

from benchmarks.bench import cpu_seconds, megabytes, python, sql, stopping
from jobledger import Ledger

SESSIONS = int(os.environ.get("JOBLEDGER_BENCH_SESSIONS", "10000"))
# Longer than the lease, so that an agent whose heartbeats were late would be ended.
SECONDS = float(os.environ.get("JOBLEDGER_BENCH_SECONDS", "17"))
SCHEMA, TOKEN = "bench", "a-token-for-benchmarks"
BEAT_EVERY = 5
BATCH, REPORTERS = 100, 8

ledger = Ledger(schema=SCHEMA)
converse = ledger.external_task("converse")


class Agent:
    """One connection. It writes HTTP by hand, to leave the processors to what is measured."""

    token = TOKEN

    async def open(self, port: int, runs: int) -> None:
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", port)
        self._path, self.runs = "/api/incarnations", []
        self._path += "/" + (await self.post("", {}))["id"]
        while (wanted := min(runs - len(self.runs), 1000)) > 0:
            claimed = await self.post("/claim", {"tasks": ["converse"], "limit": wanted, "wait": 5})
            self.runs += [run["sequence"] for run in claimed["runs"]]

    async def post(self, path: str, body: dict) -> dict:
        text = json.dumps(body)
        head = f"POST {self._path}{path} HTTP/1.1\r\nhost: bench\r\n"
        head += f"authorization: Bearer {self.token}"
        self._writer.write(f"{head}\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode())
        reply = await self._reader.readuntil(b"\r\n\r\n")
        content = await self._reader.readexactly(int(reply.split(b"content-length:")[1].split()[0]))
        if not reply.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"{path}: {content.decode()}")
        return json.loads(content)

    async def beat(self) -> None:
        if stop := (await self.post("/heartbeat", {"runs": self.runs}))["stop"]:
            raise RuntimeError(f"{len(stop)} runs were lost")

    def close(self) -> None:
        self._writer.close()


async def watch(pid: int, seconds: float) -> str:
    """The server's processor share, and its memory after each third of the time."""
    began, used, memory = time.monotonic(), cpu_seconds(pid), []
    for _ in range(3):
        await asyncio.sleep(seconds / 3)
        memory.append(f"{megabytes(pid):.0f}")
    share = (cpu_seconds(pid) - used) / (time.monotonic() - began)
    return f"server at {share:.0%} of a core, {', '.join(memory)} MB"


async def heartbeats(port: int, pid: int, count: int, seconds: float) -> str:
    waits: list[float] = []
    arriving, everyone = asyncio.Semaphore(16), asyncio.Barrier(count + 1)

    async def live(agent: Agent, number: int) -> None:
        async with arriving:
            await agent.open(port, SESSIONS // count)
        group.create_task(everyone.wait())
        while True:
            await asyncio.sleep(
                (number / count * BEAT_EVERY - time.monotonic()) % BEAT_EVERY + 0.01
            )
            began = time.monotonic()
            await agent.beat()
            waits.append(time.monotonic() - began)

    agents, began = [Agent() for _ in range(count)], time.monotonic()
    async with asyncio.TaskGroup() as group:
        lives = [group.create_task(live(agent, n)) for n, agent in enumerate(agents)]
        await everyone.wait()
        claiming = time.monotonic() - began
        waits.clear()
        load = await watch(pid, seconds)
        for life in lives:
            life.cancel()
    ((live_now,),) = sql(
        f"select count(*) from {SCHEMA}.sessions s join {SCHEMA}.incarnations i "
        "on i.id = s.incarnation where agent <> 'gone' and generation = 1 and i.ended_at is null"
    )
    for agent in agents:
        agent.close()
    if live_now != SESSIONS // count * count:
        raise RuntimeError(f"only {live_now} sessions are live")
    return (
        f"{live_now:,} sessions of {count:,} agents, claimed in {claiming:.1f} s: "
        f"{len(waits) / seconds:,.0f} heartbeats/s, median {statistics.median(waits) * 1000:.0f} "
        f"ms, p99 {sorted(waits)[len(waits) * 99 // 100] * 1000:.0f} ms; {load}"
    )


async def events(port: int, pid: int, seconds: float) -> str:
    async def report(agent: Agent) -> None:
        await agent.open(port, 1)
        seq, beat_at = 0, 0.0
        while not watching.done():
            batch = [
                {"id": f"event-{n}", "kind": kinds[n % 2], "generation": 1, "seq": n}
                for n in range(seq + 1, seq + BATCH + 1)
            ]
            reply = await agent.post(f"/runs/{agent.runs[0]}/events", {"events": batch})
            if any(verdict["kind"] != "applied" for verdict in reply["verdicts"]):
                raise RuntimeError("an event was not applied")
            seq += BATCH
            if time.monotonic() > beat_at:
                beat_at = time.monotonic() + BEAT_EVERY
                await agent.beat()
        agent.close()

    kinds, began = ["turn_ended", "turn_started"], time.monotonic()
    watching = asyncio.create_task(watch(pid, seconds))
    await asyncio.gather(*(report(Agent()) for _ in range(REPORTERS)))
    took = time.monotonic() - began
    ((stored,),) = sql(f"select sum(seq)::bigint from {SCHEMA}.sessions")
    return f"{stored / took:,.0f} events/s in batches of {BATCH}, with IDs; {await watching}"


def measure(jobs: int, scenario, *args: object, held_to_task: bool = False) -> None:
    sql(f"drop schema if exists {SCHEMA} cascade")
    ledger.configure(os.environ["JOBLEDGER_URL"])
    ledger.migrate()
    ledger.submit_many(converse.request(n=n) for n in range(jobs))
    Agent.token = TOKEN
    if held_to_task:
        print("  With a token that is held to the task:")
        Agent.token = ledger.admin.create_token("agents", "agent", tasks="converse")
    serve = ["serve", "benchmarks.agents:ledger", "--port", 0]
    env = os.environ | {"JOBLEDGER_TOKEN": TOKEN}
    with stopping(python("jobledger", *serve, env=env, stdout=subprocess.PIPE)) as server:
        port = urlsplit(server.stdout.readline().split()[-1]).port
        print(" ", uvloop.run(scenario(port, server.pid, *args)), flush=True)


def main() -> None:
    os.environ["JOBLEDGER_URL"] = os.environ["JOBLEDGER_BENCH_URL"]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    measure(SESSIONS, heartbeats, 10, BEAT_EVERY + 1)
    measure(SESSIONS, heartbeats, SESSIONS, SECONDS)
    measure(SESSIONS, heartbeats, SESSIONS, SECONDS, held_to_task=True)
    measure(REPORTERS, events, SECONDS / 2)


if __name__ == "__main__":
    main()
