-- Choosing the jobs of a claim from a line. A claim reads only the first turns, and a few jobs of each. A
-- group that has reached a limit leaves the line, so later claims read neither it nor its backlog.

-- A job that is locked, and counted against its group's limits. The claim must start it.
create type _chosen_job as (
    outbox_row tid, lane integer, size integer, fleet_limited boolean, group_limited boolean, claimed_at timestamptz
);

-- A lane as `_claim_jobs` is given it. The jobs with no group take a turn if their cursor is given.
create type _group_claim as (
    lane integer, task text collate "C", queue text collate "C", needs smallint, last_rank integer, quota integer,
    concurrency integer, rate integer, period float8, call_size integer,
    ungrouped_rank integer, ungrouped_job bigint, ungrouped_went_last boolean
);

create type _group_limits as (concurrency integer, rate integer, period float8);

create function _group_limits_of(options jsonb) returns _group_limits language sql immutable as $$
    select row(
        (options ->> 'group_concurrency')::integer, (options ->> 'group_rate')::integer,
        (options ->> 'group_period')::float8)::_group_limits
$$;

-- What operators have set. A limit for one task beats one for all.
create function _group_overrides(name text, task_name text)
returns table (paused_at timestamptz, concurrency integer, rate integer, period float8) language sql stable as $$
    select least(own.paused_at, every.paused_at), coalesce(own.concurrency, every.concurrency),
        coalesce(own.rate, every.rate), coalesce(own.period, every.period)
    from (select) one
    left join lateral (select * from _group_setting where group_name = name and task = task_name offset 0) own on true
    left join lateral (select * from _group_setting where group_name = name and task = '' offset 0) every on true
$$;

-- Reads the first `width` turns, chooses up to `room` jobs from them, and moves those turns to the back.
-- `is_exhausted` says that the line has no other turns to read. Sorting is off because a plan that is made
-- while the outbox is small would otherwise read the whole lane for each group.
--
-- The parts of its main statement:
--   clock       the time, read after any wait for a lock
--   first_turn  the turns at the front of the line, with that of the jobs that have no group
--   sizes       how many jobs each of them may offer
--   turn        the same turns, with the room that their limits leave
--   offered     the next jobs of each turn, locked
--   chosen      the jobs to claim: one call's worth from each turn, round after round
--   tally       how many jobs each turn gave
--   served      each turn's next job, and why it is now blocked, if it is
--   dropped, moved, metered  delete the empty turns, update the others, and record the starts
create function _take_turns(
    c _group_claim, room integer, width integer, max_bytes bigint,
    out picked _chosen_job[], out is_exhausted boolean
) language plpgsql set enable_sort = off as $$
declare
    line _group_line;
    -- As the last relay to start declared them, so that all relays block and unblock a group alike.
    declared _group_limits := (select _group_limits_of(options) from _task where name = c.task);
    has_settings boolean := exists (select from _group_setting);
    line_id bigint := _lane_id(c.task, c.queue, c.needs);
    ungrouped_id bigint := _lane_id(c.task, c.queue, c.needs & ~_group_need());
    served_round bigint;
    served_ungrouped bigint;
