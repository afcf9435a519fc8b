-- Firing slots. A relay reads the schedules that are due, works out their slots, and writes with a guard.

create function _schedule_event_prefixes() returns text[] language sql immutable @on(reserved_event_ids) as $$
    select '{schedule:}'::text[]
$$;

create function _due_schedule() returns jsonb language plpgsql stable @on(due_work) as $$
declare
    at timestamptz := _now();
begin
    return coalesce((
        select jsonb_build_object('schedule', format('schedule %s, due at %s', name, to_json(_schedule_due_at(s)) #>> '{}'))
        from _schedule s where not declared and paused_at is null and _schedule_due_at(s) <= at
        order by _schedule_due_at(s) limit 1), '{}');
end $$;

-- A value that changes whenever something that the slots were worked out from does.
create function _schedule_guard(s _schedule) returns text language sql stable as $$
    select concat_ws(' ', hashtextextended(s.definition, 0), extract(epoch from s.since), extract(epoch from s.next_slot))
$$;

-- The time, and the due schedules: those of these names or, if that is null, the oldest that were put.
-- It takes at least one, then stops at `max_bytes` of requests.
create function _find_due_schedules(names json, max_rows integer, max_bytes bigint) returns text
language plpgsql @entry as $$
declare
    at timestamptz := _now();
begin
    return json_build_array(at, array(
        select json_build_array(name, _schedule_guard(s), cron, every, tz, next_slot, greatest(since, last_slot))
        from (
            select s, (s).*, sum(size) over (rows unbounded preceding) - size as bytes_before from (
                select * from (
                    select s from _schedule s
                    where names is null and not declared and paused_at is null and _schedule_due_at(s) <= at
                    order by _schedule_due_at(s) limit max_rows for update skip locked) put
                union all
                (select named.s from json_array_elements_text(names) as n (wanted), lateral (
                    select s from _schedule s
                    where name = n.wanted and declared and paused_at is null and _schedule_due_at(s) <= at
                    offset 0 for update skip locked) named
                limit max_rows)
            ) due, lateral (select octet_length((s).options) + octet_length((s).arguments) as size) z
        ) sized
        where bytes_before < max_bytes));
end $$;

-- Sets a time to try these again: the longer one has been due, the later. Returns those whose reason has
-- changed.
create function _postpone_schedules(names json, reason text) returns text[] language plpgsql @entry as $$
declare
    at timestamptz := _now();
    newly text[];
begin
    with postponed as (
        update _schedule s set error = left(reason, 1000), retry_at = at + (0.5 + random())
            * least(greatest((at - coalesce(s.next_slot, s.since)) / 10, interval '0.5 s'), interval '5 s')
        from json_array_elements_text(names) as n (wanted), lateral (
            select error from _schedule where name = n.wanted and paused_at is null
            offset 0 for update skip locked) earlier
        where s.name = n.wanted
        returning s.name, earlier.error is distinct from s.error as is_new
    )
    select array_agg(name::text) filter (where is_new) into newly from postponed;
    return coalesce(newly, '{}');
end $$;

-- A slot to fire, if any, and the one that follows it.
create type _firing as (name text, slot timestamptz, following timestamptz, queue text);

-- Accepts the jobs of all of these slots or of none, as `_accept_requests` does.
create function _accept_slots(firings _firing[], out ids bigint[], out refusal text, out subject text)
language plpgsql as $$
declare
    requests _request[];
begin
    select _parse_requests(
        '[' || string_agg(
            format('{"event_id":%s,%s', to_json(format('schedule:%s:%s', f.name,
                to_char(f.slot at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"'))), substr(s.options, 2)), ',') || ']',
        string_agg(s.arguments, e'\x1e'))
    into requests
    from unnest(firings) f, lateral (select options, arguments from _schedule where name = f.name offset 0) s;
    select a.ids, a.refusal, a.subject into ids, refusal, subject from _accept_requests(requests, true) a;
end $$;

-- Fires each planned slot, unless its schedule's guard has changed. A null guard is not checked. A slot
-- whose key is busy is skipped. `handled` counts the schedules that have moved on. `put_off` maps each full
-- queue to the names of its schedules.
create function _fire_schedules(planned json, out handled integer, out put_off jsonb)
language plpgsql @entry set lock_timeout = '20ms' as $$
declare
    pending _firing[];
    passed _firing[];
    job_ids bigint[];
    part integer;
    answer record;
begin
    perform _commit_durably();
    select array_agg(f) filter (where (f).slot is not null), array_agg(f) filter (where (f).slot is null)
    into pending, passed
    from json_to_recordset(planned) as p (name text, guard text, slot timestamptz, following timestamptz),
        lateral (
            select task, options from _schedule s
            where s.name = p.name and paused_at is null and coalesce(_schedule_guard(s) = p.guard, true)
            offset 0 for update skip locked) locked,
        lateral (select row(p.name, p.slot, p.following, coalesce(
            locked.options::json ->> 'queue', (select t.queue from _task t where t.name = locked.task)))::_firing as f) r;
    job_ids := array_fill(null::bigint, array[coalesce(cardinality(passed), 0)]);
    put_off := '{}';

    -- Try all at once. After a refusal, halve the part until the refused slot is alone, then double it
    -- again.
    part := cardinality(pending);
    while cardinality(pending) > 0 loop
        part := least(part, cardinality(pending));
        answer := _accept_slots(pending[:part]);
        if answer.refusal is not null and part > 1 then
            part := part / 2;
        elsif answer.refusal = 'full' then
            select array_agg(f) filter (where queue is distinct from answer.subject and f <> pending[1]),
                put_off || jsonb_build_object(
                    answer.subject, array_agg(name) filter (where queue = answer.subject or f = pending[1]))
            into pending, put_off from unnest(pending) f;
        else
            passed := passed || pending[:part];
            job_ids := job_ids || coalesce(answer.ids, '{null}');
            pending := pending[part + 1:];
            part := case when answer.refusal is null then part * 2 else 1 end;
        end if;
    end loop;

    update _schedule s
    set next_slot = f.following, error = null, retry_at = null, last_slot = coalesce(f.slot, s.last_slot),
        last_job_id = case when f.slot is null then s.last_job_id else abs(f.job_id) end
    from rows from (unnest(passed), unnest(job_ids)) as f (name, slot, following, queue, job_id),
        lateral (select ctid from _schedule where name = f.name offset 0) located
    where s.ctid = located.ctid;
    get diagnostics handled = row_count;
end $$;
