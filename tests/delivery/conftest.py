import asyncio
import logging
import uuid

import pytest

from tests.delivery.sending import Sender
from tests.delivery.servers import PASSWORD, HttpReceiver, RabbitServer, RedisServer


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def rabbit_server(tmp_path_factory):
    with RabbitServer(tmp_path_factory.mktemp("rabbit")) as server:
        yield server


@pytest.fixture
def receiver():
    with HttpReceiver() as server:
        yield server


@pytest.fixture
def name():
    """A stream, queue or topic word that no other test uses."""
    return f"n{uuid.uuid4().hex}"


@pytest.fixture
def sender(caplog):
    """Sends on one event loop. At the end, no log line at any level may hold a secret."""
    caplog.set_level(logging.DEBUG)
    with asyncio.Runner() as runner:
        sender = Sender(runner)
        yield sender
        sender.close()
    logged = "\n".join(map(logging.Formatter().format, caplog.get_records("call")))
    assert PASSWORD not in logged
    assert "never retrieved" not in logged
