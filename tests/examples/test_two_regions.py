"""examples/two_regions, on two servers and under real relays."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import psycopg

from jobledger.db.postgres_server import PostgresServer
from tests.commands import invoke
from tests.fixtures.relays import ROOT
from tests.waiting import wait_until

PLACE_ORDERS = """
import shop

shop.main(["install"], standalone_mode=False)
for number in range(10):
    for customer, referrer in ("a.de", "b.com"), ("b.com", "a.de"):
        words = ["order", str(number), customer, "1", "--referrer", referrer]
        shop.main(words, standalone_mode=False)
"""


def rows(url, query):
    with psycopg.connect(url) as connection:
        return connection.execute(query).fetchall()


def test_one_region_works_while_the_other_is_down(new_database, tmp_path):
    with ExitStack() as cleanup:
        server = PostgresServer(tmp_path / "us")
        cleanup.callback(server.stop, "immediate")
        server.start()
        eu, us = new_database(), server.url
        urls = {
            name: url.replace("postgresql:", "postgresql+psycopg:")
            for name, url in {"EU_DATABASE_URL": eu, "US_DATABASE_URL": us}.items()
        }
        there = {"cwd": ROOT / "examples/two_regions", "env": os.environ | urls}

        def start_relay(*words):
            relay = subprocess.Popen([sys.executable, "-m", "jobledger", "relay", *words], **there)
            cleanup.callback(relay.wait)
            cleanup.callback(relay.kill)

        subprocess.run([sys.executable, "-c", PLACE_ORDERS], check=True, timeout=60, **there)
        server.stop("immediate")
        start_relay("shop:eu")
        wait_until(lambda: len(rows(eu, "table invoices")) == 10, timeout=60)
        wait_until(lambda: rows(eu, "select from jobledger.runs where error like '%connect%'"))
        looked = invoke(["status", "--json", "--url", us, "--url", eu])
        away, alive = json.loads(looked.stdout)
        assert (looked.exit_code, away["status"], alive["error"]) == (3, None, None)
        assert alive["status"]["queues"][0]["pending"] == 10

        server.start()
        start_relay("shop:ledger", "--url", us)
        pending = "select from jobledger.jobs where state <> 'done'"
        wait_until(lambda: not any(rows(url, pending) for url in (eu, us, eu)), timeout=60)
        for url, customer in (eu, "a.de"), (us, "b.com"):
            assert rows(url, "table invoices order by 1") == [(number,) for number in range(10)]
            assert rows(url, "table credits") == [(customer, 500)] * 10
