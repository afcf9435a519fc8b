-- Waits. Each is opened once, and its outcome is recorded once, as a checkpoint.

create type _asked_wait as (
    job_id bigint, generation bigint, name text, kind text, subject text, seconds float8, at timestamptz,
    awaited integer, children text
);

-- Opens each wait, and ends it if it can. `children` are as `_append_follow_ups` takes them, but with no
-- IDs. An answer is null if the job must be suspended. Otherwise it is the checkpoint's kind, a space and
-- its result. Once the reply is large, results are left out.
create function _record_waits(
    run_incarnation uuid, job_ids bigint[], sequences bigint[], wait_for_locks boolean, details text,
    children text, out missed bigint[], out locked bigint[], out answers text[]
) language plpgsql @entry @compresses as $$
declare
    fence record := _fence_runs(run_incarnation, job_ids, sequences, wait_for_locks);
    asked _asked_wait[] := array(
        select row(id, generation, name, kind, subject, seconds, at, awaited, requests)::_asked_wait
        from rows from (
            unnest(job_ids), unnest(fence.generations),
            json_to_recordset(('[' || replace(details, e'\x1e', ',') || ']')::json)
                as (name text, kind text, subject text, seconds float8, at timestamptz, awaited integer),
            string_to_table(children, e'\x1e')
        ) as r (id, generation, name, kind, subject, seconds, at, awaited, requests));
begin
    missed := fence.missed;
    locked := fence.locked;
    perform _end_waits(_open_waits(asked));
    answers := array(
        select coalesce(c.kind, case when c.result is not null then 'step' end) || ' ' || case
            when sum(pg_column_size(c.result)) over (order by a.ordinality) <= 1024 * 1024 then c.result::text else '' end
        from unnest(asked) with ordinality a
        left join lateral (select kind, result from _checkpoint where job_id = a.job_id and name = a.name offset 0) c
            on true
        order by a.ordinality);
end $$;

-- Stores the waits that are new, with their children. Returns those that may have an outcome by now.
create function _open_waits(asked _asked_wait[]) returns _wait[] language plpgsql as $$
declare
    opened timestamptz := _now();
    waits _wait[];
    requests text;
    changed text;
begin
    with wanted as (
        select a.* from unnest(asked) a
        where generation is not null
            and not exists (select from _checkpoint where job_id = a.job_id and name = a.name offset 0)
            -- A run that is being cancelled starts no children.
            and (a.awaited = 0 or (select stop from _live_run where job_id = a.job_id) is distinct from 'cancel')
    ), stored as (
        -- The row's lock also makes a repeat of this record wait for the first.
        insert into _wait as w (job_id, name, kind, generation, opened_at, until, subject, awaited)
        select job_id, name, kind, generation, opened,
            -- `at` is on the handler's clock, which a test's `advance` does not move.
            coalesce(at + (select _clock_offset()), opened + make_interval(secs => seconds)), subject, awaited
        from wanted
        on conflict (job_id, name) do update set generation = excluded.generation, subject = excluded.subject
        returning w, xmax = 0 as is_new
    )
    select array_agg(s.w) filter (where (s.w).ended_at is null and not (is_new and a.awaited > 0)),
        string_agg(a.children, ',') filter (where is_new and a.awaited > 0),
        min(format('%L is recorded as a wait for %s', a.name, (s.w).kind)) filter (where a.kind <> (s.w).kind)
    into waits, requests, changed
    from stored s join wanted a on a.job_id = (s.w).job_id;
    if changed is not null then
        perform _raise_invalid(changed || '; give the new wait another name');
    elsif requests is not null then
        perform _append_children(_parse_requests('[' || requests || ']', null), asked);
    end if;
    return waits;
end $$;

create function _append_children(requests _request[], asked _asked_wait[]) returns void language plpgsql as $$
declare
    any_keyed boolean := exists (select from unnest(requests) where key is not null);
    unknown bigint := _find_unknown_prerequisite(requests);
    taken text;
begin
    if unknown is not null then
        perform _raise_invalid(format('a child depends on job %s, and there is no such job', unknown));
    elsif exists (
        select from unnest(asked) a
        where a.awaited > 0 and (select sum(awaited) from _wait where job_id = a.job_id) > 1000000)
    then
        perform _raise_invalid('a job has at most 1,000,000 children; use a batch, or let children have children');
    elsif any_keyed then
        with recursive ancestor (parent, id) as (
            select distinct parent_id, parent_id from unnest(requests) where key is not null
            union all
            select parent, up.job_id from ancestor, lateral (
                select job_id, wait_name from _awaited_job where awaited_id = id order by awaited_id, job_id limit 1) up
            where exists (
                select from _wait where job_id = up.job_id and name = up.wait_name and kind = 'children'
                    and ended_at is null offset 0)
        )
        select format('a child has the key %L, which job %s keeps while it waits for that child; '
            'give the child another key, or none', r.key, o.job_id) into taken
        from unnest(requests) r, lateral (select job_id from _key_owner where key = r.key offset 0) o
        where (r.parent_id, o.job_id) in (table ancestor) limit 1;
        if found then
            perform _raise_invalid(taken);
        end if;
    end if;
    -- Children are accepted even into a full queue.
    perform _append_jobs(requests, any_keyed, array(select name::text from _queue where max_pending is not null));
    insert into _awaited_job
    select r.parent_id, a.name, r.id from unnest(requests) r join unnest(asked) a on a.job_id = r.parent_id
    where a.generation is not null;
    if _try_lock('notify') then
        perform _notify_relays();
    end if;
