-- Finds runs that wait, on their worker, for a job that they themselves keep from starting.

-- Why the run keeps the job, or a member of the batch, from ending: `itself`, `key`, or a limit's name.
-- For a limit, `newest` is the job that last got one of its slots.
create function _find_obstacle(run _live_run, job bigint, batch bigint, out cause text, out newest bigint)
language plpgsql stable as $$
declare
    declared jsonb := (select options from _task where name = run.task);
    needs_task_slot boolean;
    needs_group_slot boolean;
begin
    if run.job_id = job or run.batch_id = batch then
        cause := 'itself';
        return;
    elsif run.key is not null and (
        exists (select from _outbox where job_id = job and key = run.key)
        or batch in (
            select batch_id from _outbox where stage = 'waiting' and key = run.key order by position limit 100))
    then
        cause := 'key';
        return;
    elsif not (run.limited or coalesce(run.group_limited, false)) then
        return;
    end if;
    -- A batch's members start in order, so if any is stuck, then its last ones are.
    select count(*) > 0, bool_or(o.group_name = run.group_name) into needs_task_slot, needs_group_slot
    from (select job as id union all (select id from _job where batch_id = batch order by id desc limit 100)) awaited,
        lateral (select task, stage, group_name from _outbox where job_id = awaited.id offset 0) o
    where o.task = run.task and o.stage = 'ready';
    if needs_task_slot and run.limited then
        select 'global_concurrency', (array_agg(job_id order by started_at desc, job_id desc))[1] into cause, newest
        from _live_run where limited and task = run.task
        having count(*) >= (declared ->> 'global_concurrency')::integer;
    end if;
    if needs_group_slot and cause is null then
        select 'group_concurrency', (array_agg(job_id order by started_at desc, job_id desc))[1] into cause, newest
        from _live_run where group_name = run.group_name and task = run.task
        having count(*) >= coalesce(
            (select concurrency from _group_overrides(run.group_name, run.task)),
            (_group_limits_of(declared)).concurrency);
    end if;
end $$;

-- Each wait is [the IDs of a call's jobs, the awaited job's ID or batch's name]. `place` counts them from 1.
create function _find_obstacles(waits json) returns table (place integer, cause text, newest bigint)
language plpgsql stable @entry as $$
declare
    wait json;
    job bigint;
    batch bigint;
begin
    for wait, place in select * from json_array_elements(waits) with ordinality loop
        job := null;
        batch := null;
        if json_typeof(wait -> 1) = 'string' then
            batch := (select id from _batch where name = wait ->> 1);
        else
            job := wait ->> 1;
            job := coalesce((select merged_into from _outbox where job_id = job), job);
        end if;
        return query
        select place, o.cause, o.newest
        from json_array_elements_text(wait -> 0) given,
            lateral (select r as run from _live_run r where r.job_id = given::bigint offset 0) live,
            _find_obstacle(live.run, job, batch) o
        where o.cause is not null limit 1;
    end loop;
end $$;
