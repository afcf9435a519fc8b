-- Claiming. A lane is the ready jobs that share a task, a queue and their needs. Each lane is read from its
-- own cursor, so a lane that is unserved, paused or limited does not delay the others.

create function _lane_id(task text, queue text, needs smallint) returns bigint language sql immutable as $$
    select hashtextextended(queue, hashtextextended(task, needs::bigint))
$$;

-- The first job of each lane.
create view _lane_head as
with recursive head as (
    (select _lane_id(task, queue, needs) as lane, task, queue, needs, rank, job_id, due_at
        from _outbox where stage = 'ready' order by lane, rank, job_id limit 1)
    union all
    select next.* from head, lateral (
        select _lane_id(task, queue, needs) as lane, task, queue, needs, rank, job_id, due_at
        from _outbox where stage = 'ready' and _lane_id(task, queue, needs) > head.lane
        order by lane, rank, job_id limit 1) next
)
select * from head;

-- Everything that a relay may have to do, read from the start of each index.
create function _survey_outbox(asker uuid) returns json language plpgsql @entry as $$
declare
    began timestamptz := clock_timestamp();
    survey record;
begin
    with recursive noticed as (
        (select id, kind, key, job_id, state from _notice order by kind, id limit 1)
        union all
        select next.* from noticed, lateral (
            select id, kind, key, job_id, state from _notice where kind > noticed.kind order by kind, id limit 1) next
    ), timer as (
        select job_id, due_at - _now() as due_in from _outbox where stage = 'timer' order by due_at limit 1
    ), group_work as (
        select item, due_at <= (select _now()) as is_due, due_at from _group_work order by due_at, task limit 1
    )
    select
        (select json_agg(json_build_array(task, queue, needs, rank, job_id)) from (
            select task, queue, needs, rank, job_id from _lane_head where queue = '' or not _is_grouped(needs)
            union all
            select task, queue, needs, rank, job_id from _group_line where rank is not null) head) as lanes,
        case when exists (select from _queue where paused_at is not null or slowed_until > (select _now())) then (
            select json_agg(array[task, queue]) from _lane_head
            where _pause_of((select _read_pauses()), task, queue) is not null) end as paused,
        -- For each kind of work that is due, its oldest item, by which a relay detects a stall. A postponed
        -- notice gets a new ID, so name the waiting job instead where there is one.
        coalesce((
            select jsonb_object_agg(kind, coalesce(
                (select 'job ' || job_id from _outbox where stage = 'waiting' and key = n.key and n.kind = 'admit'
                    order by position, due_at, job_id limit 1),
                case when n.state = 'locked' then 'job ' || n.job_id end, 'notice ' || id))
            from noticed n), '{}')
            || coalesce((select jsonb_build_object('timer', 'job ' || job_id) from timer where due_in <= '0'), '{}')
            || coalesce((select jsonb_build_object('group', item) from group_work where is_due), '{}')
            || @each(due_work)()
        as due_work,
        least((select due_in from timer), (select due_at - _now() from group_work where not is_due)) as next_timer,
        array(select sequence from _notice where kind = 'stop' and incarnation = asker) as stops
    into survey;
    return json_build_array(
        survey.lanes, survey.paused, survey.due_work, date_part('epoch', survey.next_timer),
        survey.stops, date_part('epoch', clock_timestamp() - began));
end $$;

-- For each lane, the ranks of its next jobs from its cursor, and the ID of the first. For a lane with groups
-- it gives only the first rank.
create function _peek_lanes(lanes json, max_rows integer) returns table (ranks integer[], first_job bigint)
language plpgsql stable @entry as $$
begin
    return query
    select coalesce(ahead.ranks, '{}'), ahead.job_ids[1]
    from json_to_recordset(lanes) as l (
            lane integer, task text, queue text, needs smallint, rank integer, job_id bigint, set_aside bigint[]),
        lateral (
            select array_agg(rank) as ranks, array_agg(job_id) as job_ids from (
                (select rank, job_id from _outbox
                    where not _is_grouped(l.needs) and stage = 'ready'
                        and _lane_id(task, queue, needs) = _lane_id(l.task, l.queue, l.needs)
                        and (rank, job_id) >= (l.rank, l.job_id)
                        and (l.set_aside is null or job_id <> all(l.set_aside))
                    order by rank, job_id limit max_rows)
                union all
                select rank, job_id from _group_line
                where _is_grouped(l.needs) and task = l.task and queue = l.queue and needs = l.needs
                    and rank + 0 is not null) e) ahead
    order by l.lane;
end $$;

