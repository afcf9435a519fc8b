-- Reading, cancelling and pruning a batch's members.

create function _find_batch(batch_name text) returns _batch language plpgsql as $$
declare
    b _batch;
begin
    select * into b from _batch where name = batch_name;
    if not found then
        raise no_data_found using message = format(
            'there is no batch %L: nothing has been committed to it, or it was pruned', batch_name);
    end if;
    return b;
end $$;

-- The next IDs of a batch's members. The condition is written so that only `_job_by_batch` can serve it.
create function _page_members(of_batch bigint, after bigint) returns bigint[] language plpgsql as $$
begin
    return array(
        select id from _job where (batch_id, id) > (of_batch, after) and batch_id <= of_batch
        order by batch_id, id limit 2000);
end $$;

-- Raises if members were pruned, so that a reader does not take the rest for the whole batch.
create function _check_not_pruned(b _batch) returns void language plpgsql as $$
begin
    if coalesce(b.finished_at, b.cancelled_at) is not null then
        if b.total > (select count(*) from _job j where j.batch_id = b.id) then
            raise no_data_found using message = format(
                'members of batch %L have been pruned; its snapshot still has their counts', b.name);
        end if;
    end if;
end $$;

-- The next page of members, which ends early once it is large.
create function _read_members(batch_name text, after bigint)
returns table (job_id bigint, task text, state text, args text, result text, error text)
language plpgsql @entry as $$
declare
    b _batch := _find_batch(batch_name);
    bytes bigint := 0;
begin
    for job_id, task, state, args, result, error in
        select j.id, j.task, coalesce(o.state, 'pending'), j.args::text, o.result::text, o.error
        from unnest(_page_members(b.id, after)) as m (id)
        cross join lateral (select * from _job t where t.id = m.id offset 0) j
        left join lateral (select * from _outcome t where t.job_id = m.id offset 0) o on true
    loop
        return next;
        bytes := bytes + octet_length(args) + coalesce(octet_length(result), octet_length(error), 0);
        exit when bytes > 4 * 1024 * 1024;
    end loop;
    if not found then
        perform _check_not_pruned(b);
    end if;
end $$;

-- Cancels the next page of members. `last_id` is null once there is none, and none can be added.
create function _cancel_members(
    batch_name text, after bigint, who text, why text, out last_id bigint, out stopped bigint
) language plpgsql @entry as $$
declare
    b _batch := _find_batch(batch_name);
    members bigint[];
begin
    perform _commit_durably();
    if b.cancelled_at is null then
        -- A running member may keep the batch's row locked until it is cancelled, so wait for the row only
        -- after the last page.
        if _page_members(b.id, after) <> '{}' then
            perform from _batch where id = b.id for no key update skip locked;
        else
            perform from _batch where id = b.id for no key update;
        end if;
        if found then
            -- If an import has reopened it, seal it again, so that its final job runs.
            update _batch
            set cancelled_at = _now(), sealed_at = coalesce(sealed_at, case when final_options is not null then _now() end)
            where id = b.id and cancelled_at is null and finished_at is null;
            if found then
                insert into _notice (kind, subject_id, jobs) select 'batch', b.id, 0 where b.final_options is not null;
                perform _add_to_audit('cancel_batch', null, batch_name, who, why, 'batch ' || b.id);
            end if;
        end if;
    end if;
    members := _page_members(b.id, after);
    last_id := members[cardinality(members)];
    select count(*) into stopped from _repair_jobs('cancel', members, who, why, batch_name, 'batch ' || b.id)
    where answer <> 'already_settled';
end $$;

create function cancel_batch(name text, why text default null, who text default null) returns bigint
language plpgsql @entry as $$
declare
    page record;
    stopped bigint := 0;
begin
    -- This is one transaction, so it must not wait for the batch once it has locked members.
    perform _lock_batch((_find_batch(name)).id);
    page := _cancel_members(name, 0, who, why);
    while page.last_id is not null loop
        stopped := stopped + page.stopped;
        page := _cancel_members(name, page.last_id, who, why);
    end loop;
    return stopped;
end $$;

comment on function cancel_batch is
'Cancels the pending members of a batch, and returns how many. It takes no new work afterwards.';

grant execute on function _read_members, _cancel_members, cancel_batch to follow, repair;

-- The batches whose members may be pruned: nothing can be added, and the final job, which may be
-- retried, is done or pruned.
create view _closed_batch as
select id, coalesce(finished_at, cancelled_at) as ended_at, final_job_id from _batch b
where (finished_at is not null or cancelled_at is not null and final_options is null)
    and not exists (select from _job_state where job_id = b.final_job_id and state <> 'done' offset 0);

create function _find_needed_members(ids bigint[], max_rows integer) returns setof _job_need
language plpgsql stable @on(jobs_needed) as $$
begin
    return query
    select i.id, (select final_job_id from _batch where id = j.batch_id and finished_at is not null)
    from unnest(ids) as i (id), lateral (select batch_id from _job where id = i.id offset 0) j
    where j.batch_id is not null and not exists (select from _closed_batch where id = j.batch_id offset 0);
end $$;

-- Deletes part of one batch whose jobs are all gone. A batch makes a repeated add harmless, as an event ID
-- does for a submit, so it is kept as long as one.
create function _prune_batch(ended_before timestamptz, max_rows integer) returns boolean
language plpgsql @on(prune_other) as $$
declare
    emptied bigint;
begin
    select b.id into emptied
    from _closed_batch s, lateral (select id from _batch where id = s.id for update skip locked) b
    where s.ended_at < ended_before
        and not exists (select from _job where batch_id = s.id offset 0)
        and not exists (select from _job where id = s.final_job_id offset 0)
        and not exists (select from _notice where kind = 'batch' and subject_id = s.id offset 0)
    limit 1;
    if not found then
        return false;
    end if;
    -- With part of its log gone, an import would take old rows for new.
    update _batch set may_grow = false where id = emptied and may_grow;
    delete from _batch_request where ctid = any(array(
        select ctid from _batch_request where batch_id = emptied limit max_rows));
    if not found then
        delete from _batch_log where ctid = any(array(
            select ctid from _batch_log where batch_id = emptied limit max_rows / 20 + 1));
    end if;
    if not found then
        delete from _batch where id = emptied;
    end if;
    return true;
end $$;
