-- Accepting jobs. Callers only append. A refusal is returned and not raised, so that the caller's
-- transaction stays usable.

-- One job to be accepted.
create type _request as (
    id bigint, kind text, task text, queue text, key text, on_busy text, event_id text, delay float8,
    run_at timestamptz, wake text, priority integer, batch_id bigint, suppress_reports boolean,
    needs smallint, trace text, args json, context json, parent_id bigint, expires float8, group_name text,
    depends_on bigint[], max_delay float8
);

create function _needs_of(needs smallint, group_name text) returns smallint language sql immutable as $$
    select (coalesce(needs, 0) | case when group_name is null then 0 else _group_need() end)::smallint
$$;

-- Stores the requests, with no checks.
create function _append_jobs(requests _request[], any_keyed boolean, bounded_queues text[])
returns void language plpgsql @compresses as $$
declare
    accepted timestamptz := _now();
    grouped bigint[];
begin
    if pg_column_size(requests) > 2000 then
        perform _prefer_lz4();
    end if;
    with recorded as (
        insert into _job (
            id, accepted_at, batch_id, priority, needs, suppress_reports, kind, task, queue, key,
            event_id, wake, trace, args, context, parent_id, expires_at, group_name)
        select id, accepted, batch_id, coalesce(priority, 0), _needs_of(needs, group_name),
            coalesce(suppress_reports, false), kind, task, queue, key, event_id, wake, trace, args,
            context, parent_id, _expiry(greatest(accepted, run_at, accepted + make_interval(secs => delay)), expires),
            group_name
        from unnest(requests)
    ), queued as (
        insert into _outbox (
            job_id, position, due_at, stage, waits_for, rank, size, needs, bounded, task, queue, key,
            on_busy, batch_id, wake, expires_at, group_name)
        select id, id, due,
            _stage_for(_first_wait(kind), delay > 0 or run_at > accepted, key is null), _first_wait(kind),
            -coalesce(priority, 0), pg_column_size(args), _needs_of(needs, group_name),
            coalesce(queue = any(bounded_queues), false), task, queue, _turn_key(kind, key), on_busy, batch_id, wake,
            _expiry(due, expires), group_name
        from unnest(requests),
            lateral (select greatest(accepted, run_at, accepted + make_interval(secs => delay)) as due) d
        returning job_id, group_name
    )
    select array_agg(job_id) into grouped from queued where group_name is not null;
    if grouped is not null then
        perform _announce_grouped(grouped);
    end if;

    if any_keyed then
        insert into _notice (kind, key, job_id)
        select distinct n.kind, r.key, case when n.kind <> 'admit' then r.id end
        from unnest(requests) r, lateral (
            select 'wake' as kind where r.wake is not null
            union all
            select _arrival_notice(r.on_busy) where not coalesce(r.delay > 0 or r.run_at > accepted, false)
        ) n
        where _turn_key(r.kind, r.key) is not null;

        insert into _submitter (job_id, who, role, only_tasks)
        select id, _who(null), session_user, _callers_tasks() from unnest(requests)
        where key is not null and (on_busy = 'replace' or wake is not null);
        if exists (select from unnest(requests) where max_delay is not null) then
            perform _bound_timers(requests, accepted);
        end if;
    end if;
    if exists (select from unnest(requests) where depends_on is not null) then
        perform _await_prerequisites(requests);
    end if;
end $$;

-- The short path for the usual case: jobs of one task with no option but their queue and context.
-- Returns their IDs joined by commas. Returns null, with nothing stored, if the queue has a bound or
-- the task declares a priority or an expiry.
create function _append_plain_jobs(
    job_kind text, task_name text, queue_name text, arguments text, in_batch bigint default null,
    job_context json default null
) returns text language plpgsql @compresses as $$
declare
    accepted timestamptz := _now();
    first_wait text := _first_wait(job_kind);
    ids text;
begin
    if queue_name is null then
        queue_name := coalesce((select queue from _task where name = task_name), '');
    end if;
    if octet_length(arguments) > 2000 then
        perform _prefer_lz4();
    end if;
    with recorded as (
        insert into _job (accepted_at, batch_id, priority, suppress_reports, kind, task, queue, args, context)
        select accepted, in_batch, 0, false, job_kind, task_name, queue_name, one::json, job_context
        from string_to_table(arguments, e'\x1e') one
        where not exists (select from _queue where name = queue_name and max_pending is not null)
            and not exists (select from _task where name = task_name and options ?| '{priority,expires}')
        returning id, pg_column_size(args) as size
    ), queued as (
        insert into _outbox (job_id, position, due_at, stage, waits_for, rank, size, task, queue, batch_id)
        select id, id, accepted, _stage_for(first_wait, false, true), first_wait, 0, size, task_name,
            queue_name, in_batch
        from recorded
    )
    select string_agg(id::text, ',') into ids from recorded;
    return ids;
