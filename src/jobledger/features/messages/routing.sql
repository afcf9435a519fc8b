-- Routing settles a message and accepts one delivery for each subscription that matches it. A message
-- is suspended until then: it waits for the router as 'message', or for a subscription as 'unrouted'.

create function _message_first_wait(kind text) returns text language sql immutable @on(first_wait) as $$
    select case when kind = 'message' then 'message' end
$$;

create function _message_labels() returns jsonb language plpgsql stable @on(view_labels) as $$
begin
    return jsonb_build_object(
        'message', jsonb_build_object(
            'waiting_on', case when _is_router_alive() then 'ready to be routed'
                else 'unserved: no relay is alive' end,
            'counts_as', 'ready', 'effect', 'deliver'),
        'unrouted', jsonb_build_object('waiting_on', 'unrouted', 'counts_as', 'held', 'effect', 'deliver'),
        'reroute', jsonb_build_object('notice', 'deliver'));
end $$;

create function _is_router_alive() returns boolean language plpgsql stable as $$
begin
    return exists (
        select from _incarnation
        where not cleared and kind <> 'agent' and ended_at is null and renewed_at + lease > (select _now()));
end $$;

-- A message that needs a feature which this release lacks is left to the later release that published it.
create view _routable_message as
select job_id, task, queue, due_at, resume_after from _outbox
where waits_for = 'message' and needs & ~_group_need() = 0;

create function _due_routing() returns jsonb language plpgsql stable @on(due_work) as $$
begin
    return coalesce(
        (select jsonb_build_object('message', 'job ' || job_id || coalesce(' after ' || resume_after, ''))
            from _routable_message
            where not exists (select from _notice where kind = 'reroute' and job_id is null)
            order by job_id limit 1), '{}');
end $$;

-- Sends unrouted messages back to the router. One that is locked gets a notice, to be tried again.
create function _reroute_messages(ids bigint[]) returns void language plpgsql as $$
begin
    perform _resume_jobs(ids, 'unrouted');
    insert into _notice (kind, job_id)
    select 'reroute', id from unnest(ids) id where (select waits_for from _outbox where job_id = id) = 'unrouted';
end $$;

-- Reroutes some messages of the topics that have gained a subscription. Each such topic has a 'reroute'
-- notice, whose key is its task. Returns false if there is no such topic.
create function _reroute_topics(max_rows integer) returns boolean language plpgsql as $$
declare
    notice_ids bigint[];
    tasks text[];
    ids bigint[];
begin
    select array_agg(id), array_agg(key) into notice_ids, tasks from (
        select id, key from _notice where kind = 'reroute' and job_id is null order by kind, id limit max_rows) n;
    if tasks is null then
        return false;
    end if;
    ids := array(
        select job_id from _outbox where waits_for = 'unrouted' and task = any(tasks)
        limit max_rows for update skip locked);
    if cardinality(ids) = max_rows then
        -- A new ID shows the stall detector that the work moves.
        update _notice set id = default where id = any(notice_ids);
    else
        ids := array(select job_id from _outbox where waits_for = 'unrouted' and task = any(tasks));
        delete from _notice where id = any(notice_ids);
    end if;
    perform _reroute_messages(ids);
    return true;
end $$;

-- One message of each topic that has unrouted messages.
create view _unrouted_topic as
with recursive topic as (
    (select task, job_id, due_at from _outbox where waits_for = 'unrouted' order by task limit 1)
    union all
    select next.* from topic, lateral (
        select task, job_id, due_at from _outbox where waits_for = 'unrouted' and task > topic.task
        order by task limit 1) next
)
select * from topic;

