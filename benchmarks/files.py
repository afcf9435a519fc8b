"""Files in and out: each command's rate, its start included, and its peak memory.

JOBLEDGER_BENCH_ROWS sets the size.
"""

import json
import os
import tempfile
import time
from pathlib import Path

from benchmarks import bench
from benchmarks.shells import command
from benchmarks.workload import SCHEMA, TEXT

ROWS = int(os.environ.get("JOBLEDGER_BENCH_ROWS", "1000000"))
APP = ("--app", "benchmarks.workload:ledger")


def write_files(folder: Path) -> None:
    lines = {
        "plain.jsonl": (json.dumps({"n": n, "text": TEXT}) for n in range(ROWS)),
        "plain.csv": (f"{n},{TEXT}" for n in range(ROWS)),
        "bills.csv": (
            f"{n};{n % 99_999:05};{n % 997},{n % 100:02};{n % 28 + 1}.{n % 12 + 1}.2027;Ann Lee"
            for n in range(ROWS)
        ),
    }
    headers = {"plain.csv": "n,text\n", "bills.csv": "N;ZIP;Amount;Due;Name\n"}
    for name, rows in lines.items():
        with (folder / name).open("w") as file:
            file.write(headers.get(name, ""))
            file.writelines(f"{row}\n" for row in rows)


def measure(name: str, *words: object) -> None:
    began = time.perf_counter()
    peak = bench.peak_megabytes(command(*words))
    bench.report(name, ROWS / (time.perf_counter() - began))
    bench.report("  its peak memory", peak, "MB")
    if bench.sql(f"select total from {SCHEMA}.batches") != [(ROWS,)]:
        raise RuntimeError("the batch does not hold each row once")


def settle_all() -> None:
    """As if each job had run, which would take longer than all the rest."""
    bench.sql(
        f"""insert into {SCHEMA}._outcome (job_id, settled_at, state, result)
        select job_id, now(), 'done', to_json(job_id) from {SCHEMA}._outbox order by job_id;
        truncate {SCHEMA}._outbox"""
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_files(folder := Path(name))
        for title, task, file, more in [
            ("checked CSV with decimal commas and day-first dates", "bill", "bills.csv", APP),
            ("checked CSV", "on_coroutine", "plain.csv", APP),
            ("JSON Lines", "on_coroutine", "plain.jsonl", ()),
        ]:
            bench.reset()
            words = "submit", task, "--from", folder / file, "--batch", "b", *more
            measure(f"submit, {title}", *words)
        measure("the same again, which adds nothing", *words)
        settle_all()
        for title, file, more in [
            ("JSON Lines", "out.jsonl", ()),
            ("CSV", "out.csv", ()),
            ("JSON Lines, by a filter", "out.jsonl", ("--accepted-since", "1d")),
        ]:
            measure(f"export, {title}", "export", "--batch", "b", "--to", folder / file, *more)
            with (folder / file).open("rb") as written:
                if sum(1 for _ in written) != ROWS + file.endswith(".csv"):
                    raise RuntimeError("the export is incomplete")
