"""Runs the suites that are named, or else those that stand beside PgQueuer.

It starts a private Postgres. JOBLEDGER_BENCH_URL names another, whose `bench` schema it drops.
"""

import argparse
import importlib
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from jobledger.db.postgres_server import PostgresServer
from jobledger.testing.postgres import free_port

DEFAULT = ["draining", "submitting", "latency", "history"]
OTHERS = [
    *("agents", "django_orm", "files", "groups", "incident", "interfaces", "keys", "messages"),
    *("migrating", "operating", "pairs", "pathological", "production", "recording", "recovery"),
    *("scheduling", "soak", "variations", "waiting", "workflows"),
]
SETTINGS = {"shared_buffers": "1GB", "max_connections": 200, "max_wal_size": "4GB"}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(DEFAULT + OTHERS))
suites = parser.parse_args().suites or DEFAULT
if unknown := set(suites) - {*DEFAULT, *OTHERS}:
    parser.error(f"there is no suite {min(unknown)}")

with ExitStack() as cleanup:
    if "JOBLEDGER_BENCH_URL" not in os.environ:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="jobledger-bench-")))
        server = PostgresServer(folder / "postgres", settings=SETTINGS, port=free_port())
        server.start()
        cleanup.callback(server.stop)
        os.environ["JOBLEDGER_BENCH_URL"] = server.url
    os.environ["JOBLEDGER_URL"] = os.environ["JOBLEDGER_BENCH_URL"]
    for suite in suites:
        print(f"\n{suite}", flush=True)
        importlib.import_module(f"benchmarks.{suite}").main()
