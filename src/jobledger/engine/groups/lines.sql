-- Adding groups to their lines, and bringing blocked groups back, through notices and timers.
--
-- A notice commits with the change that it reports, and is read under the task's lock. So if a claim drops or
-- blocks a turn without having seen a change, that change's notice is still there to bring the turn back.

-- `Needs.GROUP`.
create function _group_need() returns smallint language sql immutable as $$
    select 4::smallint
$$;

create function _is_grouped(needs smallint) returns boolean language sql immutable as $$
    select needs & _group_need() <> 0
$$;

create function _group_lane_id(group_name text, task text, queue text, needs smallint) returns bigint
language sql immutable as $$
    select hashtextextended(group_name, _lane_id(task, queue, needs))
$$;

-- Whatever makes a job with a group ready must call this, or the job is never claimed. Jobs with no group are
-- ignored.
create function _announce_grouped(job_ids bigint[]) returns void language plpgsql as $$
begin
    insert into _group_notice (kind, task, queue, needs, group_name, rank, job_id)
    select 'ready', * from (
        select distinct on (group_name, task, queue, needs) task, queue, needs, group_name, rank, job_id
        from unnest(job_ids) as i (id), lateral (
            select stage, task, queue, needs, group_name, rank, job_id from _outbox where job_id = i.id offset 0) e
        where stage = 'ready' and group_name is not null and queue <> ''
        order by group_name, task, queue, needs, rank, job_id) first_job
    order by job_id;
end $$;

-- Takes the task's lock, or returns false. Relays keep it for one statement, so a short wait is quicker than
-- trying again later.
create function _lock_groups(task_name text) returns boolean language plpgsql set lock_timeout = '20ms' as $$
begin
    perform pg_advisory_xact_lock(_lock_id('limit ' || task_name));
    return true;
exception when lock_not_available or deadlock_detected then
    return false;
end $$;

-- Gives each of these groups a turn, or lowers the cursor of the one that it has. With `unblocks`, a
-- blocked turn comes back to its line.
create function _join_lines(task_name text, turns _group_notice[], unblocks boolean) returns void
language plpgsql as $$
declare
    lane record;
begin
    for lane in select queue, needs, array_agg(t) as turns from unnest(turns) t group by queue, needs loop
        with placed as (
            insert into _group_turn as t (group_name, task, queue, needs, rank, job_id, round, place)
            select distinct on (group_name) group_name, task_name, queue, needs, rank, job_id, coalesce((
                select l.open_round from _group_line l
                where l.task = task_name and l.queue = lane.queue and l.needs = lane.needs), 0), job_id
            from unnest(lane.turns) order by group_name, rank, job_id
            on conflict (group_name, task, queue, needs) do update set
                rank = excluded.rank, job_id = excluded.job_id,
                round = case when unblocks then excluded.round else t.round end,
                place = case when unblocks then excluded.place else t.place end,
                blocked_by = case when not unblocks then t.blocked_by end,
                blocked_until = case when not unblocks then t.blocked_until end
            where unblocks or (excluded.rank, excluded.job_id) < (t.rank, t.job_id)
            returning rank, round, place, job_id, blocked_by
        )
        insert into _group_line as l (task, queue, needs, rank, round, place, job_id)
        select task_name, lane.queue, lane.needs, rank, round, place, job_id
        from placed where blocked_by is null order by rank, round, place limit 1
        on conflict (task, queue, needs) do update set
            rank = excluded.rank, round = excluded.round, place = excluded.place, job_id = excluded.job_id
        where l.rank is null or (excluded.rank, excluded.round, excluded.place) <= (l.rank, l.round, l.place);
    end loop;
end $$;

-- Gives back to a group's rate one run that was claimed but never started. It subtracts from the first row
-- dated at or after the claim. If that is another claim's row, the limit errs on the safe side.
create function _refund_start(released _group_notice) returns void language plpgsql as $$
declare
    asked_at timestamptz := _now();
    later _group_start[];
