"""Real servers that change places. A copy of a stopped server stands in for its standby."""

import shutil
import subprocess
import threading
from contextlib import closing

import psycopg
import pytest

from jobledger import InvalidRequest, JobNotFound, Ledger, current_run
from jobledger.db.postgres_server import PostgresServer
from tests.waiting import wait_until


class Pair:
    def __init__(self, folder):
        self.first, self.second = (PostgresServer(folder / name) for name in ("first", "second"))
        self.first.start()
        hosts = [
            psycopg.conninfo.conninfo_to_dict(s.url)["host"] for s in (self.first, self.second)
        ]
        self.url = f"user=postgres dbname=postgres host={','.join(hosts)}"

    def replicate(self):
        """The second gets all that the first has so far, and nothing later."""
        self.first.stop()
        self.second.directory.mkdir()
        subprocess.run(
            ["cp", "-a", self.first.directory / "data", self.second.directory], check=True
        )
        self.first.start()

    def fail_over(self):
        """The first comes back as a standby, before the second takes connections."""
        self.first.stop()
        (self.first.directory / "data" / "standby.signal").touch()
        self.first.start()
        self.second.start()


@pytest.fixture
def pair(tmp_path):
    pair = Pair(tmp_path)
    yield pair
    for server in (pair.first, pair.second):
        server.stop("immediate")
        shutil.rmtree(server.directory)


@pytest.fixture
def ledger(pair, tune):
    tune(reconcile_every=3600)  # Only a reconnect may be what reconciles.
    ledger = Ledger(pair.url)
    ledger.migrate()
    yield ledger
    ledger.close()


def test_a_run_whose_end_was_lost_runs_again_and_a_lost_job_is_not_found(pair, ledger, work):
    with ledger.relay(lease=60):
        job = work.running("ended?")
        pair.replicate()
        work.finish("ended?")
        assert job.result(20) == "ended?"
        # Past what the copy's sequence has given out, so that an ID is sure to come twice.
        lost = ledger.submit_many(work.task.request("lost") for _ in range(100))
        pair.fail_over()

        assert work("behind it on the key").result(20)
        assert work.started.count("ended?") == 2
        new = ledger.submit_many(work.task.request("new") for _ in range(100))
        assert new[-1].result(20) == "new"
        assert lost[-1].id in {each.id for each in new}
        for look in (lambda j: j.result(0), lambda j: j.snapshot(), lambda j: j.cancel()):
            with pytest.raises(JobNotFound):
                look(lost[-1])


def test_a_transaction_on_a_copy_is_refused_until_the_ledger_has_moved_there(pair, ledger, add):
    pair.replicate()
    with psycopg.connect(pair.first.url) as tx:
        add.using(tx=tx).submit(1)
    pair.second.start()
    with psycopg.connect(pair.second.url) as tx:
        with pytest.raises(InvalidRequest, match="another server"):
            add.using(tx=tx).submit(2)
        pair.fail_over()
        job = add.using(tx=tx).submit(3)
    assert job.snapshot().args == {"a": 3}
    with psycopg.connect(pair.first.url) as tx, pytest.raises(InvalidRequest, match="standby"):
        add.using(tx=tx).submit(4)


@pytest.mark.parametrize("max_attempts", [1, 2])
def test_a_job_whose_claim_was_lost_never_runs_twice_at_once(pair, ledger, max_attempts):
    gate, events = threading.Event(), []

    @ledger.task(max_attempts=max_attempts)
    def slow():
        run = current_run()
        events.append("began")
        if len(events) == 1:
            wait_until(lambda: run.stopping, timeout=60)
            gate.wait(60)
        events.append("ended")

    ledger.queue("default").pause()
    job = slow.using(key="k").submit()
    try:
        with ledger.relay(lease=60):
            pair.replicate()
            ledger.queue("default").resume()
            wait_until(lambda: events)
            pair.fail_over()
            ledger.queue("default").resume()
            if max_attempts == 1:
                wait_until(lambda: job.snapshot().waiting_on.startswith("held"))
            else:
                wait_until(lambda: job.snapshot().generation >= 2)
            assert events == ["began"]
            gate.set()
            wait_until(lambda: "ended" in events)
            if max_attempts == 1:
                job.retry()
            job.result(20)
    finally:
        gate.set()
    assert events == ["began", "ended"] * 2


def test_a_lost_synchronous_standby_is_named_and_costs_no_connections(pair, ledger, work, tune):
    tune(statement_timeout=1, lasting_failure_after=0.1)
    with psycopg.connect(pair.url, autocommit=True) as operator:

        def require_standby(name):
            operator.execute(f"alter system set synchronous_standby_names = '{name}'")
            operator.execute("select pg_reload_conf()")

        def count_stuck():
            query = "select count(*) from pg_stat_activity where wait_event = 'SyncRep'"
            return operator.execute(query).fetchone()[0]

        with ledger.relay(lease=6) as relay:
            require_standby("gone")
            wait_until(lambda: "synchronous standby" in relay.failures.get("lease", ""))
            wait_until(lambda: not relay.healthy)
            with closing(Ledger(pair.url)) as another:
                wait_until(lambda: "synchronous standby" in another.admin.doctor()[0].detail)
            stuck = count_stuck()
            old = """select pid from pg_stat_activity
                where wait_event = 'SyncRep' and now() - query_start > '6 s'"""
            wait_until(lambda: operator.execute(old).fetchall())
            assert count_stuck() <= stuck + 2

            require_standby("")
            wait_until(lambda: not count_stuck())
            assert work("after").result(20)
            wait_until(lambda: relay.healthy)
