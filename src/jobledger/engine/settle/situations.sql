-- Loading what the core needs to know of a job.

-- Exactly one row for each job. `source` is the table that it is in.
create view _job_state as
select job_id, 'outbox' as source, case when waits_for is null then stage::text else 'suspended' end as stage,
    'pending' as state, revision, generation, failures, crashes, deaths, interruptions, snoozes,
    null::uuid as incarnation, null::bigint as sequence, null::text as stop
from _outbox
union all
select job_id, 'live_run', null, 'pending', revision, generation, failures, crashes, deaths,
    interruptions, snoozes, incarnation, sequence, stop
from _live_run
union all
select job_id, 'outcome', null, state, revision, generation, failures, crashes, 0, 0, 0, null, null, null
from _outcome;

-- A job follows its task's options as the incarnation of its latest run declared them. One that has
-- not run follows the latest declaration.
create function _task_options(task_name text, incarnation_id uuid) returns jsonb
language plpgsql stable as $$
begin
    return coalesce(
        (select tasks -> task_name from _incarnation where id = incarnation_id),
        (select options from _task where name = task_name), '{}');
end $$;

-- A row for each situation, with the jobs that are in it. `ended_by` is set if the incarnation of a
-- live run has ended.
create function _load_situations(ids bigint[]) returns table (
    job_ids bigint[], sequences bigint[], source text, stage text, state text, revision bigint,
    generation bigint, counts integer[], options jsonb, has_children boolean, incarnation uuid,
    ended_by text, stop text, seq bigint, agent _agent_phase, delivery _delivery_phase, resource _resource_phase,
    recovery _recovery_phase, mismatches integer, host text
) language plpgsql @entry as $$
#variable_conflict use_column
begin
    return query
    with asked as materialized (
        select i.id as asked_id, live.*, exists (select from _pending_child where job_id = i.id offset 0) as has_children
        from unnest(ids) as i (id)
        left join lateral (select * from _live_run where job_id = i.id offset 0) live on true
    )
    select array_agg(job_id), array_agg(sequence), 'live_run', null, 'pending', revision, generation,
        array[failures, crashes, deaths, interruptions, snoozes], _task_options(task, incarnation), has_children,
        incarnation, (select i.ended_by from _incarnation i where i.id = incarnation), stop, seq, agent, delivery,
        resource, recovery, mismatches, host::text
    from asked where job_id is not null
    group by incarnation, task, revision, generation, failures, crashes, deaths, interruptions, snoozes, stop,
        seq, agent, delivery, resource, recovery, mismatches, host::text, has_children
    union all
    select array_agg(s.job_id), array_agg(s.sequence), s.source, s.stage, s.state, s.revision,
        s.generation, array[s.failures, s.crashes, s.deaths, s.interruptions, s.snoozes],
        _task_options(j.task, last_run.incarnation), has_children, null, null, null, null, null, null,
        null, null, null, null
    from asked
    cross join lateral (select * from _job_state where job_id = asked_id limit 1) s
    cross join lateral (select task from _job where id = asked_id offset 0) j
    left join lateral (
        select incarnation from _past_run where job_id = asked_id and s.generation > 0
        order by generation desc limit 1) last_run on true
    where asked.job_id is null
    group by s.source, s.stage, s.state, s.revision, s.generation, s.failures, s.crashes, s.deaths,
        s.interruptions, s.snoozes, j.task, last_run.incarnation, has_children;
end $$;
