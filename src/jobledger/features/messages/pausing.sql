-- Subscriptions whose destination has asked for a wait, or for no more messages.

-- Pauses the subscription for `seconds` or, if that is null, until an operator resumes it.
create function _pause_subscription(task_name text, asked_by bigint, seconds float8) returns void
language plpgsql @entry as $$
begin
    if seconds is not null then
        insert into _queue as q (name, slowed_until, held_by)
        values (task_name, _now() + make_interval(secs => seconds), asked_by)
        on conflict (name) do update set slowed_until = excluded.slowed_until, held_by = excluded.held_by
        where q.paused_at is null and excluded.slowed_until > coalesce(q.slowed_until, '-infinity');
    elsif pause(task_name, format('its destination asked for it, in job %s', asked_by), 'relay') = 'paused' then
        update _queue set held_by = asked_by where name = task_name;
    end if;
end $$;

create function _is_subscription_paused(task_name text) returns boolean language plpgsql stable @entry as $$
begin
    return _read_pauses() -> 'tasks' ->> task_name is not null;
end $$;

create function _find_paused_subscriptions() returns setof _fault language plpgsql stable @on(faults) as $$
begin
    return query
    select f.* from _queue q, _repairable_fault(
        case when q.paused_at is null then 'slowed_subscription' else 'paused_subscription' end,
        q.held_by, null,
        coalesce(q.paused_at, (select max(ended_at) from _past_run where job_id = q.held_by), _now()),
        case when q.paused_at is null
            then format('The destination of subscription %s asked for a wait, until %s UTC. Resume only to send sooner.',
                substr(q.name, 9), to_char(q.slowed_until at time zone 'UTC', 'YYYY-MM-DD HH24:MI:SS'))
            else format('The destination of subscription %s wants no more messages. Mend it and resume, or unsubscribe.',
                substr(q.name, 9)) end,
        'resume', q.name) f
    where q.held_by is not null and (q.paused_at is not null or q.slowed_until > _now() + interval '30 s')
        and exists (select from _subscription s where s.name = substr(q.name, 9));
end $$;

create view subscriptions as
select s.name::text, array_agg(s.pattern order by s.created_at) as patterns, min(s.queue) as queue,
    q.paused_at is not null as paused,
    case when q.slowed_until > (select _read_clock()) then q.slowed_until end as slowed_until
from _subscription s left join _queue q on q.name = 'deliver:' || s.name
group by s.name, q.paused_at, q.slowed_until;

comment on view subscriptions is 'Each subscription that messages are routed to.';
comment on column subscriptions.patterns is 'It has two while a deploy changes its pattern.';
comment on column subscriptions.paused is 'By pause(''deliver:NAME''), or by its destination.';
comment on column subscriptions.slowed_until is 'The end of a wait that its destination has asked for.';

grant select on subscriptions to read, repair;
