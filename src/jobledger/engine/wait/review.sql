-- A review finds out whether a suspended job can go on.
--
-- Each suspension leaves a notice in its own transaction, and so does whatever may end a wait. A review
-- deletes the notice, and reads the wait in a later statement. So if a suspension and a signal race, the
-- review of whichever commits last sees both.

create function _take_notices(of_kind text, max_rows integer, chosen bigint[]) returns setof _notice
language plpgsql as $$
begin
    return query
    delete from _notice where ctid = any(case when chosen is null
        then array(select ctid from _notice where kind = of_kind order by kind, id limit max_rows)
        else array(select ctid from _notice where id = any(chosen) and kind || '' = of_kind) end)
    returning *;
end $$;

-- Turns notices of ended jobs into review notices for their dependants, a page at a time. The `job_id` of a
-- `dependants` notice is the last dependant of the previous page.
create function _request_dependants_reviews(max_rows integer, chosen bigint[]) returns integer language plpgsql as $$
declare
    taken _notice[] := array(select n from _take_notices('dependants', max_rows, chosen) n);
    share integer := 5 * max_rows / greatest(cardinality(taken), 1);
begin
    if taken <> '{}' then
        insert into _notice (kind, job_id, subject_id)
        select added.* from unnest(taken) n,
            lateral (
                select array(
                    select job_id from _awaited_job
                    where awaited_id = n.subject_id and job_id > coalesce(n.job_id, 0)
                    order by awaited_id, job_id limit share) as ids
                offset 0) page,
            lateral (
                select 'review', unnest(ids), null::bigint
                union all
                select 'dependants', ids[share], n.subject_id where cardinality(ids) = share) added;
    end if;
    return cardinality(taken);
end $$;

-- The jobs through which this one waits for itself, if there are at most 64.
create function _find_cycle(first_id bigint, blocker_id bigint) returns bigint[] language plpgsql stable as $$
declare
    path bigint[] := array[first_id];
    next_id bigint := blocker_id;
begin
    while next_id <> all(path) and cardinality(path) < 64 loop
        path := path || next_id;
        next_id := (
            select coalesce(
                e.merged_into,
                (select job_id from _key_owner where key = e.key and job_id <> e.job_id),
                (select blocker from _wait
                    where job_id = e.job_id and ended_at is null and generation = e.generation and kind = e.waits_for))
            from _outbox e where job_id = next_id);
    end loop;
    return case when next_id = first_id then path end;
end $$;

-- Whether each prerequisite has ended, or is sure to leave a notice for this dependant when it ends. A locked
-- one is not sure to: it may be ending now, and have looked for dependants before this one committed.
create function _is_sure_of_notice(dependant bigint) returns boolean language plpgsql as $$
begin
    return not exists (
        select from _awaited_job a
        where job_id = dependant and wait_name = ''
            and not exists (select from _outcome where job_id = a.awaited_id offset 0)
            and not exists (select from _outbox where job_id = a.awaited_id for key share skip locked)
            and not exists (select from _live_run where job_id = a.awaited_id for key share skip locked));
end $$;

-- For those of these jobs that are being cancelled, the jobs to cancel next: first their children, then
-- themselves. Each is [job, revision, reason]. A job that is already cancelled counts only if it is in
-- `outlived`, having just been cancelled. Otherwise a child that an operator retries would be cancelled
-- again.
create function _list_cancels(ids bigint[], outlived bigint[], max_rows integer)
returns table (parent_id bigint, cancel jsonb) language plpgsql stable as $$
begin
    return query
    select i.id, c.item
    from unnest(ids) as i (id), lateral (select stage, state from _job_state where job_id = i.id limit 1) parent,
        lateral (
            select jsonb_build_array(child_id, s.revision, _orphan_reason()) as item
            from _pending_child p, lateral (select * from _job_state where job_id = child_id limit 1) s
            where p.job_id = i.id and s.stop is distinct from 'cancel' and s.stage is distinct from 'stopping'
            union all
            select jsonb_build_array(job_id, revision, stop_reason) from _outbox
            where job_id = i.id and not exists (select from _pending_child where job_id = i.id offset 0)
            offset 0) c
    where parent.stage = 'stopping' or parent.state = 'cancelled' and i.id = any(outlived)
    limit max_rows;
end $$;

-- Reviews the jobs of the `chosen` notices, or else of the oldest, and resumes those that can go on.
-- `cancels` are for the core to decide; their notices stay until that has been written. One relay
-- reviews at a time, so that whichever review closes a cycle sees all of it.
create function _review_waits(
    max_rows integer, chosen bigint[] default null, out handled integer, out lanes json, out cancels jsonb
) language plpgsql @entry as $$
declare
    -- One notice for each job. It has a state only if the job was just cancelled, or a lock postponed it.
    taken _notice[];
    noticed bigint[];
    locked bigint[];
    -- The jobs to review again because of someone else's lock, and those that others have merged into.
    blocked bigint[];
    targets bigint[];
    -- Those that the budget did not reach. They keep their notices, and so come first next time.
    unreached bigint[] := '{}';
    -- Those that are not suspended, and may be being cancelled.
    others bigint[];
    parents bigint[];
    satisfied bigint[] := '{}';
    dependants bigint[] := '{}';
    resumed bigint[];
    -- How many awaited jobs this review may still read.
    budget integer := 50 * max_rows;
    suspended record;
    w _wait;
    is_sure boolean;
    lost text;
    pending bigint;
