"""The application that the tests' relays serve: as a module, or run as a script.

A handler leaves a file for each start, and waits at a gate until the test makes that file.
"""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from sqlalchemy import text

from jobledger import Ledger, current_run

ledger = Ledger(schema=os.environ["JOBLEDGER_SCHEMA"])
FOLDER = Path(os.environ["RECOVERY_FOLDER"])
WRITE = text(f"insert into {ledger.schema}.writes values (:name, :generation)")
COUNT = text(f"update {ledger.schema}.counter set n = n + 1")

if "keeper" in sys.argv[0] and (FOLDER / "broken").exists():
    raise ImportError("this deploy is broken")


def write(name):
    run = current_run()
    run.db.execute(WRITE, {"name": name, "generation": run.generation})


def mark(name, *pids):
    (FOLDER / "draft").mkdir(exist_ok=True)
    draft = FOLDER / "draft" / f"{name}.{current_run().generation}"
    draft.write_text(" ".join(map(str, pids or [os.getpid()])))
    draft.rename(FOLDER / draft.name)


def wait_at_gate(name):
    mark(name)
    while not (FOLDER / f"open.{name}").exists() and current_run().generation == 1:
        time.sleep(0.01)


@ledger.task
def gated(name: str) -> int:
    wait_at_gate(name)
    write(name)
    return current_run().generation


@ledger.task
def locking(name: str) -> int:
    current_run().db.execute(COUNT)
    return gated(name)


@ledger.task
def stepping(name: str) -> list[int]:
    def first() -> int:
        write("step")
        return current_run().generation

    return [current_run().step("first", first), gated(name)]


@ledger.task(max_attempts=1)
def once(name: str) -> int:
    return gated(name)


@ledger.task
async def deaf(name: str) -> int:
    mark(name)
    while current_run().generation == 1:
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            pass
    return current_run().generation


@ledger.task
def poison():
    os.kill(os.getpid(), signal.SIGKILL)


@ledger.task
def bystander(name: str):
    write(name)
    while current_run().generation < 3:
        time.sleep(0.01)


@ledger.task(isolation="process", max_attempts=2, backoff=0)
def apart(name: str, code: int | None = None) -> int:
    write(name)
    if code is not None:
        os._exit(code)
    return os.getpid()


@ledger.task(isolation="process")
async def async_apart(name: str) -> int:
    await current_run().async_db.execute(WRITE, {"name": name, "generation": 1})
    return os.getpid()


@ledger.task(isolation="process", stop_grace=0.1)
def parent(name: str):
    grandchild = subprocess.Popen(["sleep", "60"])
    mark(name, os.getpid(), grandchild.pid)
    sum(range(10**10))  # Keeps the GIL, so no thread here can notice anything.


if __name__ == "__main__":
    ledger.relay(lease=float(sys.argv[1])).run(exiting=True)
