-- Searching jobs, newest first. One call checks a bounded number of candidates, for a bounded time.

-- `below` is where to go on from, and null at the end. `searched` is the share of all IDs above it.
create function _check_candidates(
    wanted jsonb, may_read boolean, max_rows integer, max_checked integer, inout below bigint, out ids bigint[],
    out searched float8
) language plpgsql stable as $$
declare
    f _job_filter := jsonb_populate_record(null::_job_filter, wanted);
    candidates record := _find_candidates(f, below, max_checked);
    labels jsonb := _view_labels();
    -- Arguments can be large, so a count of jobs is no bound on the time.
    deadline timestamptz := clock_timestamp() + interval '100 ms';
    checked bigint;
    is_match boolean;
begin
    if not may_read and num_nonnulls(f.args, f.context, f.has) > 0 then
        raise insufficient_privilege using message = 'to search arguments and contexts takes the access repair';
    end if;
    ids := '{}';
    below := nullif(candidates.lowest, 0);
    for checked, is_match in
        select c.id, exists (
            select from _job j
            where j.id = c.id and coalesce(j.task = any(f.task), true)
                and coalesce(coalesce(nullif(j.queue, ''), 'default') = any(f.queue), true)
                and (f.event_id is null or j.event_id = any(f.event_id))
                and (f.key is null or j.key = any(f.key)) and (f.batch_id is null or j.batch_id = any(f.batch_id))
                and (f.parent_id is null or j.parent_id = any(f.parent_id))
                and (f."group" is null or j.group_name = any(f."group"))
                and coalesce(j.accepted_at >= f.accepted_since, true) and coalesce(j.accepted_at < f.accepted_until, true)
                and (f.args is null or j.args::jsonb @? all(f.args))
                and (f.context is null or j.context::jsonb @? all(f.context))
                and (f.has is null or jsonb_build_array(j.args::jsonb, j.context::jsonb) @? all(f.has))
                and (f.fingerprint is null or (select fingerprint from _job_error where job_id = j.id) = any(f.fingerprint))
                and (f.audit_id is null or array(select audit_id from repaired_jobs where job_id = j.id) && f.audit_id)
                and (f.state is null or f.state && (coalesce(
                    (select array[state] from _outcome where job_id = j.id),
                    (select array['pending', _counts_as(stage, waits_for, generation > 0, labels)]
                        from _outbox where job_id = j.id),
                    '{pending,running}') || (select error_state collate "default" from _job_error where job_id = j.id)))
                and (f.since is null and f.until is null or tstzrange(f.since, f.until) @> coalesce(
                    (select settled_at from _outcome where job_id = j.id),
                    (select failed_at from _job_error where job_id = j.id), j.accepted_at))
                and (f.waiting_on is null or (select waiting_on from jobs where id = j.id) ^@ any(f.waiting_on))
            offset 0)
        from unnest(candidates.ids) as c (id)
    loop
        if is_match then
            ids := array_append(ids, checked);
        end if;
        if cardinality(ids) = max_rows or clock_timestamp() > deadline then
            below := checked;
            exit;
        end if;
    end loop;
    select coalesce(greatest(0, 1 - (below - min(id))::float8 / (max(id) - min(id) + 1)), 1) into searched from _job;
    searched := case when below is null then 1 else least(searched, 1) end;
end $$;

create function _find_jobs(
    wanted jsonb, max_rows integer, max_checked integer, inout below bigint, out ids bigint[], out searched float8
) language plpgsql stable @entry as $$
begin
    select * into below, ids, searched from _check_candidates(wanted, false, max_rows, max_checked, below);
end $$;

-- A search by value reveals arguments, so this one is only for a role that may read them.
create function _find_jobs_by_value(
    wanted jsonb, max_rows integer, max_checked integer, inout below bigint, out ids bigint[], out searched float8
) language plpgsql stable @entry as $$
begin
    select * into below, ids, searched from _check_candidates(wanted, _shows_payloads(), max_rows, max_checked, below);
end $$;

create function _count_outbox(f _job_filter) returns setof bigint
language plpgsql stable set enable_seqscan = on set enable_indexscan = off set plan_cache_mode = force_custom_plan as $$
declare
    labels jsonb := _view_labels();
begin
    return query select count(*) from _pending_jobs(f, labels);
end $$;

-- Counts by state, task, queue, and either batch or fingerprint, without reading any settled job.
create function _count_jobs(wanted jsonb) returns bigint language plpgsql stable @entry as $$
declare
    f _job_filter := jsonb_populate_record(null::_job_filter, wanted);
    total bigint := 0;
begin
    if f.fingerprint is not null or f.needs_run then
        total := (
            select coalesce(sum(retrying * (f.stages is null)::integer
                + failed * (f.fingerprint is not null and 'failed' = any(f.settled_states))::integer), 0)
            from _open_cause where coalesce(fingerprint = any(f.fingerprint), true)
                and coalesce(task = any(f.task), true) and coalesce(queue = any(f.queue), true));
        if f.fingerprint is not null then
            return total;
        end if;
    elsif f.stages is distinct from '{}' then
        total := (select * from _count_outbox(f)) + (select count(*) from _running_jobs(f));
    end if;
    return total + (
        select coalesce(sum(jobs), 0) from (
            select state, task, queue, kept from totals where f.batch_id is null
            union all
            select state, task, queue, jobs from _range_count where batch_id = any(f.batch_id) and batch_id > 0
            union all
            select state collate "C", task, coalesce(nullif(queue, ''), 'default'), jobs
            from _recent_count where batch_id = any(f.batch_id)
        ) settled (state, task, queue, jobs)
        where state = any(f.settled_states) and coalesce(task = any(f.task), true) and coalesce(queue = any(f.queue), true));
end $$;

create function _last_job_id() returns bigint language plpgsql stable @entry as $$
begin
    return (select coalesce(max(id), 0) from _job);
end $$;

-- The tasks and queues that are declared or have settled a job; with `pending`, also those of the
-- pending jobs, which takes a pass over them.
create function _list_names(pending boolean) returns table (task text, queue text)
language plpgsql stable @entry set enable_seqscan = on set enable_sort = off as $$
begin
    return query
    select t.name collate "default", t.queue collate "default" from _task t
    union all select t.task collate "default", t.queue collate "default" from totals t
    union all select null, q.name collate "default" from _queue q where not q.name ^@ 'task:'
    union all select null, 'default';
    if pending then
        return query execute $query$
        select task collate "default", nullif(queue, '') collate "default" from (
            select task, queue from _outbox group by 1, 2 union all select task, queue from _live_run group by 1, 2) p
        $query$;
    end if;
end $$;

grant execute on function _find_jobs, _count_jobs, _last_job_id, _list_names to read, repair;
grant execute on function _find_jobs_by_value to repair;
