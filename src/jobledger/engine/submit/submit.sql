-- The public `submit`, which checks its input as Python does and raises a refusal as an error.

create function _check_value(value text) returns text language plpgsql as $$
begin
    if octet_length(value) > 4194304 then
        perform _raise_invalid('the value is over 4 MiB; store it elsewhere and pass a reference');
    -- The cast also refuses an escaped NUL or lone surrogate, which json lets through.
    elsif (octet_length(value) > 128 or strpos(value, e'\\u') > 0) and jsonb_path_exists(
        value::jsonb, 'strict $.**{64} ? (@.type() == "object" || @.type() == "array")')
    then
        perform _raise_invalid('the value is nested more than 64 levels deep; flatten it');
    end if;
    return value;
end $$;

create function _check_context(context jsonb) returns json language plpgsql as $$
begin
    if jsonb_typeof(context) <> 'object' then
        perform _raise_invalid('context must be a JSON object, such as ''{"tenant": "acme"}''');
    end if;
    return _check_value(_check_text('a context', context::text, 8192))::json;
end $$;

-- Accepts one request, or raises the reason why not.
create function _accept_or_raise(options json, args json) returns bigint language plpgsql as $$
declare
    answer record;
begin
    perform _check_text('a key', options ->> 'key', 512), _check_value(args::text),
        _check_text('an event ID', options ->> 'event_id', 512),
        _check_text('a queue name', options ->> 'queue', 200),
        _check_text('a group name', options ->> 'group', 200),
        _check_text('a wake tag', options ->> 'wake', 512);
    answer := _accept_requests(_parse_requests(json_build_array(options)::text, args::text));
    case answer.refusal
        when 'conflict' then raise unique_violation using message = format(
            'event ID %L already stands for a different request; use a new one', answer.subject);
        when 'busy' then raise object_in_use using message = format(
            'key %L is busy and on_busy is ''reject''', answer.subject);
        when 'full' then raise configuration_limit_exceeded using message = format(
            'queue %L holds its max_pending jobs; try again later', answer.subject);
        when 'unknown' then raise no_data_found using message = format('there is no job %s to depend on', answer.subject);
        else return abs(answer.ids[1]);
    end case;
end $$;

create function submit(
    task text, args text default '{}', key text default null, event_id text default null,
    queue text default null, priority integer default null, delay interval default null,
    run_at timestamptz default null, on_busy text default 'queue', wake text default null,
    context jsonb default null, expires interval default null, group_name text default null,
    depends_on bigint[] default null, max_delay interval default null
) returns bigint language plpgsql @entry as $$
declare
    reserved text[] := '{}'::text[]
        || @each(reserved_prefixes)()
    ;
    checked_context json := case when context is not null then _check_context(context) end;
    plain_id bigint;
begin
    if _check_text('a task name', coalesce(task, ''), 200) ^@ any(reserved) then
        perform _raise_invalid(
            format('task names that start with %s are reserved', array_to_string(reserved, ' or ')));
    elsif json_typeof(args::json) is distinct from 'object' then
        perform _raise_invalid('args must be a JSON object of the task''s arguments, such as ''{"id": 1}''');
    elsif on_busy not in ('queue', 'reject', 'replace', 'coalesce') then
        perform _raise_invalid(format('on_busy must be queue, reject, replace or coalesce, not %L', on_busy));
    elsif on_busy <> 'queue' and key is null then
        perform _raise_invalid('on_busy needs a key: pass key => ...');
    elsif delay is not null and run_at is not null then
        perform _raise_invalid('pass delay or run_at, not both');
    elsif delay not between interval '0' and interval '1000 years'
        or run_at not between '1000-01-01Z' and '9000-01-01Z'
    then
        perform _raise_invalid('delay must be 0 to 1,000 years, and run_at between the years 1000 and 9000');
    elsif expires <= interval '0' or expires > interval '1000 years' then
        perform _raise_invalid('expires must be above 0 and at most 1,000 years');
    elsif max_delay is not null and (key is null or wake is null or num_nulls(delay, run_at) = 2) then
        perform _raise_invalid('max_delay bounds a timer that is set again: pass key, wake and delay with it');
    elsif max_delay <= interval '0' or max_delay < delay or max_delay > interval '1000 years' then
        perform _raise_invalid('max_delay must be above 0, at least delay, and at most 1,000 years');
    elsif priority = -2147483648 then
        perform _raise_invalid('priority must be from -2147483647 to 2147483647');
    elsif cardinality(depends_on) > 10000 or array_ndims(depends_on) > 1 then
        perform _raise_invalid('depends_on is a flat array of at most 10,000 job IDs; for more, use a batch');
    elsif array_position(depends_on, null) is not null then
        perform _raise_invalid('depends_on holds a null; pass only job IDs');
    elsif depends_on <> '{}' and wake is not null then
        perform _raise_invalid('pass depends_on or wake, not both');
    elsif num_nonnulls(key, event_id, delay, run_at, wake, priority, expires, group_name, depends_on) = 0 then
        plain_id := _append_plain_jobs(
            'task', task, _check_text('a queue name', queue, 200), _check_value(args), null, checked_context);
    end if;
    return coalesce(plain_id, _accept_or_raise(
        json_build_object(
            'task', task, 'queue', queue, 'key', key, 'event_id', event_id, 'priority', priority,
            'delay', extract(epoch from delay), 'run_at', run_at,
            'on_busy', nullif(on_busy, 'queue'), 'wake', wake, 'max_delay', extract(epoch from max_delay),
            'context', checked_context, 'expires', extract(epoch from expires), 'group', group_name,
            'depends_on', depends_on),
        args::json));
end $$;

-- Takes json and jsonb as well as a literal. It has only the caller's rights, because the cast to
-- text may be the caller's own function.
create function submit(
    task text, args anyelement, key text default null, event_id text default null,
    queue text default null, priority integer default null, delay interval default null,
    run_at timestamptz default null, on_busy text default 'queue', wake text default null,
    context jsonb default null, expires interval default null, group_name text default null,
    depends_on bigint[] default null, max_delay interval default null
) returns bigint language plpgsql set search_path from current as $$
begin
    return submit(
        task, args::text, key, event_id, queue, priority, delay, run_at, on_busy, wake, context, expires, group_name,
        depends_on, max_delay);
end $$;

comment on function submit(text, text, text, text, text, integer, interval, timestamptz, text, text, jsonb, interval, text, bigint[], interval)
is 'Accepts a job in the calling transaction and returns its ID.';

grant execute on function submit to submit;
