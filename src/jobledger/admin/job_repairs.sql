-- The public repairs of jobs. What they do to a job is in engine/settle/repairs.sql.

-- Locks the job as a repair would, and says whether it is no longer at the revision that the operator saw.
create function _is_stale(id bigint, seen bigint) returns boolean language plpgsql as $$
begin
    perform _lock_unmerged_jobs(array[id]);
    perform from _outcome where job_id = id for update;
    -- Lock again: a concurrent retry may have moved the job back to the outbox.
    perform _lock_unmerged_jobs(array[id]);
    return coalesce((select revision from _job_state where job_id = id limit 1) <> seen, false);
end $$;

create function cancel(job_id bigint, why text default null, who text default null, revision bigint default null)
returns text language plpgsql @entry as $$
begin
    if revision is not null and _is_stale(job_id, revision) then
        return 'stale';
    end if;
    return _repair_job('cancel', job_id, who, why);
end $$;

comment on function cancel is
'Cancels a job. Answers cancelled, stopping (its run has been asked to stop), already_settled, or stale if the job is no longer at that revision.';

-- Returns the arguments that it replaced.
create function _replace_args(job bigint, new_args json) returns json language plpgsql @compresses as $$
declare
    stored record;
begin
    select kind, args into stored from _job where id = job;
    perform _require_access('to give a job new arguments', '{submit,repair}');
    if json_typeof(new_args) <> 'object' then
        perform _raise_invalid('args must be a JSON object of all the task''s arguments, such as ''{"id": 1}''');
    elsif stored.kind <> 'task' then
        perform _raise_invalid(format('job %s is a %s, whose payload cannot be changed; publish a new one', job, stored.kind));
    end if;
    perform _prefer_lz4();
    update _job set args = _check_value(new_args::text)::json where id = job;
    return stored.args;
end $$;

-- `retry` with json in place of jsonb, which would reorder the arguments.
create function _retry_job(id bigint, why text, who text, new_args json, from_step text, seen bigint) returns text
language plpgsql @entry as $$
declare
    old_args json;
    old_steps json;
begin
    if num_nonnulls(new_args, from_step, seen) = 0 then
        return _repair_job('retry', id, who, why);
    elsif _is_stale(id, seen) then
        return 'stale';
    elsif num_nonnulls(new_args, from_step) = 0 or not exists (
        select from _job_state
        where job_id = id and _core_decision(_situation('retry', coalesce(stage, stop, state), generation > 0, false, false)) ? 'target')
    then
        return _repair_job('retry', id, who, why);
    end if;
    if new_args is not null then
        old_args := _replace_args(id, new_args);
    end if;
    if from_step is not null then
        old_steps := @each(forget_steps)(id, from_step);
    end if;
    perform _command_jobs('retry', array[id], why), _announce_repair();
    perform _add_to_audit('retry', array[id], from_step, who, why, old_values => (
        select json_object_agg(name, value) from (values ('args', old_args), ('steps', old_steps)) v (name, value)
        where value is not null));
    return 'retried';
end $$;

create function retry(
    job_id bigint, why text default null, who text default null, args jsonb default null,
    from_step text default null, revision bigint default null
) returns text language plpgsql @entry as $$
begin
    return _retry_job(job_id, why, who, args::json, from_step, revision);
end $$;

comment on function retry is
'Runs a failed, cancelled or held job again, or one in backoff now, with fresh attempts. args replaces its arguments; from_step forgets that step and the later ones. Answers retried, already_pending, already_settled (it is done), or stale if the job is no longer at that revision.';

create function cancel_jobs(job_ids bigint[], why text default null, who text default null)
returns table (answer text, jobs bigint) language plpgsql @entry as $$
begin
    return query
    select r.answer, count(*) from _repair_jobs('cancel', job_ids, who, why, null, gen_random_uuid()::text) r group by 1;
end $$;

comment on function cancel_jobs is 'Cancels the jobs, with one entry in the audit. Counts each answer of cancel.';

create function retry_jobs(job_ids bigint[], why text default null, who text default null)
returns table (answer text, jobs bigint) language plpgsql @entry as $$
begin
    return query
    select r.answer, count(*) from _repair_jobs('retry', job_ids, who, why, null, gen_random_uuid()::text) r group by 1;
end $$;

comment on function retry_jobs is 'Retries the jobs, with one entry in the audit. Counts each answer of retry.';

-- For a job that an operator submits by hand. It has only its caller's rights.
create function _submit_by_hand(
    task text, args text, key text, event_id text, queue text, priority integer, delay float8, context text,
    group_name text, why text, who text
) returns bigint language plpgsql set search_path from current as $$
declare
    id bigint := submit(
        task, args, key, event_id, queue, priority, make_interval(secs => delay), context => context::jsonb,
        group_name => group_name);
begin
    perform _record_submit(id, who, why);
    return id;
end $$;

create function _record_submit(job bigint, who text, why text) returns void language plpgsql @entry as $$
begin
    perform _require_access('to submit a job by hand', '{submit,repair}');
    -- A repeat of an event ID has added nothing.
    if exists (select from _job where id = job and xmin = pg_current_xact_id()::xid) then
        perform _commit_durably(), _add_to_audit('submit', array[job], null, who, why), _announce_repair();
    end if;
end $$;

grant execute on function cancel to follow, repair;
grant execute on function retry, _retry_job, cancel_jobs, retry_jobs, _submit_by_hand, _record_submit to repair;
