-- Counting a batch's members as they end. Each end appends a notice, which a relay adds up later. If
-- members updated the batch's row, they would all queue for it.

create function _count_ended_members(jobs _moved_job[], end_state text, ended timestamptz) returns void
language plpgsql @on(jobs_ended) as $$
begin
    if exists (select from unnest(jobs) where batch_id is not null) then
        insert into _notice (kind, subject_id, state, jobs)
        select 'batch', batch_id, end_state, count(*) from unnest(jobs) where batch_id is not null
        group by batch_id;
    end if;
end $$;

create function _count_reopened_members(jobs _moved_job[], old_states text[]) returns void
language plpgsql @on(jobs_reopened) as $$
begin
    insert into _notice (kind, subject_id, state, jobs)
    select 'batch', m.batch_id, old_states[m.ordinality], -count(*) from unnest(jobs) with ordinality m
    where m.batch_id is not null group by 2, 3;
end $$;

create function _batch_labels() returns jsonb language sql immutable @on(view_labels) as $$
    select '{"batch": {"notice": "report"}}'::jsonb
$$;

create function _list_uncounted_batches(max_rows integer, skipped bigint[], skipped_keys text[])
returns setof _due_item language plpgsql stable @entry as $$
begin
    return query
    with recursive noticed (batch) as (
        select 0::bigint
        union all
        select next.* from noticed, lateral (
            select subject_id from _notice where kind = 'batch' and subject_id > batch
            order by subject_id limit 1) next
    )
    select batch, null::text,
        coalesce((select 'batch ' || _quote_pastable(b.name) from _batch b where b.id = batch), 'a pruned batch')
            collate "default"
    from noticed where batch > 0 and batch <> all(skipped) limit max_rows;
end $$;

-- Adds notices to the counts of their batches, or of the `chosen` ones, and finishes each batch that is
-- sealed and settled. Returns how many it finished.
create function _count_batches(max_batches integer, chosen bigint[] default null) returns integer
language plpgsql @entry as $$
declare
    -- The limit for one batch. The whole call takes ten times as many.
    max_notices constant integer := 20 * max_batches;
    notices_left integer := 10 * max_notices;
    ended record;
    next_id bigint := 0;
    b _batch;
    finished integer := 0;
begin
    while max_batches > 0 and notices_left > 0 loop
        select subject_id into next_id from _notice where kind = 'batch' and subject_id > next_id
        order by subject_id limit 1;
        exit when not found or next_id > all(coalesce(chosen, array[next_id]));
        continue when next_id <> all(chosen);
        perform from _batch where id = next_id for no key update skip locked;
        continue when not found and exists (select from _batch where id = next_id);
        max_batches := max_batches - 1;
        with taken as (
            delete from _notice where ctid = any(array(
                select ctid from _notice where kind = 'batch' and subject_id = next_id
                order by subject_id limit max_notices))
            returning state, jobs
        )
        select count(*) as notices, coalesce(sum(jobs) filter (where state = 'done'), 0) as done,
            coalesce(sum(jobs) filter (where state = 'failed'), 0) as failed,
            coalesce(sum(jobs) filter (where state = 'cancelled'), 0) as cancelled
        into ended from taken;
        update _batch set done = done + ended.done, failed = failed + ended.failed,
            cancelled = cancelled + ended.cancelled
        where id = next_id returning * into b;
        if coalesce(b.newer_mark_at < _now() - interval '10 s', true) and b.done + b.failed + b.cancelled > 0 then
            update _batch
            set older_mark_at = coalesce(newer_mark_at, _now()), newer_mark_at = _now(),
                older_mark = coalesce(newer_mark, done + failed + cancelled), newer_mark = done + failed + cancelled
            where id = next_id;
        end if;
        notices_left := notices_left - ended.notices;
        if ended.notices = max_notices then
            -- A member's end may have been counted without its retry, so look again before finishing.
            insert into _notice (kind, subject_id, state, jobs) values ('batch', next_id, 'done', 0);
            continue;
        end if;

        continue when b.sealed_at is null or b.finished_at is not null;
        if b.final_options is not null and b.final_job_id is null then
            -- It was sealed by 0.1.0.
            b.final_job_id := _accept_final_job(b);
        end if;
        if b.done + b.failed + b.cancelled = b.total then
            perform _commit_durably();
            if b.final_job_id is not null and not _release_final_job(b) then
                insert into _notice (kind, subject_id, jobs) values ('batch', next_id, 0);
                continue;
            end if;
            update _batch set finished_at = _now(), final_arguments = case when may_grow then final_arguments end
            where id = next_id;
            finished := finished + 1;
        end if;
    end loop;
    return finished;
end $$;

create view batches as
select b.id, b.name::text,
    case
        when b.cancelled_at is not null then 'cancelled'
        when b.sealed_at is null then 'open'
        when n.done + n.failed + n.cancelled < b.total then 'sealed'
        else 'finished'
    end as state,
    b.total, b.total - n.done - n.failed - n.cancelled as pending, n.done, n.failed, n.cancelled,
    b.final_options::json ->> 'task' as final_task, b.final_job_id,
    b.created_at, b.sealed_at, b.cancelled_at, b.finished_at,
    case when n.done + n.failed + n.cancelled < b.total and b.older_mark_at is not null then
        greatest(n.done + n.failed + n.cancelled - b.older_mark, 0)
        / greatest(date_part('epoch', (select _read_clock()) - b.older_mark_at), 0.1)
    end as rate,
    (select state from _job_state where job_id = b.final_job_id limit 1) as final_state
from _batch b, lateral (
    select b.done + coalesce(sum(jobs) filter (where state = 'done'), 0)::bigint as done,
        b.failed + coalesce(sum(jobs) filter (where state = 'failed'), 0)::bigint as failed,
        b.cancelled + coalesce(sum(jobs) filter (where state = 'cancelled'), 0)::bigint as cancelled
    from _notice where kind = 'batch' and subject_id = b.id) n;

comment on view batches is 'Each batch, with exact counts of its members.';
comment on column batches.id is 'The batch_id of its members in the view jobs.';
comment on column batches.state is
'open (takes new work), sealed (members are pending), finished (sealed and settled) or cancelled.';
comment on column batches.total is 'Members ever added: pending + done + failed + cancelled.';
comment on column batches.final_task is 'The task of the final job, if it was sealed with one.';
comment on column batches.final_state is 'That of the final job, until it is pruned.';
comment on column batches.final_job_id is 'The final job, which is suspended until finished_at.';
comment on column batches.finished_at is 'When a relay first found it sealed and settled.';
comment on column batches.rate is
'Members settled a second, lately. Null until one has settled, and while none is pending.';

grant select on batches to follow, read, repair;
