"""The tests of a module share one ledger and one server, which take seconds to start."""

import os
import uuid

import psycopg
import pytest
from selenium import webdriver

from jobledger import Ledger
from tests.programs import require_program
from tests.web.serving import Client, serving

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,900",
]


@pytest.fixture(scope="module")
def served_schema(postgres_url):
    name = f"test_{uuid.uuid4().hex[:12]}"
    ledger = Ledger(postgres_url, name)
    ledger.migrate()
    ledger.close()
    yield name
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(f"drop schema {name} cascade")


@pytest.fixture
def ledger(postgres_url, served_schema):
    ledger = Ledger(postgres_url, served_schema)
    yield ledger
    ledger.close()


@pytest.fixture(scope="module")
def server(postgres_url, served_schema, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving(folder, "--url", postgres_url, "--schema", served_schema) as server:
        yield server
    assert "Traceback" not in server.log.read_text()


@pytest.fixture
def client(server):
    return Client(server.port)


def open_chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in CHROMIUM_FLAGS + (["--no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(require_program("chromedriver")))


@pytest.fixture(scope="module")
def chromium():
    with open_chromium() as chromium:
        yield chromium
