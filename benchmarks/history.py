"""Whether a drain keeps its pace behind an old snapshot, and in a ledger with a long history."""

import psycopg

from benchmarks import bench
from benchmarks.workload import SCHEMA, TEXT, on_coroutine
from jobledger.engine.settle.lookups import RELEASE

JOBS = 500_000
SETTLED, FUTURE = 5_000_000, 1_000_000

# Written straight into the tables, a day old; one in 100 failed, one in 10 has a key and event ID.
_ADD_SETTLED = f"""
with added as (
    insert into {SCHEMA}._job (
        accepted_at, priority, suppress_reports, task, queue, key, event_id, args)
    select now() - interval '1 day' + n * interval '1 ms', 0, false, 'on_coroutine', 'default',
        case when n %% 10 = 0 then 'key-' || n %% 100000 end,
        case when n %% 10 = 0 then 'event-' || n end,
        ('{{"n":' || n || ',"text":"{TEXT}"}}')::json
    from generate_series(1, %s) n
    returning id, accepted_at
)
insert into {SCHEMA}._outcome (
    job_id, generation, revision, settled_at, incarnation, sequence, seq, started_at, agent,
    delivery, resource, recovery, run_outcome, state, error)
select id, 1, 3, accepted_at, '00000000-0000-4000-8000-000000000000', id, 8, accepted_at, 'gone',
    'accepted', 'closed', 'none', state, state, case when state = 'failed' then 'ValueError' end
from added, lateral (select case when id %% 100 = 0 then 'failed' else 'done' end as state) s"""

_COUNT_SETTLED = f"""
insert into {SCHEMA}._recent_count (at, jobs, queue, task, state, id_range)
select max(settled_at), count(*), 'default', 'on_coroutine', state, job_id / {SCHEMA}._range_size()
from {SCHEMA}._outcome group by 5, 6;
select {SCHEMA}._sum_counts(1000000)"""


def add_settled(count: int) -> None:
    bench.sql(_ADD_SETTLED, count)
    bench.sql(RELEASE.versioned(_COUNT_SETTLED))
    bench.sql(f"vacuum analyze {SCHEMA}._job, {SCHEMA}._outcome")


def drain_backlog() -> float:
    bench.fill(bench.plain(on_coroutine, JOBS))
    bench.sql("checkpoint")
    return bench.drain(JOBS)


def main() -> None:
    def report(name: str, rate: float) -> None:
        bench.report(name, rate)
        bench.report("  of the clean rate", 100 * rate / clean, "%")
        bench.report("  the relay's peak memory", bench.drain.megabytes, "MB")

    bench.reset()
    clean = drain_backlog()
    bench.report("drain 500,000, clean", clean)

    bench.reset()
    with psycopg.connect(bench.url()) as old:
        old.execute("set transaction isolation level repeatable read")
        old.execute("select pg_current_xact_id()")
        report("drain 500,000, an old snapshot held open", drain_backlog())

    bench.reset()
    add_settled(SETTLED)
    bench.fill(bench.plain(on_coroutine.using(delay=86400), FUTURE), 10_000)
    report("drain 500,000, with 5,000,000 settled and 1,000,000 future", drain_backlog())
