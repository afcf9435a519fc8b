-- Jobs that wait for other jobs: for their prerequisites before they start, or for their children.

-- The first pending job of a wait, from this ID on. BETWEEN makes the planner use the primary key for the
-- order. With = it could use the other index, and read the jobs of every wait.
create function _first_pending(waiter bigint, name text, from_id bigint) returns bigint
language plpgsql stable as $$
begin
    return (
        select awaited_id from _awaited_job a
        where job_id = waiter and wait_name between name and name and awaited_id >= from_id
            and not exists (select from _outcome where job_id = a.awaited_id offset 0)
        order by wait_name, awaited_id limit 1);
end $$;

-- Any pending job of a wait, or null. It starts at the last blocker, so that each child is read once. If it
-- finds none, it reads from the start, since an earlier job may have been retried.
create function _find_blocker(w _wait) returns bigint language sql stable as $$
    select coalesce(
        _first_pending(w.job_id, w.name, coalesce(w.blocker, 0)),
        case when w.blocker is not null then _first_pending(w.job_id, w.name, 0) end)
$$;

create view _pending_child as
select w.job_id, a.awaited_id as child_id
from _wait w, lateral (
    select awaited_id from _awaited_job where job_id = w.job_id and wait_name = w.name offset 0) a
where w.ended_at is null and w.kind = 'children'
    and not exists (select from _outcome where job_id = a.awaited_id offset 0);

-- The first prerequisite of these requests that does not exist. The others are kept from pruning until
-- the transaction ends.
create function _find_unknown_prerequisite(requests _request[]) returns bigint language plpgsql as $$
begin
    return (
        select min(wanted) from (select distinct unnest(depends_on) from unnest(requests)) as p (wanted)
        where not exists (select from _job where id = wanted for key share));
end $$;

-- For jobs that have just been stored.
create function _await_prerequisites(requests _request[]) returns void language plpgsql as $$
begin
    with dependant as (
        select id, array(select distinct unnest(depends_on)) as prerequisites
        from unnest(requests) where depends_on <> '{}'
    ), opened as (
        insert into _wait (job_id, name, kind, generation, opened_at, awaited)
        select id, '', 'prerequisites', 0, (select _now()), cardinality(prerequisites) from dependant
    ), awaited as (
        insert into _awaited_job select id, '', unnest(prerequisites) from dependant
    ), noticed as (
        insert into _notice (kind, job_id) select 'review', id from dependant
    )
    update _outbox set stage = 'suspended', waits_for = 'prerequisites', expires_at = null
    where job_id = any(array(select id from dependant));
end $$;

-- Why a dependant can never start, if it cannot.
create function _explain_bad_prerequisite(dependant bigint) returns text language plpgsql stable as $$
begin
    return (
        select format('it depends on job %s, which %s', a.awaited_id,
            case s.state when 'failed' then 'failed' when 'cancelled' then 'was cancelled' else 'does not exist' end)
        from _awaited_job a left join lateral (select state from _job_state where job_id = a.awaited_id limit 1) s on true
        where a.job_id = dependant and a.wait_name <= '' and coalesce(s.state not in ('pending', 'done'), true)
        order by a.wait_name, a.awaited_id limit 1);
end $$;

-- Leaves a notice for whatever waits for these ended jobs. Two waiters of each job are enough to read: it has
-- at most one parent, whose ID is lower than its dependants'. One notice stands for all dependants.
create function _request_reviews(jobs _moved_job[], end_state text, ended timestamptz) returns void
language plpgsql @on(jobs_ended) as $$
declare
    has_noticed boolean;
