-- A message is a job of the kind 'message', whose task is 'topic:' and its topic. A delivery is a job
-- of the kind 'delivery', whose task is 'deliver:' and its subscription.

create function _message_prefixes() returns text[] language sql immutable @on(reserved_prefixes) as $$
    select '{topic:,deliver:}'::text[]
$$;

create function _is_report_topic(topic text) returns boolean language sql immutable as $$
    select topic in ('job.done', 'job.failed', 'job.cancelled')
$$;

create function publish(
    topic text, payload text, key text default null, event_id text default null, context jsonb default null,
    group_name text default null
) returns bigint language plpgsql @entry as $$
begin
    if topic is null or topic !~ '^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$' or length(topic) > 200 then
        perform _raise_invalid(format(
            'a topic is at most 200 letters, digits, _ and -, in words joined by dots, not %L', topic));
    elsif _is_report_topic(topic) then
        perform _raise_invalid(format('only the ledger publishes %s; choose another topic', topic));
    end if;
    return _accept_or_raise(
        json_build_object(
            'kind', 'message', 'task', 'topic:' || topic, 'queue', 'messages', 'key', key,
            'event_id', event_id, 'context', _check_context(context), 'group', group_name),
        coalesce(payload, 'null')::json);
end $$;

-- Takes json, jsonb, or any value that `to_json` does, such as a trigger's row. It keeps the caller's
-- rights, because converting a value can run a cast that the caller wrote.
create function publish(
    topic text, payload anyelement, key text default null, event_id text default null, context jsonb default null,
    group_name text default null
) returns bigint language plpgsql set search_path from current as $$
begin
    return publish(topic, to_json(payload)::text, key, event_id, context, group_name);
end $$;

comment on function publish(text, text, text, text, jsonb, text)
is 'Publishes a message in the calling transaction and returns its ID.';

grant execute on function publish to submit;

-- Publishes a report of each job's end. Messages get none. Nor do the jobs that a report led to, which
-- could cause reports without end.
create function _report_ends(jobs _moved_job[], end_state text, ended timestamptz) returns void
language plpgsql @on(jobs_ended) as $$
declare
    -- The tasks whose reports have a subscription. A null among them means every task.
    wanted text[] := array(
        select only_task from _subscription where starts_with(pattern, 'job.') and 'job.' || end_state ~ regex);
begin
    if wanted <> '{}' then
        perform _append_jobs(array(
            select row(
                nextval('_job_id_seq'), 'message', 'topic:job.' || end_state, 'messages', m.key, null, null,
                null, null, null, 0, null, true, 0, j.trace,
                case when end_state = 'failed'
                    then format('%s, "args" : %s, "context" : %s}', left(r.report::text, -1), j.args, coalesce(j.context, '{}'))::json
                    else r.report end,
                j.context, m.job_id, null, j.group_name, null, null)::_request
            from unnest(jobs) m,
                lateral (select * from _job where id = m.job_id offset 0) j,
                lateral (select * from _outcome where job_id = m.job_id offset 0) o,
                lateral (select json_build_object(
                    'job_id', m.job_id, 'task', m.task, 'queue', m.queue, 'key', m.key,
                    'event_id', j.event_id, 'state', end_state, 'result', o.result, 'error', o.error,
                    'abandoned_run', case when o.run_outcome = 'abandoned' then json_build_object(
                        'incarnation', o.incarnation, 'sequence', o.sequence) end) as report) r
            where not j.suppress_reports and j.kind <> 'message' and (m.task = any(wanted)) is not false
        ), false, null);
    end if;
end $$;
