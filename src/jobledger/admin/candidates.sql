-- The candidates of a search: the highest job IDs below `below` that may match. search.sql checks them.

-- A null field matches all, and an array matches any of its members. Each member of `args`, `context`
-- and `has` is a JSON path that must match.
create type _job_filter as (
    state text[], task text[], queue text[], key text[], event_id text[], batch_id bigint[], parent_id bigint[],
    "group" text[], fingerprint text[], audit_id bigint[], waiting_on text[], since timestamptz, until timestamptz,
    accepted_since timestamptz, accepted_until timestamptz, args jsonpath[], context jsonpath[], has jsonpath[], id bigint[],
    -- The columns of `queues` that a pending match can count in, if not all. Empty if none can match.
    stages text[], settled_states text[], needs_run boolean
);

-- A job is accepted, and fails, before it is next due. So `since` can be tested on `due_at` here.
create function _pending_jobs(f _job_filter, labels jsonb) returns table (job_id bigint)
language sql stable parallel safe
begin atomic
    select job_id from _outbox
    where ((f).task is null or task = any((f).task))
        and ((f).queue is null or queue = any((f).queue) or queue = '' and 'default' = any((f).queue))
        and ((f).batch_id is null or batch_id = any((f).batch_id))
        and ((f)."group" is null or group_name = any((f)."group"))
        and (not (f).needs_run or generation > 0) and ((f).since is null or due_at >= (f).since)
        and ((f).stages is null or _counts_as(stage, waits_for, generation > 0, labels) = any((f).stages));
end;

create function _running_jobs(f _job_filter) returns table (job_id bigint) language sql stable parallel safe
begin atomic
    select job_id from _live_run
    where ((f).stages is null or 'running' = any((f).stages)) and ((f).task is null or task = any((f).task))
        and ((f).queue is null or queue = any((f).queue)) and ((f).batch_id is null or batch_id = any((f).batch_id))
        and ((f)."group" is null or group_name = any((f)."group"));
end;

-- One pass over the whole outbox, planned for these filters and parallel once the outbox is large.
create function _scan_outbox(f _job_filter, lowest bigint, below bigint, max_rows integer) returns setof bigint
language plpgsql stable set enable_seqscan = on set enable_indexscan = off set plan_cache_mode = force_custom_plan as $$
declare
    labels jsonb := _view_labels();
begin
    return query
    select job_id from _pending_jobs(f, labels) where job_id >= lowest and job_id < below
    order by job_id desc limit max_rows;
end $$;

create function _pending_candidates(f _job_filter, lowest bigint, below bigint, max_rows integer) returns bigint[]
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    labels jsonb := _view_labels();
    -- Try the newest rows by the index first. For the older ones, a scan is quicker than the index.
    nearest bigint;
    ids bigint[] := '{}';
begin
    if f.stages is distinct from '{running}' then
        nearest := (
            select job_id from _outbox where job_id >= lowest and job_id < below
            order by job_id desc offset 10000 + 2 * max_rows limit 1);
        ids := array(
            select job_id from _pending_jobs(f, labels) where job_id >= coalesce(nearest, lowest) and job_id < below
            order by job_id desc limit max_rows);
    end if;
    if nearest is not null and cardinality(ids) < max_rows then
        ids := ids || array(select _scan_outbox(f, lowest, nearest, max_rows - cardinality(ids)));
    end if;
    return ids || array(
        select job_id from _running_jobs(f) where job_id >= lowest and job_id < below
        order by job_id desc limit max_rows);
end $$;

-- The highest ranges of IDs in which jobs that match have settled.
create function _settled_ranges(f _job_filter, below bigint, max_ranges integer) returns bigint[]
language plpgsql stable as $$
declare
    highest bigint := (below - 1) / _range_size();
    since timestamptz := coalesce(greatest(f.since, f.accepted_since), '-infinity');
    until timestamptz := coalesce(f.until, 'infinity');
    -- A topic may have no sums of its own.
    summed_as text[] := f.task || (
        select '{topic:(other)}'::text[] from unnest(f.task) t where t not in (select k.name from _task k) limit 1);
begin
    return array(
        select r.id_range from _total_count t, lateral (
            select distinct id_range from _range_count
            where (state, task, queue) = (t.state, t.task, t.queue) and id_range <= highest
                and last_at >= since and first_at < until
            order by id_range desc limit max_ranges) r
        where f.batch_id is null and t.state = any(f.settled_states)
            and coalesce(t.task = any(summed_as), true) and coalesce(t.queue = any(f.queue), true)
        union
        select r.id_range from unnest(f.batch_id) as b (id),
            lateral (select * from _range_count where batch_id = b.id and batch_id > 0 offset 0) r
        where r.state = any(f.settled_states) and r.id_range <= highest and r.last_at >= since and r.first_at < until
            and coalesce(r.task = any(f.task), true) and coalesce(r.queue = any(f.queue), true)
        union
        select id_range from _recent_count
        where jobs > 0 and state = any(f.settled_states) and id_range <= highest and at >= since and at < until
            and coalesce(task = any(f.task), true) and (f.batch_id is null or batch_id = any(f.batch_id))
            and coalesce(coalesce(nullif(queue, ''), 'default') = any(f.queue), true)
        order by 1 desc limit max_ranges);
