-- Pausing, resuming, triggering and deleting a schedule, and the faults of schedules. A refusal is an
-- answer and not an error, so that an application's transaction stays usable.

-- It does not notify, since applications make these changes in their own transactions.
create function _record_schedule_change(action text, schedule_name text, who text, why text, job bigint default null)
returns void language plpgsql as $$
begin
    perform _commit_durably(), _add_to_audit(action, array[job], schedule_name, who, why);
end $$;

create function pause_schedule(name text, why text default null, who text default null) returns text
language plpgsql @entry as $$
begin
    update _schedule s set paused_at = _now(), next_slot = null, error = null, retry_at = null
    where s.name = pause_schedule.name and s.paused_at is null;
    if not found then
        return coalesce((select 'already_paused' from _schedule s where s.name = pause_schedule.name), 'not_found');
    end if;
    perform _record_schedule_change('pause_schedule', pause_schedule.name, who, why);
    return 'paused';
end $$;

comment on function pause_schedule is 'Fires no more of its slots. Answers paused, already_paused or not_found.';

create function resume_schedule(name text, why text default null, who text default null) returns text
language plpgsql @entry as $$
begin
    update _schedule s set paused_at = null, since = _now()
    where s.name = resume_schedule.name and s.paused_at is not null;
    if not found then
        return coalesce((select 'not_paused' from _schedule s where s.name = resume_schedule.name), 'not_found');
    end if;
    perform _record_schedule_change('resume_schedule', resume_schedule.name, who, why);
    return 'resumed';
end $$;

comment on function resume_schedule is 'Fires its slots from now on. Answers resumed, not_paused or not_found.';

create function delete_schedule(name text, why text default null, who text default null) returns text
language plpgsql @entry as $$
begin
    delete from _schedule s
    where s.name = delete_schedule.name and not coalesce(s.declared and s.seen_at > _now() - interval '1 min', false);
    if not found then
        return coalesce((select 'still_declared' from _schedule s where s.name = delete_schedule.name), 'not_found');
    end if;
    perform _record_schedule_change('delete_schedule', delete_schedule.name, who, why);
    return 'deleted';
end $$;

comment on function delete_schedule is
'Answers deleted, not_found or, if a relay has declared it within a minute, still_declared.';

-- Answers as `_accept_jobs` does, or with null if no request is stored under the name.
create function _trigger_schedule(schedule_name text, mode text, why text, who text) returns text
language plpgsql @entry as $$
declare
    stored record;
    answer json;
begin
    select options, arguments into stored from _schedule where name = schedule_name and options is not null;
    if found then
        answer := _accept_jobs(stored.options, stored.arguments, mode);
    end if;
    if answer ->> 0 is not null then
        perform _record_schedule_change('trigger_schedule', schedule_name, who, why, (answer -> 0 ->> 0)::bigint);
    end if;
    return answer;
end $$;

create function trigger_schedule(
    name text, why text default null, who text default null, shown_at timestamptz default null
) returns text language plpgsql @entry as $$
declare
    answer json;
begin
    if (select s.triggered_at from _schedule s where s.name = trigger_schedule.name for update) > shown_at then
        return 'stale';
    end if;
    answer := _trigger_schedule(trigger_schedule.name, 'own', why, who);
    update _schedule s set triggered_at = _now() where s.name = trigger_schedule.name and answer ->> 0 is not null;
    return case when answer is null then 'not_found' when answer ->> 1 is null then 'triggered'
        when answer ->> 1 = 'busy' then 'key_busy' else 'queue_full' end;
end $$;

comment on function trigger_schedule is
'Submits its request now, and leaves its slots as they are. Answers triggered, key_busy, queue_full, not_found or, if this function has triggered it since shown_at, stale.';

grant execute on function pause_schedule, resume_schedule, delete_schedule, trigger_schedule to repair;
grant execute on function _trigger_schedule to repair;

create function _find_schedule_faults() returns setof _fault language plpgsql stable @on(faults) as $$
declare
    at timestamptz := _now();
    list text := format('select name, task, next_slot, error from %I.schedules where ', current_schema());
begin
    return query
    select 'late_schedule', null::bigint, null::text, min(coalesce(next_slot, since)),
        format('Schedule %s%s cannot fire: %s.', min(name), ' and ' || nullif(count(*) - 1, 0) || ' more',
            _error_for_caller(error)) collate "default",
        list || 'error is not null;', null::text, min(name) collate "default"
    from _schedule where retry_at > at - interval '1 min'
    group by error having min(coalesce(next_slot, since)) < at - interval '5 s' order by 4 limit 100;

    return query
    select 'late_schedule', null::bigint, null::text, _schedule_due_at(s),
        format('No relay has fired schedule %s, which is due. Start one.', name) collate "default",
        list || 'not declared and paused_at is null order by next_slot limit 50;', null::text, name collate "default"
    from _schedule s where not declared and paused_at is null and _schedule_due_at(s) < at - interval '20 s'
    order by _schedule_due_at(s) limit 1;

    return query
    select f.* from _schedule s, _repairable_fault(
        'schedule_clash', null, null, s.since,
        format('A relay declares schedule %s, but one of that name was put, and fires instead. '
            'Rename the declaration, or delete the one that was put.', s.name),
        'delete_schedule', s.name) f
    where not s.declared and s.seen_at > at - interval '1 min';
end $$;
