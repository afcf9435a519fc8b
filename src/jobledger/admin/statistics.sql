-- Counts of jobs. Writers append to `_recent_count`, relays add that to the sums, and views read both.

-- Settled jobs are also counted for each range of this many IDs, which tells a search where to look.
create function _range_size() returns bigint language sql immutable parallel safe return 1024;

create function _count_moves(d _decision, jobs _moved_job[], ended timestamptz) returns void
language plpgsql @on(jobs_moved) as $$
begin
    if d.state = 'pending' and coalesce(d.run_outcome, 'released') = 'released' then
        return;
    end if;
    insert into _recent_count (
        at, jobs, queue, task, state, batch_id, id_range, outcome, wait_bucket, run_bucket, wait_seconds, run_seconds)
    select ended, sum(n), queue, task, d.state, batch_id, id_range, case when ran is not null then d.run_outcome end,
        width_bucket(waited, _bucket_bounds()) as wait_bucket, width_bucket(ran, _bucket_bounds()) as run_bucket,
        sum(n * greatest(waited, 0)), sum(n * greatest(ran, 0))
    -- Jobs that were submitted and claimed together have the same times, which are worked out once.
    from (
        select queue collate "C", task collate "C", batch_id, job_id / _range_size() as id_range, count(*) as n,
            date_part('epoch', started_at - due_at) as waited, date_part('epoch', ended - started_at) as ran
        from unnest(jobs) group by 1, 2, 3, 4, started_at, due_at) alike
    group by queue, task, batch_id, id_range, ran is not null, wait_bucket, run_bucket;
end $$;

-- Subtracts jobs that have left the state in which they settled, by a retry or by pruning.
create function _uncount_jobs(ids bigint[], old_states text[]) returns void language plpgsql as $$
begin
    insert into _recent_count (at, jobs, queue, task, state, batch_id, id_range)
    select (select _now()), -count(*), j.queue, j.task, i.state, j.batch_id, i.id / _range_size()
    from unnest(ids, old_states) as i (id, state),
        lateral (select queue, task, batch_id from _job where id = i.id offset 0) j
    group by 3, 4, 5, 6, 7;
end $$;

create function _uncount_reopened(jobs _moved_job[], old_states text[]) returns void
language plpgsql @on(jobs_reopened) as $$
begin
    perform _uncount_jobs(array(select job_id from unnest(jobs)), old_states);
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
    delete from _run_count where minutes in (1, 60) and start < this_minute - interval '7 days';
end $$;

-- Topic names can contain IDs, so only the first 200 topics get sums of their own. The others are
-- counted together as topic:(other).
-- A count does not record its jobs' kind. A topic is a name in the queue of messages that is no declared task.
create view _named_topic as
select distinct task from _total_count where queue = 'messages' and task not in (select name from _task);
create view _topic_room as select greatest(200 - count(*), 0) as topics from _named_topic;

create function _add_to_sums(taken _recent_count[]) returns void language plpgsql as $$
declare
    emptied tid[];
begin
    with other_topic as (
        select distinct task from unnest(taken)
        where queue = 'messages' and state <> 'pending' and task not in (table _named_topic)
            and task not in (select name from _task)
        order by task offset (table _topic_room)
    ), settled as (
        select at, coalesce(nullif(queue, ''), 'default') as queue, state, jobs, batch_id, id_range,
            case when queue = 'messages' and task in (table other_topic) then 'topic:(other)' else task end as task
        from unnest(taken) where state <> 'pending'
    ), for_all_time as (
        insert into _total_count as t (queue, task, state, jobs, kept)
        select queue, task, state, sum(greatest(jobs, 0)), sum(jobs) from settled group by queue, task, state
        on conflict (queue, task, state) do update set jobs = t.jobs + excluded.jobs, kept = t.kept + excluded.kept
    ), by_minute as (
        insert into _minute_count as m (minute, queue, done, failed, cancelled)
        select date_trunc('minute', at), queue, sum(jobs * (state = 'done')::integer),
            sum(jobs * (state = 'failed')::integer), sum(jobs * (state = 'cancelled')::integer)
        from settled where jobs > 0 group by 1, 2
        on conflict (minute, queue) do update set done = m.done + excluded.done,
            failed = m.failed + excluded.failed, cancelled = m.cancelled + excluded.cancelled
    ), by_range as (
        insert into _range_count as r (state, task, queue, id_range, batch_id, jobs, first_at, last_at)
        select state, task, queue, id_range, coalesce(batch_id, 0), sum(jobs),
            min(at) filter (where jobs > 0), max(at) filter (where jobs > 0)
        from settled group by 1, 2, 3, 4, 5
        on conflict (state, task, queue, id_range, batch_id) do update set jobs = r.jobs + excluded.jobs,
            first_at = least(r.first_at, excluded.first_at), last_at = greatest(r.last_at, excluded.last_at)
        returning r.ctid, r.jobs
    )
    select array(select ctid from by_range where jobs = 0) into emptied;
    delete from _range_count where ctid = any(emptied);
end $$;

-- Moves recent counts into the sums. One relay at a time does it. Returns whether more is left.
create function _sum_counts(max_rows integer) returns boolean language plpgsql @entry as $$
declare
    this_minute timestamptz := date_trunc('minute', _now());
    taken _recent_count[];
begin
    if not _try_lock('statistics') then
        return false;
    end if;
    with gone as (
        delete from _recent_count c where ctid = any(array(select ctid from _recent_count limit max_rows))
        returning c
    )
    select array(select c from gone) into taken;
    if cardinality(taken) > 0 then
        perform _add_to_sums(taken), _add_to_run_counts(taken);
    end if;
    if not exists (select from _minute_count where minute = this_minute and pending is not null) then
        perform _sample_backlog(this_minute);
    end if;
    return _sum_causes(max_rows) or cardinality(taken) = max_rows;
end $$;

create view totals as
select queue, task, state, sum(jobs)::bigint as jobs, sum(kept)::bigint as kept
from (
    select queue, task, state, jobs, kept from _total_count
    union all
    select coalesce(nullif(queue, ''), 'default'),
        case when queue = 'messages' and (table _topic_room) = 0 and task not in (table _named_topic)
            and task not in (select name from _task) then 'topic:(other)' else task end,
        state, greatest(jobs, 0), jobs
    from _recent_count where state <> 'pending'
) t group by queue, task, state;

comment on view totals is 'How many jobs have settled.';
comment on column totals.task is 'Messages beyond the first 200 topics are counted together, as topic:(other).';
comment on column totals.jobs is 'How often a job has ever settled in this state. Neither a retry nor pruning lowers it.';
comment on column totals.kept is 'The jobs that are in this state now.';

create view history as
select minute, queue, sum(done)::bigint as done, sum(failed)::bigint as failed,
    sum(cancelled)::bigint as cancelled, max(pending) as pending
from (
    select minute, queue, done, failed, cancelled, pending from _minute_count
    union all
    select date_trunc('minute', at), coalesce(nullif(queue, ''), 'default'), jobs * (state = 'done')::integer,
        jobs * (state = 'failed')::integer, jobs * (state = 'cancelled')::integer, null
    from _recent_count where state <> 'pending' and jobs > 0
) m group by minute, queue;

comment on view history is 'Jobs settled in each minute of the last seven days.';
comment on column history.pending is
'A relay''s sample of the backlog, estimated when that is large; null if none was taken.';

grant select on totals, history to read, repair;
