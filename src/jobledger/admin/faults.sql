-- What waits for an operator. Each kind is read from an index of its own, or from the live runs.

create function _find_engine_faults() returns setof _fault language plpgsql stable @on(faults) as $$
begin
    return query
    select f.* from (select * from _outbox where stage = 'held' order by job_id) e, _repairable_fault(
        'held_job', e.job_id, e.key, due_at,
        format('A run of %s was cut short and may have done part of its work. Check, then retry or cancel it.', task),
        'retry', e.job_id::text) f;

    return query
    select f.* from _key_owner o, lateral (select kind, task from _job where id = o.job_id offset 0) j,
        _repairable_fault(
            'held_key', o.job_id, o.key, o.held_at,
            format('A job of %s ended badly and keeps its key. Retry the job, or release the key to go on without it.',
                j.task),
            'release_key', o.key) f
    where o.held_at is not null and j.kind = 'task' order by o.held_at;

    return query
    select f.* from _notice asked,
        lateral (select * from _live_run where job_id = asked.job_id offset 0) s,
        lateral (select * from _incarnation where id = s.incarnation offset 0) i,
        _repairable_fault(
            'will_not_stop', s.job_id, s.key, asked.at,
            format('A run of %s ignores its %s. End process %s on %s.', s.task, s.stop, i.pid, i.host),
            'declare_dead', i.id::text) f
    where asked.kind = 'stop' and i.ended_at is null and (select _now())
        > asked.at + make_interval(secs => coalesce((i.tasks -> s.task ->> 'stop_grace')::float8, 10));

    return query
    select f.* from _unserved_job u, _unserved_fault('unserved_task', u.job_id, u.task, u.queue, u.due_at) f
    where u.kind = 'task';

    return query
    select f.kind, f.job_id, f.key, f.since, f.detail, f.remedy,
        case when i.status = 'expired' then f.action end, f.subject
    from incarnations i, _repairable_fault(
        'unrecovered_runs', null, null, least(expires_at, ended_at),
        format('The %s in process %s on %s is %s, with %s runs open. %s.',
            i.kind, pid, host, case when status = 'ended' then 'dead' else 'silent' end, runs,
            -- Neither a relay nor `recover` ends an agent's lease.
            case when i.kind = 'agent' and status = 'expired'
                then 'Start a server that declares its tasks, or declare it dead'
                else 'Start a relay, or run jobledger recover' end),
        'declare_dead', id::text) f
    where not cleared and status <> 'alive' and runs > 0;
end $$;

-- What each live relay and server last reported of itself. It reads only their rows, so that it still
-- answers while other tables are locked. `service` is null for one that reports nothing.
create function _read_health(only_host text, only_queue text, only_task text) returns table (
    incarnation uuid, kind text, host text, pid integer, service text, error text, since timestamptz
) language plpgsql stable @entry set lock_timeout = '2s' as $$
begin
    return query
    select i.id, i.kind, i.host, i.pid, f.service, f.error, i.renewed_at - make_interval(secs => f.seconds)
    from _incarnation i
    left join jsonb_to_recordset(i.failures) as f (service text, error text, seconds float8) on true
    where not i.cleared and i.kind in ('relay', 'server') and i.ended_at is null
        and i.renewed_at + i.lease > (select _now()) and coalesce(i.host = only_host, true)
        and coalesce(only_queue = any(i.queues), true) and coalesce(i.tasks ? only_task, true);
end $$;

create function _find_relay_faults() returns setof _fault language plpgsql stable @on(faults) as $$
begin
    return query
    select case service when 'stall detector' then 'stalled' when 'handler loop' then 'blocked_loop'
            else 'failing_service' end,
        null::bigint, null::text, since,
        format('The %s of the %s in process %s on %s says: %s.', service, kind, pid, host, error),
        '/* The oldest transactions, which may hold locks: */ select pid, application_name, state, xact_start, '
            'wait_event from pg_stat_activity where xact_start is not null order by xact_start limit 10;',
        null::text, incarnation::text
    from _read_health(null, null, null) where service is not null;
end $$;

create function _find_faults() returns setof _fault language plpgsql stable @entry rows 10 as $$
begin
    return query select * from @each(faults)();
end $$;

create view faults as
select f.*, (select revision from _job_state s where s.job_id = f.job_id limit 1) as revision from _find_faults() f;

comment on view faults is 'What waits for an operator.';
comment on column faults.kind is 'Such as held_job or unserved_task. The manual lists them under Operating.';
comment on column faults.job_id is 'The job, or one of the jobs, concerned.';
comment on column faults.remedy is 'SQL to paste, once you have read detail.';
comment on column faults.action is 'The repair function for it, if there is one. Its argument is subject.';
comment on column faults.revision is 'The job''s revision. A repair that is given it does nothing once the job has changed.';

grant execute on function _find_faults, _read_health to read, repair;
grant select on faults to read, repair;
