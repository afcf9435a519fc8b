"""A real `jobledger serve`, and a plain HTTP client for it."""

import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.cookies import SimpleCookie
from typing import NamedTuple
from urllib.parse import urlencode

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from jobledger.web import create_app
from tests.waiting import wait_until

TOKEN = "a-token-for-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
PREFIX = "/ops/ledger"
PAGES = [
    *("/", "/errors", "/tasks", "/jobs", "/faults", "/batches", "/groups", "/keys"),
    *("/schedules", "/relays", "/audit"),
]
SERVE = [sys.executable, "-m", "jobledger", "serve"]


class Server(NamedTuple):
    process: subprocess.Popen
    port: int
    log: os.PathLike


@contextmanager
def serving(folder, *arguments, token=TOKEN):
    log = folder / "serve.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*SERVE, *arguments, "--port", "0"],
            cwd=folder,
            env=os.environ | {"JOBLEDGER_TOKEN": token},
            stdout=output,
            stderr=output,
        )
    try:
        wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None, 60)
        found = re.search(r"Serving on http://127.0.0.1:(\d+)/", log.read_text())
        assert found, log.read_text()
        yield Server(process, int(found[1]), log)
    finally:
        process.kill()
        process.wait()


@contextmanager
def mounted(ledger):
    """The port of another app that has mounted ours under PREFIX."""
    host = Starlette(routes=[Mount(PREFIX, create_app(ledger, token=TOKEN))])
    server = uvicorn.Server(uvicorn.Config(host, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
            ledger.close()


class Client:
    """Keeps cookies and follows no redirect."""

    def __init__(self, port):
        self.port, self.cookies = port, {}

    def send(self, method, path, body=None, headers=None):
        cookies = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        connection.request(method, path, body, {"Cookie": cookies, **(headers or {})})
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        for header in response.headers.get_all("set-cookie", []):
            self.cookies |= {name: it.value for name, it in SimpleCookie(header).items()}
        return response

    def get(self, path, headers=None):
        return self.send("GET", path, headers=headers)

    def post(self, path, headers=None, **form):
        return self.send("POST", path, urlencode(form), headers)

    def sign_in(self, name="night shift"):
        """Returns the secret that this sign-in's forms carry."""
        assert self.post("/sign-in", token=TOKEN, name=name).status == 303
        return re.search(r'name="csrf" value="(.+?)"', self.get("/audit").text)[1]
