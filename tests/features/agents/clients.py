"""Real processes, and a client that speaks to them as an agent would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx2

from jobledger.testing.postgres import free_port
from tests.waiting import wait_until

ROOT = Path(__file__).parents[3]
TOKEN = "a-token-for-tests"
SERVED = "tests.features.agents.served:ledger"


class Program:
    def __init__(self, command, url, schema, cwd=ROOT, **env):
        self.command, self.cwd = [str(part) for part in command], cwd
        self.env = os.environ | env
        self.env |= {"JOBLEDGER_URL": url, "JOBLEDGER_SCHEMA": schema, "JOBLEDGER_TOKEN": TOKEN}

    def start(self):
        self.process = subprocess.Popen(self.command, cwd=self.cwd, env=self.env)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Server(Program):
    def __init__(self, url, schema, arguments=("jobledger", "serve", SERVED), cwd=ROOT, **env):
        self.port = free_port()
        command = [sys.executable, "-m", *arguments, "--port", self.port]
        super().__init__(command, url, schema, cwd, **env)
        self.root = f"http://127.0.0.1:{self.port}"
        self.api = f"{self.root}/api"
        self.http = client(self.api)

    def start(self):
        super().start()
        wait_until(self._answers, 60)
        return self

    def __exit__(self, *_):
        self.kill()
        self.http.close()

    def _answers(self):
        assert self.process.poll() is None, "the server has exited"
        try:
            return self.http.get("/openapi.json")
        except httpx2.TransportError:
            return None

    def submit(self, task="work", **fields):
        return ok(self.http.post("/jobs", json={"task": task, **fields}))["id"]

    def job(self, job_id):
        return ok(self.http.get(f"/jobs/{job_id}"))

    def agent(self):
        return Agent(self.http)

    def running(self, task="work", **fields):
        """A run of a new job, held by a new agent."""
        job_id = self.submit(task, **fields)
        (run,) = self.agent().claim(task, wait=20)
        assert run.job_id == job_id
        return run


class Agent:
    def __init__(self, http):
        self.http = http
        self.id = ok(http.post("/incarnations"))["id"]
        self.path = f"/incarnations/{self.id}"

    def post(self, path, **body):
        return self.http.post(f"{self.path}/{path}", json=body)

    def claim(self, *tasks, limit=1, wait=0, **more):
        reply = ok(self.post("claim", tasks=tasks or ["work"], limit=limit, wait=wait, **more))
        return [Run(self, run) for run in reply["runs"]]

    def beat(self, *runs):
        return ok(self.post("heartbeat", runs=[run.sequence for run in runs]))["stop"]


class Run:
    def __init__(self, agent, fields):
        self.agent = agent
        self.__dict__.update(fields)

    def post(self, path, **body):
        return self.agent.post(f"runs/{self.sequence}/{path}", **body)

    def event(self, kind, seq, **more):
        return {"kind": kind, "generation": self.generation, "seq": seq} | more

    def send(self, *events):
        """Each verdict in a word: its reason, or `applied`."""
        verdicts = ok(self.post("events", events=events))["verdicts"]
        return [verdict["reason"] or verdict["kind"] for verdict in verdicts]

    def report(self, *kinds):
        first, self.seq = self.seq + 1, self.seq + len(kinds)
        return self.send(*(self.event(kind, seq) for seq, kind in enumerate(kinds, first)))

    def finish(self, **body):
        return ok(self.post("finish", **body))


def client(api):
    headers = {"authorization": f"Bearer {TOKEN}"}
    return httpx2.Client(base_url=api, headers=headers, timeout=40, trust_env=False)


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def problem(response):
    return response.status_code, response.json()["error"]


def server_sent(response):
    """The events of a response, each as its fields."""
    fields = {}
    for line in response.iter_lines():
        if name := line.partition(": ")[0].strip(":"):
            value = line.partition(": ")[2]
            fields[name] = json.loads(value) if name == "data" else value
        elif fields:
            yield fields
            fields = {}
