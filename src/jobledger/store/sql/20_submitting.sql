-- Accepting jobs. Callers only append, and a refusal is returned, not raised, so that it leaves
-- the caller's transaction usable.

-- The signal with which a due job tells the relays that it has reached its key.
create or replace function arrival_kind(on_busy text) returns text language sql immutable as $$
    select case when on_busy in ('replace', 'coalesce') then 'join' else 'admit' end
$$;

create or replace function append_jobs(requests request[], keyed boolean, bounded_queues text[])
returns void language plpgsql as $$
declare
    accepted timestamptz := clock_timestamp();
begin
    with recorded as (
        insert into job (
            id, accepted_at, batch_id, priority, quiet, task, queue, key, event_id, wake, trace, args)
        select id, accepted, batch_id, coalesce(priority, 0), coalesce(quiet, false), task, queue,
            key, event_id, wake, trace, args
        from unnest(requests)
    )
    insert into effect (
        job_id, position, due_at, stage, rank, size, bounded, task, queue, key, on_busy, batch_id)
    select id, id, greatest(accepted, run_at, accepted + make_interval(secs => delay)),
        case
            when starts_with(task, 'topic:') then 'message'
            when delay > 0 or run_at > accepted then 'timer'
            when key is null then 'ready'
            else 'waiting'
        end::stage,
        -coalesce(priority, 0), pg_column_size(args), coalesce(queue = any(bounded_queues), false),
        -- A message's key orders its deliveries; the message itself takes no turn.
        task, queue, case when not starts_with(task, 'topic:') then key end, on_busy, batch_id
    from unnest(requests);

    if keyed then
        insert into signal (kind, key, job_id)
        select distinct s.kind, r.key, case when s.kind <> 'admit' then r.id end
        from unnest(requests) r, lateral (
            select 'wake' as kind where r.wake is not null
            union all
            select arrival_kind(r.on_busy) where not coalesce(r.delay > 0 or r.run_at > accepted, false)
        ) s
        where r.key is not null and not starts_with(r.task, 'topic:');
    end if;
end $$;

-- Two requests with one event ID are the same if their arguments and keys are.
create or replace function fingerprint(args json, key text) returns bytea language sql as $$
    select sha256(convert_to(jsonb_build_array(args::jsonb, key)::text, 'UTF8'))
$$;

-- The first key on which a `reject` request finds a due, pending job, or loses a race.
create or replace function find_busy_key(requests request[]) returns text language plpgsql as $$
declare
    busy text;
begin
    with reserved as (
        insert into reservation (key, job_id)
        select key, id from unnest(requests)
        where on_busy = 'reject' and not coalesce(delay > 0 or run_at > clock_timestamp(), false)
        order by key, id
        on conflict do nothing
        returning job_id
    ), asking as (
        select id, key, on_busy, due, count(*) filter (where due) over earlier > 0 as preceded
        from unnest(requests),
            lateral (select not coalesce(delay > 0 or run_at > clock_timestamp(), false) as due) d
        where key is not null
        window earlier as (partition by key order by id rows unbounded preceding exclude current row)
    )
    select min(r.key) into busy
    from asking r
    left join lateral (select true as won from reservation v where v.key = r.key offset 0) before
        on true
    where r.on_busy = 'reject' and (
        r.preceded or before.won
        or (r.due and r.id not in (select job_id from reserved))
        or exists (select from owner o where o.key = r.key offset 0)
        or exists (select from effect e where e.stage = 'waiting' and e.key = r.key offset 0)
        or exists (
            select from effect e
            where e.stage = 'timer' and e.key = r.key and e.due_at <= statement_timestamp()
            offset 0));
    return busy;
end $$;

-- The first queue that these requests would take past its bound.
create or replace function find_full_queue(requests request[]) returns text language plpgsql as $$
declare
    wanted record;
    memo text;
    counted bigint[];
    last_id bigint := (select last_value from job_id_seq);