-- Takes ready jobs, highest priority first, and starts a run of each with the session that the core
-- decided on. It takes at least one job, then stops at `max_bytes`. An incarnation that has ended
-- gets none.
create function _claim_jobs(
    claimer uuid, first_sequence bigint, lanes json, session json, max_bytes bigint
) returns table (
    job_id bigint, sequence bigint, lane integer, rank integer, generation bigint, revision bigint,
    counts integer[], args text, accepted float8, key text, wake text, suppress_reports boolean,
    trace text, bytes_so_far bigint, queue text, context text, "group" text,
    group_limited boolean
) language plpgsql @entry as $$
#variable_conflict use_column
declare
    opened _decision := json_populate_record(null::_decision, session);
    is_agent boolean;
    chosen _chosen_job[];
    ignored text := _commit_durably();
begin
    -- The lock keeps recovery from marking the incarnation cleared while this claim is under way.
    select kind = 'agent' into is_agent from _incarnation
    where id = claimer and ended_at is null and sequence_floor <= first_sequence for key share;
    if not found then
        return;
    elsif strpos(lanes::text, '"call_size"') > 0 then
        -- Only lanes with groups have that field. Choosing their jobs counts the starts against each group's
        -- rate, so wait for any locked table first.
        lock table _job in access share mode;
        lock table _outbox, _live_run, _rate_window in row exclusive mode;
        chosen := _choose_grouped(lanes, max_bytes);
    end if;
    return query
    with lane as materialized (
        select l.*, case
            when _is_grouped(l.needs) then 0
            when exists (select from _queue q where q.name in (l.queue, l.task, 'task:' || l.task))
                and _pause_of((select _read_pauses()), l.task, l.queue) is not null then 0
            when l.concurrency is null and l.rate is null then l.quota
            else least(l.quota, _reserve_room(l.task, l.concurrency, l.rate, l.period))
        end as room
        from json_to_recordset(lanes) as l (
            lane integer, task text, queue text, needs smallint, rank integer, job_id bigint,
            last_rank integer, quota integer, concurrency integer, rate integer, period float8, set_aside bigint[])
    ), clock as materialized (
        -- Read only now, so that no run is dated before a wait for a lock, or before the room for it was found.
        select max(_now()) as claimed_at from lane
    ), found as (
        select e.ctid as outbox_row, lane.lane, e.size, lane.concurrency is not null as fleet_limited,
            null::boolean as group_limited, (select claimed_at from clock), e.job_id as place, e.rank
        from lane, lateral (
            select ctid, size, rank, job_id, expires_at from _outbox
            where stage = 'ready'
                and _lane_id(task, queue, needs) = _lane_id(lane.task, lane.queue, lane.needs)
                and task = lane.task and queue = lane.queue
                and (rank, job_id) >= (lane.rank, lane.job_id) and rank <= lane.last_rank
                and (lane.set_aside is null or job_id <> all(lane.set_aside))
            order by rank, job_id limit lane.room
            for update skip locked) e
        -- After the limit, so that a backlog of expired jobs is not read through.
        where e.expires_at is null or e.expires_at > (select claimed_at from clock)
        union all
        -- These come first, so that `max_bytes` cuts none of them off.
        select *, -2147483648 from unnest(chosen) with ordinality
    ), candidate as (
        select lane, fleet_limited, group_limited, claimed_at, outbox_row,
            first_sequence + row_number() over so_far - 1 as sequence, sum(size) over so_far as bytes_so_far
        from found
        window so_far as (order by rank, lane, place rows unbounded preceding)
    ), taken as (
        delete from _outbox e using candidate c
        where e.ctid = c.outbox_row and c.bytes_so_far - e.size < max_bytes
        returning c.bytes_so_far, c.sequence, c.lane, c.fleet_limited, c.group_limited, c.claimed_at, e.job_id, e.rank,
            e.generation + 1 as generation, e.revision + 1 as revision, e.failures, e.crashes, e.deaths,
            e.interruptions, e.snoozes, e.task, e.queue, e.key, e.on_busy, e.batch_id, e.due_at, e.group_name
    ), started as (
        insert into _live_run (
            job_id, generation, revision, failures, crashes, deaths, interruptions, snoozes, incarnation,
            sequence, seq, started_at, agent, delivery, resource, recovery, external, limited, task,
            queue, key, on_busy, batch_id, due_at, group_name, group_limited)
        select job_id, generation, revision, failures, crashes, deaths, interruptions, snoozes, claimer,
            sequence, opened.seq, claimed_at, opened.agent, opened.delivery, opened.resource,
            opened.recovery, is_agent, fleet_limited, task, queue, key, on_busy, batch_id, due_at,
            group_name, group_limited
        from taken
    ), metered as (
        -- Dated a little late, since handlers start a little after their claim.
        insert into _rate_window (task, at, starts)
        select lane.task, _now() + interval '25 ms', counted.starts
        from lane, lateral (select count(*) as starts from taken where taken.lane = lane.lane) counted
        where lane.rate is not null and counted.starts > 0
    )
    select t.job_id, t.sequence, t.lane, t.rank, t.generation, t.revision,
        case when t.generation > 1 then array[t.failures, t.crashes, t.deaths, t.interruptions, t.snoozes] end,
        j.args::text, date_part('epoch', j.accepted_at), t.key::text collate "default", j.wake,
        j.suppress_reports, j.trace, t.bytes_so_far, t.queue::text collate "default", j.context::text,
        t.group_name collate "default", t.group_limited
    from taken t, lateral (
        select args, accepted_at, wake, suppress_reports, trace, context from _job where id = t.job_id offset 0) j
    order by t.sequence;