end $$;

-- Two requests with one event ID are the same if their arguments and keys are.
create function _fingerprint(args json, key text) returns bytea language sql as $$
    select sha256(convert_to(jsonb_build_array(args::jsonb, key)::text, 'UTF8'))
$$;

-- The first key on which a `reject` request finds a due, pending job, or loses a race.
create function _find_busy_key(requests _request[]) returns text language plpgsql as $$
declare
    asked_at timestamptz := _now();
    busy text;
begin
    with request as (
        select id, key, on_busy, due, count(*) filter (where due) over so_far > due::integer as preceded
        from unnest(requests),
            lateral (select not coalesce(delay > 0 or run_at > asked_at or depends_on <> '{}', false) as due) d
        where key is not null
        window so_far as (partition by key order by id rows unbounded preceding)
    ), reserved as (
        insert into _key_reservation (key, job_id)
        select key, id from request where on_busy = 'reject' and due order by key, id
        on conflict do nothing
        returning job_id
    )
    select min(r.key) into busy
    from request r
    where r.on_busy = 'reject' and (
        r.preceded
        or (r.due and r.id not in (select job_id from reserved))
        or exists (select from _key_reservation v where v.key = r.key offset 0)
        or exists (select from _key_owner o where o.key = r.key offset 0)
        or exists (select from _outbox e where e.stage = 'waiting' and e.key = r.key offset 0)
        or exists (
            select from _outbox e where e.stage = 'timer' and e.key = r.key and e.due_at <= asked_at
            offset 0));
    return busy;
end $$;

-- Accepts all of the requests or none. `ids` is in the order of the requests; a replay has the first
-- job's ID, negated. `subject` is the event ID, key, queue or prerequisite that a refusal is about.
-- Only a feature's own requests `may_use_reserved` event IDs.
create function _accept_requests(
    requests _request[], may_use_reserved boolean default false,
    out ids bigint[], out refusal text, out subject text
) language plpgsql as $$
declare
    asked _request[] := requests;
    reserved text[] := '{}'::text[]
        || @each(reserved_event_ids)()
    ;
    any_reserved boolean;
    any_event_id boolean;
    any_reject boolean;
    any_keyed boolean;
    any_dependant boolean;
    bounded_queues text[];
begin
    select array_agg(id), bool_or(event_id is not null), bool_or(on_busy = 'reject'),
        bool_or(key is not null), (select array_agg(name) from _queue where max_pending is not null),
        bool_or(event_id ^@ any(reserved)), bool_or(depends_on is not null)
    into ids, any_event_id, any_reject, any_keyed, bounded_queues, any_reserved, any_dependant
    from unnest(requests);

    if any_reserved and not may_use_reserved then
        perform _raise_invalid(format(
            'event IDs that start with %s are reserved; choose another', array_to_string(reserved, ' or ')));
    elsif any_event_id then
        insert into _event_id (event_id, task, job_id, accepted_at, fingerprint)
        select event_id, task, id, (select _now()), _fingerprint(args, key)
        from unnest(requests) where event_id is not null
        order by event_id, task, id
        on conflict do nothing;

        -- A new statement, so that it sees an equal event ID that committed while the insert waited.
        select array_agg(coalesce(-e.job_id, r.id)), array_agg(r) filter (where e.job_id is null),
            min(r.event_id) filter (
                where e.job_id is not null and e.fingerprint <> _fingerprint(r.args, r.key))
        into ids, requests, subject
        from unnest(asked) r
        left join lateral (
            select job_id, fingerprint from _event_id
            where event_id = r.event_id and task = r.task and job_id <> r.id offset 0) e on true;
        refusal := case when subject is not null then 'conflict' end;
    end if;
    if any_dependant and refusal is null then
        subject := _find_unknown_prerequisite(requests);
        refusal := case when subject is not null then 'unknown' end;
    end if;
    if any_reject and refusal is null then
        subject := _find_busy_key(requests);
        refusal := case when subject is not null then 'busy' end;
    end if;
    if bounded_queues is not null and refusal is null then
        subject := _find_full_queue(requests);
        refusal := case when subject is not null then 'full' end;
    end if;

    if refusal is null then
        perform _append_jobs(requests, any_keyed, bounded_queues);
    else
        -- Undone by hand: a subtransaction for each submit would slow the whole database.
        delete from _event_id where ctid = any(array(
            select e.ctid from unnest(asked) r, lateral (
                select ctid from _event_id
                where event_id = r.event_id and task = r.task and job_id = r.id offset 0) e));
        delete from _key_reservation where ctid = any(array(
            select v.ctid from unnest(asked) r, lateral (
                select ctid from _key_reservation where key = r.key and job_id = r.id offset 0) v));
        ids := null;
    end if;