begin
    for wanted in
        select q.name, q.max_pending, count(*) as jobs
        from unnest(requests) r join queue q on q.name = r.queue
        where q.max_pending is not null
        group by q.name
    loop
        -- The queue cannot have grown by more than the IDs given out since this connection last
        -- counted it, so most submits need no count.
        memo := 'jobledger.pending_' || md5('job'::regclass::oid || wanted.name);
        counted := nullif(current_setting(memo, true), '')::bigint[];
        continue when counted[1] + last_id - counted[2] <= wanted.max_pending
            and last_id - counted[2] <= wanted.max_pending / 20;
        counted := array[
            wanted.jobs
            + (select count(*) from effect where bounded and queue = wanted.name)
            + (select count(*) from session where queue = wanted.name),
            last_id];
        perform set_config(memo, counted::text, false);
        if counted[1] > wanted.max_pending then
            return wanted.name;
        end if;
    end loop;
    return null;
end $$;

-- Accepts all of the requests or none. `ids` is in the order of the requests, with the first job's
-- ID, negated, for a replay.
create or replace function accept_requests(
    requests request[], out ids bigint[], out refusal text, out subject text
) language plpgsql as $$
declare
    asked request[] := requests;
    has_events boolean;
    has_rejects boolean;
    keyed boolean;
    bounded_queues text[];
begin
    select array_agg(id), bool_or(event_id is not null), bool_or(on_busy = 'reject'),
        bool_or(key is not null), (select array_agg(name) from queue where max_pending is not null)
    into ids, has_events, has_rejects, keyed, bounded_queues
    from unnest(requests);

    if has_events then
        insert into event (event_id, task, job_id, accepted_at, fingerprint)
        select event_id, task, id, clock_timestamp(), fingerprint(args, key)
        from unnest(requests) where event_id is not null
        order by event_id, task, id
        on conflict do nothing;

        -- A new statement, which sees a twin that committed while the insert waited.
        select array_agg(coalesce(-e.job_id, r.id)), array_agg(r) filter (where e.job_id is null),
            min(r.event_id) filter (
                where e.job_id is not null and e.fingerprint <> fingerprint(r.args, r.key))
        into ids, requests, subject
        from unnest(asked) r
        left join lateral (
            select job_id, fingerprint from event
            where event_id = r.event_id and task = r.task and job_id <> r.id offset 0) e on true;
        refusal := case when subject is not null then 'conflict' end;
    end if;
    if has_rejects and refusal is null then
        subject := find_busy_key(requests);
        refusal := case when subject is not null then 'busy' end;
    end if;
    if bounded_queues is not null and refusal is null then
        subject := find_full_queue(requests);
        refusal := case when subject is not null then 'full' end;
    end if;

    if refusal is null then
        perform append_jobs(requests, keyed, bounded_queues);
    else
        -- Undone by hand: a subtransaction for each submit would slow the whole database.
        delete from event where ctid = any(array(
            select e.ctid from unnest(asked) r, lateral (
                select ctid from event
                where event_id = r.event_id and task = r.task and job_id = r.id offset 0) e));
        delete from reservation where ctid = any(array(
            select v.ctid from unnest(asked) r, lateral (
                select ctid from reservation where key = r.key and job_id = r.id offset 0) v));
        ids := null;
    end if;
end $$;

-- `heads` is a JSON array of each request's options, or the one object that they share. `bodies` has
-- their arguments, set apart by a character that JSON never holds, so that they are parsed once.
create or replace function read_requests(heads text, bodies text) returns request[]
language plpgsql as $$
begin
    if bodies = '' then
        return '{}';
    elsif starts_with(heads, '{') then
        heads := '[' || repeat(heads || ',', cardinality(string_to_array(bodies, e'\x1e')) - 1)
            || heads || ']';
    end if;
    return array(
        select row(
            nextval('job_id_seq'), task,
            coalesce(queue, (select t.queue from task t where t.name = r.task), ''),
            key, on_busy, event_id, delay, run_at, wake, priority, batch_id, quiet, trace,
            body::json)::request
        from rows from (
            json_to_recordset(heads::json) as (
                task text, queue text, key text, on_busy text, event_id text, delay float8,
                run_at timestamptz, wake text, priority integer, batch_id bigint, quiet boolean,
                trace text),
            string_to_table(bodies, e'\x1e')
        ) as r (
            task, queue, key, on_busy, event_id, delay, run_at, wake, priority, batch_id, quiet,
            trace, body));
