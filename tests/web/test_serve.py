"""The command, as a process."""

import json
import re
import socket
import subprocess
import sys
from http.client import HTTPConnection

import pytest

from jobledger import InvalidRequest
from jobledger.web import create_app
from tests.waiting import wait_until
from tests.web.serving import BEARER, SERVE, TOKEN, Client, serving


def test_it_prints_a_new_token_once_and_logs_it_nowhere(postgres_url, ledger, tmp_path):
    with serving(tmp_path, "--url", postgres_url, "--schema", ledger.schema, token="") as server:
        token = wait_until(lambda: re.search(r"Token: (\S{32})\n", server.log.read_text()))[1]
        client = Client(server.port)
        assert client.get(f"/?token={token}").status == 401
        assert client.get("/", {"Authorization": "Bearer "}).status == 401
        assert client.post("/sign-in", token=token).status == 303
        assert client.get("/").status == 200
        server.process.terminate()
        server.process.wait(20)
    assert server.log.read_text().count(token) == 1


def test_sigterm_ends_it_while_a_stream_is_open(postgres_url, ledger, tmp_path):
    (tmp_path / "shop.py").write_text(
        f"from jobledger import Ledger\nledger = Ledger({postgres_url!r}, {ledger.schema!r})"
    )
    job = ledger.ref("never_runs").submit()
    with serving(tmp_path, "shop:ledger") as server:
        shown = Client(server.port).get(f"/api/jobs/{job.id}", BEARER)
        assert json.loads(shown.text)["task"] == "never_runs"
        stream = HTTPConnection("127.0.0.1", server.port, timeout=30)
        stream.request("GET", f"/api/jobs/{job.id}/stream", headers=BEARER)
        response = stream.getresponse()
        assert response.status == 200
        server.process.terminate()
        server.process.wait(20)
        stream.close()
    assert "Traceback" not in server.log.read_text()
    assert TOKEN not in server.log.read_text()


def refusal(*command):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode and "Traceback" not in ended.stderr
    return ended.stderr


def test_a_port_in_use_is_a_clear_error(postgres_url, ledger):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        said = refusal(*SERVE, "--url", postgres_url, "--schema", ledger.schema, "--port", port)
    assert "choose another --host or --port" in said


def test_another_schema_than_the_application_s_is_refused(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text("from jobledger import Ledger\nledger = Ledger()")
    monkeypatch.chdir(tmp_path)
    assert "leave out --schema" in refusal(*SERVE, "shop:ledger", "--schema", "other")


def test_a_missing_extra_is_a_clear_error():
    program = "import sys; sys.modules['uvicorn'] = None; from jobledger.cli import main; main()"
    assert "jobledger[web]" in refusal(sys.executable, "-c", program, "serve")


@pytest.mark.parametrize(
    "token", [None, "", "a", "x" * 15, "two words and more words", "jl_" + "0" * 64]
)
def test_the_app_is_never_open(ledger, monkeypatch, token):
    monkeypatch.delenv("JOBLEDGER_TOKEN", raising=False)
    with pytest.raises(InvalidRequest, match="JOBLEDGER_TOKEN"):
        create_app(ledger, token=token)
