-- Making due jobs ready. core/owner.py specifies what happens on a key; this does it for many keys at once.
--
-- A key's lock is its `_key_owner` row. Whoever frees a key, or finds it free, looks for the next job in a
-- later statement. That statement's snapshot has every job whose notice was already deleted.

-- The stage that a job enters, whenever it enters the outbox or moves on in it.
create function _stage_for(waits_for text, is_delayed boolean, has_turn boolean) returns _stage
language sql immutable as $$
    select case
        when waits_for is not null then 'suspended'::_stage
        when is_delayed then 'timer'
        when has_turn then 'ready'
        else 'waiting'
    end
$$;

-- The kind of notice with which a due job tells the relays that it has reached its key.
create function _arrival_notice(on_busy text) returns text language sql immutable as $$
    select case when on_busy in ('replace', 'coalesce') then 'join' else 'admit' end
$$;

-- Gives each key to its oldest waiting job, or frees it. The caller has locked the keys' owner rows. Returns
-- the lanes that gained jobs.
--
-- The oldest job does not get the key yet if a notice of one of the `blocking_kinds` may still displace it,
-- or if a timer that fell due before it has not joined the key.
create function _pass_keys_on(keys text[], blocking_kinds text[] default '{join,wake}') returns json
language plpgsql as $$
declare
    lanes json;
    grouped bigint[];
    -- An older snapshot may hide a job whose notice is already deleted.
    may_miss_jobs boolean := current_setting('transaction_isolation') <> 'read committed';
begin
    with turn as (
        select k.key, o.ctid as owner_row, oldest.ctid is not null as has_waiting,
            chosen.ctid as outbox_row, chosen.job_id
        from unnest(keys) as k (key)
        -- Pass each key on only once in a transaction. Otherwise, cancelling all of a key's jobs would read
        -- the transaction's own dead rows again for each job.
        cross join lateral (
            select ctid, xmin = pg_current_xact_id()::xid and job_id <> 0 and held_at is null as was_passed
            from _key_owner where key = k.key offset 0) o
        left join lateral (
            select ctid, xmin, due_at, wake_by from _outbox where stage = 'waiting' and key = k.key
            order by position, due_at, job_id limit 1) oldest on true
        -- Lock in a second lookup: SKIP LOCKED in the first would skip to a later job.
        left join lateral (
            select ctid, job_id from _outbox where ctid = oldest.ctid and xmin = oldest.xmin and not o.was_passed
                and not exists (
                    select from _notice n
                    where kind in ('join', 'wake') and key = k.key and (kind || '') = any(blocking_kinds)
                        and (oldest.wake_by is null or kind = 'join' or not _is_later_series(n.job_id, oldest.wake_by)))
                and oldest.due_at <= coalesce((
                    select t.due_at from _outbox t where t.stage = 'timer' and t.key = k.key
                    order by t.due_at limit 1), 'infinity')
            for update skip locked) chosen on true
    ), given as (
        update _key_owner o set job_id = turn.job_id, held_at = null
        from turn where o.ctid = turn.owner_row and turn.job_id is not null
    ), freed as (
        delete from _key_owner o using turn where o.ctid = turn.owner_row and turn.job_id is null
    ), postponed as (
        insert into _notice (kind, key) select 'admit', key from turn
        where job_id is null and (has_waiting or may_miss_jobs)
    ), readied as (
        update _outbox e set stage = 'ready', revision = revision + 1
        from turn where e.ctid = turn.outbox_row
        returning task, queue, needs, rank, e.job_id, group_name
    )
    select json_agg(lane), (select array_agg(job_id) from readied where group_name is not null)
    into lanes, grouped from (
        select json_build_array(task, queue, needs, rank, min(job_id)) as lane
        from readied group by task, queue, needs, rank) l;
    if grouped is not null then
        perform _announce_grouped(grouped);
    end if;
    return lanes;
end $$;

-- Gives each of these keys that is free to its oldest waiting job. Returns the lanes that gained jobs.
create function _open_keys(keys text[], blocking_kinds text[] default '{join,wake}') returns json
language plpgsql as $$
declare
    opened text[];
begin
    with found as (
        select k.key, seen.key is not null as is_taken, locked.key is not null as is_locked_here
        from unnest(keys) as k (key)
        left join lateral (select key from _key_owner where key = k.key offset 0) seen on true
        left join lateral (select key from _key_owner where key = seen.key for update skip locked) locked
            on true
    ), created as (
        insert into _key_owner (key, job_id) select key, 0 from found where not is_taken order by key
        on conflict do nothing
        returning key
    ), postponed as (
        -- Someone else has the row and may not have seen the new job, so look again later.
        insert into _notice (kind, key)
        select 'admit', key from found where not is_locked_here except select 'admit', key from created
    )
    select array_agg(key) into opened from created;
    return case when opened is not null then _pass_keys_on(opened, blocking_kinds) end;
end $$;

