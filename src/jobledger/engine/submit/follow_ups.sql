-- A follow-up is a job that a handler submits without a transaction of its own. It gets its ID at the
-- submit, and is stored with its run's result or its step's checkpoint.

-- Reserves IDs for each run, as a record does (see record/records.py). Each answer is the IDs joined by
-- spaces, or null if one of the run's `queues` may have a bound. The fence makes the commit wait for the
-- disk, so the server cannot give these IDs out again after a restart.
create function _reserve_job_ids(
    run_incarnation uuid, job_ids bigint[], sequences bigint[], wait_for_locks boolean, counts text,
    queues text, out missed bigint[], out locked bigint[], out answers text[]
) language plpgsql @entry as $$
declare
    bounded text[] := array(select name from _queue where max_pending is not null);
begin
    select f.missed, f.locked into missed, locked
    from _fence_runs(run_incarnation, job_ids, sequences, wait_for_locks) f;
    answers := array(
        select case
            when bounded <> '{}' and its_queues::jsonb ?| (bounded || ''::text) then null
            when count = '1' then nextval('_job_id_seq')::text
            else (select string_agg(nextval('_job_id_seq')::text, ' ') from generate_series(1, count::integer)) end
        from rows from (string_to_table(counts, e'\x1e'), string_to_table(queues, e'\x1e')) as r (count, its_queues));
end $$;

-- `joined` has JSON objects between commas: the options of each job, with its `id` and its `args`.
create function _append_follow_ups(joined text, notifies boolean) returns void language plpgsql as $$
declare
    requests _request[];
    any_keyed boolean;
    last_id bigint;
begin
    if joined is null then
        return;
    end if;
    requests := _parse_requests('[' || joined || ']', null);
    select bool_or(key is not null), max(id) into any_keyed, last_id from unnest(requests);
    if last_id > pg_sequence_last_value('_job_id_seq') then
        raise unique_violation using message = 'a failover has lost the IDs of the jobs that the run submitted';
    end if;
    perform _append_jobs(requests, any_keyed, array(select name::text from _queue where max_pending is not null));
    if notifies and _try_lock('notify') then
        perform _notify_relays();
    end if;
end $$;
