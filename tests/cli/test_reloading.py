import os
import re
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from jobledger.cli import main
from tests.relay.workers.test_processes import is_gone
from tests.waiting import wait_until

APP = """
import os, pathlib, sys, time
from jobledger import Ledger

ledger = Ledger(schema={schema!r})

@ledger.lifespan
def note():
    print("lifespan entered", file=sys.stderr)
    yield
    print("lifespan left", file=sys.stderr)

@ledger.task
def version() -> list[int]:
    while pathlib.Path("hold").exists():
        time.sleep(0.01)
    return [{version}, os.getpid()]
"""


@pytest.fixture
def deploy(ledger, tmp_path):
    path = tmp_path / "shop.py"
    return lambda version: path.write_text(APP.format(schema=ledger.schema, version=version))


@pytest.fixture
def watcher(postgres_url, deploy, tmp_path):
    deploy(1)
    command = [sys.executable, "-m", "jobledger", "relay", "shop", "--reload"]
    environment = os.environ | {"JOBLEDGER_URL": postgres_url}
    with (tmp_path / "log").open("w") as log:
        watcher = subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=log)
    yield watcher
    watcher.kill()
    watcher.wait()


def test_a_change_restarts_the_relay_gently_and_a_syntax_error_only_pauses_it(
    ledger, watcher, deploy, tmp_path, outcomes
):
    log, version = (tmp_path / "log").read_text, ledger.ref("version")
    (tmp_path / "hold").touch()
    running = version.submit()
    wait_until(lambda: running.snapshot().generation)
    deploy("(")
    wait_until(lambda: "finishing 1 run," in log())
    (tmp_path / "hold").unlink()
    assert running.result(20)[0] == 1
    assert outcomes(running) == ["done"]

    wait_until(lambda: "SyntaxError" in log() and "at the next change" in log())
    deploy(2)
    number, relay = version.submit().result(30)
    assert number == 2
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(20) == 0
    assert is_gone(relay)
    assert re.findall(r"(?m)^lifespan (\w+)", log()) == ["entered", "left"] * 2


def test_the_relay_stops_if_its_watcher_is_killed(ledger, watcher):
    _, relay = ledger.ref("version").submit().result(30)
    watcher.kill()
    wait_until(lambda: is_gone(relay))


def test_it_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "watchfiles", None)
    monkeypatch.setattr("jobledger.cli.relay.log_to_stderr", lambda *_: None)
    result = CliRunner().invoke(main, ["relay", "shop", "--reload"])
    assert (result.exit_code, "jobledger[reload]" in result.output) == (1, True)
