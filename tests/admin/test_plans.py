"""What operators ask reads no more pages as history grows, and is never compiled."""

import json

import pytest

from jobledger.admin.filters import check_filters

SETTLE = """
with accepted as (
    insert into _job (accepted_at, priority, suppress_reports, task, queue, key, event_id, args)
    select now(), 0, false, case n when 9 then 'rare' else 't' end, 'default', 'k' || n, 'e' || n,
        json_build_object('pad', repeat('x', 200))
    from generate_series(1, 40000) n
    returning id
)
insert into _outcome (job_id, generation, settled_at, state, incarnation, result)
select id, 1, clock_timestamp(), case when id % 500 = 0 then 'failed' else 'done' end,
    gen_random_uuid(), to_json(repeat('x', 200))
from accepted"""

COUNT = """
insert into _recent_count (at, jobs, queue, task, state, id_range)
select now(), count(*), queue, task, state, id / _range_size()
from jobs where state <> 'pending' group by 3, 4, 5, 6"""

SEARCHES = [
    *({}, {"key": "k7"}, {"key": "zz"}, {"event_id": "e7"}, {"batch_id": 1}, {"parent_id": 1}),
    *({"state": "failed"}, {"waiting_on": "held"}, {"task": "rare"}, {"fingerprint": "f"}),
]
QUESTIONS = [
    "select * from jobs where id = 7",
    "select * from jobs where key = 'k7'",
    "select * from jobs where event_id = 'e7'",
    "select * from jobs where state = 'failed' order by settled_at desc limit 10",
    "select * from jobs order by id desc limit 10",
    "select waiting_on, count(*) from jobs where state = 'pending' group by 1",
    "select r.* from jobs j join runs r on r.job_id = j.id where j.key = 'k7'",
    "select * from sessions where job_id = 7",
    """select j.* from generate_series(1, 500) n, lateral (
        select * from jobs where id = n / 20 and n <= 20 offset 0) j""",
    "select * from owners",
    "select * from queues",
    "select * from faults",
    "select * from totals",
    "select * from errors",
    "select * from tasks",
    "select * from jobs where fingerprint = 'f'",
    "select * from jobs where parent_id = 7",
    *(
        f"select * from _find_jobs('{check_filters(filters).as_json()}', 10, 10, 9999999)"
        for filters in SEARCHES
    ),
    """select * from _prune_jobs('{"done": "2000-01-01"}', 100, true, 0)""",
]


@pytest.mark.parametrize("analysed", ["full", "empty"])
def test_cost_does_not_follow_history(sql, analysed):
    tables = "_job, _outcome, _outbox, _live_run, _key_owner, _incarnation"
    sql("alter table _job set (autovacuum_enabled = off)")
    sql("alter table _outcome set (autovacuum_enabled = off)")
    sql(f"analyze {tables}")
    sql(SETTLE)
    sql(COUNT)
    sql("select _sum_counts(1000)")
    sql("select submit('t', key => 'p' || n % 5) from generate_series(1, 20) n")
    if analysed == "full":
        sql(f"analyze {tables}")
    assert sql("select pg_relation_size('_outcome') / 8192 > 1000") == [(True,)]
    # Stale statistics are only a promise of the functions: a view is planned by its reader.
    asked = [
        q for q in QUESTIONS if analysed == "full" or "(" in q or "faults" in q or "queues" in q
    ]
    for question in asked:
        sql(question)
        ((plans,),) = sql(f"explain (analyze, buffers, format json) {question}")
        plan = plans[0]["Plan"]
        pages = plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]
        assert pages < 500, (question, json.dumps(plan)[:3000])
        # The default jit_above_cost, so that this holds on a server built without JIT too.
        assert plan["Total Cost"] < 100_000, question
