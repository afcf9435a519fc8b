-- A job that merged into another settles with it. The other may have merged into a third, and so on.

-- Locks those of the jobs that are pending and have not merged.
create function _lock_unmerged_jobs(ids bigint[]) returns void language plpgsql as $$
declare
    locked bigint[];
begin
    -- Repeat for any job that moved between the two tables meanwhile.
    while ids <> '{}' loop
        locked := array(
            select job_id from _outbox where job_id = any(ids) and merged_into is null order by job_id for update);
        locked := locked || array(select job_id from _live_run where job_id = any(ids) order by job_id for update);
        ids := array(
            select id from (select unnest(ids) except select unnest(locked)) as rest (id),
                lateral (select stage from _job_state where job_id = id and source <> 'outcome' limit 1) s
            where s.stage is distinct from 'merged');
    end loop;
end $$;

-- Locks those of the jobs that have merged, and every job that merged into any of them. It locks in the order
-- of IDs: two callers that followed a chain from different places could deadlock.
create function _lock_merged_jobs(ids bigint[]) returns void language plpgsql as $$
declare
    wanted bigint[];
    locked bigint[] := '{}';
begin
    -- Repeat if a chain changed meanwhile.
    loop
        wanted := array(
            with recursive chain (id) as (
                select unnest(ids)
                union
                select e.job_id from chain, lateral (
                    select job_id from _outbox where stage = 'merged' and merged_into = chain.id offset 0) e
            )
            select id from chain where (select merged_into from _outbox where job_id = id) is not null
            except select unnest(locked));
        exit when wanted = '{}';
        locked := locked || array(select job_id from _outbox where job_id = any(wanted) order by job_id for update);
    end loop;
end $$;

-- Locks every job that merged into this one, or returns false if someone else has one of them. Each
-- level of the chain is a new statement, so that none is missed.
create function _try_lock_merged_jobs(target bigint) returns boolean language plpgsql as $$
declare
    targets bigint[] := array[target];
    merged bigint[];
begin
    loop
        merged := array(select job_id from _outbox where stage = 'merged' and merged_into = any(targets));
        if merged = '{}' then
            return true;
        end if;
        targets := array(select job_id from _outbox where job_id = any(merged) for update skip locked);
        if cardinality(targets) < cardinality(merged) then
            return false;
        end if;
    end loop;
end $$;

-- Returns these jobs together with all that merged into them, which it takes out of the outbox. It also
-- deletes the key reservations of both.
create function _add_merged_jobs(jobs _moved_job[]) returns _moved_job[] language plpgsql as $$
declare
    merged _moved_job[];
begin
    -- If B merged into C and B is cancelled, the jobs that merged into B move to C. If C is leaving too, they
    -- move further along the chain.
    with recursive leaving (targets) as materialized (
        select jsonb_object_agg(job_id, merged_into) from unnest(jobs) where merged_into is not null
    ), passed (outbox_row, target) as (
        select behind.ctid, m.merged_into from unnest(jobs) m, lateral (
            select ctid from _outbox where stage = 'merged' and merged_into = m.job_id offset 0) behind
        where m.merged_into is not null
        union all
        select outbox_row, (targets ->> target::text)::bigint from passed, leaving where targets ? target::text
    )
    update _outbox e set merged_into = target from passed, leaving
    where e.ctid = outbox_row and not targets ? target::text;
    with recursive chain as (
        select job_id, job_id as target, result, error, null::tid as outbox_row from unnest(jobs)
        union all
        select e.job_id, chain.target, chain.result, chain.error, e.ctid from chain, lateral (
            select ctid, job_id from _outbox where stage = 'merged' and merged_into = chain.job_id
            offset 0) e
    ), gone as (
        delete from _outbox e using chain where e.ctid = chain.outbox_row
        returning row(
            e.job_id, 0, e.task, e.queue, e.key, e.on_busy, e.batch_id, 0, 0, 0, 0, 0, null, null,
            chain.target, chain.result, chain.error, null, null)::_moved_job as job
    )
    select array_agg(job) into merged from gone;
    delete from _key_reservation where ctid = any(array(
        select v.ctid from unnest(jobs || merged) m, lateral (
            select ctid from _key_reservation where key = m.key and job_id = m.job_id offset 0) v));
    return jobs || merged;
end $$;

-- Above READ COMMITTED, the caller cannot see a job that merges into one of these after its snapshot, and
-- that job would wait for ever. So refuse while a merge is still possible, which is while the join notice
-- exists.
create function _refuse_unseen_merges(job_ids bigint[]) returns void language plpgsql as $$
declare
    target bigint := (
        select min(e.job_id) from unnest(job_ids) as i (id),
            lateral (select * from _outbox where job_id = i.id offset 0) e
        where e.on_busy = 'coalesce' and exists (
            select from _notice where kind = 'join' and key = e.key and job_id = e.job_id offset 0));
begin
    if target is not null then
        raise serialization_failure using message = format(
            'jobs may be merging into job %s unseen by this transaction; repeat it after '
            'begin isolation level read committed', target);
    end if;
end $$;
