-- Storing schedules: those that relays declare, and those that are put. A name is one or the other.

create type _definition as (
    name text, definition text, task text, cron text, every bigint, tz text, options text, arguments text
);

-- When a relay must next look at a schedule.
create function _schedule_due_at(s _schedule) returns timestamptz language sql immutable as $$
    select coalesce(s.retry_at, s.next_slot, s.since)
$$;

-- Answers false if the name is taken. `first_slot` may be null, here and below.
create function _add_schedule(given _definition, is_declared boolean, at timestamptz, first_slot timestamptz)
returns boolean language plpgsql as $$
begin
    insert into _schedule (name, definition, task, cron, every, tz, options, arguments, declared, since, next_slot)
    values (given.name, given.definition, given.task, given.cron, given.every, given.tz, given.options,
        given.arguments, is_declared, at, first_slot)
    on conflict do nothing;
    return found;
end $$;

-- Replaces the definition. A slot that is already due stays due, and fires with the new request.
create function _change_schedule(given _definition, at timestamptz, first_slot timestamptz) returns void
language plpgsql as $$
begin
    update _schedule s
    set definition = given.definition, task = given.task, cron = given.cron, every = given.every,
        tz = given.tz, options = given.options, arguments = given.arguments, error = null, retry_at = null,
        (since, next_slot) = (
            select
                case when is_same then s.since
                    when s.next_slot is null and s.declared then greatest(s.since, s.seen_at)
                    else at end,
                case when is_same or s.next_slot <= at then s.next_slot
                    when s.paused_at is null and first_slot > coalesce(s.last_slot, '-infinity') then first_slot end
            from (select (s.cron, s.every, s.tz) is not distinct from (given.cron, given.every, given.tz)) t (is_same))
    where s.name = given.name;
end $$;

-- Stores a relay's definitions. For each name, one definition is in force. One that the relay declares for
-- the first time (`is_new`) takes over at once, unless it was replaced before. A replaced one returns only
-- when no relay declares its successor, so an old relay that restarts cannot undo a deploy.
-- A locked row gets no answer. `standing` is 'in force', 'replaced' or 'put'. `due_in` is in seconds, and
-- null while the schedule is paused.
create function _declare_schedules(definitions json)
returns table (schedule_name text, standing text, due_in float8) language plpgsql @entry as $$
declare
    at timestamptz := _now();
    one json;
    mine _definition;
    stored _schedule;
begin
    for one in select value from json_array_elements(definitions) order by value ->> 'name' loop
        mine := json_populate_record(null::_definition, one);
        if not exists (select from _schedule where name = mine.name) then
            perform _add_schedule(mine, true, at, null);
        end if;
        select * into stored from _schedule where name = mine.name for update skip locked;
        continue when not found;
        standing := 'in force';
        if not stored.declared then
            standing := 'put';
        elsif stored.definition = mine.definition then
            if stored.options is null then
                perform _change_schedule(mine, at, null);
            end if;
        elsif ((one ->> 'is_new')::boolean and mine.definition <> all(stored.replaced))
            or coalesce(stored.seen_at < at - interval '15 s', true)
        then
            perform _change_schedule(mine, at, null);
            update _schedule set replaced = stored.definition || (array_remove(replaced, mine.definition))[:19]
            where name = mine.name;
        else
            standing := 'replaced';
        end if;
        update _schedule set seen_at = at
        where name = mine.name and standing <> 'replaced' and coalesce(seen_at < at - interval '2 s', true);
        select name, case when paused_at is null then date_part('epoch', _schedule_due_at(s) - at) end
        into schedule_name, due_in from _schedule s where name = mine.name;
        return next;
    end loop;
end $$;

-- Answers created, changed, unchanged or declared. Besides the definition, `request` has the `first_slot`
-- after `counted_from`, as the caller worked it out. That is used only if the ledger's clock is between the
-- two. With `is_declared`, it only stores a declaration that no relay has stored yet.
create function _put_schedule(request text, why text, who text) returns text language plpgsql @entry as $$
declare
    at timestamptz := _now();
    given _definition := json_populate_record(null::_definition, request::json);
    asked record;
    stored record;
begin
    perform _require_access('putting a schedule', '{submit,repair}');
    select is_declared, case when counted_from <= at and at < first_slot then first_slot end as first_slot
    into asked
    from json_to_record(request::json) as r (is_declared boolean, counted_from timestamptz, first_slot timestamptz);
    loop
        select declared, definition, options is null as lacks_request into stored
        from _schedule where name = given.name;
        if not found then
            continue when not _add_schedule(given, asked.is_declared, at, asked.first_slot);
            perform _commit_durably();
            return 'created';
        elsif stored.declared and not asked.is_declared then
            return 'declared';
        elsif (case when asked.is_declared then not stored.lacks_request else stored.definition = given.definition end) then
            return 'unchanged';
        end if;
        perform from _schedule where name = given.name and definition = stored.definition for update;
        continue when not found;
        perform _change_schedule(given, at, asked.first_slot), _record_schedule_change('put_schedule', given.name, who, why);
        return 'changed';
    end loop;
end $$;

-- It needs both accesses. It is granted to each, so that a role with only one gets an error that names the
-- other.
grant execute on function _put_schedule to submit, repair;

create view schedules as
select name::text, task::text, cron, tz, since, seen_at, last_slot, last_job_id, every, declared, paused_at,
    next_slot, _shown_error(error) as error,
    case when _shows_payloads() then arguments::json end as args,
    case when _shows_payloads() then options::json -> 'context' end as context,
    options::jsonb - '{task,context,needs}'::text[] as options
from (table _schedule) read_only;

comment on view schedules is 'Each schedule that was put, or that a relay has declared.';
comment on column schedules.since is 'When it got its timing, or was last resumed.';
comment on column schedules.seen_at is
'When a relay that declares it last looked. If that is over a minute ago, nothing fires a declared schedule.';
comment on column schedules.last_job_id is 'The job of last_slot; null if that slot was skipped.';
comment on column schedules.every is 'The seconds between its slots, where it has no cron.';
comment on column schedules.declared is 'False if it was put at run time.';
comment on column schedules.next_slot is 'Null while it is paused, and until a relay has worked it out.';
comment on column schedules.error is 'Why next_slot is late.';
comment on column schedules.args is 'Null for a role that only reads, as is context.';
comment on column schedules.options is 'The other options of its request, such as queue and key.';

grant select on schedules to read, repair;