end $$;

-- For a claim whose reply was lost: waits until it has ended, or keeps it from starting late.
create function _cancel_claims(claimer uuid, next_sequence bigint) returns void
language plpgsql @entry as $$
begin
    perform from _incarnation where id = claimer for update;
    update _incarnation set sequence_floor = greatest(sequence_floor, next_sequence) where id = claimer;
end $$;

create function _declare_tasks(tasks jsonb) returns void language plpgsql @entry as $$
begin
    insert into _group_notice (kind, task)
    select 'all_changed', key from jsonb_each(tasks), lateral (select options from _task where name = key offset 0) t
    where _group_limits_of(options) is distinct from _group_limits_of(value);
    insert into _task as t (name, queue, options)
    select key, value ->> 'queue', value from jsonb_each(tasks) order by key
    on conflict (name) do update set queue = excluded.queue, options = excluded.options
    where t.options <> excluded.options;
end $$;

-- For jobs that were submitted before any relay had declared their task: names their queue, and gives
-- them the task's priority and expiry.
create function _assign_queue(task_name text, lane_needs smallint, queue_name text, max_rows integer)
returns void language plpgsql @entry as $$
declare
    declared record;
    grouped bigint[];
begin
    select * into declared from _declared_task where declared_name = task_name;
    with assigned as (
        update _outbox set queue = queue_name,
            rank = coalesce(nullif(rank, 0), -declared.declared_priority, 0),
            expires_at = coalesce(expires_at, _expiry(due_at, declared.declared_expires)),
            bounded = exists (select from _queue where name = queue_name and max_pending is not null)
        where ctid = any(array(
            select ctid from _outbox
            where stage = 'ready' and _lane_id(task, queue, needs) = _lane_id(task_name, '', lane_needs)
            order by rank, job_id limit max_rows for update skip locked))
        returning job_id, rank, expires_at, group_name
    ), recorded as (
        update _job j set queue = queue_name, priority = -a.rank, expires_at = a.expires_at
        from assigned a, lateral (select ctid from _job where id = a.job_id offset 0) found
        where j.ctid = found.ctid
    )
    select array_agg(job_id) into grouped from assigned where group_name is not null;
    perform _announce_grouped(grouped);
end $$;

-- Whether this incarnation will soon have work: a retry that is due within `horizon`, a job that waits for
-- its group's limit, or a run to recover. That is a run whose incarnation has ended, or has not renewed its
-- lease since this one started.
create function _is_work_coming(asker uuid, horizon interval) returns boolean
language plpgsql @entry as $$
declare
    me _incarnation := (select i from _incarnation i where id = asker);
    due_by timestamptz := _now() + horizon;
begin
    return exists (
        select from _outbox
        where stage = 'timer' and due_at < due_by and generation > 0
            and me.tasks ? task and (me.queues is null or queue = any(me.queues))
    ) or exists (
        select from _group_line
        where me.tasks ? task and not me.tasks -> task ? 'external'
            and needs & ~me.meets_needs = 0 and (me.queues is null or queue = any(me.queues))
            and _pause_of((select _read_pauses()), task, queue) is null
            and _has_limited_group(task, queue, needs)
    ) or exists (
        select from _live_run
        where me.tasks ? task and (me.queues is null or queue = any(me.queues))
            and incarnation = any(array(
                select id from _incarnation
                where not cleared and id <> asker
                    and (ended_at is not null or renewed_at < me.started_at))));
end $$;
