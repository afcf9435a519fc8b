"""The command line and the HTTP server, as real processes."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

from benchmarks import bench
from benchmarks.workload import SCHEMA
from jobledger.testing.postgres import free_port

TOKEN = os.urandom(24).hex()


def command(*args: object, **options) -> subprocess.Popen:
    env = os.environ | {"JOBLEDGER_SCHEMA": SCHEMA, "JOBLEDGER_TOKEN": TOKEN}
    return bench.python("jobledger", *args, env=env, stdout=subprocess.DEVNULL, **options)


def run_command(*args: object) -> None:
    if status := command(*args).wait():
        raise RuntimeError(f"jobledger {args[0]} exited with {status}")


@contextmanager
def server(*target: str) -> Iterator[Callable[..., bytes]]:
    """Gives a way to GET a path, or to POST a body to it, on one connection.

    With `until`, it reads the answer only as far as those bytes.
    """
    port = free_port()
    connection = HTTPConnection("127.0.0.1", port)

    def request(path: str, body: dict | None = None, until: bytes = b"") -> bytes:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        connection.request(method, path, data, {"Authorization": f"Bearer {TOKEN}"})
        response = connection.getresponse()
        if response.status >= 400:
            raise RuntimeError(f"{path} answered {response.status}")
        if not until:
            return response.read()
        with closing(connection):
            return next(line for line in response if until in line)

    def is_up() -> object:
        connection.close()
        with suppress(OSError):
            return request("/")

    process = command("serve", *target, "--port", port, stderr=subprocess.DEVNULL)
    with bench.stopping(process), closing(connection):
        bench.until(is_up)
        yield request
