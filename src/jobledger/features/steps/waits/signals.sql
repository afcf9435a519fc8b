-- Sending values to jobs. A sender only appends, and a refusal is returned and not raised.

-- Answers sent or already_settled, or else the refusal: unknown, conflict or full.
create function _send_signal(job bigint, signal text, given text, its_event_id text, accepted_by float8)
returns text language plpgsql @compresses as $$
declare
    is_same boolean;
begin
    -- The lock keeps the job from being pruned before this commits.
    perform from _job where id = job and date_part('epoch', accepted_at) <= coalesce(accepted_by, 'infinity')
    for key share;
    if not found then
        return 'unknown';
    end if;
    if octet_length(given) > 2000 then
        perform _prefer_lz4();
    end if;
    -- This runs twice if a sender with the same event ID commits first.
    loop
        if its_event_id is not null then
            select name = signal and value::jsonb = given::jsonb into is_same
            from _signal where job_id = job and event_id = its_event_id;
            if found then
                return case when is_same then 'sent' else 'conflict' end;
            end if;
        end if;
        if exists (select from _outcome where job_id = job) then
            return 'already_settled';
        elsif exists (select from _signal where job_id = job and read_by is null offset 9999) then
            return 'full';
        end if;
        insert into _signal (job_id, sent_at, name, event_id, value)
        values (job, _now(), signal, its_event_id, given::json) on conflict do nothing;
        exit when found;
    end loop;
    insert into _notice (kind, job_id) values ('review', job);
    return 'sent';
end $$;

-- `send` for Python. Like `_accept_jobs`, it takes and returns text.
create function _accept_signal(details text, given text, mode text) returns text language plpgsql @entry as $$
declare
    asked json := details;
    answer text := _send_signal(
        (asked ->> 0)::bigint, asked ->> 1, given, asked ->> 2, (asked ->> 3)::float8);
begin
    return json_build_array(answer, case when answer = 'sent' then _announce_accepted(mode) end);
end $$;

create function send(job_id bigint, signal text, value text default 'null', event_id text default null)
returns text language plpgsql @entry as $$
declare
    answer text := _send_signal(
        job_id, _check_text('a signal''s name', coalesce(signal, ''), 512),
        _check_value(coalesce(value, 'null')::json::text), _check_text('an event ID', event_id, 512), null);
begin
    case answer
        when 'unknown' then raise no_data_found using message = format('there is no job %s', job_id);
        when 'conflict' then raise unique_violation using message = format(
            'event ID %L already stands for another signal or value of job %s; use a new one', event_id, job_id);
        when 'full' then raise configuration_limit_exceeded using message = format(
            'job %s has 10,000 unread signals; try again once it has read some', job_id);
        else return answer;
    end case;
end $$;

-- Takes json, jsonb, or any value that `to_json` does. It keeps the caller's rights, because converting
-- a value can run a cast that the caller wrote.
create function send(job_id bigint, signal text, value anyelement, event_id text default null)
returns text language plpgsql set search_path from current as $$
begin
    return send(job_id, signal, to_json(value)::text, event_id);
end $$;

comment on function send(bigint, text, text, text)
is 'Sends a JSON value to a job, in the calling transaction. Answers sent or already_settled.';

grant execute on function send, _accept_signal to signal;

-- The oldest unread value that came in time for the wait. A job also reads what was sent to the jobs
-- that merged into it.
create function _next_signal(w _wait) returns table (job_id bigint, id bigint) language plpgsql stable as $$
begin
    return query
    with recursive recipient (job) as (
        select w.job_id
        union all
        select e.job_id from recipient, lateral (
            select o.job_id from _outbox o where stage = 'merged' and merged_into = job offset 0) e
        -- The jobs that merged into one that has been retried since are not its own any more.
        where not exists (select from _unfinished_merge u where u.job_id = job offset 0)
    )
    select oldest.* from recipient, lateral (
        select s.job_id, s.id from _signal s
        where s.job_id = job and name = w.subject and read_by is null and sent_at <= coalesce(w.until, 'infinity')
        order by s.job_id, name, s.id limit 1) oldest
    order by 2 limit 1;
end $$;

create function _has_signal(w _wait) returns boolean language plpgsql stable @on(wait_can_end) as $$
begin
    return w.kind = 'signal' and exists (select from _next_signal(w));
end $$;

create view signals as
select job_id, id, name::text as signal, case when _shows_payloads() then value end as value,
    event_id::text, sent_at, read_by
from (table _signal) read_only;

comment on view signals is 'The values that have been sent to jobs.';
comment on column signals.value is 'Null for a role that only reads.';
comment on column signals.read_by is 'The wait that took it; null while it is unread.';

grant select on signals to read, repair;