-- Postgres caches only 32 compiled patterns, so try each pattern on all of the topics before the next.
create function _subscribers_of(topics text[]) returns table (topic text, name text, queue text, only_task text)
language plpgsql stable as $$
begin
    return query
    select distinct on (m.one, s.name) m.one, s.name, s.queue, s.only_task
    from (select *, split_part(translate(pattern, '#', '*'), '*', 1) as prefix from _subscription offset 0) s,
        lateral (
            select one from unnest(topics) one
            where case when starts_with(one, s.prefix) then one ~ s.regex end
                and (starts_with(s.pattern, 'job.') or not _is_report_topic(one))
            offset 0) m;
end $$;

create function _list_due_messages(max_rows integer, skipped bigint[], skipped_keys text[])
returns setof _due_item language plpgsql stable @entry as $$
begin
    return query
    select m.job_id, j.key collate "default", 'job ' || m.job_id
    from _routable_message m, lateral (select key from _job where id = m.job_id offset 0) j
    where m.job_id <> all(skipped) and (j.key is null or j.key <> all(skipped_keys))
    order by m.job_id limit max_rows;
end $$;

-- Locks those of the `chosen` messages, or else of the oldest, that may be routed now.
create function _take_messages(max_rows integer, chosen bigint[]) returns bigint[] language plpgsql as $$
declare
    taken bigint[] := case when chosen is null
        then array(select job_id from _routable_message order by job_id limit max_rows for update skip locked)
        else array(select job_id from _routable_message where job_id = any(chosen)
            order by job_id for update skip locked) end;
    -- If a message was skipped, as when an operator has locked it, the later ones with its key must wait.
    skipped bigint[] := array(
        select job_id from _outbox where waits_for = 'message' and job_id < taken[cardinality(taken)]
        union all select job_id from _notice where kind = 'reroute'
        except select unnest(taken));
begin
    if skipped <> '{}' then
        taken := array(
            select id from (
                select i.id, i.is_taken, j.key,
                    bool_and(i.is_taken) over (partition by j.key order by i.id) as is_next
                from (select unnest(taken), true union all select unnest(skipped), false) as i (id, is_taken),
                    lateral (select key from _job where id = i.id offset 0) j) m
            where is_taken and (is_next or key is null) order by id);
    end if;
    return taken;
end $$;

-- One relay routes at a time, oldest first, so deliveries join their keys in the order of their
-- messages. It stops once its deliveries pass `max_bytes`. A message whose own deliveries do that is
-- routed over several calls, in the order of its subscriptions' names. Returns how many it worked on.
create function _route_messages(max_rows integer, max_bytes bigint, chosen bigint[] default null)
returns integer language plpgsql @entry as $$
declare
    taken bigint[];
    unrouted bigint[];
    unfinished bigint;
    last_name text;
    deliveries _request[];
    ledger_id text := (select id from _ledger);
