"""Real receivers on loopback. Each keeps its port and its data across a restart."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import amqp
import redis
from aiohttp import web

from jobledger.testing.postgres import free_port
from tests.programs import require_program
from tests.waiting import wait_until

HOST = "127.0.0.1"
PASSWORD = "broker-pa55word"


class Server:
    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def restart(self):
        self.stop()
        self.start()


class Program(Server):
    """A process group. Stopping is a crash, so only what was made durable survives."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / "output.log"
        self.processes = []

    def spawn(self, command, **env):
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                [str(word) for word in command],
                env=os.environ | {name: str(value) for name, value in env.items()},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)

    def wait_for(self, probe, *not_yet):
        def ready():
            if any(process.poll() is not None for process in self.processes):
                raise RuntimeError(f"{type(self).__name__} exited:\n{self.log.read_text()[-3000:]}")
            with suppress(*not_yet):
                return probe()

        wait_until(ready, timeout=90)

    def signal(self, number):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def stop(self):
        self.signal(signal.SIGKILL)
        while self.processes:
            self.processes.pop().wait()

    @contextmanager
    def frozen(self):
        """Connections stay open, and nothing answers."""
        self.signal(signal.SIGSTOP)
        try:
            # A process's other threads run on until one of them has taken the signal.
            wait_until(self._has_stopped)
            yield
        finally:
            self.signal(signal.SIGCONT)

    def _has_stopped(self):
        listed = subprocess.check_output(["ps", "-A", "-o", "pgid=,stat="], text=True)
        groups = {str(process.pid) for process in self.processes}
        rows = map(str.split, listed.splitlines())
        return all(state[0] in "TZ" for group, state in rows if group in groups)


class RedisServer(Program):
    def __init__(self, folder):
        super().__init__(folder)
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@{HOST}:{self.port}/0"

    def start(self):
        options = f"--bind {HOST} --port {self.port} --requirepass {PASSWORD}"
        durable = "--appendonly yes --appendfsync always"
        self.spawn([require_program("redis-server"), *options.split(), *durable.split()])
        with self.client() as client:
            self.wait_for(client.ping, redis.ConnectionError)

    def client(self):
        return redis.Redis.from_url(self.url, decode_responses=True)

    def entries(self, stream):
        with self.client() as client:
            return [fields for _, fields in client.xrange(stream)]


class RabbitServer(Program):
    def __init__(self, folder):
        super().__init__(folder)
        self.port, self.epmd_port, self.node_port = free_port(), free_port(), free_port()
        self.url = f"amqp://tester:{PASSWORD}@{HOST}:{self.port}/"

    def start(self):
        program = require_program("rabbitmq-server")
        # Debian's command on the PATH is a wrapper that switches to the system's user and folders.
        unwrapped = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")
        (self.folder / "plugins").write_text("[].")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {HOST}:{self.port}\n"
            f"default_user = tester\ndefault_pass = {PASSWORD}\n"
        )
        self.spawn([require_program("epmd"), "-address", HOST, "-port", self.epmd_port])
        self.wait_for(lambda: not socket.create_connection((HOST, self.epmd_port)).close(), OSError)
        self.spawn(
            [unwrapped if unwrapped.exists() else program],
            HOME=self.folder,
            ERL_EPMD_ADDRESS=HOST,
            ERL_EPMD_PORT=self.epmd_port,
            ERL_AFLAGS="-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            RABBITMQ_NODENAME=f"test{self.port}@localhost",
            RABBITMQ_DIST_PORT=self.node_port,
            RABBITMQ_CONF_ENV_FILE=self.folder / "absent.conf",
            RABBITMQ_CONFIG_FILE=self.folder / "rabbitmq.conf",
            RABBITMQ_ADVANCED_CONFIG_FILE=self.folder / "absent.config",
            RABBITMQ_ENABLED_PLUGINS_FILE=self.folder / "plugins",
            RABBITMQ_MNESIA_BASE=self.folder / "data",
            RABBITMQ_LOG_BASE=self.folder,
            RABBITMQ_LOGS="-",
        )
        self.wait_for(self._accepts_logins, OSError, amqp.AMQPError)

    def _accepts_logins(self):
        with self.channel():
            return True

    @contextmanager
    def channel(self):
        with amqp.Connection(f"{HOST}:{self.port}", "tester", PASSWORD) as connection:
            yield connection.channel()

    @contextmanager
    def alarm(self):
        """Short of memory, so that it blocks every connection that publishes."""
        self._control("set_vm_memory_high_watermark", "0")
        try:
            yield
        finally:
            self._control("set_vm_memory_high_watermark", "0.4")

    def _control(self, *words):
        unwrapped = Path("/usr/lib/rabbitmq/bin/rabbitmqctl")
        program = unwrapped if unwrapped.exists() else require_program("rabbitmqctl")
        own = {
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(self.epmd_port),
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "absent.conf"),
        }
        command = [program, "--quiet", "--node", f"test{self.port}@localhost", *words]
        subprocess.run(command, env=os.environ | own, cwd=self.folder, check=True, timeout=60)

    def declare(self, queue, *patterns, arguments=None):
        """A durable queue, bound to amq.topic by each pattern."""
        with self.channel() as channel:
            channel.queue_declare(queue, durable=True, auto_delete=False, arguments=arguments)
            for pattern in patterns:
                channel.queue_bind(queue, "amq.topic", pattern)

    def count(self, queue):
        with self.channel() as channel:
            return channel.queue_declare(queue, passive=True).message_count

    def take(self, queue):
        """Remove and return all that the queue holds."""
        with self.channel() as channel:
            return list(iter(lambda: channel.basic_get(queue, no_ack=True), None))


class CeleryWorker(Program):
    """Serves the task `record` of celery_fleet.py, one call at a time."""

    def __init__(self, folder, broker_url, queue="celery", backend_url=""):
        super().__init__(folder)
        self.broker_url, self.queue, self.backend_url = broker_url, queue, backend_url

    def start(self):
        ready = self.folder / "ready"
        ready.unlink(missing_ok=True)
        alone = ["--pool=solo", "--without-mingle", "--without-gossip", "--without-heartbeat"]
        self.spawn(
            [
                sys.executable,
                "-m",
                "celery",
                "-A",
                "celery_fleet",
                "worker",
                "-Q",
                self.queue,
                *alone,
            ],
            PYTHONPATH=Path(__file__).parent,
            CELERY_BROKER_URL=self.broker_url,
            CELERY_RESULT_BACKEND=self.backend_url,
        )
        self.wait_for(ready.exists)

    @property
    def calls(self):
        path = self.folder / "calls.jsonl"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in whole_lines]


class Received(NamedTuple):
    target: str
    headers: dict
    body: bytes
    client_port: int


class HttpReceiver(Server):
    """Records requests, on a thread. Set `answer` to an aiohttp handler, or call `answer_with`."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.requests = []
        self.answer_with(204)
        self._thread = None

    def answer_with(self, status, headers=None, text=None):
        async def answer(request):
            return web.Response(status=status, headers=headers, text=text)

        self.answer = answer

    def start(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()

    def stop(self):
        if self._thread:
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._thread = None

    async def _listen(self):
        server = web.Server(self._record, access_log=None, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, HOST, self.port, backlog=1024).start()

    async def _record(self, request):
        port = request.transport.get_extra_info("peername")[1]
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.requests.append(
            Received(request.raw_path, headers, await request.content.read(), port)
        )
        return await self.answer(request)
