-- Repairs of keys, incarnations and queues. Those of jobs are in job_repairs.sql.

create function release_key(
    key text, why text default null, who text default null, job_id bigint default null, revision bigint default null
) returns text language plpgsql @entry as $$
declare
    holder_id bigint := (select o.job_id from _key_owner o where o.key = release_key.key);
    was_held_job boolean;
begin
    if holder_id is null then
        return 'not_held';
    elsif holder_id <> job_id or revision is not null and _is_stale(holder_id, revision) then
        return 'stale';
    end if;
    was_held_job := exists (select from _outbox e where e.job_id = holder_id and e.stage = 'held' for update);
    if was_held_job then
        -- Its task may say that a failure holds the key, which the next statement then finds.
        perform _repair_job('fail', holder_id, who, coalesce(why, 'skipped by release_key'));
    end if;
    perform from _key_owner o
    where o.key = release_key.key and o.job_id = holder_id and o.held_at is not null for update;
    if found then
        perform _pass_keys_on(array[release_key.key]);
    elsif not was_held_job then
        return 'not_held';
    end if;
    perform _record_repair('release_key', release_key.key, who, why);
    return 'released';
end $$;

comment on function release_key is
'Lets a held key go on to its next job. A held job at its head fails. Answers released, not_held, or stale if the key is no longer with that job at that revision.';

create function declare_dead(
    incarnation uuid, why text default null, who text default null, renewed_at timestamptz default null
) returns text language plpgsql @entry as $$
declare
    stored _incarnation;
begin
    select * into stored from _incarnation where id = declare_dead.incarnation for no key update;
    if not found then
        raise no_data_found using message = format(
            'there is no incarnation %s; see the view incarnations', declare_dead.incarnation);
    elsif stored.ended_at is null and stored.renewed_at > renewed_at then
        return 'stale';
    elsif not exists (select from _end_incarnations(array[declare_dead.incarnation], 'declared_dead')) then
        return 'already_ended';
    end if;
    perform _record_repair('declare_dead', declare_dead.incarnation::text, who, why);
    return 'declared_dead';
end $$;

comment on function declare_dead is
'Attests that an incarnation is dead, so that its runs are recovered without waiting for its lease. Answers stale if it has renewed its lease since renewed_at.';

create function pause(queue text, why text default null, who text default null) returns text
language plpgsql @entry as $$
begin
    perform _check_text('a queue name', regexp_replace(coalesce(pause.queue, ''), '^task:', ''), 200);
    insert into _queue as q (name, paused_at) values (pause.queue, _now())
    on conflict (name) do update set paused_at = excluded.paused_at, held_by = null where q.paused_at is null;
    if not found then
        return 'already_paused';
    end if;
    perform _record_repair('pause', pause.queue, who, why);
    return 'paused';
end $$;

comment on function pause is 'Starts no more jobs of the queue, the task task:NAME or the subscription deliver:NAME. It still accepts them.';

create function resume(queue text, why text default null, who text default null, paused_at timestamptz default null)
returns text language plpgsql @entry as $$
begin
    if (select q.paused_at <> resume.paused_at from _queue q where q.name = resume.queue for no key update) then
        return 'stale';
    end if;
    update _queue q set paused_at = null, slowed_until = null, held_by = null
    where q.name = resume.queue and (q.paused_at is not null or q.slowed_until > _now());
    if not found then
        return 'not_paused';
    end if;
    perform _record_repair('resume', resume.queue, who, why);
    return 'resumed';
end $$;

comment on function resume is 'Starts the jobs of a paused queue again. Answers stale if its pause is not the one of paused_at.';

grant execute on function release_key, declare_dead, pause, resume to repair;

create view audit as
select id, at, action, job_id, subject, who, why, role, job_count as jobs,
    case when _shows_payloads() then old_values end as old_values
from (table _audit) read_only;

comment on view audit is 'Each repair that changed something.';
comment on column audit.subject is 'The key, queue, incarnation, setting, filter or step that it named.';
comment on column audit.who is 'As the repair gave it, or else the role that had logged in.';
comment on column audit.role is 'The role that had logged in, whatever who says. Null in rows from 0.1.0.';

comment on column audit.jobs is 'For a repair of many jobs, how many it changed. The view repaired_jobs lists them.';
comment on column audit.old_values is 'The args and steps that a retry replaced. Null for a role that only reads.';

create view repaired_jobs as
select * from (select id as audit_id, job_id from _audit union all select audit_id, job_id from _repaired_job) r
where job_id is not null;

comment on view repaired_jobs is 'Each job that each entry of audit changed.';

grant select on audit, repaired_jobs to read, repair;
