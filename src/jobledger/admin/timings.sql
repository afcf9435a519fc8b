-- How long runs waited and took. A histogram is an array with an entry for each bucket that has runs:
-- their number times 128, plus the bucket. A measure is 'wait', or else the outcome of the runs it times.

-- In seconds: ten for each power of ten, from a millisecond to over a week. Bucket N ends at bound N + 1.
create function _bucket_bounds() returns float8[] language sql immutable parallel safe
return array(
    select (step * 10.0 ^ exponent)::float8
    from generate_series(-3, 5) as exponent, unnest('{1,1.25,1.5,2,2.5,3,4,5,6,7.5}'::numeric[]) as step
    order by 1);

-- The start of the minute or the hour, or for 0 minutes, of all time.
create function _span_start(minutes integer, at timestamptz) returns timestamptz language sql immutable parallel safe
return case when minutes = 0 then 'epoch' else date_bin(make_interval(mins => minutes), at, 'epoch') end;

-- A recent count, as rows of `_run_count` that have one entry each.
create function _as_run_counts(c _recent_count) returns table (
    minutes integer, start timestamptz, task text, queue text, measure text, seconds float8, entry bigint
) language sql immutable parallel safe
begin atomic
    select span, _span_start(span, (c).at), (c).task, coalesce(nullif((c).queue, ''), 'default'), m.measure,
        m.seconds, (c).jobs * 128 + m.bucket
    from (values (1), (60), (0)) as s (span),
        (values ('wait', (c).wait_bucket, (c).wait_seconds), ((c).outcome, (c).run_bucket, (c).run_seconds))
            as m (measure, bucket, seconds)
    where m.measure is not null and m.bucket is not null;
end;

-- Adds up the entries that are for the same bucket.
create function _merge_entries(entries bigint[]) returns bigint[] language sql immutable parallel safe
return array(select sum(entry / 128)::bigint * 128 + entry % 128 from unnest(entries) as entry group by entry % 128);

create function _add_to_run_counts(taken _recent_count[]) returns void language plpgsql as $$
begin
    insert into _run_count as t (minutes, start, task, queue, measure, seconds, histogram)
    select r.minutes, r.start, r.task, r.queue, r.measure, sum(r.seconds), _merge_entries(array_agg(r.entry))
    from unnest(taken) c, _as_run_counts(c) r group by 1, 2, 3, 4, 5
    on conflict (minutes, start, task, queue, measure) do update
    set seconds = t.seconds + excluded.seconds, histogram = _merge_entries(t.histogram || excluded.histogram);
end $$;

create view _run_entry as
select minutes, start, task, queue, measure, entry from _run_count, unnest(histogram) as entry
union all
select r.minutes, r.start, r.task collate "C", r.queue collate "C", r.measure collate "C", r.entry
from _recent_count c, _as_run_counts(c) r;

-- `waits` and `run_times` are p50, p95 and p99, interpolated within their buckets.
create function _describe_runs(
    measures text[], entries bigint[], out runs bigint, out failed_runs bigint, out outcomes jsonb,
    out waits float8[], out run_times float8[]
) language plpgsql immutable @entry as $$
declare
    bounds float8[] := 0::float8 || _bucket_bounds();
begin
    with counted as (
        select measure, (entry % 128)::integer as bucket, sum(entry / 128)::float8 as n
        from unnest(measures, entries) as e (measure, entry) group by 1, 2
    ), timed as (
        -- No one knows when a crashed run ended.
        select measure = 'wait' as is_wait, bucket, sum(n) as n,
            sum(sum(n)) over (partition by measure = 'wait' order by bucket) - sum(n) as earlier,
            sum(sum(n)) over (partition by measure = 'wait') as total
        from counted where measure <> 'crashed' group by 1, 2
    ), percentile as (
        select is_wait, share, round((bounds[bucket + 1]
            + coalesce(bounds[bucket + 2] - bounds[bucket + 1], 0) * (share * total - earlier) / n)::numeric, 4) as seconds
        from timed, unnest('{0.5,0.95,0.99}'::float8[]) as share
        where earlier < share * total and share * total <= earlier + n
    )
    select coalesce(sum(n), 0),
        coalesce(sum(n) filter (where measure in ('failed', 'fatal', 'timed_out', 'interrupted', 'died')), 0),
        coalesce(jsonb_object_agg(measure, n), '{}'),
        (select array_agg(seconds order by share) from percentile where is_wait),
        (select array_agg(seconds order by share) from percentile where not is_wait)
    into runs, failed_runs, outcomes, waits, run_times
    from (select measure, sum(n)::bigint as n from counted where measure <> 'wait' group by measure) by_outcome;
end $$;

create view task_stats as
select minute, task::text, queue::text, runs, failed_runs, outcomes,
    waits[1] as wait_p50, waits[2] as wait_p95, waits[3] as wait_p99,
    run_times[1] as run_p50, run_times[2] as run_p95, run_times[3] as run_p99
from (
    select start as minute, task, queue, array_agg(measure) as measures, array_agg(entry) as entries
    from _run_entry where minutes = 1 group by start, task, queue) g, _describe_runs(measures, entries);

comment on view task_stats is 'The runs of each task that ended in each minute of the last seven days.';
comment on column task_stats.failed_runs is 'Those that ended as failed, fatal, timed_out, interrupted or died.';
comment on column task_stats.outcomes is 'How many runs had each outcome.';
comment on column task_stats.wait_p50 is 'Seconds from falling due to starting, to within a third.';
comment on column task_stats.run_p50 is 'Seconds from starting to ending, to within a third.';