end $$;

-- The short way for the usual case: jobs of one task with no option but their queue. Returns their
-- IDs joined by commas, or null, with nothing stored, if the queue has a bound.
create or replace function append_plain_jobs(
    task_name text, queue_name text, bodies text, its_batch bigint default null
) returns text language plpgsql as $$
declare
    accepted timestamptz := clock_timestamp();
    ids text;
begin
    if queue_name is null then
        queue_name := coalesce((select queue from task where name = task_name), '');
    end if;
    with recorded as (
        insert into job (accepted_at, batch_id, priority, quiet, task, queue, args)
        select accepted, its_batch, 0, false, task_name, queue_name, body::json
        from string_to_table(bodies, e'\x1e') body
        where not exists (select from queue where name = queue_name and max_pending is not null)
        returning id, pg_column_size(args) as size
    ), queued as (
        insert into effect (job_id, position, due_at, stage, rank, size, task, queue, batch_id)
        select id, id, accepted, 'ready', 0, size, task_name, queue_name, its_batch from recorded
    )
    select string_agg(id::text, ',') into ids from recorded;
    return ids;
end $$;

-- The way in from Python. Text in and out behaves alike on every driver. `whose` is 'caller' in a
-- caller's transaction; in the ledger's own it is 'own', or 'wake' to notify the relays as well.
create or replace function accept_jobs(heads text, bodies text, whose text) returns text
language plpgsql @entry as $$
declare
    shared jsonb := case when starts_with(heads, '{') then heads::jsonb end;
    ids text;
    answer record;
    transaction text;
    ignored text;
begin
    if shared - 'task' - 'queue' = '{}' then
        ids := append_plain_jobs(shared ->> 'task', shared ->> 'queue', bodies);
    end if;
    if ids is null then
        answer := accept_requests(read_requests(heads, bodies));
        if answer.refusal is not null then
            return json_build_array(null, answer.refusal, answer.subject, null);
        end if;
        ids := array_to_string(answer.ids, ',');
    end if;
    if whose = 'caller' then
        -- What `wake_after` waits for. No one else ever wants this lock.
        transaction := pg_current_xact_id();
        ignored := pg_try_advisory_xact_lock(hashtextextended(transaction, 0));
    else
        ignored := commit_durably();
        if whose = 'wake' and try_lock('wake') then
            perform wake_relays();
        end if;
    end if;
    return '[[' || ids || '],null,null,' || coalesce('"' || transaction || '"', 'null') || ']';
end $$;

create or replace function check_text(what text, value text, most integer) returns text
language plpgsql as $$
begin
    if octet_length(value) not between 1 and most then
        perform refuse(format('%s must be 1 to %s bytes, not %s', what, most, octet_length(value)));
    end if;
    return value;
end $$;

-- The limits that Python checks before it sends anything.
create or replace function check_value(value text) returns text language plpgsql as $$
begin
    if octet_length(value) > 4194304 then
        perform refuse('the value is over 4 MiB; store it elsewhere and pass a reference');
    -- The cast also refuses an escaped NUL or lone surrogate, which json lets through.
    elsif (octet_length(value) > 128 or strpos(value, e'\\u') > 0) and jsonb_path_exists(
        value::jsonb, 'strict $.**{64} ? (@.type() == "object" || @.type() == "array")')
    then
        perform refuse('the value is nested more than 64 levels deep; flatten it');
    end if;
    return value;
end $$;

