-- The messages and deliveries that wait for an operator.

create function _add_dead_letters(jobs _moved_job[], end_state text, ended timestamptz) returns void
language plpgsql @on(jobs_ended) as $$
begin
    if end_state = 'failed' then
        insert into _dead_letter (job_id)
        select m.job_id from unnest(jobs) m
        where m.key is null and (select kind from _job where id = m.job_id) = 'delivery';
    end if;
end $$;

create function _reopen_dead_letters(jobs _moved_job[], old_states text[]) returns void
language plpgsql @on(jobs_reopened) as $$
begin
    delete from _dead_letter where job_id = any(array(select job_id from unnest(jobs)));
end $$;

create function _find_message_faults() returns setof _fault language plpgsql stable @on(faults) as $$
begin
    return query
    select f.* from (
        select job_id, held_at as since from _key_owner where held_at is not null
        union all
        select job_id, (select settled_at from _outcome where job_id = l.job_id)
        from (select job_id from _dead_letter order by job_id limit 1000) l
    ) d, lateral (select kind, task, key from _job where id = d.job_id offset 0) j, _repairable_fault(
        'exhausted_delivery', d.job_id, j.key, d.since,
        format('Subscription %s gave up on a message. Mend its destination, then retry.', substr(j.task, 9)),
        'retry', d.job_id::text) f
    where j.kind = 'delivery';

    return query
    select f.* from _unserved_job u, _unserved_fault('unserved_subscription', u.job_id, u.task, u.queue, u.due_at) f
    where u.kind = 'delivery';

    return query
    select f.* from (select * from _routable_message order by job_id limit 1) m,
        _unserved_fault('unserved_task', m.job_id, m.task, m.queue, m.due_at) f
    where not _is_router_alive();

    return query
    select 'unrouted_message', job_id, null::text, due_at,
        format('No subscription matches topic %s. Its messages are kept until one does.', substr(task, 7))
            collate "default",
        format('/* Subscribe to the topic, and start a relay. To count its messages: */ '
            'select count(*) from %I.jobs where state = ''pending'' and task = %s;',
            current_schema(), _quote_pastable(task)) collate "default",
        null::text, substr(task, 7) collate "default"
    from _unrouted_topic;
end $$;