end $$;

-- Each child's [ID, task, state, result or error], or null while one is pending. A large result is given as
-- null and not copied, since the result of a done job cannot change.
create function _read_children(w _wait) returns json language plpgsql stable as $$
declare
    share integer := greatest(256 * 1024 / greatest(w.awaited, 1), 64);
begin
    if _find_blocker(w) is not null then
        return null;
    end if;
    return (
        select coalesce(json_agg(json_build_array(awaited_id, task, state, case
            when state <> 'done' then left(coalesce(error, ''), case when nth_of_state <= 100 then 65536 else 200 end)
            when result is null then 'null'
            when pg_column_size(result) > share then null
            when octet_length(result::text) <= share then result::text end) order by awaited_id), '[]')
        from (
            select a.awaited_id, j.task, o.*, row_number() over (partition by state order by awaited_id) as nth_of_state
            from _awaited_job a, lateral (select task from _job where id = awaited_id offset 0) j,
                lateral (select state, result, error from _outcome where job_id = awaited_id offset 0) o
            where a.job_id = w.job_id and a.wait_name = w.name) children);
end $$;

-- Records the outcome of each of these waits that has one.
create function _end_waits(waits _wait[]) returns void language plpgsql as $$
declare
    -- Read before the signals are, so that a value which came before the deadline is seen.
    ended timestamptz := _now();
begin
    if waits is null then
        return;
    end if;
    perform _prefer_lz4();
    with taken as (
        update _signal s set read_by = w.name
        from unnest(waits) w, lateral (select * from _next_signal(w) where w.kind = 'signal') n,
            lateral (select ctid from _signal where job_id = n.job_id and id = n.id offset 0) found
        where s.ctid = found.ctid
        returning w.job_id, s.value
    ), outcome as materialized (
        select w.job_id, w.name, w.generation,
            case when w.kind = 'signal' and t.value is null then 'timeout' else w.kind end as kind,
            case when w.kind = 'children' then _read_children(w)
                else coalesce(t.value, case when w.until <= ended then 'null'::json end) end as result
        from unnest(waits) w left join taken t using (job_id)
    ), recorded as (
        insert into _checkpoint (job_id, name, generation, recorded_at, result, kind)
        select job_id, name, generation, ended, result, kind from outcome where result is not null
        returning job_id, name
    )
    update _wait w set ended_at = ended, in_cycle = false
    from recorded r, lateral (select ctid from _wait where job_id = r.job_id and name = r.name offset 0) found
    where w.ctid = found.ctid;
end $$;

-- A retry takes back the outcome that failed the job. A wait for a signal starts afresh, with a new
-- deadline; one for children keeps them.
create function _reopen_waits(jobs _moved_job[], old_states text[]) returns void
language plpgsql @on(jobs_reopened) as $$
begin
    with uncaught as (
        select w.* from unnest(jobs) m, lateral (
            select ctid as wait_row, job_id, name, kind from _wait where job_id = m.job_id and is_uncaught offset 0) w
    ), dropped as (
        delete from _wait where ctid = any(array(select wait_row from uncaught where kind <> 'children'))
    ), reopened as (
        update _wait set ended_at = null, is_uncaught = false
        where ctid = any(array(select wait_row from uncaught where kind = 'children'))
    )
    delete from _checkpoint where ctid = any(array(
        select c.ctid from uncaught u, lateral (
            select ctid from _checkpoint where job_id = u.job_id and name = u.name offset 0) c));
end $$;

-- Deletes the job's waits that have no checkpoint, so that each starts afresh, with new children.
create function _forget_waits(job bigint) returns void language plpgsql as $$
begin
    with gone as (
        delete from _wait w where job_id = job and name <> ''
            and not exists (select from _checkpoint where job_id = job and name = w.name offset 0)
        returning name
    )
    delete from _awaited_job where job_id = job and wait_name = any(array(table gone));
end $$;

create function _wait_labels() returns jsonb language sql immutable @on(view_labels) as $$
    select '{"sleep": {"counts_as": "scheduled"}}'::jsonb
$$;
