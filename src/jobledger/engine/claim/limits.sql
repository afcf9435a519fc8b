-- Fleet limits: `global_concurrency` and `global_rate`.

-- How many more runs each limit allows just now; null where the task has no such limit.
create function _measure_room(
    task_name text, concurrency integer, rate integer, period float8,
    out by_concurrency bigint, out by_rate bigint
) language plpgsql stable as $$
declare
    window_start timestamptz;
begin
    if concurrency is not null then
        by_concurrency := concurrency - (select count(*) from _live_run where limited and task = task_name);
    end if;
    if rate is not null then
        window_start := _now() - make_interval(secs => period);
        by_rate := rate - (
            select coalesce(sum(starts), 0) from _rate_window where task = task_name and at >= window_start);
    end if;
end $$;

-- How many runs a claim may start. Only the transaction that has the task's lock starts runs, and it counts
-- after taking the lock, so two relays cannot both use the same room.
create function _reserve_room(task_name text, concurrency integer, rate integer, period float8)
returns integer language plpgsql as $$
begin
    if not _try_lock('limit ' || task_name) then
        return 0;
    elsif rate is not null then
        -- After the clock has stepped back, these would fill the window until it caught up.
        update _rate_window set at = (select _now())
        where task = task_name and at > (select _now() + interval '1 s');
        delete from _rate_window
        where task = task_name and at < (select _now() - make_interval(secs => period));
    end if;
    return (
        select greatest(least(by_concurrency, by_rate), 0)
        from _measure_room(task_name, concurrency, rate, period));
end $$;

-- Gives back to the task's rate the runs that were claimed but never started, as a row with a negative count.
-- That needs no lock, and the row leaves the window no later than the claim's own.
create function _refund_fleet_starts(task_name text, claimed_at timestamptz, runs bigint) returns void
language plpgsql as $$
declare
    dated timestamptz := claimed_at + interval '25 ms';
begin
    insert into _rate_window (task, at, starts)
    select task_name, dated, -runs
    where exists (select from _rate_window where task = task_name and at >= dated and starts > 0);
end $$;

-- For each task that may start no run now, the limit that it has reached.
create function _reached_limits() returns jsonb language plpgsql stable @entry as $$
begin
    return (
        select jsonb_strip_nulls(jsonb_object_agg(t.name, case
            when by_concurrency <= 0 then 'global_concurrency' when by_rate <= 0 then 'global_rate' end))
        from _task t, _measure_room(
            t.name, (options ->> 'global_concurrency')::integer, (options ->> 'global_rate')::integer,
            (options ->> 'rate_period')::float8));
end $$;

grant execute on function _reached_limits to follow, read, repair;
