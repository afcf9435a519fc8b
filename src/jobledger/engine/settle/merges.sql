-- A job that merged into another settles with it. The other may have merged into a third, and so on. Those that
-- are locked then, or are too many for one statement, get the same end afterwards.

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

-- Those of the jobs that have merged, and the jobs that merged straight into them, which a cancel moves.
create function _merged_jobs_to_lock(ids bigint[]) returns bigint[] language plpgsql as $$
begin
    return array(
        with merged as (
            select id from unnest(ids) id where (select merged_into from _outbox where job_id = id) is not null
        )
        select id from merged
        union
        select e.job_id from merged, lateral (
            select job_id from _outbox where stage = 'merged' and merged_into = merged.id offset 0) e);
end $$;

-- It locks in the order of IDs: two callers that followed a chain from different places could deadlock.
create function _lock_merged_jobs(ids bigint[]) returns void language plpgsql as $$
declare
    wanted bigint[];
begin
    loop
        wanted := _merged_jobs_to_lock(ids);
        exit when wanted = '{}';
        begin
            perform from _outbox where job_id = any(wanted) order by job_id for update;
            exit when not exists (select unnest(_merged_jobs_to_lock(ids)) except select unnest(wanted));
            raise no_data_found;
        exception when no_data_found then
            -- A chain changed meanwhile. This gives the locks back, so that all can be taken in order.
        end;
    end loop;
end $$;

-- Locks the jobs that merged straight into this one, or returns false if someone else has one of them.
create function _try_lock_merged_jobs(target bigint) returns boolean language plpgsql as $$
declare
    merged bigint[] := array(select job_id from _outbox where stage = 'merged' and merged_into = target);
begin
    return cardinality(merged) = (
        select count(*) from (select from _outbox where job_id = any(merged) for update skip locked) locked);
end $$;

create function _has_merged_jobs(target bigint) returns boolean language plpgsql as $$
begin
    return exists (select from _outbox where stage = 'merged' and merged_into = target);
end $$;

create function _drop_reservations(jobs _moved_job[]) returns void language plpgsql as $$
begin
    delete from _key_reservation where ctid = any(array(
        select v.ctid from unnest(jobs) m, lateral (
            select ctid from _key_reservation where key = m.key and job_id = m.job_id offset 0) v));
end $$;

-- Takes out of the outbox the jobs that merged into these, each with the result that it gets. It takes up to
-- 5,000 jobs or 8 MB of results, and none that is locked. The rest is noted in `_unfinished_merge`.
create function _take_merged_jobs(settled _unfinished_merge[]) returns _moved_job[] language plpgsql as $$
declare
    max_rows integer := (
        select least(5000, 1 + 8000000 / max(1 + coalesce(octet_length(result), octet_length(error), 0)))
        from unnest(settled));
    merged _moved_job[];
begin
    with recursive chain as (
        select job_id, 'coalesce' as on_busy, target, result, error, null::tid as outbox_row from unnest(settled)
        union all
        select e.job_id, e.on_busy, chain.target, chain.result, chain.error, e.ctid from chain, lateral (
            -- A job that was retried has no `on_busy`. The jobs that merged into it share its earlier end.
            select ctid, job_id, on_busy from _outbox
            where stage = 'merged' and merged_into = chain.job_id and chain.on_busy = 'coalesce'
            for update skip locked) e
    ), gone as (
        delete from _outbox e using (select * from chain where outbox_row is not null limit max_rows) c
        where e.ctid = c.outbox_row
        returning row(
            e.job_id, 0, e.task, e.queue, e.key, e.on_busy, e.batch_id, 0, 0, 0, 0, 0, null, null,
            c.target, c.result, c.error, null, null)::_moved_job as job
    )
    select array_agg(job) into merged from gone;

    insert into _unfinished_merge (job_id, target, revision, state, reason, result, error)
    select job_id, target, (settled[1]).revision, (settled[1]).state, (settled[1]).reason, result, error
    from (
        select job_id, target, result, error from unnest(settled)
        union all
        select job_id, merged_into, result, error from unnest(merged) where on_busy = 'coalesce' offset 0) ended
    where _has_merged_jobs(job_id)
    on conflict do nothing;
    perform _drop_reservations(merged);
    return merged;
