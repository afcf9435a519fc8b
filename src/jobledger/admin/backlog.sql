-- Counts of pending jobs. They are counted when asked, so that a submit pays nothing for them.

-- The column of `queues` that a job in the outbox counts in. `labels` is `_view_labels()`.
create function _counts_as(stage _stage, waits_for text, has_run boolean, labels jsonb) returns text
language sql immutable parallel safe
return case
    when stage = 'ready' then 'ready'
    when stage = 'held' then 'held'
    when waits_for is not null then coalesce(labels -> waits_for ->> 'counts_as', 'waiting')
    when stage = 'timer' then case when has_run then 'backoff' else 'scheduled' end
    else 'waiting' end;

-- It is a function so that JIT is off for its scan of the outbox. It is planned at each call, so
-- that the scan is parallel once the outbox is large.
create function _count_backlog() returns table (queue text, counts_as text, jobs bigint, since timestamptz)
language plpgsql stable @entry set enable_seqscan = on set enable_sort = off as $$
declare
    -- Their jobs wait on purpose, so they do not make the rest of their queue look late.
    paused_tasks text[] := array(select key from jsonb_each_text(_read_pauses() -> 'tasks') where value ^@ 'paused');
    paused_groups jsonb := (
        select jsonb_object_agg(group_name, tasks) from (
            select group_name, array_agg(task) as tasks from _group_setting where paused_at is not null group by 1) g);
begin
    return query execute $query$
    select coalesce(nullif(c.queue, ''), 'default') collate "default", c.counts_as, c.jobs, c.since
    from (
        select e.queue, _counts_as(e.stage, e.waits_for, e.has_run, $1) as counts_as, e.jobs, e.since
        from (
            select queue, stage, waits_for, generation > 0 as has_run, count(*) as jobs,
                min(due_at) filter (
                    where task <> all($2) and ($3 -> group_name ?| array['', task]) is not true) as since
            from _outbox group by 1, 2, 3, 4) e
        union all
        select s.queue, 'running', count(*), null from _live_run s group by s.queue
    ) c$query$ using _view_labels(), paused_tasks, paused_groups;
end $$;

create view queues as
select c.name, q.paused_at is not null as paused, c.pending, c.ready, c.running, c.scheduled,
    c.waiting, c.held, c.oldest_ready_at, c.done, c.failed, c.cancelled, q.max_pending, q.paused_at, c.backoff
from (
    select name,
        coalesce(sum(jobs) filter (where counts_as not in ('done', 'failed', 'cancelled')), 0)::bigint as pending,
        coalesce(sum(jobs) filter (where counts_as = 'ready'), 0)::bigint as ready,
        coalesce(sum(jobs) filter (where counts_as = 'running'), 0)::bigint as running,
        coalesce(sum(jobs) filter (where counts_as = 'scheduled'), 0)::bigint as scheduled,
        coalesce(sum(jobs) filter (where counts_as = 'backoff'), 0)::bigint as backoff,
        coalesce(sum(jobs) filter (where counts_as = 'waiting'), 0)::bigint as waiting,
        coalesce(sum(jobs) filter (where counts_as = 'held'), 0)::bigint as held,
        min(since) filter (where counts_as = 'ready') as oldest_ready_at,
        coalesce(sum(jobs) filter (where counts_as = 'done'), 0)::bigint as done,
        coalesce(sum(jobs) filter (where counts_as = 'failed'), 0)::bigint as failed,
        coalesce(sum(jobs) filter (where counts_as = 'cancelled'), 0)::bigint as cancelled
    from (
        select * from _count_backlog()
        union all select queue, state, kept, null from totals
        union all select queue, null, null, null from _task
        union all select name, null, null, null from _queue
        -- A subscription or a task is here only while it is paused.
        where paused_at is not null or not (name ^@ 'task:' or name in (select name from _task where options ? 'own_pause'))
    ) counted (name, counts_as, jobs, since)
    group by name
) c left join _queue q on q.name = c.name;

comment on view queues is 'How many jobs each queue has in each state.';
comment on column queues.pending is 'The sum of ready, running, scheduled, backoff, waiting and held.';
comment on column queues.ready is 'Due, and free to start once a relay takes them.';
comment on column queues.scheduled is 'Not due yet, or sleeping.';
comment on column queues.backoff is 'They have run, and wait to be tried again.';
comment on column queues.waiting is 'For a signal or for other jobs: those ahead on their key, children or prerequisites.';
comment on column queues.held is 'Held jobs and unrouted messages.';
comment on column queues.oldest_ready_at is 'When the oldest ready job fell due. Paused tasks, subscriptions and groups are left out.';
comment on column queues.done is 'Those that have not been pruned. For all time, see totals.';

grant execute on function _count_backlog to read, repair;
grant select on queues to read, repair;