begin
    -- An older snapshot may hide a dependant that has been reviewed already.
    if current_setting('transaction_isolation') <> 'read committed' then
        insert into _notice (kind, subject_id) select 'dependants', job_id from unnest(jobs);
    end if;
    if not exists (select from _awaited_job) then
        return;
    end if;
    insert into _notice (kind, job_id, subject_id)
    select distinct case when a.wait_name = '' then 'dependants' else 'review' end,
        case when a.wait_name <> '' then a.job_id end, case when a.wait_name = '' then m.job_id end
    from unnest(jobs) m, lateral (
        select job_id, wait_name from _awaited_job where awaited_id = m.job_id order by awaited_id, job_id limit 2) a
    -- One probe of the whole range of IDs usually saves a probe for each job.
    where (
        select exists (select from _awaited_job where awaited_id between low and high offset 0)
        from (select min(job_id), max(job_id) from unnest(jobs)) as ids (low, high));
    has_noticed := found;
    if end_state = 'cancelled' then
        -- A cancelled job may still have pending children: if it kept its key, or had only just submitted
        -- them.
        insert into _notice (kind, job_id, state) select 'review', job_id, end_state from unnest(jobs) m
        where generation > 0 and exists (select from _pending_child where job_id = m.job_id offset 0);
    end if;
    -- A repair announces itself, and may be in a transaction that cannot send NOTIFY.
    if has_noticed and (jobs[1]).sequence is not null and _try_lock('notify') then
        perform _announce_repair();
    end if;
end $$;

-- Gives the command to the jobs' children too, and to theirs: a cancel to those that are pending, and a
-- retry to those that did not succeed. The deepest go first, so that most parents can be cancelled at
-- once. Relays cancel those past the first 10,000.
create function _command_descendants(command text, ids bigint[]) returns void language plpgsql as $$
declare
    descendants bigint[];
    depths integer[];
    level bigint[];
begin
    if command not in ('cancel', 'retry') or not exists (select from _awaited_job) then
        return;
    end if;
    with recursive given (id) as (select unnest(ids)), found (id, depth) as (
        select id, 0 from given where _passes_command_on(command, id)
        union all
        select a.awaited_id, found.depth + 1
        from found, lateral (
            select name from _wait
            where job_id = found.id and kind = 'children' and (ended_at is null or is_uncaught) offset 0) w,
            lateral (select awaited_id from _awaited_job where job_id = found.id and wait_name = w.name offset 0) a
        where _passes_command_on(command, a.awaited_id) and a.awaited_id not in (table given)
    )
    select array_agg(id), array_agg(depth) into descendants, depths
    from (select * from found where depth > 0 limit case when command = 'cancel' then 10000 end) d;
    if descendants is null then
        return;
    end if;
    perform _lock_unmerged_jobs(ids || descendants);
    for level in select array_agg(id) from unnest(descendants, depths) as d (id, depth) group by depth order by depth desc
    loop
        perform _command_jobs(command, level, case when command = 'cancel' then _orphan_reason() end, false);
    end loop;
end $$;

create function _passes_command_on(command text, id bigint) returns boolean language plpgsql stable as $$
begin
    return coalesce((select command = 'retry' and state <> 'done' from _outcome where job_id = id), command = 'cancel');
end $$;

create function _orphan_reason() returns text language sql immutable
return 'its parent was cancelled';

-- What a `jobs_needed` hook returns: the job must be kept for as long as `needed_by` is. If that is null,
-- the job must be kept in any case.
create type _job_need as (job_id bigint, needed_by bigint);

-- A job is needed by each job that waits for it and is not done, since that one may be retried. Past
-- `max_rows` of those, a job is simply kept.
create function _find_awaited_jobs(ids bigint[], max_rows integer) returns setof _job_need
language plpgsql stable @on(jobs_needed) as $$
declare
    awaited bigint;
    waiters bigint[];
begin
    for awaited in
        select id from unnest(ids) as i (id)
        where (select exists (select from _awaited_job)) and exists (select from _awaited_job where awaited_id = i.id offset 0)
    loop
        waiters := array(
            select job_id from _awaited_job a
            where awaited_id = awaited
                and not exists (select from _outcome where job_id = a.job_id and state = 'done' offset 0)
            order by awaited_id, job_id limit greatest(max_rows, 0) + 1);
        max_rows := max_rows - cardinality(waiters);
        if max_rows < 0 and waiters <> '{}' then
            waiters := '{null}';
        end if;
        return query select awaited, unnest(waiters);
    end loop;
end $$;

create view awaited_jobs as
select job_id, nullif(wait_name, '')::text as wait, awaited_id from (table _awaited_job) read_only;

comment on view awaited_jobs is 'The children and the prerequisites of each job.';
comment on column awaited_jobs.wait is 'The call or gather that submitted the child; null for a prerequisite.';

grant select on awaited_jobs to read, repair;
