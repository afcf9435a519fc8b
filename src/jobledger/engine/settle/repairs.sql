-- Cancelling and retrying from SQL. `_core_decision` is generated from the core (see lookups.py), so
-- a repair is decided like any other change, and works while no relay runs.

-- Notifies the relays, unless the server allows PREPARE TRANSACTION, which fails after a NOTIFY.
create function _announce_repair() returns void language plpgsql as $$
begin
    if current_setting('max_prepared_transactions') = '0' then
        perform _notify_relays();
    end if;
end $$;

-- A row in the audit for each job, or one for the subject if `job_ids` is null. The calls that give
-- the same `bulk` share one row.
create function _add_to_audit(
    action text, job_ids bigint[], subject text, who text, why text, bulk text default null, old_values json default null
) returns void language plpgsql as $$
declare
    entry bigint;
begin
    if bulk is null then
        insert into _audit (at, action, job_id, subject, who, why, old_values)
        select (select _now()), action, id, subject, _who(who), why, old_values
        from unnest(coalesce(job_ids, '{null}')) id;
    elsif job_ids is distinct from '{}' then
        -- Waiting for this row could deadlock, since the caller has locked jobs.
        select id into entry from _audit where bulk_name = bulk limit 1 for update skip locked;
        if not found then
            insert into _audit (at, action, subject, who, why, bulk_name, job_count)
            values (_now(), action, subject, _who(who), why, bulk, 0) returning id into entry;
        end if;
        with added as (
            insert into _repaired_job (audit_id, job_id) select entry, unnest(job_ids) on conflict do nothing
            returning job_id
        )
        update _audit set job_count = job_count + (select count(*) from added) where id = entry;
    end if;
end $$;

-- For a repair of something other than a job.
create function _record_repair(action text, subject text, who text, why text) returns void
language plpgsql as $$
begin
    perform _commit_durably(), _add_to_audit(action, null, subject, who, why), _announce_repair();
end $$;

-- A command and a job's situation, as `_core_decision` takes them. `place` is its stage, stop or state.
create function _situation(command text, place text, has_run boolean, holds boolean, has_children boolean)
returns text language sql stable return concat_ws(' ', command, place, has_run, holds, has_children);

-- Applies one of the core's commands to each job that exists, and returns an answer for each. `reason`
-- becomes the error of the jobs that this settles.
create function _command_jobs(command text, ids bigint[], reason text default null, with_children boolean default true)
returns table (job_id bigint, answer text, changed boolean) language plpgsql as $$
#variable_conflict use_column
declare
    alike record;
    decided jsonb;
    missed bigint[];
    remaining bigint[] := ids;
begin
    if with_children then
        perform _command_descendants(command, ids);
    end if;
    while remaining <> '{}' loop
        ids := remaining;
        remaining := '{}';
        perform _lock_unmerged_jobs(ids);
        perform from _outcome where job_id = any(ids) and command = 'retry' order by job_id for update;
        perform _lock_merged_jobs(ids);
        for alike in
            with job as (
                select i.id, i.sequence, s.revision, s.incarnation,
                    _situation(command, coalesce(s.stage, s.stop, s.state), s.generation > 0,
                        coalesce((s.options ->> 'hold_on_failure')::boolean, false), s.has_children) as situation,
                    case when command = 'retry' then (select key from _job where id = i.id) end as key
                from _load_situations(ids) s, unnest(s.job_ids, s.sequences) as i (id, sequence)
            ), ordered as (
                -- Retried jobs rejoin their key one at a time, and so in their first order.
                select *, case when key is null then 1 else row_number() over (partition by key order by id)
                    end as turn
                from job
            )
            select revision, incarnation, situation, array_agg(id) as ids, array_agg(sequence) as sequences
            from ordered group by turn, revision, incarnation, situation
            -- Jobs that wait for a key go before its owner, so that it is not passed to one of them meanwhile.
            order by turn, revision
        loop
            decided := _core_decision(alike.situation);
            missed := '{}';
            if decided ? 'target' then
                missed := (_write_decision(
                    (decided || jsonb_build_object(
                        'revision', alike.revision, 'incarnation', alike.incarnation, 'reason', reason))::json,
                    alike.ids, alike.sequences, wait_for_locks => true)).missed;
                remaining := remaining || missed;
            end if;
            return query
            select id, decided ->> 'answer', decided ? 'target'
            from (select unnest(alike.ids) except select unnest(missed)) as answered (id);
        end loop;
    end loop;
end $$;

-- Cancels, retries or fails the jobs, and records each change in the audit.
create function _repair_jobs(
    command text, job_ids bigint[], who text, why text, subject text default null, bulk text default null
) returns table (job_id bigint, answer text) language plpgsql @entry as $$
declare
    answered bigint[];
    answers text[];
    changed_ids bigint[];
begin
    if command is null or command not in ('cancel', 'retry', 'fail') then
        perform _raise_invalid(format('the command must be cancel, retry or fail, not %L', command));
    elsif command <> 'retry' and current_setting('transaction_isolation') <> 'read committed' then
        perform _refuse_unseen_merges(job_ids);
    end if;
    select array_agg(c.job_id), array_agg(c.answer), array_agg(c.job_id) filter (where c.changed)
    into answered, answers, changed_ids
    from _command_jobs(command, array(select distinct unnest(job_ids) order by 1), why) c;
    perform _add_to_audit(command, coalesce(changed_ids, '{}'), subject, who, why, bulk), _announce_repair();
    return query select * from unnest(answered, answers);
end $$;

create function _repair_job(command text, id bigint, who text, why text) returns text language plpgsql as $$
declare
    job_answer text := (select answer from _repair_jobs(command, array[id], who, why));
begin
    if job_answer is null then
        raise no_data_found using message = format('there is no job %s', id);
    end if;
    return job_answer;
end $$;

grant execute on function _repair_jobs to repair;
