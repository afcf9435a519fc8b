-- A conflict is a new job that may displace earlier ones on its key: by `replace`, by `coalesce`, or
-- by the same wake tag. SQL finds the jobs, and the core decides what becomes of each.

-- Reads the `chosen` join and wake notices, or else the oldest. Each conflict has a new job and:
--   rivals       the jobs that it may displace
--   has_more     whether more jobs wait ahead of it than one call reads
--   other_tasks  the task of each rival that has another task than the new job
--   spared       for a timer with a `max_delay`, the rival that must still run
create function _find_conflicts(
    max_rows integer, chosen bigint[] default null, out notice_ids bigint[], out conflicts json
) language plpgsql @entry as $$
begin
    with taken as (
        (select id, kind, key, job_id from _notice where kind = 'join' and chosen is null
            order by kind, id limit max_rows)
        union all
        (select id, kind, key, job_id from _notice where kind = 'wake' and chosen is null
            order by kind, id limit max_rows)
        union all
        select id, kind, key, job_id from _notice where id = any(chosen)
    ), newcomer as (
        -- Keep only the newest notice for each key and tag or task; it covers the older ones.
        select distinct on (s.kind, s.key, scope, sub.only_tasks) s.kind, s.key, s.job_id, e.on_busy, e.position,
            e.due_at, e.wake_by, j.task, j.wake, sub.only_tasks,
            case when s.kind = 'wake' then j.wake when e.on_busy = 'coalesce' then j.task end as scope
        from taken s
        cross join lateral (select task, wake from _job where id = s.job_id offset 0) j
        left join lateral (select * from _outbox where job_id = s.job_id offset 0) e on true
        left join lateral (select only_tasks from _submitter where job_id = s.job_id offset 0) sub on true
        -- A job that an operator has retried has no `on_busy` any more.
        where s.kind = 'wake' or (e.stage = 'waiting' and e.on_busy is not null)
        order by s.kind, s.key, scope, sub.only_tasks, case when s.kind = 'join' then e.position end desc,
            case when s.kind = 'join' then e.due_at end desc, s.job_id desc
    ), share as (
        select max_rows * 20 / greatest(count(*), 1) + 1 as most from newcomer
    ), found as (
        select n.job_id, n.task, n.key, n.kind, n.on_busy, cardinality(ahead.ids) = share.most as has_more, r.*,
            case when n.kind = 'wake' and n.wake_by is not null then _spared_timer(n.job_id, r.rivals) end as spared
        from newcomer n, share, lateral (
            select array(
                select job_id from _outbox where stage = 'waiting' and key = n.key and n.kind = 'join'
                    -- A job that has run never merges, so it must not count toward the limit.
                    and (n.on_busy <> 'coalesce' or task = n.task and generation = 0)
                    and coalesce(n.only_tasks ? task, true)
                    and (position, due_at, job_id) < (n.position, n.due_at, n.job_id)
                order by position, due_at, job_id limit share.most) as ids
            offset 0) ahead, lateral (
            select coalesce(array_agg(c.job_id), '{}') as rivals,
                json_object_agg(c.job_id, j.task) filter (where j.task <> n.task) as other_tasks
            from (
                select job_id from _key_owner where key = n.key
                union all
                select unnest(ahead.ids)
                union all
                select job_id from (
                    select job_id, key, stage from _outbox
                    where wake is not null and n.kind = 'wake'
                        and hashtextextended(wake, hashtextextended(key, 0))
                            = hashtextextended(n.wake, hashtextextended(n.key, 0))
                    offset 0) tagged
                where key = n.key and stage in ('waiting', 'timer')
            ) c, lateral (select task, wake from _job where id = c.job_id offset 0) j
            where coalesce(n.only_tasks ? j.task, true) and case
                -- A newer timer whose submitter is limited to some tasks is left to its own notice.
                when n.kind = 'wake' then j.wake = n.wake and (c.job_id <= n.job_id
                    or (select only_tasks from _submitter where job_id = c.job_id) is null)
                when n.on_busy = 'coalesce' then j.task = n.task
                else true end
            offset 0) r
    )
    select (select array_agg(id) from taken), (select json_agg(f order by job_id) from found f)
    into notice_ids, conflicts;
end $$;

-- Deletes the notices, except on keys that still have a conflict, and lets their keys' next jobs start.
create function _close_conflicts(notice_ids bigint[], undecided_keys text[]) returns json
language plpgsql @entry as $$
declare
    keys text[];
begin
    with closed as (
        delete from _notice where ctid = any(array(
            select s.ctid from unnest(notice_ids) as i (id), lateral (
                select ctid from _notice where id = i.id and key <> all(undecided_keys)
                for update skip locked) s))
        returning key
    )
    select array_agg(distinct key) into keys from closed;
    -- Newer joins do not block the key again, or a steady stream of them would starve it.
    return case when keys is not null then _open_keys(keys, '{wake}') end;
end $$;
