"""Follows the tutorial: saves its files, types its commands, and expects the output that it shows.

Relays, the server and the scripts are real processes. The short `jobledger` commands run in this
one, which saves most of a second each. A `text` block is what the relay prints next.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jobledger.db import embedded
from tests.commands import invoke
from tests.manual.pages import TUTORIAL, blocks
from tests.waiting import wait_until
from tests.web.serving import Client

PAGE_PID, PAGE_PORT = "12345", "8000"
# The reader is slower than the relay. The test is not, so it repeats these until they match.
READ_ONLY = {"jobs", "show", "errors"}


def shows(output, expected):
    """Whether each expected line is in the output, in order. `...` matches anything."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    patterns = (
        ".*".join(map(re.escape, " ".join(line.split()).split("...")))
        for line in expected.splitlines()
        if line != "..."
    )
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)


def wait_for_output(read, expected):
    try:
        wait_until(lambda: shows(read(), expected), timeout=60)
    except AssertionError:
        pytest.fail(f"The tutorial shows:\n{expected}\nThe output is:\n{read()}")


class Reader:
    def __init__(self):
        self.processes = {}

    def save(self, code):
        name, continued = re.match(r"# (\w+\.py)(, continued)?\n", code).groups()
        with Path(name).open("a" if continued else "w") as file:
            file.write(code)

    def type(self, line, expected):
        match shlex.split(self.with_real_pid(line).removeprefix("$ ")):
            case ["^C"]:
                self.processes["relay"].send_signal(signal.SIGINT)
                assert self.processes["relay"].wait(60) == 0
            case ["jobledger", "relay", *words]:
                self.start("relay", words)
                self.expect("relay", expected)
            case ["jobledger", "serve"]:
                self.start("serve", ["--port", "0"])
                self.expect("serve", expected.replace(PAGE_PORT, "..."))
            case ["jobledger", *words] if words[0] in READ_ONLY:
                wait_for_output(lambda: invoke(words).output, expected)
            case ["jobledger", *words]:
                done = invoke(words)
                assert (done.exit_code, done.output) == (0, expected)
            case ["python", script]:
                assert subprocess.check_output([sys.executable, script], text=True) == expected
            case ["kill", "-9", pid]:
                os.kill(int(pid), signal.SIGKILL)
                assert self.processes["relay"].wait(60) == -signal.SIGKILL
            case words:
                subprocess.run(words, check=True)

    def start(self, command, words):
        with Path(f"{command}.log").open("w") as log:
            self.processes[command] = subprocess.Popen(
                [sys.executable, "-u", "-m", "jobledger", command, *words], stdout=log, stderr=log
            )

    def expect(self, command, expected):
        wait_for_output(Path(f"{command}.log").read_text, self.with_real_pid(expected))

    def with_real_pid(self, text):
        relay = self.processes.get("relay")
        return text.replace(PAGE_PID, str(relay.pid)) if relay else text


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(*re.search(r"export (\w+)=(.+)", TUTORIAL.read_text()).groups())
    monkeypatch.delenv("JOBLEDGER_TOKEN", raising=False)
    reader = Reader()
    yield reader
    for process in reader.processes.values():
        process.kill()
        process.wait()
    embedded.leave(tmp_path / "data")


def test_the_tutorial(reader):
    for block in blocks(TUTORIAL):
        if block.language == "python":
            reader.save(block.code)
        elif block.language == "text":
            reader.expect("relay", block.code)
        elif block.language == "console":
            for command in re.split(r"(?m)^(?=\$ |\^C)", block.code)[1:]:
                reader.type(*command.split("\n", 1))
    assert Path("relay.log").read_text().count("picking a warehouse") == 1

    port, token = re.search(r":(\d+)/\nToken: (\S+)", Path("serve.log").read_text()).groups()
    browser = Client(int(port))
    assert browser.post("/sign-in", token=token).status == 303
    wait_until(lambda: "FileNotFoundError" in browser.get("/").text)
    assert "What is failing" in browser.get("/").text
    assert "made the folder" in browser.get("/audit").text