end $$;

-- What a job takes from its task unless its request says otherwise.
create view _declared_task as
select name as declared_name, queue as declared_queue, (options ->> 'priority')::integer as declared_priority,
    (options ->> 'expires')::float8 as declared_expires
from _task;

-- `options` is a JSON array with an object for each request, or one object that all share. `arguments` has
-- each request's JSON, separated by a control character that JSON cannot contain. For follow-ups and children
-- it is null, and each object has its job's `args`, and maybe its `id`.
create function _parse_requests(options text, arguments text) returns _request[] language plpgsql as $$
begin
    if arguments = '' then
        return '{}';
    elsif starts_with(options, '{') then
        options := '[' || repeat(options || ',', cardinality(string_to_array(arguments, e'\x1e')) - 1)
            || options || ']';
    end if;
    return array(
        select row(
            coalesce(case when arguments is null then id end, nextval('_job_id_seq')), coalesce(kind, 'task'), task,
            coalesce(queue, declared_queue, ''),
            -- `run_at` is on the caller's clock, which a test's `advance` does not move.
            key, on_busy, event_id, delay, run_at + (select _clock_offset()), wake,
            coalesce(priority, declared_priority), batch_id, suppress_reports, needs, trace,
            coalesce(separate_args::json, args, 'null'),
            context, parent_id, coalesce(expires, declared_expires), group_name, depends_on, max_delay)::_request
        from rows from (
            json_to_recordset(options::json) as (
                kind text, task text, queue text, key text, on_busy text, event_id text, delay float8,
                run_at timestamptz, wake text, priority integer, batch_id bigint,
                suppress_reports boolean, needs smallint, trace text, context json, parent_id bigint,
                expires float8, "group" text, depends_on bigint[], max_delay float8, id bigint, args json),
            string_to_table(arguments, e'\x1e')
        ) as r (
            kind, task, queue, key, on_busy, event_id, delay, run_at, wake, priority, batch_id,
            suppress_reports, needs, trace, context, parent_id, expires, group_name, depends_on, max_delay, id, args,
            separate_args)
        left join lateral (select * from _declared_task where declared_name = task offset 0) t on true);
end $$;

-- Prepares for the relays to hear of new jobs. `mode` is:
--   caller  in a caller's transaction, whose ID it returns for `_notify_after`
--   own     in the ledger's own transaction
--   notify  the same, and notify the relays at the commit
create function _announce_accepted(mode text) returns text language plpgsql as $$
declare
    transaction text;
    -- An assignment is quicker than PERFORM.
    ignored text;
begin
    if mode = 'caller' then
        -- The lock that `_notify_after` waits for. No one else ever takes it.
        transaction := pg_current_xact_id();
        ignored := pg_try_advisory_xact_lock(hashtextextended(transaction, 0));
    else
        ignored := _commit_durably();
        if mode = 'notify' and _try_lock('notify') then
            perform _notify_relays();
        end if;
    end if;
    return transaction;
end $$;

-- What Python calls to submit. It takes and returns text, which all drivers handle alike. With no
-- `arguments`, it stores the follow-ups of a run that opened its transaction after submitting them.
create function _accept_jobs(options text, arguments text, mode text) returns text
language plpgsql @entry as $$
declare
    shared jsonb := case when starts_with(options, '{') then options::jsonb end;
    ids text;
    answer record;
begin
    if shared - '{kind,task,queue,context}'::text[] = '{}' then
        ids := _append_plain_jobs(
            coalesce(shared ->> 'kind', 'task'), shared ->> 'task', shared ->> 'queue', arguments, null,
            case when shared ? 'context' then options::json -> 'context' end);
    end if;
    if arguments is null then
        perform _append_follow_ups(substr(options, 2, length(options) - 2), false);
        ids := '0';
    elsif ids is null then
        answer := _accept_requests(_parse_requests(options, arguments));
        if answer.refusal is not null then
            return json_build_array(null, answer.refusal, answer.subject, null, null);
        end if;
        ids := array_to_string(answer.ids, ',');
    end if;
    return '[[' || ids || '],null,null,' || coalesce('"' || _announce_accepted(mode) || '"', 'null') || ','
        || extract(epoch from _now()) || ']';
end $$;

grant execute on function _accept_jobs to submit;