begin
    select * into line from _group_line l where l.task = c.task and l.queue = c.queue and l.needs = c.needs;
    if line.rank is null then
        is_exhausted := true;
        return;
    elsif c.ungrouped_went_last or line.ungrouped_round is null then
        line.ungrouped_round := line.open_round + 1;
        line.ungrouped_place := room + 1;
    end if;
    served_round := line.open_round + 3;

    with clock as materialized (
        select _now() as asked_at
    ), first_turn as (
        (select ctid as turn_row, group_name, rank, job_id, round, place from _group_turn
            where blocked_by is null and _lane_id(task, queue, needs) = line_id and task = c.task and queue = c.queue
                and (rank, round, place) >= (line.rank, line.round, line.place) and rank <= c.last_rank
            order by rank, round, place limit width)
        union all
        select null, null, c.ungrouped_rank, c.ungrouped_job, line.ungrouped_round, line.ungrouped_place
        where c.ungrouped_rank is not null
        order by rank, round, place limit width
    ), sizes as (
        select min(rank) as best, ceil(room::float8 / nullif(count(*), 0)) as share,
            ceil(room::float8 / nullif(count(*) filter (where rank = (select min(rank) from first_turn)), 0)) as best_share,
            -- No job may overtake those of the turns that were not read.
            case when count(*) = width then max(rank) else c.last_rank end as last_rank, count(*) < width as is_all
        from first_turn
    ), turn as materialized (
        select row_number() over () as number, turn_row, t.group_name, t.rank, t.job_id,
            hashtextextended(t.group_name, line_id) as group_lane, o.paused_at is not null as is_paused,
            l.concurrency - live.runs as by_concurrency, live.are_limited,
            l.rate - coalesce(newest.total - oldest.before, 0) as by_rate, l.period,
            coalesce(newest.total, 0) as total, oldest.at as oldest_at,
            -- Dated a little late, since handlers start a little after their claim.
            greatest(newest.at, (select asked_at from clock) + interval '25 ms') as starts_at,
            greatest(case when t.rank = (select best from sizes) then (select best_share from sizes)
                else (select share from sizes) end, least(c.call_size, room))::bigint as share
        from first_turn t
        left join lateral (select * from _group_overrides(t.group_name, c.task) where has_settings offset 0) o on true
        cross join lateral (
            select case when t.group_name is not null then coalesce(o.concurrency, declared.concurrency) end as concurrency,
                case when t.group_name is not null then coalesce(o.rate, declared.rate) end as rate,
                coalesce(o.period, declared.period) as period) l
        left join lateral (
            select count(*) as runs, bool_and(group_limited) as are_limited from _live_run
            where group_name = t.group_name and task = c.task having l.concurrency is not null) live on true
        left join lateral (
            select at, total from _group_start where l.rate is not null and group_name = t.group_name and task = c.task
            order by group_name desc, task desc, at desc, total desc limit 1) newest on true
        left join lateral (
            select at, total - starts as before from _group_start
            where newest.at is not null and group_name = t.group_name and task = c.task
                and at > (select asked_at from clock) - make_interval(secs => l.period)
            order by group_name, task, at, total limit 1) oldest on true
    ), offered as materialized (
        select t.number, t.share < least(t.by_concurrency, t.by_rate, room) as may_have_more, t.share,
            coalesce(t.by_concurrency, t.by_rate) is not null as is_limited, e.*,
            row_number() over (partition by t.number order by e.rank, e.job_id) as nth
        from turn t, lateral (
            select * from (
                select ctid as outbox_row, rank, job_id, size, expires_at from _outbox
                where t.group_name is not null and not t.is_paused and stage = 'ready' and group_name is not null
                    and _group_lane_id(group_name, task, queue, needs) = t.group_lane and group_name = t.group_name
                    and (rank, job_id) >= (t.rank, t.job_id)
                order by rank, job_id limit greatest(least(t.share, t.by_concurrency, t.by_rate), 0)
                for update skip locked) grouped
            union all
            select * from (
                select ctid, rank, job_id, size, expires_at from _outbox
                where t.group_name is null and stage = 'ready' and _lane_id(task, queue, needs) = ungrouped_id
                    and task = c.task and queue = c.queue and (rank, job_id) >= (t.rank, t.job_id)
                order by rank, job_id limit t.share for update skip locked) ungrouped) e
        -- After the limit, so that a backlog of expired jobs is not read through.
        where e.expires_at is null or e.expires_at > (select asked_at from clock)
    ), chosen as materialized (
        select * from (
            select number, outbox_row, rank, job_id, size, is_limited, row_number() over in_turn as place,
                sum(size) over in_turn - size as bytes_before
            from offered
            -- No job may overtake a turn's unread jobs either, which may have a better rank.
            where rank <= least(
                (select last_rank from sizes), (select min(rank) from offered where nth = share and may_have_more))
            window in_turn as (order by rank, (nth - 1) / c.call_size, number, nth rows unbounded preceding)) o
        where place <= room and bytes_before < max_bytes
    ), tally as (
        -- Entry N of each array is for turn N. A join would leave the planner a choice.
        select array_agg(taken) as taken, array_agg(last_place) as last_place, array_agg(has_offer) as has_offer
        from (
            select count(place) as taken, coalesce(max(place), 0) as last_place, bool_or(is_offer) as has_offer
            from (
                select number, null::bigint as place, false as is_offer from turn
                union all select number, null, true from offered where nth = 1
                union all select number, place, true from chosen) facts
            group by number order by number) each_turn
    ), served as materialized (
        select t.turn_row, t.group_name, t.by_rate, t.total, t.starts_at, t.period, s.taken, s.last_place, b.blocked_by,
            next.job_id is null as is_empty, next.rank as next_rank, next.job_id as next_job,
            -- False if a locked job was skipped: the cursor must not move past that job.
            (next.rank, next.job_id) > (
                coalesce((select array_agg(rank) from chosen)[s.last_place], t.rank),
                coalesce((select array_agg(job_id) from chosen)[s.last_place], t.job_id)) as moves_on,
            case
                when b.blocked_by = 'group_rate' then coalesce(t.oldest_at, t.starts_at) + make_interval(secs => t.period)
                -- A run that started before the limit was set leaves no notice of its end.
                when b.blocked_by = 'locked' or (b.blocked_by = 'group_concurrency' and not t.are_limited)
                    then (select asked_at from clock) + interval '100 ms'
                when b.blocked_by = 'group_concurrency' then 'infinity' end as blocked_until
        from turn t
        cross join lateral (
            select (select taken from tally)[t.number] as taken, (select last_place from tally)[t.number] as last_place,
                (select has_offer from tally)[t.number] as has_offer) s
        cross join lateral (
            select case
                when t.is_paused then 'paused'
                when t.by_concurrency <= s.taken then 'group_concurrency'
                when t.by_rate <= s.taken then 'group_rate'
                when not s.has_offer then 'locked' end as blocked_by) b
        left join lateral (
            select rank, job_id from _outbox
            where t.group_name is not null and stage = 'ready' and group_name is not null
                and _group_lane_id(group_name, task, queue, needs) = t.group_lane and group_name = t.group_name
                and (rank, job_id) >= (t.rank, t.job_id)
            order by rank, job_id offset s.taken limit 1) next on true
    ), dropped as (
        delete from _group_turn where ctid = any(array(select turn_row from served where is_empty))
    ), moved as (
        update _group_turn t set
            rank = case when s.moves_on then s.next_rank else t.rank end,
            job_id = case when s.moves_on then s.next_job else t.job_id end,
            round = case when s.taken > 0 then served_round else t.round end,
            place = case when s.taken > 0 then s.last_place else t.place end,
            blocked_by = s.blocked_by, blocked_until = s.blocked_until
        from served s
        where t.ctid = s.turn_row and not s.is_empty and (s.taken > 0 or s.moves_on or s.blocked_by is not null)
    ), metered as (
        insert into _group_start (group_name, task, at, expires_at, total, starts)
        select group_name, c.task, starts_at, starts_at + make_interval(secs => period), total + taken, taken
        from served where by_rate is not null and taken > 0
    )
    select (
            select array_agg(row(outbox_row, c.lane, size, c.concurrency is not null, is_limited, asked_at)::_chosen_job)
            from chosen),
        (select is_all from sizes), (select last_place from served where group_name is null and taken > 0)
    into picked, is_exhausted, served_ungrouped from clock;

    update _group_line l set
        (rank, round, place, job_id) = (
            select rank, round, place, job_id from _group_turn
            where blocked_by is null and _lane_id(task, queue, needs) = line_id and task = c.task and queue = c.queue
                and (rank, round, place) >= (line.rank, line.round, line.place)
            order by rank, round, place limit 1),
        open_round = case when picked is null then open_round else served_round - 1 end,
        ungrouped_round = case when served_ungrouped is null then line.ungrouped_round else served_round end,
        ungrouped_place = coalesce(served_ungrouped, line.ungrouped_place),
        served_at = greatest(served_at, _now())
    where l.task = c.task and l.queue = c.queue and l.needs = c.needs;