end $$;

-- Returns these jobs, which are about to settle, together with those that merged into them. It also deletes
-- the key reservations of both.
create function _add_merged_jobs(d _decision, jobs _moved_job[]) returns _moved_job[] language plpgsql as $$
declare
    settled _unfinished_merge[];
begin
    -- If B merged into C and B is cancelled, the jobs that merged into B move to C. If C is leaving too, they
    -- move further along the chain.
    with recursive leaving (targets) as materialized (
        select jsonb_object_agg(job_id, merged_into) from unnest(jobs)
        where merged_into is not null and on_busy = 'coalesce'
    ), passed (outbox_row, target) as (
        select behind.ctid, m.merged_into from unnest(jobs) m, lateral (
            select ctid from _outbox where stage = 'merged' and merged_into = m.job_id offset 0) behind
        where m.merged_into is not null and m.on_busy = 'coalesce'
        union all
        select outbox_row, (targets ->> target::text)::bigint from passed, leaving where targets ? target::text
    )
    update _outbox e set merged_into = target from passed, leaving
    where e.ctid = outbox_row and not targets ? target::text;

    perform _drop_reservations(jobs);
    settled := array(
        select row(job_id, job_id, d.revision, d.state, d.reason, result, error)::_unfinished_merge
        from unnest(jobs) where on_busy = 'coalesce' and merged_into is null and _has_merged_jobs(job_id));
    return jobs || case when settled <> '{}' then _take_merged_jobs(settled) end;
end $$;

-- Settles more of the jobs whose target has settled. It reads the `chosen` rows of `_unfinished_merge`, or else
-- the first ones. Returns how many jobs and rows it finished.
create function _finish_merges(max_rows integer, chosen bigint[] default null) returns integer
language plpgsql @entry as $$
declare
    taken bigint[] := array(
        select job_id from _unfinished_merge u
        -- Rows whose jobs are all locked must not keep others from their turn.
        where (chosen is null or job_id = any(chosen)) and (not _has_merged_jobs(job_id) or exists (
            select from _outbox where stage = 'merged' and merged_into = u.job_id for update skip locked))
        order by job_id limit max_rows for update skip locked);
    alike record;
    merged _moved_job[];
    finished integer;
begin
    for alike in
        select revision, state, reason, array_agg(unfinished) as settled
        from (
            select u as unfinished, u.*, sum(size) over (order by job_id) - size as bytes_before
            from _unfinished_merge u, coalesce(octet_length(result), octet_length(error), 0) as size
            where job_id = any(taken)) sized
        where bytes_before < 8000000 group by revision, state, reason
    loop
        merged := _take_merged_jobs(alike.settled);
        continue when merged is null;
        perform _commit_durably(), _settle_jobs(json_populate_record(null::_decision, json_build_object(
            'source', 'outbox', 'target', 'outcome', 'revision', alike.revision, 'state', alike.state,
            'reason', alike.reason)), merged);
        exit;
    end loop;
    delete from _unfinished_merge where job_id = any(taken) and not _has_merged_jobs(job_id);
    get diagnostics finished = row_count;
    return finished + coalesce(cardinality(merged), 0);
end $$;

create function _list_unfinished_merges(max_rows integer, skipped bigint[], skipped_keys text[])
returns setof _due_item language plpgsql stable @entry as $$
begin
    return query
    select job_id, null::text, 'the jobs that merged into job ' || job_id from _unfinished_merge
    where job_id <> all(skipped) order by job_id limit max_rows;
end $$;

-- Names a job that still waits, so that the stall detector sees progress within one row.
create function _due_merges() returns jsonb language plpgsql stable @on(due_work) as $$
begin
    return coalesce((
        select jsonb_build_object('merge', 'job ' || coalesce(
            (select job_id from _outbox where stage = 'merged' and merged_into = u.job_id limit 1), job_id))
        from _unfinished_merge u order by job_id limit 1), '{}');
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
