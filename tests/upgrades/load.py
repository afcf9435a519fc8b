"""A light load, for any release: relays import it, and as a script it submits until its input ends.

Each job records which release submitted it and which ran it, by the folder of its source.
"""

import itertools
import os
import select
import sys
from pathlib import Path

import psycopg
from sqlalchemy import text

import jobledger
from jobledger.tuning import tuning

SOURCE = str(Path(jobledger.__file__).parents[1])
INTERVAL = 0.04

if sys.argv[1:2] == ["relay"]:
    # The pause after a slow survey would add 0.7 s to the time for which the upgrade blocks jobs.
    tuning.max_survey_gap = 0

ledger = jobledger.Ledger()


@ledger.task
def visit(submitter: str) -> str:
    run = jobledger.current_run()
    source = run.step("look", lambda: SOURCE)
    run.db.execute(text("insert into writes values (:id)"), {"id": str(run.job_id)})
    return source


def submit_until_input_ends(connection):
    for number in itertools.count():
        if select.select([sys.stdin], [], [], INTERVAL)[0]:
            return
        if number % 3 == 0:
            visit.submit(SOURCE)
        elif number % 3 == 1:
            visit.using(key=f"key {number % 4}", event_id=f"{SOURCE} {number}").submit(SOURCE)
        else:
            with connection.transaction():
                visit.using(tx=connection).submit(SOURCE)


if __name__ == "__main__":
    with psycopg.connect(os.environ["JOBLEDGER_URL"]) as connection:
        submit_until_input_ends(connection)
