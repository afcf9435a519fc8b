import asyncio
from collections import defaultdict
from threading import Event

import pytest

from jobledger import Fail
from tests.waiting import wait_until


class Work:
    """Two tasks that note their start. A name that ends in ? waits for `finish`; in !, fails."""

    def __init__(self, ledger):
        self.started = []
        self._gates = defaultdict(Event)

        async def handle(name: str) -> str:
            self.started.append(name)
            while name.endswith("?") and not self._gates[name].is_set():
                await asyncio.sleep(0.005)
            if name.endswith("!") and not self._gates[name].is_set():
                raise Fail(name)
            return name

        self.task = ledger.task(name="work")(handle)
        self.holding = ledger.task(name="holding", on_failure="hold")(handle)

    def __call__(self, name, key="k", **options):
        return self.task.using(key=key, **options).submit(name)

    def running(self, name, **options):
        job = self(name, **options)
        wait_until(lambda: name in self.started)
        return job

    def finish(self, name):
        self._gates[name].set()


@pytest.fixture
def work(ledger):
    return Work(ledger)


@pytest.fixture
def leftovers(sql):
    """The rows that only unfinished work may have."""
    tables = ("owner", "effect", "signal", "reservation", "session")
    return lambda: {table: rows for table in tables if (rows := sql(f"select * from {table}"))}


@pytest.fixture
def drain(ledger):
    return lambda: ledger.relay().run(until_idle=True)