begin
    with gone as (
        delete from _group_start s
        where group_name = released.group_name and task = released.task and at >= released.claimed_at + interval '25 ms'
            and released.claimed_at + (expires_at - at) > asked_at
        returning s as start, at, total
    )
    select array_agg(start order by at, total) into later from gone;
    insert into _group_start (group_name, task, at, expires_at, total, starts)
    select group_name, task, at, expires_at, total - 1, starts - (ordinality = 1)::integer
    from unnest(later) with ordinality where ordinality > 1 or starts > 1;
end $$;

-- One page of an `all_changed` notice: the task's blocked groups among the next `max_rows` turns of all tasks.
-- If there are more turns, it leaves a notice for the next page.
create function _page_blocked_groups(
    task_name text, after_name text, max_rows integer, out names text[], out has_more boolean
) language plpgsql as $$
declare
    last_name text;
begin
    select array_agg(group_name) filter (where task = task_name and blocked_by is not null), max(group_name),
        count(*) = max_rows
    into names, last_name, has_more from (
        select group_name, task, blocked_by from _group_turn where group_name > after_name collate "C"
        order by group_name limit max_rows) page;
    if has_more then
        -- The page may have ended before this group's turn in the task.
        names := names || last_name;
        insert into _group_notice (kind, task, group_name) values ('all_changed', task_name, last_name);
    end if;
end $$;

-- Applies the task's notices from `first_id` on, and its due timers. The caller has the task's lock. Returns
-- how many of them may have changed a line, or `max_rows` if there may be more.
create function _update_lines(task_name text, first_id bigint, max_rows integer) returns integer
language plpgsql as $$
declare
    asked_at timestamptz := _now();
    arrived _group_notice[];
    ended text[];
    changed text[];
    released _group_notice[];
    returning_turns _group_notice[];
    all_changed_after text;
    page record;
    has_more boolean;
begin
    with taken as (
        delete from _group_notice n where ctid = any(array(
            select ctid from _group_notice where task = task_name and id >= first_id order by task, id limit max_rows))
        returning n as notice, kind, group_name
    )
    select array_agg(notice) filter (where kind = 'ready'), array_agg(group_name) filter (where kind = 'ended'),
        array_agg(group_name) filter (where kind in ('changed', 'released')),
        array_agg(notice) filter (where kind = 'released'),
        min(coalesce(group_name, '')) filter (where kind = 'all_changed'), count(*) = max_rows
    into arrived, ended, changed, released, all_changed_after, has_more from taken;
    if released is not null then
        perform _refund_start(notice) from unnest(released) notice;
    end if;
    if arrived is not null then
        perform _join_lines(task_name, arrived, false);
    end if;
    if task_name = '' and changed is not null then
        -- Copy the notice to every task, including one whose first line has not committed yet.
        insert into _group_notice (kind, task, group_name)
        select 'changed', task, name
        from unnest(changed) name, (
            select task from _group_line union select task from _group_work union select t.name from _task t) grouped
        where task <> '';
    end if;
    if all_changed_after is not null then
        page := _page_blocked_groups(task_name, all_changed_after, max_rows);
        changed := changed || page.names;
        has_more := has_more or page.has_more;
    end if;

    returning_turns := array(
        select row(null, job_id, rank, needs, null, task, group_name, queue, null)::_group_notice from (
            (select * from _group_turn where task = task_name and blocked_until <= asked_at
                order by task, blocked_until limit max_rows)
            union all
            select t.*
            from (select unnest(ended), false union select unnest(changed), true) as n (name, has_changed),
                lateral (select * from _group_turn where group_name = n.name collate "C" and task = task_name offset 0) t
            where t.blocked_by = 'group_concurrency' or (n.has_changed and t.blocked_by is not null)) turn);
    if returning_turns <> '{}' then
        perform _join_lines(task_name, returning_turns, true);
    end if;
    return case when has_more then max_rows
        else coalesce(cardinality(arrived), 0) + coalesce(cardinality(changed), 0) + cardinality(returning_turns) end;
end $$;

-- `_update_lines` for only the newest notices, so that a new group does not wait behind a backlog of them.
create function _apply_newest_notices(task_name text) returns integer language plpgsql as $$
begin
    return _update_lines(task_name, coalesce(pg_sequence_last_value('_group_notice_id_seq'), 0) - 1000, 1001);
