"""What an operator asks in an incident, with 10,000,000 settled and 1,000,000 pending jobs; how
soon 20,000 failures show as their three causes; and what keeping the figures costs a drain."""

import statistics
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial

from prometheus_client import generate_latest

from benchmarks import bench, dashboard
from benchmarks.workload import SCHEMA, ledger, on_coroutine
from jobledger import Ledger
from jobledger.engine.settle.lookups import RELEASE
from jobledger.web.metrics import Metrics

SETTLED, PENDING, CHUNK = 10_000_000, 1_000_000, 500_000
FAILURES, DRAINED = 20_000, 200_000

# Written straight into the tables, over the last week, for 20 tasks. The rare jobs are the oldest.
_ADD_JOBS = """
insert into _job (
    id, accepted_at, priority, suppress_reports, task, queue, key, event_id, args, batch_id,
    parent_id)
select n, now() - (11000000 - n) * interval '50 ms', 0, false,
    case when n <= 12 then 'rare' when n between 10000001 and 10000012 then 'pending_only'
        else 'task_' || n %% 20 end,
    case when n <= 12 or n between 10000001 and 10000012 then 'quiet'
        when n %% 20 < 4 then 'mail' else 'default' end,
    case when n %% 10 = 0 and n <= 10000000 then 'key-' || n %% 100000 end,
    case when n %% 10 = 0 then 'event-' || n end,
    json_build_object('customer', n %% 1000003, 'order', n),
    case when n between 2000001 and 3000000 then 1 end, case when n between 101 and 300 then 100 end
from generate_series(%s::bigint, %s) n"""

_SETTLE = """
with ended as (
    insert into _outcome (
        job_id, generation, revision, settled_at, incarnation, sequence, seq, started_at, agent,
        delivery, resource, recovery, run_outcome, state, error)
    select id, 1, 3, accepted_at, '00000000-0000-4000-8000-000000000000', id, 8, accepted_at,
        'gone', 'accepted', 'closed', 'none', state, state,
        case when state = 'failed' then 'ValueError: order ' || id || ' was declined' end
    from _job, lateral (
        select case when id %% 101 = 100 and (batch_id is null or id < 2000300) then 'failed'
            else 'done' end as state) s
    where id between %s and %s
    returning job_id, state, error
), job as (select * from ended, lateral (select * from _job where id = job_id offset 0) j),
counted as (
    insert into _recent_count (at, jobs, queue, task, state, batch_id, id_range)
    select max(accepted_at), count(*), queue, task, state, batch_id, id / _range_size()
    from job group by 3, 4, 5, 6, 7
)
select _add_errors(array(
    select row(id, 1, state, accepted_at, task, queue, error)::_failure
    from job where state = 'failed'))"""

# The oldest are not due, the next 200,000 are in backoff, and the newest are ready.
_QUEUE = """
insert into _outbox (job_id, generation, failures, position, due_at, stage, rank, size, task, queue)
select id, tried, tried, id, case when id > 10400000 then accepted_at else now() + '1 day' end,
    case when id between 10000013 and 10000015 then 'held' when id > 10400000 then 'ready'
        else 'timer' end::_stage, 0, 40, task, queue
from _job, lateral (select (id between 10200001 and 10400000)::integer as tried) t
where id between %s and %s"""

_REST = """
select setval('_job_id_seq', 11000000);
insert into _batch (name, total, done, failed, sealed_at, finished_at)
values ('import', 1000000, 999997, 3, now(), now());
with failed as (
    insert into _past_run
        (job_id, generation, ended_at, incarnation, sequence, seq, started_at, agent, delivery,
        resource, recovery, run_outcome, error)
    select job_id, 1, now(), gen_random_uuid(), 1, 8, now(), 'gone', 'accepted', 'closed', 'none',
        'failed', (array['OSError: no route to 10.0.0.', 'KeyError: ', 'Timeout: call '])
            [job_id % 3 + 1] || job_id
    from _outbox where generation = 1 returning job_id, error
)
select _add_errors(array(
    select row(id, 1, 'retrying', now(), task, queue, error)::_failure
    from failed, lateral (select * from _job where id = job_id offset 0) j));
with started as (delete from _outbox where job_id between 10400001 and 10400032 returning *)
insert into _live_run (
    job_id, generation, incarnation, sequence, seq, started_at, agent, delivery, resource,
    recovery, external, limited, task, queue)
select job_id, 1, '00000000-0000-4000-8000-000000000000', job_id, 3, now(), 'running', 'none',
    'attached', 'none', false, false, task, queue
from started;
insert into _run_count (minutes, start, task, queue, measure, seconds, histogram)
select minutes, _span_start(minutes, now() - n * make_interval(mins => minutes)), 'task_' || t,
    case when t < 4 then 'mail' else 'default' end, measure, 60,
    array(select 4::bigint * 128 + bucket from generate_series(t + 5, t + 20) bucket)
from (values (1, 10079), (60, 167), (0, 0)) s (minutes, last), generate_series(0, last) n,
    generate_series(0, 19) t, unnest('{wait,done}'::text[]) measure"""