begin
    handled := 0;
    if not _try_lock('waits') then
        return;
    end if;
    handled := _request_dependants_reviews(max_rows, chosen);
    taken := array(
        select distinct on (job_id) n from _take_notices('review', max_rows, chosen) n order by job_id, state, id);
    noticed := array(select job_id from unnest(taken) order by id);
    locked := array(
        select id from unnest(noticed) as i (id),
            lateral (select from _outbox where job_id = i.id and waits_for is not null for update skip locked) e);
    others := array(select unnest(noticed) except select unnest(locked));
    -- A job that has merged leaves its waits to its target.
    select array_agg(id) filter (where e.waits_for is not null), array_agg(merged_into) filter (where merged_into > 0)
    into blocked, targets
    from unnest(others) as i (id), lateral (select merged_into, waits_for from _outbox where job_id = i.id offset 0) e;

    select coalesce(jsonb_agg(cancel), '[]'), array_agg(distinct parent_id) into cancels, parents
    from _list_cancels(others, array(select job_id from unnest(taken) where state is not null), 10 * max_rows);
    -- A cancel has yet to be written, and may meet a lock.
    blocked := blocked || parents;
    if jsonb_array_length(cancels) = 10 * max_rows then
        unreached := array(select unnest(others) except select unnest(blocked));
    end if;

    for suspended in
        -- The usual case, a few jobs that are all done, is cheaper to find here than in the loop.
        select e.revision, its.wait, (its.wait).awaited between 1 and 20 and not exists (
            select from _awaited_job a
            where job_id = i.id and wait_name between (its.wait).name and (its.wait).name
                and not exists (select from _outcome where job_id = a.awaited_id and state = 'done' offset 0)
            order by wait_name, awaited_id offset 0) as all_are_done
        from unnest(locked) as i (id),
            lateral (select generation, revision from _outbox where job_id = i.id offset 0) e,
            lateral (
                select _wait as wait from _wait
                where job_id = i.id and ended_at is null and generation = e.generation offset 0) its
    loop
        w := suspended.wait;
        if budget <= 0 then
            unreached := unreached || w.job_id;
            continue;
        end if;
        budget := budget - w.awaited;
        if w.awaited = 0 then
            if false
                or @each(wait_can_end)(w)
            then
                satisfied := satisfied || w.job_id;
            end if;
            continue;
        elsif suspended.all_are_done then
            if w.name = '' then
                dependants := dependants || w.job_id;
            else
                satisfied := satisfied || w.job_id;
            end if;
            continue;
        end if;
        -- One successful check is enough, and a blocker is set only after one.
        is_sure := case when w.name = '' and w.blocker is null then _is_sure_of_notice(w.job_id) else true end;
        -- From one snapshot, so that a prerequisite that fails or is retried is not taken for done.
        select _find_blocker(w), case when w.name = '' then _explain_bad_prerequisite(w.job_id) end into pending, lost;
        if lost is not null then
            cancels := cancels || jsonb_build_array(jsonb_build_array(w.job_id, suspended.revision, lost));
            blocked := blocked || w.job_id;
        elsif pending is null and w.name = '' then
            dependants := dependants || w.job_id;
        elsif pending is null then
            satisfied := satisfied || w.job_id;
        elsif not is_sure then
            blocked := blocked || w.job_id;
        else
            perform _set_blocker(w, pending);
        end if;
    end loop;

    if dependants <> '{}' then
        update _wait set ended_at = (select _now()), in_cycle = false where job_id = any(dependants) and name = '';
    end if;
    resumed := _resume_jobs(satisfied || dependants, null);
    select json_agg(lane) into lanes from (
        select json_build_array(task, queue, needs, rank, min(id)) as lane
        from unnest(resumed) as i (id), lateral (select * from _outbox where job_id = i.id offset 0) e
        where stage = 'ready' group by task, queue, needs, rank) l;
    insert into _notice (kind, job_id, state)
    select 'review', id, max(state) from (select unnest(targets), null union select unnest(blocked), 'locked') as n (id, state)
    group by id order by id;
    if unreached <> '{}' then
        insert into _notice select * from unnest(taken) where job_id = any(unreached);
    end if;
    handled := handled + (
        select count(*) from (select unnest(noticed) except select unnest(targets || blocked || unreached)) done);
end $$;

-- Returns once no review is under way.
create function _await_review() returns void language plpgsql @entry as $$
begin
    perform pg_advisory_xact_lock(_lock_id('waits'));
end $$;

create function _set_blocker(w _wait, pending bigint) returns void language plpgsql as $$
declare
    is_in_cycle boolean := _find_cycle(w.job_id, pending) is not null;
begin
    if (pending, is_in_cycle) is distinct from (w.blocker, w.in_cycle) then
        update _wait set blocker = pending, in_cycle = is_in_cycle where job_id = w.job_id and name = w.name;
    end if;
end $$;

-- For reviewing item by item: see `ItemWork` in engine/store.py. A job's ID serves as the key.
create function _list_wait_notices(max_rows integer, skipped bigint[], skipped_keys text[])
returns setof _due_item language plpgsql stable @entry as $$
begin
    return query
    select n.id, n.job::text, 'job ' || n.job
    from unnest('{dependants,review}'::text[]) as k (wanted), lateral (
        select id, coalesce(subject_id, job_id) as job from _notice
        where kind = k.wanted collate "C" and coalesce(subject_id, job_id)::text <> all(skipped_keys)
        order by kind, id limit max_rows) n
    order by n.id;
end $$;
