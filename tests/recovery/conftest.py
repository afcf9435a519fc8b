import os
import subprocess
import sys
from pathlib import Path

import pytest
from sqlalchemy import make_url, text

from jobledger import Ledger, current_run
from tests.chaos.proxy import Proxy
from tests.waiting import wait_until

ROOT = Path(__file__).parents[2]


class Fleet:
    """Relays that serve `app.py`, each in a process. Those on one `host` can prove a death."""

    def __init__(self, url, schema, folder, sql):
        self._url, self._schema, self.folder, self._sql = url, schema, folder, sql
        self.processes = []

    def launch(self, *arguments, host="here", url=None, **options):
        (self.folder / host).mkdir(exist_ok=True)
        environment = os.environ | {
            "JOBLEDGER_URL": url or self._url,
            "JOBLEDGER_SCHEMA": self._schema,
            "RECOVERY_FOLDER": str(self.folder),
            "TMPDIR": str(self.folder / host),
        }
        command = [sys.executable, *map(str, arguments)]
        self.processes.append(subprocess.Popen(command, env=environment, cwd=ROOT, **options))
        return self.processes[-1]

    def start(self, *flags, lease=60, script=False, wait=True, **options):
        """The default lease outlasts a test, so only proof can recover such a relay's runs."""
        if script:
            relay = self.launch("-m", "tests.recovery.app", lease, **options)
        else:
            command = ("-m", "jobledger", "relay", "tests.recovery.app:ledger", "--lease", lease)
            relay = self.launch(*command, *flags, **options)
        if wait:
            query = "select id from incarnations where pid = %s"
            relay.incarnation = wait_until(lambda: self._sql(query, relay.pid))[0].id
        return relay

    def started(self, name, generation=1):
        """Wait for that run to reach its gate. Returns the process IDs that it noted."""
        mark = self.folder / f"{name}.{generation}"
        wait_until(mark.exists)
        return [int(pid) for pid in mark.read_text().split()]

    def open(self, name):
        (self.folder / f"open.{name}").touch()


@pytest.fixture
def writes(sql):
    """Makes the tables that handlers write, and reads what has been committed."""
    sql("create table writes (name text, generation integer)")
    sql("create table counter as select 0 as n")
    return lambda: sorted(map(tuple, sql("select * from writes")))


@pytest.fixture
def outcomes(sql):
    query = "select outcome from runs where job_id = %s order by generation"
    return lambda job: [row.outcome for row in sql(query, job.id)]


@pytest.fixture
def fleet(postgres_url, schema, tmp_path, sql, writes):
    fleet = Fleet(postgres_url, schema, tmp_path, sql)
    yield fleet
    for process in fleet.processes:
        process.kill()
        process.communicate()


@pytest.fixture
def proxy(postgres_url):
    with Proxy(make_url(postgres_url).port or 5432) as proxy:
        yield proxy


@pytest.fixture
def distant(proxy, postgres_url, ledger):
    """The same ledger, reached through the proxy."""
    distant = Ledger(proxy.reroute(postgres_url), ledger.schema)
    yield distant
    distant.close()


@pytest.fixture
def write(ledger, writes):
    """The arguments for `run.db.execute` that add a row to `writes`."""
    statement = text(f"insert into {ledger.schema}.writes values (:name, :generation)")
    return lambda name: (statement, {"name": name, "generation": current_run().generation})