begin
    if not _try_lock('router') then
        return 0;
    elsif _reroute_topics(max_rows) then
        -- Route nothing until all of those are back, or a newer message with the same key could overtake
        -- one.
        return 1;
    elsif exists (select from _notice where kind = 'reroute') then
        with gone as (delete from _notice where kind = 'reroute' returning job_id)
        select array_agg(distinct job_id) into unrouted from gone;
        perform _reroute_messages(unrouted);
    end if;
    taken := _take_messages(max_rows, chosen);

    with candidate as (
        -- A delivery's other columns count as a kilobyte.
        select id, substr(task, 7) as topic, size + 1000::bigint as size, resume_after
        from unnest(taken) as i (id), lateral (select * from _outbox where job_id = i.id offset 0) e
    ), route as (
        select topic, count(*) as copies, array_agg(name) as names, array_agg(queue) as queues,
            array_agg(only_task) as only_tasks
        from _subscribers_of(array(select distinct topic from candidate)) group by topic
    ), message as (
        select * from (
            select *, sum(size * copies) over (order by id rows between unbounded preceding and 1 preceding) as before
            from candidate left join route using (topic)) sized
        where coalesce(before, 0) < max_bytes
    ), copy as (
        select id, topic, name collate "C", queue,
            sum(size) over (order by id, name collate "C" rows unbounded preceding) - size < 2 * max_bytes as fits
        from message, unnest(names, queues, only_tasks) as s (name, queue, only_task)
        where name > coalesce(resume_after, '')
            and (only_task is null or only_task = (select args ->> 'task' from _job j where j.id = message.id))
    )
    select array(select id from message),
        array(select id from message where copies is null and resume_after is null),
        (select min(id) from copy where not fits),
        (select name from copy where fits order by id desc, name desc limit 1),
        array(
            select row(
                nextval('_job_id_seq'), 'delivery', 'deliver:' || name, queue, 'deliver:' || name || ':' || key,
                null, null, null, null, null, declared_priority, null, suppress_reports, 0, trace,
                format('{"id":"msg_%s","topic":"%s","key":%s,"timestamp":%s,"payload":%s}',
                    md5(concat_ws(' ', ledger_id, id, date_part('epoch', accepted_at)::numeric)), topic,
                    coalesce(to_json(key), 'null'), to_json(accepted_at), args)::json,
                context, id, null, group_name, null, null)::_request
            from (select * from copy where fits order by id, name) c
            cross join lateral (
                select key, suppress_reports, trace, accepted_at, args, context, group_name
                from _job where id = c.id offset 0) j
            left join lateral (select * from _declared_task where declared_name = 'deliver:' || name offset 0) t on true)
    into taken, unrouted, unfinished, last_name, deliveries;

    if unrouted <> '{}' then
        perform _suspend_jobs(unrouted, 'unrouted');
    end if;
    if unfinished is not null then
        update _outbox set resume_after = last_name where job_id = unfinished;
    end if;
    perform _append_jobs(deliveries, true, null), _complete_jobs(array_remove(taken, unfinished), 'message');
    return cardinality(taken);
end $$;

-- All of a relay's subscriptions appear at once, so that each gets the messages that were unrouted.
create function _add_subscriptions(declared json) returns void language plpgsql @entry as $$
declare
    wanted _subscription[] := array(select s from json_populate_recordset(null::_subscription, declared) s);
begin
    -- Wait for the router. Otherwise it could mark a message unrouted after this has looked for those.
    perform _commit_durably(), pg_advisory_xact_lock(_lock_id('router'));
    insert into _subscription (name, pattern, regex, queue, only_task)
    select name, pattern, regex, queue, only_task from unnest(wanted)
    on conflict (name, pattern) do update set created_at = excluded.created_at, only_task = excluded.only_task;
    update _subscription s set queue = w.queue from unnest(wanted) w
    where s.name = w.name and s.queue <> w.queue;
    insert into _notice (kind, key)
    select distinct 'reroute', 'topic:' || topic
    from _subscribers_of(array(select substr(task, 7) from _unrouted_topic));
end $$;

-- Deletes a pattern once every live relay declares another for the subscription. The newest pattern always
-- stays, since its relay may be about to start or to come back.
create function _drop_old_patterns() returns void language plpgsql @entry as $$
begin
    delete from _subscription where ctid = any(array(
        select s.ctid from _subscription s
        where exists (select from _subscription where name = s.name and created_at > s.created_at)
            and (
                select bool_and(i.tasks -> ('deliver:' || s.name) ->> 'pattern' <> s.pattern)
                from _incarnation i where not i.cleared and i.ended_at is null and i.kind = 'relay')
        for update of s skip locked));
end $$;

create function unsubscribe(name text, why text default null, who text default null) returns text
language plpgsql @entry as $$
begin
    delete from _subscription s where s.name = unsubscribe.name;
    if not found then
        return 'not_subscribed';
    end if;
    perform _record_repair('unsubscribe', unsubscribe.name, who, why);
    return 'unsubscribed';
end $$;

comment on function unsubscribe is
'Routes no more messages to the subscription. Deliveries that it already has stay pending.';

grant execute on function unsubscribe to repair;
