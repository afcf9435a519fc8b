"""A file's way in and out, while the import, the relays and Postgres are killed.

JOBLEDGER_CRASH_SEED chooses another order of faults.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg

from jobledger import Ledger
from jobledger.db.postgres_server import PostgresServer
from jobledger.testing.postgres import free_port
from tests.commands import invoke
from tests.waiting import wait_until

ROWS = 1200
APP = """
from pydantic import BaseModel
from sqlalchemy import text
from jobledger import Ledger, current_run

ledger = Ledger()
# A small queue, so that the import lasts as long as the jobs do.
ledger.queue("q{edit}", max_pending=100)

class Row(BaseModel):
    n: int
    added_{edit}: int = {edit}

@ledger.task(queue="q{edit}", priority={edit}, max_attempts=50 + {edit}, backoff=0)
def write(row: Row) -> int:
    current_run().db.execute(text("insert into written values (:n)"), dict(n=row.n))
    return row.n
"""


class Rig:
    def __init__(self, folder, stack):
        self._folder, self._stack, self._edits = folder, stack, 0
        self.server = PostgresServer(folder / "postgres", settings={}, port=free_port())
        self.server.start()
        stack.callback(self.server.stop, "immediate")
        Ledger(self.server.url).migrate()
        self.sql("create table written (n integer)")

    def sql(self, statement):
        with psycopg.connect(self.server.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description is not None else None

    def start(self, *words):
        """With a task that has been edited again."""
        self._edits += 1
        (self._folder / f"app{self._edits}.py").write_text(APP.format(edit=self._edits))
        words = [word.format(app=f"app{self._edits}:ledger") for word in words]
        program = [sys.executable, "-m", "jobledger", *words, "--url", self.server.url]
        process = self._stack.enter_context(subprocess.Popen(program, cwd=self._folder))
        self._stack.callback(process.kill)
        return process

    def start_relay(self):
        return self.start("relay", "{app}", "--lease", "3", "--log-level", "error")

    def start_import(self, numbers):
        name = f"rows{self._edits}.csv"
        (self._folder / name).write_text("".join(f"{n}\n" for n in ["N", *numbers]))
        return self.start(*f"submit write --from {name} --batch b --app {{app}} --wait".split())


def test_each_row_is_written_once_and_comes_out_in_order():
    dice = random.Random(int(os.environ.get("JOBLEDGER_CRASH_SEED", "1")))
    # Some rows are equal, and each of those counts.
    numbers = [dice.randrange(2 * ROWS) for _ in range(ROWS)]
    faults = dice.sample(["import", "import", "relay", "postgres"], 4)
    marks = sorted(dice.sample(range(1, ROWS - 300), len(faults)))
    with ExitStack() as stack:
        rig = Rig(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        relays = [rig.start_relay(), rig.start_relay()]
        # The first input is cut short, and so may be sealed too soon.
        importing = rig.start_import(numbers[: marks[0]])

        def has_written(count):
            nonlocal importing
            if importing.poll() is not None:
                importing = rig.start_import(numbers)
            with suppress(psycopg.OperationalError):
                return rig.sql("select count(*) from written")[0][0] >= count

        for fault, mark in zip(faults, marks, strict=True):
            wait_until(lambda mark=mark: has_written(mark), 100)
            if fault == "import":
                importing.kill()
                importing.wait()
            elif fault == "relay":
                relays.pop(dice.randrange(2)).kill()
                relays.append(rig.start_relay())
            else:
                rig.server.stop("immediate")
                rig.server.start()
        wait_until(lambda: has_written(ROWS), 100)
        assert rig.start_import(numbers).wait(60) == 0

        assert sorted(n for (n,) in rig.sql("table written")) == sorted(numbers)
        exported = invoke(["export", "--batch", "b", "--url", rig.server.url]).stdout
        rows = [json.loads(line) for line in exported.splitlines()]
        assert [(row["args"]["row"]["n"], row["result"]) for row in rows] == [
            (n, n) for n in numbers
        ]