-- The way in from SQL, where a refusal is an error.
create or replace function accept_checked(head json, args json) returns bigint
language plpgsql as $$
declare
    answer record;
begin
    perform check_text('a key', head ->> 'key', 512), check_value(args::text),
        check_text('an event ID', head ->> 'event_id', 512),
        check_text('a queue name', head ->> 'queue', 200), check_text('a wake tag', head ->> 'wake', 512);
    answer := accept_requests(read_requests(json_build_array(head)::text, args::text));
    case answer.refusal
        when 'conflict' then raise unique_violation using message = format(
            'event ID %L already stands for a different request; use a new one', answer.subject);
        when 'busy' then raise object_in_use using message = format(
            'key %L is busy and on_busy is ''reject''', answer.subject);
        when 'full' then raise configuration_limit_exceeded using message = format(
            'queue %L holds its max_pending jobs; try again later', answer.subject);
        else return abs(answer.ids[1]);
    end case;
end $$;

create or replace function submit(
    task text, args text default '{}', key text default null, event_id text default null,
    queue text default null, priority integer default 0, delay interval default null,
    run_at timestamptz default null, on_busy text default 'queue', wake text default null
) returns bigint language plpgsql @entry as $$
declare
    plain_id bigint;
begin
    if starts_with(check_text('a task name', coalesce(task, ''), 200), 'topic:')
        or starts_with(task, 'deliver:')
    then
        perform refuse('task names that start with topic: or deliver: are reserved; use publish()');
    elsif json_typeof(args::json) is distinct from 'object' then
        perform refuse('args must be a JSON object of the task''s arguments, such as ''{"id": 1}''');
    elsif on_busy not in ('queue', 'reject', 'replace', 'coalesce') then
        perform refuse(format('on_busy must be queue, reject, replace or coalesce, not %L', on_busy));
    elsif on_busy <> 'queue' and key is null then
        perform refuse('on_busy needs a key: pass key => ...');
    elsif delay is not null and run_at is not null then
        perform refuse('pass delay or run_at, not both');
    elsif delay not between interval '0' and interval '1000 years'
        or run_at not between '1000-01-01Z' and '9000-01-01Z'
    then
        perform refuse('delay must be 0 to 1,000 years, and run_at between the years 1000 and 9000');
    elsif priority = -2147483648 then
        perform refuse('priority must be from -2147483647 to 2147483647');
    elsif num_nonnulls(key, event_id, delay, run_at, wake, nullif(priority, 0)) = 0 then
        plain_id := append_plain_jobs(task, check_text('a queue name', queue, 200), check_value(args));
    end if;
    return coalesce(plain_id, accept_checked(
        json_build_object(
            'task', task, 'queue', queue, 'key', key, 'event_id', event_id, 'priority', priority,
            'delay', extract(epoch from delay), 'run_at', run_at,
            'on_busy', nullif(on_busy, 'queue'), 'wake', wake),
        args::json));
end $$;

-- Takes json and jsonb as well as a literal. It has only the caller's rights, because the cast to
-- text may be the caller's own function.
create or replace function submit(
    task text, args anyelement, key text default null, event_id text default null,
    queue text default null, priority integer default 0, delay interval default null,
    run_at timestamptz default null, on_busy text default 'queue', wake text default null
) returns bigint language plpgsql set search_path from current as $$
begin
    return submit(task, args::text, key, event_id, queue, priority, delay, run_at, on_busy, wake);
end $$;

comment on function submit(text, text, text, text, text, integer, interval, timestamptz, text, text)
is 'Accepts a job in the calling transaction and returns its ID.';

create or replace function bound_queue(queue_name text, most bigint) returns void
language plpgsql @entry as $$
begin
    if (select max_pending from queue where name = queue_name) is distinct from most then
        insert into queue (name, max_pending) values (queue_name, most)
        on conflict (name) do update set max_pending = most;
        update effect set bounded = true where most is not null and ctid = any(array(
            select ctid from effect where queue = queue_name and not bounded for update skip locked));
    end if;
end $$;