end $$;

-- Chooses the jobs for a claim's lanes that have groups, in the order in which they are to start.
create function _choose_grouped(lanes json, max_bytes bigint) returns _chosen_job[]
language plpgsql as $$
declare
    asked _group_claim[] := array(
        -- One lane of a task at a time: the runs of the first would not count against the second.
        select distinct on (l.task) l from json_populate_recordset(null::_group_claim, lanes) l
        where _is_grouped(l.needs) and not (
            exists (select from _queue q where q.name in (l.queue, l.task, 'task:' || l.task))
            and _pause_of((select _read_pauses()), l.task, l.queue) is not null)
        order by l.task, l.lane);
    c _group_claim;
    room integer;
    width integer;
    turns record;
    chosen _chosen_job[];
begin
    -- All relays lock in the order of the tasks' names.
    for c in select * from (select * from unnest(asked) where _lock_groups(task) offset 0) locked order by lane loop
        perform _apply_newest_notices(c.task);
        room := least(c.quota, case when c.concurrency is not null or c.rate is not null
            then _reserve_room(c.task, c.concurrency, c.rate, c.period) end);
        width := ceil(room::float8 / c.call_size);
        while room > 0 and max_bytes > 0 loop
            turns := _take_turns(c, room, width, max_bytes);
            chosen := chosen || turns.picked;
            max_bytes := max_bytes - (select coalesce(sum(size), 0) from unnest(turns.picked));
            exit when turns.picked is not null or turns.is_exhausted or width > 500;
            -- Those turns had nothing to give, as when their jobs have been cancelled.
            width := 4 * width;
        end loop;
    end loop;
    return chosen;
end $$;