-- The position of the last job that waits on the key and was due by then; 0 if there is none.
-- Positions rise with due times, so a binary search finds it.
create function _position_at(on_key text, due timestamptz) returns bigint language plpgsql stable as $$
declare
    low bigint := 0;
    high bigint := (select max(position) from _outbox where stage = 'waiting' and key = on_key);
    -- The usual answer is the last job, so that is tried first.
    middle bigint := high;
    probe record;
begin
    while low < high loop
        select position, due_at into probe from _outbox
        where stage = 'waiting' and key = on_key and position >= middle order by position, due_at limit 1;
        if probe.due_at <= due then
            low := probe.position;
        else
            high := middle - 1;
        end if;
        middle := (low + high + 1) / 2;
    end loop;
    return low;
end $$;

-- Makes due timers ready, or puts them among the jobs that wait on their key. It takes the `chosen`
-- ones or, if that is null, the oldest.
create function _fire_timers(max_rows integer, chosen bigint[] default null) returns integer
language plpgsql @entry as $$
declare
    fired_at timestamptz := _now();
    fired integer;
    grouped bigint[];
begin
    with due as (
        select t.ctid as outbox_row,
            t.key is null or exists (
                select from _key_owner o where o.key = t.key and o.job_id = t.job_id offset 0) as has_turn
        from (
            select * from (
                select ctid, key, job_id from _outbox
                where chosen is null and stage = 'timer' and due_at <= fired_at
                order by due_at limit max_rows for update skip locked) oldest
            union all
            select e.ctid, e.key, e.job_id from unnest(chosen) as i (id), lateral (
                select ctid, key, job_id, stage, due_at from _outbox where job_id = i.id
                offset 0 for update skip locked) e
            where e.stage = 'timer' and e.due_at <= fired_at
        ) t
    ), moved as (
        update _outbox e set stage = _stage_for(null, false, has_turn), waits_for = null, revision = revision + 1,
            -- Just behind the jobs that were due before it, however late this runs.
            position = case when has_turn then position else _position_at(e.key, e.due_at) end
        from due where e.ctid = due.outbox_row
        returning e.job_id, e.key, e.on_busy, e.group_name, has_turn
    ), noticed as (
        insert into _notice (kind, key, job_id)
        select _arrival_notice(on_busy), key, job_id from moved where not has_turn
    )
    select count(*), array_agg(job_id) filter (where group_name is not null) into fired, grouped from moved;
    if grouped is not null then
        perform _announce_grouped(grouped);
    end if;
    return fired;
end $$;

-- Fires due timers and gives free keys to waiting jobs. `handled` is above 0 only if there was progress, so
-- that relays do not spin on a key that an operator has locked.
create function _admit_jobs(max_rows integer, out handled integer, out lanes json)
language plpgsql @entry as $$
declare
    keys text[];
    notices integer;
begin
    handled := _fire_timers(max_rows);
    with taken as (
        delete from _notice where ctid = any(array(
            select ctid from _notice where kind = 'admit' order by kind, id limit max_rows * 5
            for update skip locked))
        returning key
    )
    select array_agg(distinct key), count(*) into keys, notices from taken;
    if keys is not null then
        lanes := _open_keys(keys);
    end if;
    if lanes is not null or notices = max_rows * 5 then
        handled := handled + notices;
    end if;
end $$;

-- The rest does the work of `_admit_jobs` item by item, after the database has refused it. See `ItemWork` in
-- engine/store.py.

create type _due_item as (id bigint, key text, name text);

create function _list_due_timers(max_rows integer, skipped bigint[], skipped_keys text[])
returns setof _due_item language plpgsql stable @entry as $$
declare
    asked_at timestamptz := _now();
begin
    return query
    select job_id, line collate "default", 'job ' || job_id from (
        select job_id, due_at, line from _outbox t, lateral (
            -- A job that has its key waits for no other.
            select case when (select o.job_id from _key_owner o where o.key = t.key) = t.job_id
                then null else t.key end as line) k
        where stage = 'timer' and due_at <= asked_at and job_id <> all(skipped)
            and (line is null or line <> all(skipped_keys))
        order by due_at limit max_rows) due
    order by due_at, job_id;
end $$;

create function _list_key_notices(kinds text[], max_rows integer, skipped bigint[], skipped_keys text[])
returns setof _due_item language plpgsql stable @entry as $$
begin
    return query
    select n.id, n.key collate "default", ('key ' || _quote_pastable(n.key)) collate "default"
    from unnest(kinds) as k (wanted), lateral (
        select id, key from _notice where kind = k.wanted collate "C" and key <> all(skipped_keys)
        order by kind, id limit max_rows) n
    order by n.id;
end $$;

create function _admit_keys(notice_ids bigint[]) returns json language plpgsql @entry as $$
declare
    keys text[];
begin
    with taken as (
        delete from _notice where ctid = any(array(
            select ctid from _notice where id = any(notice_ids) for update skip locked))
        returning key
    )
    select array_agg(distinct key) into keys from taken;
    return case when keys is not null then _open_keys(keys) end;
end $$;
