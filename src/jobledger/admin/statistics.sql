-- Counts of jobs, by queue and over time.

create function _count_ends(jobs _moved_job[], end_state text, ended timestamptz) returns void
language plpgsql @on(jobs_ended) as $$
begin
    insert into _recent_count (at, jobs, queue, task, state)
    select ended, count(*), queue, task, end_state from unnest(jobs)
    group by queue collate "C", task collate "C", queue, task;
end $$;

create function _sample_backlog(this_minute timestamptz) returns void language plpgsql as $$
declare
    -- About 16 MB are read, however long the backlog.
    percent float4 := least(100, 100 * 16e6 / greatest(pg_relation_size('_outbox'), 1));
begin
    insert into _minute_count (minute, queue, pending)
    select this_minute, coalesce(nullif(queue, ''), 'default'), sum(jobs) from (
        select queue, count(*) * 100 / percent as jobs from _outbox tablesample system (percent) group by queue
        union all select queue, 1 from _live_run
        union all select queue, 0 from _task
        union all select 'default', 0
    ) counted group by 2
    on conflict (minute, queue) do update set pending = excluded.pending;
    delete from _minute_count where minute < this_minute - interval '7 days';
end $$;

-- Moves recent counts into the sums. One relay at a time does it. Returns whether more is left.
create function _sum_counts(max_rows integer) returns boolean language plpgsql @entry as $$
declare
    this_minute timestamptz := date_trunc('minute', _now());
    moved integer;
begin
    if not _try_lock('statistics') then
        return false;
    end if;
    with taken as (
        delete from _recent_count where ctid = any(array(select ctid from _recent_count limit max_rows))
        returning at, coalesce(nullif(queue, ''), 'default') as queue, task, state, jobs
    ), for_all_time as (
        insert into _total_count as t (queue, task, state, jobs)
        select queue, task, state, sum(jobs) from taken group by queue, task, state
        on conflict (queue, task, state) do update set jobs = t.jobs + excluded.jobs
    ), by_minute as (
        insert into _minute_count as m (minute, queue, done, failed, cancelled)
        select date_trunc('minute', at), queue, sum(jobs * (state = 'done')::integer),
            sum(jobs * (state = 'failed')::integer), sum(jobs * (state = 'cancelled')::integer)
        from taken group by 1, 2
        on conflict (minute, queue) do update set done = m.done + excluded.done,
            failed = m.failed + excluded.failed, cancelled = m.cancelled + excluded.cancelled
    )
    select count(*) into moved from taken;
    if not exists (select from _minute_count where minute = this_minute and pending is not null) then
        perform _sample_backlog(this_minute);
    end if;
    return moved = max_rows;
end $$;

create view totals as
select queue, task, state, sum(jobs)::bigint as jobs
from (
    select queue, task, state, jobs from _total_count
    union all
    select coalesce(nullif(queue, ''), 'default'), task, state, jobs from _recent_count
) t group by queue, task, state;

comment on view totals is 'How often jobs have settled. Neither a retry nor pruning lowers a count.';

create view history as
select minute, queue, sum(done)::bigint as done, sum(failed)::bigint as failed,
    sum(cancelled)::bigint as cancelled, max(pending) as pending
from (
    select minute, queue, done, failed, cancelled, pending from _minute_count
    union all
    select date_trunc('minute', at), coalesce(nullif(queue, ''), 'default'), jobs * (state = 'done')::integer,
        jobs * (state = 'failed')::integer, jobs * (state = 'cancelled')::integer, null
    from _recent_count
) m group by minute, queue;

comment on view history is 'Jobs settled in each minute of the last seven days.';
comment on column history.pending is
'A relay''s sample of the backlog, estimated when that is large; null if none was taken.';

-- Pending jobs by the column of `queues` that they count in. It is a function so that its one pass
-- over them is never compiled first.
create function _count_backlog() returns table (queue text, counts_as text, jobs bigint, since timestamptz)
language plpgsql stable @entry set enable_seqscan = on set enable_sort = off as $$
begin
    return query
    select coalesce(nullif(c.queue, ''), 'default') collate "default", c.counts_as, c.jobs, c.since
    from (
        select e.queue, case e.stage
            when 'timer' then 'scheduled'
            when 'merged' then 'waiting'
            when 'suspended' then coalesce(_view_labels() -> e.waits_for ->> 'counts_as', 'waiting')
            else e.stage::text end as counts_as, count(*) as jobs, min(e.due_at) as since
        from _outbox e group by e.queue, e.stage, e.waits_for
        union all
        select s.queue, 'running', count(*), null from _live_run s group by s.queue
    ) c;
end $$;

create view queues as
select c.name, q.paused_at is not null as paused, c.pending, c.ready, c.running, c.scheduled,
    c.waiting, c.held, c.oldest_ready_at, c.done, c.failed, c.cancelled, q.max_pending, q.paused_at
from (
    select name,
        coalesce(sum(jobs) filter (where counts_as not in ('done', 'failed', 'cancelled')), 0)::bigint as pending,
        coalesce(sum(jobs) filter (where counts_as = 'ready'), 0)::bigint as ready,
        coalesce(sum(jobs) filter (where counts_as = 'running'), 0)::bigint as running,
        coalesce(sum(jobs) filter (where counts_as = 'scheduled'), 0)::bigint as scheduled,
        coalesce(sum(jobs) filter (where counts_as = 'waiting'), 0)::bigint as waiting,
        coalesce(sum(jobs) filter (where counts_as = 'held'), 0)::bigint as held,
        min(since) filter (where counts_as = 'ready') as oldest_ready_at,
        coalesce(sum(jobs) filter (where counts_as = 'done'), 0)::bigint as done,
        coalesce(sum(jobs) filter (where counts_as = 'failed'), 0)::bigint as failed,
        coalesce(sum(jobs) filter (where counts_as = 'cancelled'), 0)::bigint as cancelled
    from (
        select * from _count_backlog()
        union all select queue, state, jobs, null from totals
        union all select queue, null, null, null from _task
        -- A subscription is here only while it is paused.
        union all select name, null, null, null from _queue
        where paused_at is not null or name not in (select name from _task where options ? 'own_pause')
    ) counted (name, counts_as, jobs, since)
    group by name
) c left join _queue q on q.name = c.name;

comment on view queues is 'Each queue''s backlog, and how many of its jobs have settled.';
comment on column queues.pending is 'The sum of ready, running, scheduled, waiting and held.';
comment on column queues.ready is 'Due, and free to start once a relay takes them.';
comment on column queues.scheduled is 'Not due yet, or in backoff.';
comment on column queues.waiting is 'Behind another job on their key, or merged into one.';
comment on column queues.held is 'Held jobs and unrouted messages.';
comment on column queues.oldest_ready_at is 'When the oldest ready job fell due.';
comment on column queues.done is 'For all time, as are failed and cancelled; see totals.';

grant execute on function _count_backlog to read, repair;
grant select on totals, history, queues to read, repair;
