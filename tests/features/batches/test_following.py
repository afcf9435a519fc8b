"""`jobledger batch` and `submit --wait`."""

import json
import signal
import subprocess
import sys
from datetime import timedelta

import pytest

from jobledger import Fail
from jobledger.testing import advance
from tests.commands import invoke


@pytest.fixture
def check(ledger):
    @ledger.task(backoff=3600)
    def check(n: int):
        if n < 0:
            raise Fail(f"order {n} is \x1b[31mred")
        return 1 / n

    @ledger.task
    def report(batch: str):
        if batch == "bad end":
            raise Fail("no mail server")

    return check


def test_it_exits_by_the_outcome(ledger, command, check):
    def wait(name, *numbers):
        words = "submit", "check", "--from", "-", "--batch", name, "--then", "report", "--wait"
        return command(*words, input="".join(f'{{"n": {n}}}\n' for n in numbers))

    with ledger.relay():
        check.submit(-9)
        good, bad, bad_end = wait("good", 1, 2), wait("bad", 1, -1, -22), wait("bad end", 1)
    assert [each.exit_code for each in (good, bad, bad_end)] == [0, 1, 1]
    assert "2 of 2 settled, 2 done" in good.stdout
    assert "2 failed: " in bad.stdout and "order # is" in bad.stdout and "\x1b" not in bad.stdout
    assert "report, is failed" in bad_end.stdout and "no mail server" in bad_end.stdout
    seen = json.loads(command("batch", "bad", "--json").stdout)
    assert (seen["outcome"], [cause["failed"] for cause in seen["causes"]]) == ("failed", [2])
    assert command("batch", "missing").exit_code == 1
    assert "1 job added" in bad_end.stdout and "2 jobs added" in good.stdout
    assert f"--to failed-{seen['id']}.csv" in bad.stdout


def test_the_rate_gives_the_time_left(ledger, command, check, drain):
    batch = ledger.batch("b")
    batch.add([check.request(1), check.request(0)])
    assert "unserved" in command("batch", "b", "--no-wait").stdout
    drain()
    batch.add(check.request(n) for n in range(2, 102))
    advance(ledger, 1000)
    drain()
    progress = ledger.admin.batch_progress("b")
    assert progress.rate == pytest.approx(0.1, rel=0.2)
    assert timedelta(seconds=9) <= progress.time_left <= timedelta(seconds=12)
    shown = command("batch", "b", "--no-wait")
    assert shown.exit_code == 4 and "left" in shown.stdout
    assert "1 retrying: ZeroDivisionError" in shown.stdout


def test_an_interrupt_harms_nothing(ledger, where, check):
    ledger.batch("b").add([check.request(1)])
    program = [sys.executable, "-m", "jobledger", "batch", "b", *where]

    def takes_interrupts():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        program, stderr=subprocess.PIPE, text=True, preexec_fn=takes_interrupts
    ) as process:
        assert "0 of 1 settled" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "The batch goes on" in process.stderr.read()
    assert (process.returncode, ledger.batch("b").snapshot().pending) == (130, 1)


def test_each_access_does_its_part(ledger, role, check, drain):
    def run(url, words, **options):
        return invoke([*words.split(), "--url", url, "--schema", ledger.schema], **options)

    url = role("submit")
    assert run(url, "submit check --from - --batch b", input='{"n": -1}').exit_code == 0
    drain()
    assert "takes the access repair" in run(url, "export").stderr
    role("follow")
    assert "1 failed" in run(url, "batch b").stdout
    assert '"n": -1' in run(url, "export --batch b").stdout
