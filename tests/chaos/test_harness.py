"""A short run of the crash harness passes, and one without the fence or the warnings does not."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.checkers import AFTER_LOST_COMMITS, CHECKERS
from tests.chaos.faults import KINDS
from tests.programs import require_program

pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def harness(arguments):
        command = [sys.executable, "-m", "tests.chaos", *arguments.split()]
        root = Path(__file__).parents[2]
        with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
            try:
                output = process.stdout.read()
                return process.wait(), output
            finally:
                process.terminate()  # Unlike a kill, it lets the harness end what it started.

    return harness


def count_of(name, output):
    found = re.search(rf"^ *([\d,]+)  {name}$", output, re.MULTILINE)
    return int(found[1].replace(",", "")) if found else 0


def test_every_promise_holds_under_faults(harness):
    require_program("redis-server")
    # Each of these would double the time, so they are left to the long run.
    kinds = [kind for kind in KINDS if kind not in ("rabbitmq-restart", "poison-past-isolation")]
    status, output = harness(
        f"--faults {len(kinds)} --kinds {' '.join(kinds)} --jobs 2500 --rate 200 "
        "--destinations webhook redis"
    )
    assert output.endswith(f"\n{len(CHECKERS)} passed, 0 failed\n"), output
    assert status == 0
    assert all(count_of(kind, output) for kind in kinds), output
    assert count_of("accepted", output) >= 2500
    assert count_of("crashed", output) and count_of("lease_expired", output), output
    assert count_of("suspended", output), output
    assert count_of("timed_out", output) and count_of("stopping", output), output


def test_what_survives_an_asynchronous_failover_settles(harness):
    status, output = harness(
        "--asynchronous --kinds failover --destinations --faults 1 --jobs 400 --rate 100"
    )
    assert output.endswith(f"\n{len(AFTER_LOST_COMMITS)} passed, 0 failed\n"), output
    assert status == 0
    assert count_of("failover", output) == 1, output


def test_without_warnings_a_silent_stall_is_caught(harness):
    status, output = harness(
        "--without-warnings --kinds table-lock-until-reported --report-within 5 --work plain "
        "--destinations --faults 1 --jobs 100 --rate 100"
    )
    failure = r"FAILED \(1\)  every fault heals or is reported\n +silent stall: nothing in the log"
    assert re.search(failure, output), output
    assert output.endswith(f"\n{len(CHECKERS) - 1} passed, 1 failed\n"), output
    assert status == 1


def test_without_the_fence_each_path_is_caught(harness):
    status, output = harness(
        "--without-fence --kinds freeze-past-lease --destinations --faults 4 --jobs 600 --rate 150 "
        "--work late-write late-follow-up late-record late-bulk --examples 1000"
    )
    for problem in (
        "doubled write: .*task='writes_late'",
        "doubled write: .*task='in_bulk'",
        "has 2 follow-ups",
        "late checkpoint",
        "late progress",
        "FAILED .* a stream ends with the whole of its last run",
    ):
        assert re.search(problem, output), (problem, output)
    assert "ok      no job is lost" in output
    assert status == 1