end $$;

-- Every settled match from `lowest` up is in `ids`.
create function _settled_candidates(
    f _job_filter, below bigint, max_rows integer, out ids bigint[], out lowest bigint
) language plpgsql stable as $$
declare
    max_ranges constant integer := 120;
    ranges bigint[] := _settled_ranges(f, below, max_ranges);
    id_range bigint;
    above bigint;
begin
    ids := '{}';
    foreach id_range in array ranges loop
        lowest := id_range * _range_size();
        above := least(below, lowest + _range_size());
        ids := ids || array(
            select job_id from _outcome
            where job_id >= lowest and job_id < above and state = any(f.settled_states)
                and coalesce(settled_at >= f.since, true) and coalesce(settled_at < f.until, true)
                and (num_nonnulls(f.task, f.queue, f.batch_id) = 0 or job_id in (
                    select id from _job
                    where id >= lowest and id < above and coalesce(task = any(f.task), true)
                        and coalesce(coalesce(nullif(queue, ''), 'default') = any(f.queue), true)
                        and (f.batch_id is null or batch_id = any(f.batch_id)))));
        if cardinality(ids) >= max_rows then
            return;
        end if;
    end loop;
    if cardinality(ranges) < max_ranges then
        lowest := 0;
    end if;
end $$;

-- Uses the index that suits the filters best. Every match from `lowest` up is in `ids`, highest first.
-- Each lookup is written as a range, so that the planner cannot take its order from the primary key.
create function _find_candidates(
    f _job_filter, below bigint, max_rows integer, out ids bigint[], out lowest bigint
) language plpgsql stable as $$
begin
    lowest := 0;
    if f.id is not null then
        ids := array(select given from unnest(f.id) given where given < below);
    elsif f.event_id is not null then
        ids := array(select id from (select id from _job where event_id = any(f.event_id) offset 0) j where id < below);
    elsif f.key is not null then
        ids := array(select j.id from unnest(f.key) as w (value), lateral (
            select id from _job where key >= w.value and (key, id) < (w.value, below)
            order by key desc, id desc limit max_rows) j);
    elsif f.parent_id is not null then
        ids := array(select j.id from unnest(f.parent_id) as w (value), lateral (
            select id from _job where parent_id >= w.value and (parent_id, id) < (w.value, below)
            order by parent_id desc, id desc limit max_rows) j);
    elsif f.audit_id is not null then
        ids := array(
            select j.job_id from unnest(f.audit_id) as w (value), lateral (
                select job_id from _repaired_job where audit_id >= w.value and (audit_id, job_id) < (w.value, below)
                order by audit_id desc, job_id desc limit max_rows) j
            union all
            select job_id from _audit where id = any(f.audit_id) and job_id + 0 < below);
    elsif f.fingerprint is not null then
        ids := array(select j.job_id from unnest(f.fingerprint) as w (value), unnest(array[
                case when 'failed' = any(f.settled_states) then 'failed' end,
                case when f.stages is distinct from '{}' then 'retrying' end]) as s (state), lateral (
            select job_id from _job_error
            where fingerprint = w.value and error_state >= s.state and (error_state, job_id) < (s.state, below)
            order by error_state desc, job_id desc limit max_rows) j);
    elsif f.batch_id is not null and num_nonnulls(f.state, f.waiting_on) = 0 then
        ids := array(select j.id from unnest(f.batch_id) as w (value), lateral (
            select id from _job where batch_id >= w.value and (batch_id, id) < (w.value, below)
            order by batch_id desc, id desc limit max_rows) j);
    elsif num_nonnulls(f.state, f.waiting_on, f.task, f.queue, f.since, f.until, f.accepted_since) = 0 then
        ids := array(select id from _job where id < below order by id desc limit max_rows);
    else
        select * into ids, lowest from _settled_candidates(f, below, max_rows);
        if f.stages is distinct from '{}' then
            ids := ids || _pending_candidates(f, lowest, below, max_rows);
        end if;
    end if;
    ids := array(select distinct unnest(ids) order by 1 desc limit max_rows);
    lowest := coalesce(ids[max_rows], lowest);
end $$;
