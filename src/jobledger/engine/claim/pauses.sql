-- Pauses. Each is a row of `_queue`. A task with the option `own_pause` also obeys the row that has its
-- own name, and one with `ignores_queue_pause` obeys only that. Any task obeys the row task:NAME.

-- Null while nothing is paused.
create function _read_pauses() returns jsonb language plpgsql stable @entry as $$
declare
    pauses jsonb := (
        select jsonb_object_agg(name, case when paused_at is not null then 'paused ' || name
            else 'limit: asked to wait until '
                || to_char(slowed_until at time zone 'UTC', 'YYYY-MM-DD HH24:MI:SS "UTC"') end)
        from _queue where paused_at is not null or slowed_until is not null and slowed_until > (select _now()));
begin
    if pauses is null then
        return null;
    end if;
    return (
        select jsonb_build_object(
            'queues', pauses, 'tasks', coalesce(jsonb_strip_nulls(jsonb_object_agg(name, pauses -> name)), '{}') || (
                select coalesce(jsonb_object_agg(substr(key, 6), value), '{}') from jsonb_each(pauses) where key ^@ 'task:'),
            'exempt', jsonb_object_agg(name, true) filter (where options ? 'ignores_queue_pause'))
        from _task where options ? 'own_pause');
end $$;

-- As `waiting_on` says it, or null if the task's jobs in that queue may start.
create function _pause_of(pauses jsonb, task text, queue text) returns text
language sql immutable strict as $$
    select coalesce(pauses -> 'tasks' ->> task, case
        when pauses -> 'queues' ? queue and pauses -> 'exempt' -> task is null then 'paused queue' end)
$$;

grant execute on function _read_pauses, _pause_of to follow, read, repair;