end $$;

-- For each task, its oldest notice and its next timer.
create view _group_work as
with recursive noticed as (
    (select task, id from _group_notice order by task, id limit 1)
    union all
    select next.* from noticed, lateral (
        select task, id from _group_notice where task > noticed.task order by task, id limit 1) next
), timer as (
    (select task, job_id, blocked_until from _group_turn where blocked_until is not null
        order by task, blocked_until limit 1)
    union all
    select next.* from timer, lateral (
        select task, job_id, blocked_until from _group_turn where blocked_until is not null and task > timer.task
        order by task, blocked_until limit 1) next
)
select task, 'notice ' || id as item, '-infinity'::timestamptz as due_at from noticed
union all
select task, 'job ' || job_id, blocked_until from timer where blocked_until < 'infinity';

-- Updates the lines of all tasks that have notices or due timers. Claims do this too, but only for the newest
-- notices of their own task. Returns the lines that have a turn.
create function _admit_groups(max_rows integer, out handled integer, out lanes json) language plpgsql @entry as $$
declare
    tasks text[] := array(
        select task from _group_work where due_at <= (select _now()) group by task order by random());
    task_name text;
begin
    handled := 0;
    foreach task_name in array tasks loop
        exit when handled >= max_rows;
        if _lock_groups(task_name) then
            handled := handled + _update_lines(task_name, 0, max_rows) + _apply_newest_notices(task_name);
        end if;
    end loop;
    select json_agg(json_build_array(task, queue, needs, rank, job_id)) into lanes
    from _group_line where rank is not null and task = any(tasks);
end $$;

-- Whether a group of the lane has a ready job but is blocked by a limit. Unlike a pause, that ends by itself.
create function _has_limited_group(task_name text, queue_name text, lane_needs smallint) returns boolean
language plpgsql stable set enable_sort = off as $$
begin
    return exists (
        select from _group_turn t
        where task = task_name and queue = queue_name and needs = lane_needs and blocked_until is not null and exists (
            select from _outbox e
            where stage = 'ready' and e.group_name is not null
                and _group_lane_id(e.group_name, e.task, e.queue, e.needs)
                    = _group_lane_id(t.group_name, t.task, t.queue, t.needs)
            order by rank, job_id offset 0)
        order by task, blocked_until offset 0);
end $$;

-- Forgets the starts that have left their window. Returns whether more are left.
create function _forget_group_starts(max_rows integer) returns boolean language plpgsql @entry as $$
declare
    asked_at timestamptz := _now();
    task_name text;
    forgotten integer;
begin
    -- After the clock has stepped back, the starts would fill their windows until it caught up.
    for task_name in select distinct task from _group_line where served_at > asked_at + interval '5 s' loop
        continue when not _lock_groups(task_name);
        update _group_start set at = asked_at, expires_at = asked_at + (expires_at - at)
        where task = task_name and at > asked_at;
        update _group_line set served_at = asked_at where task = task_name;
        insert into _group_notice (kind, task) values ('all_changed', task_name);
    end loop;
    delete from _group_start where ctid = any(array(
        select ctid from _group_start where expires_at < asked_at order by expires_at limit max_rows
        for update skip locked));
    get diagnostics forgotten = row_count;
    return forgotten = max_rows;
end $$;

-- Deletes lines that have been empty and unused for an hour. A line stays while a limit blocks one of its
-- groups, for `_is_work_coming`. A paused group makes its line again when it is resumed.
create function _forget_group_lines(max_rows integer) returns void language plpgsql @entry as $$
declare
    used_by timestamptz := _now() - interval '1 hour';
    unused _group_line;
begin
    for unused in
        select * from _group_line l
        where rank is null and served_at < used_by and not exists (
            select from _group_turn t
            where t.task = l.task and t.queue = l.queue and t.needs = l.needs and blocked_until is not null
            order by t.task, blocked_until offset 0)
        limit max_rows
    loop
        continue when not _try_lock('limit ' || unused.task);
        delete from _group_line
        where task = unused.task and queue = unused.queue and needs = unused.needs and rank is null and served_at < used_by;
    end loop;
end $$;