-- One task's runs in steps of `step` minutes. The last step ends with this minute, or with this hour
-- if the steps are whole hours.
create function _read_task_history(only_task text, only_queue text, step integer, steps integer) returns table (
    minute timestamptz, runs bigint, failed_runs bigint, outcomes jsonb, wait_p50 float8, wait_p95 float8,
    wait_p99 float8, run_p50 float8, run_p95 float8, run_p99 float8
) language plpgsql stable @entry as $$
declare
    span integer := case when step % 60 = 0 then 60 else 1 end;
    width interval := make_interval(mins => step);
    origin timestamptz := _span_start(span, _now()) + make_interval(mins => span) - steps * width;
begin
    return query
    select s.start, d.runs, d.failed_runs, d.outcomes, d.waits[1], d.waits[2], d.waits[3],
        d.run_times[1], d.run_times[2], d.run_times[3]
    from generate_series(origin, origin + (steps - 1) * width, width) as s (start)
    left join (
        select date_bin(width, start, origin) as start, array_agg(measure) as measures, array_agg(entry) as entries
        from _run_entry
        where minutes = span and start >= origin and task = only_task and coalesce(queue = only_queue, true)
        group by 1) g using (start),
        _describe_runs(g.measures, g.entries) d
    order by 1;
end $$;

-- Each task in the last `span` minutes, beside the 24 whole hours before them.
create function _read_tasks(span integer) returns table (
    name text, queue text, running bigint, oldest_running_at timestamptz, retrying bigint, failed bigint,
    runs bigint, failed_runs bigint, wait_p50 float8, wait_p95 float8, wait_p99 float8, run_p50 float8,
    run_p95 float8, run_p99 float8, earlier_wait_p95 float8, earlier_run_p95 float8, paused_at timestamptz
) language plpgsql stable @entry as $$
#variable_conflict use_column
declare
    since timestamptz := _span_start(1, _now()) - make_interval(mins => span - 1);
    earlier_until timestamptz := _span_start(60, since);
    -- From this time on, read the sums of whole hours in place of minutes.
    first_hour timestamptz := earlier_until + interval '1 hour';
begin
    return query
    with entry as (
        select task, queue, start >= since as is_recent, measure,
            sum(entry / 128)::bigint * 128 + entry % 128 as entry
        from (
            select * from _run_entry where minutes = 1 and start >= since and start < first_hour
            union all
            select * from _run_entry
            where minutes = 60 and start >= earlier_until - interval '24 hours' and start <> earlier_until
        ) e group by 1, 2, 3, 4, e.entry % 128
    ), described as materialized (
        select task, queue, is_recent, d.* from (
            select task, queue, is_recent, array_agg(measure) as measures, array_agg(entry) as entries
            from entry group by 1, 2, 3) g, _describe_runs(measures, entries) d
    ), counted as (
        select task, queue, sum(running)::bigint as running, min(oldest) as oldest,
            sum(retrying)::bigint as retrying, sum(failed)::bigint as failed
        from (
            select task, queue, count(*), min(started_at), 0::bigint, 0::bigint from _live_run group by task, queue
            union all select task, queue, 0, null, retrying, 0 from _open_cause
            union all select task, queue, 0, null, 0, kept * (state = 'failed')::integer from totals
            union all select name, queue, 0, null, 0, 0 from _task
            union all select task, queue, 0, null, 0, 0 from described
        ) c (task, queue, running, oldest, retrying, failed)
        group by task, queue
    )
    select c.task collate "default", c.queue collate "default", c.running, c.oldest, c.retrying, c.failed,
        coalesce(r.runs, 0), coalesce(r.failed_runs, 0), r.waits[1], r.waits[2], r.waits[3],
        r.run_times[1], r.run_times[2], r.run_times[3], e.waits[2], e.run_times[2],
        (select min(q.paused_at) from _queue q where q.name = 'task:' || c.task or q.name = c.task and exists (
            select from _task t where t.name = c.task and t.options ? 'own_pause'))
    from counted c
    left join described r on (r.task, r.queue) = (c.task, c.queue) and r.is_recent
    left join described e on (e.task, e.queue) = (c.task, c.queue) and not e.is_recent;
end $$;

create view tasks as select * from _read_tasks(60);

comment on view tasks is 'Each task in each of its queues. Runs and times are those of the last hour, as in task_stats.';
comment on column tasks.oldest_running_at is 'When its oldest live run started.';
comment on column tasks.retrying is 'Pending jobs whose latest run failed.';
comment on column tasks.earlier_run_p95 is 'In the 24 hours before, to compare with.';

-- The histograms for all time. The last bucket has no bound.
create function _read_histograms() returns table (
    task text, queue text, measure text, seconds float8, bounds float8[], counts bigint[]
) language plpgsql stable @entry as $$
#variable_conflict use_column
begin
    return query
    select task collate "default", queue collate "default", measure collate "default", seconds, b.bounds, b.counts
    from (
        select task, queue, measure, seconds, histogram from _run_count where minutes = 0
        union all
        select r.task collate "C", r.queue collate "C", r.measure collate "C", sum(r.seconds), array_agg(r.entry)
        from _recent_count c, _as_run_counts(c) r where r.minutes = 0 group by 1, 2, 3
    ) h, lateral (
        select array_agg((_bucket_bounds())[entry % 128 + 1]) as bounds, array_agg(entry / 128) as counts
        from unnest(_merge_entries(histogram)) as entry) b;
end $$;

grant execute on function _span_start, _as_run_counts, _describe_runs to read, repair;
grant execute on function _read_task_history, _read_tasks, _read_histograms to read, repair;
grant select on task_stats, tasks to read, repair;
