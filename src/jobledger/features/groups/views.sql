-- What operators see of groups.

-- What keeps the group's ready jobs in this lane from starting, as `waiting_on` says it.
create function _group_wait(name text, task_name text, queue_name text, lane_needs smallint) returns text
language plpgsql stable cost 1 @entry as $$
begin
    return coalesce(
        (select 'paused group' from _group_overrides(name, task_name) where paused_at is not null),
        (select 'limit: ' || blocked_by from _group_turn
            where group_name = name and task = task_name and queue = queue_name and needs = lane_needs
                and blocked_by in ('group_concurrency', 'group_rate')));
end $$;

-- This is a function so that Postgres never spends time on JIT compiling its pass over the pending jobs.
create function _count_groups() returns table (
    name text, task text, paused boolean, pending bigint, ready bigint, running bigint, scheduled bigint,
    waiting bigint, oldest_ready_at timestamptz, concurrency integer, rate integer, period float8,
    overridden boolean, at_limit text, backoff bigint, held bigint
) language plpgsql stable @entry as $$
#variable_conflict use_column
begin
    return query
    select c.group_name collate "default", nullif(c.task, '') collate "default", o.paused_at is not null, c.pending,
        c.ready, c.running, c.scheduled, c.waiting, c.oldest_ready_at,
        coalesce(o.concurrency, (d.limits).concurrency), coalesce(o.rate, (d.limits).rate),
        coalesce(o.period, (d.limits).period), coalesce(o.concurrency, o.rate) is not null,
        case when c.ready > 0 and o.paused_at is null then (
            select min(blocked_by) from _group_turn t
            where t.group_name = c.group_name and t.task = c.task and blocked_by in ('group_concurrency', 'group_rate')) end,
        c.backoff, c.held
    from _count_group_jobs() c
    cross join _group_overrides(c.group_name, c.task) o
    left join lateral (select _group_limits_of(options) as limits from _task t where t.name = c.task offset 0) d on true;
end $$;

create type _group_count as (
    group_name text collate "C", task text collate "C", pending bigint, ready bigint, running bigint,
    scheduled bigint, backoff bigint, waiting bigint, held bigint, oldest_ready_at timestamptz
);

-- A separate function, so that this pass may scan a table while the lookups for each group may not.
create function _count_group_jobs() returns setof _group_count
language plpgsql stable set enable_seqscan = on set enable_sort = off as $$
declare
    labels jsonb := _view_labels();
begin
    return query
    select group_name, task, count(stage), count(*) filter (where stage = 'ready'),
        count(*) filter (where stage = 'running'), count(*) filter (where stage = 'scheduled'),
        count(*) filter (where stage = 'backoff'), count(*) filter (where stage = 'waiting'),
        count(*) filter (where stage = 'held'), min(due_at) filter (where stage = 'ready')
    from (
        select group_name, task, _counts_as(stage, waits_for, generation > 0, labels) as stage, due_at
        from _outbox where group_name is not null
        union all select group_name, task, 'running', null from _live_run where group_name is not null
        union all select group_name, task, null, null from _group_setting) job
    group by group_name, task;
end $$;

create view groups as select * from _count_groups();

comment on view groups is 'Each group''s backlog and limits in each task, while it has pending jobs or a setting.';
comment on column groups.task is 'Null in the row that shows what is set for every task.';
comment on column groups.pending is 'The sum of ready, running, scheduled, backoff, waiting and held, which are as in queues.';
comment on column groups.ready is 'Due, and free to start but for the group''s turn, pause and limits.';
comment on column groups.rate is 'The most starts in any period, which is in seconds.';
comment on column groups.overridden is 'An operator has set one of these limits.';
comment on column groups.at_limit is 'group_concurrency or group_rate, while that keeps its ready jobs from starting.';

grant execute on function _group_wait to follow, read, repair;
grant execute on function _count_groups to read, repair;
grant select on groups to read, repair;
