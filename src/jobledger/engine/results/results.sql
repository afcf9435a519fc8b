-- Answers for those who wait on jobs, in the form that db/watch/waits.py describes. The functions are
-- stable, so all that one of them reads is from one snapshot.

-- A job's state, and when it was accepted, in seconds since the epoch. For a job that cannot be seen,
-- the state is 'uncommitted' while its submitter is open, and otherwise null.
create function _find_job(job bigint, submitter xid8, out state text, out accepted float8, out task text)
language plpgsql stable as $$
declare
    submitter_state text;
begin
    select coalesce((select o.state from _outcome o where o.job_id = job), 'pending'),
        date_part('epoch', j.accepted_at), j.task
    into state, accepted, task from _job j where j.id = job;
    if found or submitter is null then
        return;
    end if;
    begin
        submitter_state := pg_xact_status(submitter);
    exception when invalid_parameter_value then
        -- This server has never had that transaction: a failover has lost it.
    end;
    -- A commit since the snapshot must not look like a job that is gone.
    if submitter_state = 'in progress'
        or submitter_state = 'committed' and not pg_visible_in_snapshot(submitter, pg_current_snapshot())
    then
        state := 'uncommitted';
    end if;
end $$;

-- Whether the job exists. After a failover its ID may belong to a later job, which does not count.
create function _job_exists(job bigint, accepted_by float8) returns boolean language plpgsql stable @entry as $$
begin
    return exists (
        select from _job where id = job and date_part('epoch', accepted_at) <= coalesce(accepted_by, 'infinity'));
end $$;

-- The job's [ID, accepted], or null.
create function _find_by_event(task_name text, its_event_id text) returns text language plpgsql stable @entry as $$
begin
    return (
        select json_build_array(j.id, date_part('epoch', j.accepted_at))
        from _event_id e, lateral (select id, accepted_at from _job where id = e.job_id offset 0) j
        where e.event_id = its_event_id and e.task = task_name);
end $$;

create function find_job(task text, event_id text) returns bigint language plpgsql stable @entry as $$
declare
    job json := _find_by_event(task, event_id);
begin
    if job is null then
        raise no_data_found using message = format('no job of %L has the event ID %L', task, event_id);
    end if;
    return job ->> 0;
end $$;

comment on function find_job is 'The ID of the task''s job that was submitted with this event ID.';

grant execute on function find_job, _find_by_event to submit, follow, signal, repair;

-- The facts are [state, accepted, task, error], and the payload is the result.
create function _read_result(job bigint, submitter xid8, out facts text, out payload text)
language plpgsql stable as $$
declare
    seen record := _find_job(job, submitter);
    job_error text;
begin
    if seen.state not in ('pending', 'uncommitted') then
        select result::text, error into payload, job_error from _outcome where job_id = job;
    end if;
    facts := json_build_array(seen.state, seen.accepted, seen.task, job_error);
end $$;

-- Whether a reply that has grown to this many rows and bytes must end.
create function _is_full_reply(answers integer, bytes bigint) returns boolean language sql immutable
return answers >= 2500 or bytes >= 4 * 1024 * 1024;

-- Each question is [job, submitter].
create function _read_results(questions json) returns table (n integer, facts text, payload text)
language plpgsql stable @entry as $$
declare
    question json;
    bytes bigint := 0;
begin
    for question, n in select * from json_array_elements(questions) with ordinality loop
        select * into facts, payload from _read_result((question ->> 0)::bigint, nullif(question ->> 1, '')::xid8);
        return next;
        bytes := bytes + octet_length(facts) + coalesce(octet_length(payload), 0);
        exit when _is_full_reply(n, bytes);
    end loop;
end $$;

-- The settled jobs within these ranges of IDs, each with its place among all the IDs.
create function _find_settled(firsts bigint[], lasts bigint[], places integer[])
returns table (place integer, job bigint) language plpgsql stable as $$
begin
    return query
    select r.first_place + (o.job_id - r.first_id)::integer, o.job_id
    from unnest(firsts, lasts, places) as r (first_id, last_id, first_place),
        lateral (select job_id from _outcome where job_id between r.first_id and r.last_id offset 0) o
    limit 2500;
end $$;

create function _watch_results(firsts bigint[], lasts bigint[], places integer[])
returns table (n integer, facts text, payload text) language plpgsql stable @entry as $$
declare
    settled bigint;
    answers integer := 0;
    bytes bigint := 0;
begin
    for n, settled in select * from _find_settled(firsts, lasts, places) loop
        select * into facts, payload from _read_result(settled, null);
        return next;
        answers := answers + 1;
        bytes := bytes + octet_length(facts) + coalesce(octet_length(payload), 0);
        exit when _is_full_reply(answers, bytes);
    end loop;
end $$;

grant execute on function _job_exists, _read_results, _watch_results to follow, repair;
