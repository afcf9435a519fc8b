-- Pauses. Each is a row of `_queue`. A job is paused by the row with:
--   the name of its queue   unless its task has the option `ignores_queue_pause`
--   the name of its task    if the task has the option `own_pause`
--   the name task:NAME      for its task

-- All pauses, as `_pause_of` takes them. Null while nothing is paused.
create function _read_pauses() returns jsonb language plpgsql stable @entry as $$
declare
    pauses jsonb := (
        select jsonb_object_agg(name, case when paused_at is not null then 'paused ' || name
            else 'limit: asked to wait until ' || _time_text(slowed_until) end)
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

-- Why the task's jobs in that queue are paused, in the words of `waiting_on`; null if they are not.
create function _pause_of(pauses jsonb, task text, queue text) returns text
language sql immutable strict as $$
    select coalesce(pauses -> 'tasks' ->> task, case
        when pauses -> 'queues' ? queue and pauses -> 'exempt' -> task is null then 'paused queue' end)
$$;

grant execute on function _read_pauses, _pause_of to follow, read, repair;
