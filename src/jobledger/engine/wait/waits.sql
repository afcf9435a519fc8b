-- A suspended job is in the outbox, and no relay claims it. `waits_for` says what it waits for. The
-- feature that owns that word resumes the job or settles it; cancel works as on any other job. A job
-- with a deadline is a timer meanwhile, and so resumes by itself.

-- What each job of this kind waits for from the start; null for one that a handler runs.
create function _first_wait(kind text) returns text language sql immutable as $$
    select coalesce(
        @each(first_wait)(kind),
        null::text)
$$;

-- A job that no handler runs takes no turn on its key.
create function _turn_key(kind text, key text) returns text language sql immutable as $$
    select case when _first_wait(kind) is null then key end
$$;

-- How the views label each `waits_for` and each kind of notice. An entry may have:
--   waiting_on  the text in `jobs`
--   counts_as   the column of `queues` that counts it
--   effect      the text in `outbox`, for a job
--   notice      the text in `outbox`, for a notice
create function _view_labels() returns jsonb language plpgsql stable @entry as $$
begin
    return '{}'::jsonb
        || @each(view_labels)()
    ;
end $$;

grant execute on function _view_labels to follow, read, repair;

-- Suspends jobs whose outbox rows the caller has locked. A job that has its key keeps it.
create function _suspend_jobs(job_ids bigint[], reason text) returns void language plpgsql as $$
begin
    update _outbox set stage = 'suspended', waits_for = reason, revision = revision + 1
    where job_id = any(job_ids);
end $$;

-- Resumes those of the jobs that wait for `reason` (for anything, if it is null), and returns them. It skips
-- locked jobs. A job that does not have its key goes behind the others that wait for that key.
create function _resume_jobs(job_ids bigint[], reason text) returns bigint[] language plpgsql as $$
declare
    resumed_at timestamptz := _now();
    resumed_ids bigint[];
begin
    with resumed as (
        update _outbox e set revision = revision + 1, waits_for = _first_wait(j.kind), due_at = t.due,
            stage = _stage_for(_first_wait(j.kind), t.due > resumed_at, t.has_turn),
            position = case when t.has_turn then e.position else nextval('_job_id_seq') end,
            -- The expiry counts from when the job first falls due.
            expires_at = j.expires_at + (t.due - e.due_at)
        from (select unnest(job_ids) order by 1) as i (id),
            lateral (
                select ctid, stage, due_at, key from _outbox
                where job_id = i.id and waits_for || '' = coalesce(reason, waits_for) for update skip locked) locked,
            lateral (select kind, expires_at from _job where id = i.id offset 0) j,
            lateral (
                -- For a timer, `due_at` was the wait's deadline, which no longer applies.
                select case when locked.stage = 'timer' then resumed_at else greatest(locked.due_at, resumed_at) end as due,
                    locked.key is null or exists (
                        select from _key_owner o where o.key = locked.key and o.job_id = i.id offset 0) as has_turn
                offset 0) t
        where e.ctid = locked.ctid
        returning e.job_id, e.stage, e.key, e.on_busy, e.expires_at
    ), noticed as (
        insert into _notice (kind, key, job_id)
        select _arrival_notice(on_busy), key, job_id from resumed where stage = 'waiting'
    ), postponed as (
        update _job j set expires_at = r.expires_at
        from resumed r, lateral (select ctid from _job where id = r.job_id and r.expires_at is not null offset 0) found
        where j.ctid = found.ctid
    )
    select array(select job_id from resumed) into resumed_ids;
    perform _announce_grouped(resumed_ids);
    return resumed_ids;
end $$;

-- Settles as done those of the jobs that wait for `reason`. The caller has locked them.
create function _complete_jobs(job_ids bigint[], reason text) returns void language plpgsql as $$
declare
    alike record;
begin
    for alike in
        select e.revision, array_agg(i.id) as ids
        from unnest(job_ids) as i (id),
            lateral (select revision, waits_for from _outbox where job_id = i.id offset 0) e
        where e.waits_for = reason group by e.revision
    loop
        perform _write_decision(
            (_core_decision(_situation('complete', 'suspended', false, false, false))
                || jsonb_build_object('revision', alike.revision))::json,
            alike.ids);
    end loop;
end $$;
