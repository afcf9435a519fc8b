-- Pruning. Each call is one short transaction that waits for no one's lock.

create view retention as
select subject, coalesce(keep, case when subject = 'event_ids' then interval '30 days' end) as keep
from unnest('{done,failed,cancelled,event_ids}'::text[]) with ordinality as s (subject, place)
left join _retention_rule using (subject)
order by place;

comment on view retention is 'How long history is kept. Change it with set_retention.';
comment on column retention.keep is
'From when a job settled; for event_ids, from when it was pruned. Null is for ever.';

create function set_retention(subject text, keep interval, why text default null, who text default null)
returns void language plpgsql @entry as $$
begin
    if not exists (select from retention r where r.subject = set_retention.subject) then
        perform _raise_invalid(format('retention is for done, failed, cancelled or event_ids, not %L', subject));
    elsif keep not between interval '0' and interval '1000 years' then
        perform _raise_invalid('keep must be from 0 to 1,000 years, or null for the default');
    end if;
    delete from _retention_rule r where r.subject = set_retention.subject;
    insert into _retention_rule (subject, keep) select subject, keep where keep is not null;
    delete from _retention_pass;
    perform _record_repair('set_retention', subject || ' ' || coalesce(keep::text, 'default'), who, why);
end $$;

comment on function set_retention is
'Has relays prune done, failed or cancelled jobs once they have been settled this long; null keeps them. event_ids is how long an event ID and audit rows outlive their job.';

create function _event_id_cutoff() returns timestamptz language plpgsql stable as $$
begin
    return _now() - (select keep from retention where subject = 'event_ids');
end $$;

create function _delete_jobs(ids bigint[]) returns void language plpgsql as $$
begin
    perform _remove_errors(ids), _uncount_jobs(array_agg(job_id), array_agg(state)) from _outcome where job_id = any(ids);
    with gone as (delete from _job where id = any(ids) returning event_id, task)
    insert into _pruned_chunk (pruned_at, event_ids, tasks, audit_ids)
    select _now(), coalesce(event_ids, '{}'), coalesce(tasks, '{}'), audit_ids
    from (select array_agg(event_id), array_agg(task) from gone where event_id is not null) as e (event_ids, tasks),
        (select array(select id from _audit where job_id = any(ids))) as r (audit_ids)
    where event_ids is not null or audit_ids <> '{}';
    delete from _outcome where job_id = any(ids);
    delete from _past_run where job_id = any(ids);
    delete from @each(pruned_with_job) where job_id = any(ids);
end $$;

-- Locks and returns those of the jobs that settled before their state's cutoff, and keep no key.
create function _lock_old_jobs(ids bigint[], cutoffs jsonb) returns bigint[] language plpgsql as $$
declare
    done_by timestamptz := cutoffs ->> 'done';
    failed_by timestamptz := cutoffs ->> 'failed';
    cancelled_by timestamptz := cutoffs ->> 'cancelled';
begin
    return array(
        select j.id
        from (
            select job_id from _outcome where job_id = any(ids)
                and settled_at < case state when 'done' then done_by when 'failed' then failed_by else cancelled_by end
            for update skip locked) o,
            -- A caller that sends to the job, or depends on it, has locked this row.
            lateral (select id, key from _job where id = o.job_id for update skip locked) j
        where j.key is null or not exists (select from _key_owner where key = j.key and job_id = j.id offset 0));
end $$;

-- Of these old jobs and the old jobs that need them, returns those that no remaining job needs. So a family,
-- or jobs that wait for each other, go together. A job is kept if the search stops short of those that need it.
create function _find_unneeded_jobs(old bigint[], cutoffs jsonb) returns bigint[] language plpgsql as $$
declare
    max_needs constant integer := 25000;
    examined bigint[] := '{}';
    needs _job_need[] := '{}';
    new_needs _job_need[];
    -- For each job, those that it needs. The key 0 has those that must be kept in any case.
    needed jsonb;
begin
    for depth in 1..100 loop
        new_needs := '{}'::_job_need[]
            || array(select n from @each(jobs_needed)(old, max_needs - cardinality(needs)) n)
        ;
        examined := examined || old;
        needs := needs || new_needs;
        exit when new_needs = '{}';
        old := _lock_old_jobs(array(select needed_by from unnest(new_needs) except select unnest(examined)), cutoffs);
    end loop;
    select jsonb_object_agg(coalesce(needed_by, 0), job_ids) into needed
    from (select needed_by, array_agg(job_id) as job_ids from unnest(needs) group by needed_by) n;
    return array(
        with recursive kept (id) as (
            (select coalesce(needed_by, 0) from unnest(needs) except select unnest(examined))
            union
            select each_id::bigint from kept, jsonb_array_elements_text(needed -> id::text) each_id
        )
        select unnest(examined) except select id from kept);
end $$;

