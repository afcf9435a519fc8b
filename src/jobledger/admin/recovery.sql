-- What `jobledger recover` reads and writes.

-- The relays and servers that have not ended.
create function _list_leases() returns table (id text, renewed_at timestamptz, lease float8, overdue boolean)
language plpgsql @entry as $$
begin
    return query
    select i.id::text, i.renewed_at, date_part('epoch', i.lease), i.renewed_at + i.lease < (select _now())
    from _incarnation i where not i.cleared and i.kind in ('relay', 'server') and i.ended_at is null;
end $$;

-- The runs of incarnations that have ended or are `suspected`, and the held jobs with their last
-- run, in groups whose jobs are alike. A null filter lets everything through.
create function _group_orphans(
    suspected uuid[], only_incarnations uuid[], only_tasks text[], since timestamptz, until timestamptz
) returns table (
    incarnation text, host text, pid integer, ended_by text, task text, held boolean, job_ids bigint[]
) language plpgsql @entry as $$
#variable_conflict use_column
declare
    dead uuid[] := suspected || array(select id from _incarnation where not cleared and ended_at is not null);
begin
    return query
    select g.incarnation::text, i.host, i.pid, i.ended_by, g.task::text collate "default", g.held, g.job_ids
    from (
        select incarnation, task, held, array_agg(job_id order by job_id) as job_ids
        from (
            select job_id, incarnation, task, started_at, false as held, stop, crashes
            from _live_run where incarnation = any(dead)
            union all
            select e.job_id, p.incarnation, e.task, p.started_at, true, null, null
            from _outbox e left join lateral (
                select incarnation, started_at from _past_run where job_id = e.job_id
                order by generation desc limit 1) p on true
            where e.stage = 'held'
        ) run
        where (only_incarnations is null or incarnation = any(only_incarnations))
            and (only_tasks is null or task = any(only_tasks))
            and (since is null or started_at >= since) and (until is null or started_at < until)
        group by incarnation, task, held, stop, crashes
    ) g left join lateral (select * from _incarnation where id = g.incarnation offset 0) i on true
    order by i.started_at, g.incarnation, g.task, g.held;
end $$;

-- Ends an incarnation that has not renewed its lease since `last_seen`.
create function _end_if_silent(silent uuid, last_seen timestamptz, cause text, who text, why text)
returns void language plpgsql @entry as $$
begin
    if cause is null or cause not in ('proven_dead', 'lease_expired') then
        perform _raise_invalid(format('the cause must be proven_dead or lease_expired, not %L', cause));
    end if;
    perform from _incarnation where id = silent and renewed_at = last_seen for no key update skip locked;
    if found then
        perform _add_to_audit(cause, null, ended::text, who, why) from _end_incarnations(array[silent], cause) ended;
    end if;
end $$;

-- `_write_decision`, with its entry in the audit. Returns the jobs whose guard missed.
create function _write_recovery(
    decision json, job_ids bigint[], sequences bigint[], errors text, action text, who text, why text,
    bulk text default null
) returns bigint[] language plpgsql @entry as $$
declare
    missed bigint[];
begin
    -- A role with `repair` may call this, so refuse any decision that is not a recovery.
    if (decision ->> 'source' = 'live_run' and decision ->> 'state' <> 'done' and action ^@ 'recover_'
        and (select ended_at is not null from _incarnation where id = (decision ->> 'incarnation')::uuid)) is not true
    then
        perform _raise_invalid('this only recovers the runs of an incarnation that has ended');
    end if;
    missed := (_write_decision(decision, job_ids, sequences, errors => errors)).missed;
    perform _add_to_audit(
        action, array(select unnest(job_ids) except select unnest(missed)), decision ->> 'incarnation', who, why,
        bulk || action || (decision ->> 'incarnation'));
    return missed;
end $$;

-- Gives the command to those of the jobs that are still held, and counts them.
create function _repair_held(command text, job_ids bigint[], who text, why text, bulk text) returns bigint
language plpgsql @entry as $$
declare
    held bigint[] := array(
        select e.job_id from unnest(job_ids) as i (id), lateral (
            select job_id from _outbox where job_id = i.id and stage = 'held' for update) e);
begin
    return (select count(*) from _repair_jobs(command, held, who, why, 'held jobs', bulk));
end $$;

-- Ends the backends of those incarnations that have ended. That takes the owner's rights.
create function _end_dead_backends(ids uuid[]) returns void language plpgsql @entry as $$
begin
    perform _end_backends(_keep_ended(ids), null);
end $$;

grant execute on function _list_leases, _group_orphans, _load_situations, _end_if_silent to repair;
grant execute on function _write_recovery, _repair_held, _end_dead_backends, _clear_incarnations to repair;