def sql(statement: str, *params: object) -> list:
    bench.sql(f"set search_path = {SCHEMA}")
    return bench.sql(RELEASE.versioned(statement), *params)


def add_chunk(first: int) -> None:
    ids = first, first + CHUNK - 1
    sql(_ADD_JOBS, *ids)
    sql(_SETTLE if first < SETTLED else _QUEUE, *ids)


def finish() -> None:
    sql(_REST)
    while sql("select _sum_counts(20000)")[0][0]:
        pass
    sql("vacuum analyze")


def links() -> Iterator[dict]:
    """The filters behind each kind of count."""
    admin = ledger.admin
    stages = "pending ready running scheduled backoff held done failed"
    for state in stages.split():
        yield {"state": state}
        yield {"state": state, "queue": "quiet"}
    yield from ({"task": task} for task in ("rare", "pending_only", "task_7"))
    yield from ({"task": "task_7", "state": state} for state in ("retrying", "failed"))
    for cause in admin.errors(1) + admin.errors(1, skip=70):
        yield from ({"fingerprint": cause.fingerprint, "state": s} for s in ("retrying", "failed"))
    yield from ({"batch_id": 1, "state": state} for state in ("pending", "done", "failed"))
    for hours in (1, 24):
        yield {"state": "failed", "since": admin.now() - timedelta(hours=hours)}
    yield from ({}, {"key": "key-500"}, {"event_id": "event-2500000"}, {"parent_id": 100})


def questions() -> Iterator[tuple[str, Callable[[], object]]]:
    admin = ledger.admin
    plain = "status queues totals history errors error_counts tasks histograms faults fault_counts"
    for name in f"{plain} keys batches audit incarnations".split():
        yield name, getattr(admin, name)
    yield "metrics", partial(generate_latest, Metrics(admin))
    yield "tasks, a week", partial(admin.tasks, 10080)
    for minutes in (60, 1440, 10080):
        yield f"task_stats, {minutes} minutes", partial(admin.task_stats, "task_7", minutes)
    yield "job", partial(admin.job, 100)
    yield "find", partial(admin.find, "pending_only")
    yield "preview, a task's pending jobs", partial(admin.preview, "cancel", task="task_7")
    yield "preview, a task's failures", partial(admin.preview, "retry", task="task_7")
    yield "a page of a search by argument", partial(admin.job_page, args={"customer": -1})
    for filters in links():
        page = admin.job_page(**filters)
        if not page.jobs and page.next:
            raise RuntimeError(f"{filters} has an empty page")
        words = (str(value)[:16] for value in filters.values())
        yield f"jobs {' '.join(words)} ({len(page.jobs)})", partial(admin.job_page, **filters)


def time_questions() -> None:
    for name, ask in questions():
        times = [1000 / bench.rate(1, ask) for _ in range(5)]
        bench.report(name, statistics.median(times), "ms")


def time_failures() -> None:
    bench.reset()
    failing = Ledger(bench.url(), SCHEMA)

    @failing.task(backoff=600)
    async def charge(order: int) -> None:
        raise (KeyError, OSError, ValueError)[order % 3](f"order {order} of {order * 7919:x}-1")

    failing.submit_many(charge.request(order) for order in range(FAILURES))
    with failing.relay():
        began = time.perf_counter()
        bench.until(lambda: sum(row.retrying for row in failing.admin.errors()) == FAILURES)
        bench.report("20,000 jobs fail and show in errors", time.perf_counter() - began, "s")
    causes = failing.admin.errors()
    if len(causes) != 3:
        raise RuntimeError(f"there are {len(causes)} causes")
    retry = partial(failing.admin.retry, fingerprint=causes[0].fingerprint)
    bench.report("  retrying one of the three causes", 1 / bench.rate(1, retry), "s")


def drain(keeps_figures: bool) -> float:
    bench.reset()
    for function in () if keeps_figures else ("_count_moves", "_track_errors"):
        sql(f"""create or replace function {function}(
            d _decision, jobs _moved_job[], ended timestamptz
        ) returns void language plpgsql as 'begin end'""")
    bench.fill(bench.plain(on_coroutine, DRAINED))
    return bench.drain(DRAINED)


def time_keeping() -> None:
    bench.compare("drain 200,000", partial(drain, True), uncounted=partial(drain, False))


def main() -> None:
    time_keeping()
    time_failures()
    dashboard.time_failures()
    bench.reset()
    for first in range(1, SETTLED + PENDING, CHUNK):
        add_chunk(first)
    finish()
    time_questions()
    dashboard.time_pages()