-- Looks at the next `max_rows` settled jobs, and prunes those that settled before their state's cutoff.
-- `after` comes back null once the rest are too young. This needs no index by age, which every
-- settling would pay for: a job is accepted before it settles, and IDs rise with time.
-- `needed` counts the old jobs that were kept for another job's sake.
create function _prune_jobs(
    cutoffs jsonb, max_rows integer, dry_run boolean, inout after bigint, out pruned integer, out spared integer,
    out needed integer
) language plpgsql @entry as $$
declare
    latest timestamptz := (select max(value::timestamptz) from jsonb_each_text(cutoffs));
    seen integer;
    earliest timestamptz;
    old bigint[];
    ids bigint[];
begin
    select count(*), max(job_id), min(settled_at), array_agg(job_id) filter (where settled_at < latest and cutoffs ? state)
    into seen, after, earliest, old
    from (select job_id, state, settled_at from _outcome where job_id > after order by job_id limit max_rows) o;

    old := _lock_old_jobs(old, cutoffs);
    ids := _find_unneeded_jobs(old, cutoffs);
    needed := (select count(*) from (select unnest(old) except select unnest(ids)) kept);
    spared := seen - cardinality(old) + needed;
    -- A dry run deletes nothing, so it counts each job only in that job's own chunk.
    pruned := case when dry_run then seen - spared else cardinality(ids) end;
    if seen < max_rows or earliest >= latest and (select accepted_at from _job where id = after) >= latest then
        after := null;
    end if;
    if pruned > 0 and not dry_run then
        perform _delete_jobs(ids);
    end if;
end $$;

-- Prunes what outlives jobs: incarnations, and features' own records. Returns whether more is left.
create function _prune_other(cutoffs jsonb, max_rows integer) returns boolean language plpgsql @entry as $$
declare
    latest timestamptz := (select max(value::timestamptz) from jsonb_each_text(cutoffs));
begin
    -- An agent that comes back learns from this row that it has ended, so keep it for a week at least.
    delete from _incarnation where ctid = any(array(
        select ctid from _incarnation
        where cleared and ended_at < (select least(latest, _now() - interval '7 days'))
        limit max_rows for update skip locked));
    return found
        or @each(prune_other)(least(latest, _event_id_cutoff()), max_rows)
    ;
end $$;

-- Forgets one chunk of event IDs and audit rows whose retention has ended. Returns whether there was one.
create function _expire_event_ids() returns boolean language plpgsql @entry as $$
declare
    oldest _pruned_chunk;
begin
    select * into oldest from _pruned_chunk order by id limit 1 for update skip locked;
    if not found or oldest.pruned_at > _event_id_cutoff() then
        return false;
    end if;
    delete from _event_id where ctid = any(array(
        select e.ctid from unnest(oldest.event_ids, oldest.tasks) as p (event_id, task), lateral (
            select ctid from _event_id where event_id = p.event_id and task = p.task offset 0) e));
    delete from _audit where id = any(oldest.audit_ids);
    delete from _pruned_chunk where id = oldest.id;
    return true;
end $$;

-- Fixes the cutoffs of a prune on the ledger's clock, and records it.
create function _begin_prune(states text[], age float8, dry_run boolean, why text, who text) returns jsonb
language plpgsql @entry as $$
declare
    cutoff timestamptz := _now() - make_interval(secs => age);
begin
    if not dry_run then
        perform _record_repair('prune', format('%s before %s', array_to_string(states, ', '), cutoff), who, why);
    end if;
    return (select jsonb_object_agg(state, cutoff) from unnest(states) as state);
end $$;

-- Prunes the next chunk. Relays share one pass over the settled jobs, one relay at a time. Returns whether more is left.
create function _apply_retention(max_rows integer) returns boolean language plpgsql @entry as $$
declare
    cutoffs jsonb := (
        select jsonb_object_agg(subject, _now() - keep) from _retention_rule where subject <> 'event_ids');
    expired boolean := _expire_event_ids();
    pass _retention_pass;
    chunk record;
begin
    if cutoffs is null or not _try_lock('retention') then
        return expired;
    end if;
    select * into pass from _retention_pass for update skip locked;
    if pass.due_at > _now() or not found and exists (select from _retention_pass) then
        return expired;
    end if;
    chunk := _prune_jobs(cutoffs, max_rows, false, coalesce(pass.after, 0));
    pass.spared := coalesce(pass.spared, 0) + chunk.spared;
    delete from _retention_pass;
    if chunk.after is not null then
        insert into _retention_pass (after, spared, due_at) values (chunk.after, pass.spared, '-infinity');
        return true;
    end if;
    -- The next pass reads the spared jobs again, so the more there are, the longer it waits.
    insert into _retention_pass (after, spared, due_at) values (0, 0, _now() + pass.spared * interval '0.1 ms');
    for chunks in 1..20 loop
        exit when not _prune_other(cutoffs, max_rows);
    end loop;
    return expired;
end $$;

grant select on retention to read, repair;
grant execute on function set_retention, _begin_prune, _prune_jobs, _prune_other, _expire_event_ids to repair;
