"""DBOS at its best: `def` workflows from a queue, 100 at once, polling every 10 ms. Its pools do
not ping, and its transactions are READ COMMITTED."""

import os
import signal
import sys

from dbos import DBOS, DBOSClient, SQLAlchemyDatasource
from sqlalchemy import create_engine, text

from benchmarks import bench
from benchmarks.workload import TEXT

SCHEMA, ROWS = "bench_dbos", "bench_dbos.row"
APPLICATION = QUEUE = "bench"
CONCURRENCY = 100
POOL = {"pool_size": 40, "max_overflow": 0, "pool_pre_ping": False}


def fill(count: int, workflow: str) -> None:
    bench.sql(f"drop schema if exists {SCHEMA} cascade")
    if bench.python(__name__, "install").wait():
        raise RuntimeError("DBOS could not install its schema")
    bench.sql(f"create table {ROWS} (id bigserial primary key, n integer, text text)")
    engine = create_engine(bench.sqlalchemy_url())
    client = DBOSClient(
        system_database_engine=engine, dbos_system_schema=SCHEMA, application_name=APPLICATION
    )
    options = {"workflow_name": workflow, "queue_name": QUEUE}
    for chunk in bench.chunks(range(count), 1000):
        with engine.begin() as connection:
            for n in chunk:
                client.enqueue_in_transaction(connection, options, n, TEXT)
    client.destroy()
    engine.dispose()
    bench.sql(f"analyze {SCHEMA}.workflow_status")
    bench.sql("checkpoint")


def drain_rate(
    count: int, url: str | None, workflow: str, steps_each: int, makes: int = 0
) -> float:
    """From the first claim to the last completion. `url` is the worker's way to the database."""
    fill(count, workflow)
    unfinished = (
        f"select 1 from {SCHEMA}.workflow_status where status in ('ENQUEUED', 'PENDING') limit 1"
    )
    bench.run_peer(__name__, url, lambda: not bench.sql(unfinished), "work")
    ((done, milliseconds),) = bench.sql(
        "select count(*), max(completed_at) - min(started_at_epoch_ms) "
        f"from {SCHEMA}.workflow_status where status = 'SUCCESS'"
    )
    ((steps,),) = bench.sql(f"select count(*) from {SCHEMA}.operation_outputs")
    if (done, steps) != (count * (1 + makes), steps_each * count):
        raise RuntimeError(f"DBOS finished {done} of {count} jobs, with {steps} steps")
    return count / milliseconds * 1000


def five_steps_rate(count: int, url: str | None = None) -> float:
    return drain_rate(count, url, "five_steps", steps_each=5)


def ten_children_rate(count: int) -> float:
    """To start a child and to get its result are a step each."""
    return drain_rate(count, None, "ten_children", steps_each=20, makes=10)


def one_row_rate(count: int, url: str | None = None) -> float:
    rate = drain_rate(count, url, "one_row", steps_each=1)
    ((rows, distinct),) = bench.sql(f"select count(*), count(distinct n) from {ROWS}")
    if (rows, distinct) != (count, count):
        raise RuntimeError(f"DBOS wrote {rows} rows for {distinct} of {count} jobs")
    return rate


def launch() -> None:
    DBOS(
        config={
            "name": APPLICATION,
            "system_database_url": os.environ["JOBLEDGER_URL"],
            "dbos_system_schema": SCHEMA,
            "db_engine_kwargs": POOL,
            "application_version": "1",
            "log_level": "ERROR",
        }
    )
    rows = SQLAlchemyDatasource.create(bench.sqlalchemy_url(), dict(POOL), schema=SCHEMA)
    insert = text(f"insert into {ROWS} (n, text) values (:n, :text)")

    @DBOS.step()
    def measure(text: str) -> int:
        return len(text)

    @DBOS.workflow(name="five_steps")
    def five_steps(n: int, text: str) -> None:
        for _ in range(5):
            measure(text)

    @rows.transaction(isolation_level="READ COMMITTED")
    def insert_row(n: int, text: str) -> None:
        rows.sql_session().execute(insert, {"n": n, "text": text})

    @DBOS.workflow(name="one_row")
    def one_row(n: int, text: str) -> None:
        insert_row(n, text)

    @DBOS.workflow(name="child")
    def child(n: int, text: str) -> int:
        return n

    @DBOS.workflow(name="ten_children")
    def ten_children(n: int, text: str) -> int:
        # Started here and not through the queue, which is quicker and cannot fill it with parents.
        handles = [DBOS.start_workflow(child, each, text) for each in range(10)]
        return sum(handle.get_result(polling_interval_sec=0.01) for handle in handles)

    DBOS.launch()
    DBOS.register_queue(QUEUE, worker_concurrency=CONCURRENCY, polling_interval_sec=0.01)


if __name__ == "__main__":
    launch()
    if sys.argv[1] == "work":
        signal.pause()
    DBOS.destroy()
