"""Jobs that write through the ORM, while relays are killed and frozen and Postgres crashes.

`python -m tests.django.crash_run` runs 5,000 of them.
"""

import argparse
import random
import signal
import subprocess
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

from jobledger import Ledger
from jobledger.db.postgres_server import PostgresServer
from jobledger.testing.postgres import free_port
from tests.django.running import Project
from tests.waiting import wait_until

FAULTS = ("kill", "freeze", "restart")
PATIENCE = 90


def requests(ledger, count):
    for n in range(count):
        if task := ("plain", "in_a_step", "awaiting", None)[n % 4]:
            yield ledger.ref(task).request(n=n)
        else:
            yield ledger.ref("tests.django.project.notes.tasks.enqueued").request(args=[n])


def run(jobs, faults, seed):
    """Raises unless each job leaves one row. Returns the rows, and the runs by outcome."""
    chance = random.Random(seed)
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="crash-")))
        server = PostgresServer(folder / "postgres", settings={"fsync": "on"}, port=free_port())
        server.start()
        undo.callback(server.stop, "immediate")
        project = undo.enter_context(closing(Project(server.url)))
        project.run("migrate", "--run-syncdb")
        with closing(Ledger(server.url)) as ledger:
            ledger.submit_many(requests(ledger, jobs))

        def start():
            flags = "--lease=1", "--concurrency=2", "--db-connections=4"
            return project.start("relay", *flags, stderr=subprocess.DEVNULL)

        def count(rows):
            return project.sql(f"select count(*) from {rows}")[0][0]

        def is_finished():
            return not count("jobledger.jobs where state = 'pending'")

        def live(relay):
            return f"jobledger.incarnations where pid = {relay.pid} and ended_at is null"

        def wait_for_work(relay):
            wait_until(lambda: count(f"{live(relay)} and runs > 0") or is_finished(), PATIENCE)

        def wait_for_recovery(relay):
            wait_until(lambda: not count(live(relay)), PATIENCE)

        def wait_for_done(least):
            wait_until(lambda: count("jobledger.jobs where state = 'done'") >= least, PATIENCE)

        relays = [start(), start()]
        for number in range(faults):
            wait_for_done(jobs * number // (faults + 1))
            for each in relays:
                wait_for_work(each)
            relay = relays[victim := chance.randrange(2)]
            match FAULTS[number % 3]:
                case "kill":
                    relay.kill()
                    relay.wait()
                    relays[victim] = start()
                case "freeze":
                    relay.send_signal(signal.SIGSTOP)
                    wait_for_recovery(relay)
                    relay.send_signal(signal.SIGCONT)
                case "restart":
                    server.restart("immediate")
        wait_until(is_finished, PATIENCE)
        rows = Counter(
            text for (text,) in project.sql("select text from notes_note where slug is null")
        )
        outcomes = dict(project.sql("select outcome, count(*) from jobledger.runs group by 1"))
        assert rows == Counter(map(str, range(jobs))), (rows.total(), outcomes)
        assert outcomes["done"] == jobs and outcomes.keys() & {"crashed", "interrupted"}, outcomes
        return rows.total(), outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("jobs", 5000), ("faults", 30), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    print("rows: {}; runs: {}".format(*run(**vars(parser.parse_args()))))
