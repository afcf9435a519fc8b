-- Incarnations: their leases, their deaths, and the runs that they leave behind.

create function _open_incarnation(
    new_id uuid, new_kind text, new_host text, new_pid integer, task_options jsonb, queue_names text[],
    lease_seconds float8, known_needs integer default 0
) returns void language plpgsql @entry as $$
begin
    perform _commit_durably();
    insert into _incarnation (
        id, kind, host, pid, release, meets_needs, tasks, queues, lease, started_at, renewed_at, steady_since)
    select new_id, new_kind, new_host, new_pid, '@release', known_needs, task_options, queue_names,
        make_interval(secs => lease_seconds), at, at, at
    from _now() at
    on conflict do nothing;
end $$;

-- For tasks that a relay learnt of after its start.
create function _add_served_tasks(incarnation_id uuid, task_options jsonb) returns void language plpgsql @entry as $$
begin
    update _incarnation set tasks = tasks || task_options where id = incarnation_id;
end $$;

create function _end_incarnations(ids uuid[], cause text) returns setof uuid language plpgsql @entry as $$
begin
    perform _commit_durably();
    return query
    update _incarnation set ended_at = (select _now()), ended_by = cause
    where ctid = any(array(
        select ctid from _incarnation where id = any(ids) and ended_at is null
        for no key update skip locked))
    returning id;
end $$;

-- Renews the lease, and ends the leases of other relays that have run out. `alive` is null if the
-- row is locked, as by an operator's open transaction; it is then neither renewed nor expired.
create function _renew_lease(
    own_id uuid, new_failures jsonb, out alive boolean, out others text[], out dead text[]
) language plpgsql @entry as $$
declare
    at timestamptz := _now();
    me _incarnation;
begin
    -- Where the client sends the COMMIT, one that froze here would keep its row locked for ever.
    perform set_config('idle_in_transaction_session_timeout', '2s', true);
    update _incarnation set renewed_at = at, failures = new_failures,
        steady_since = case when at - renewed_at between '0' and least(lease / 3, interval '2 s')
            then steady_since else at end
    where ctid = (
        select ctid from _incarnation where id = own_id and ended_at is null for no key update skip locked)
    returning * into me;
    alive := case when found then true
        when not exists (select from _incarnation where id = own_id and ended_at is null) then false end;
    -- After the clock has stepped back, these would not run out until it caught up.
    update _incarnation set renewed_at = at where ctid = any(array(
        select ctid from _incarnation where not cleared and ended_at is null and renewed_at > (select _now())
        for no key update skip locked));
    -- Expire other leases only after we have been connected for the whole of one. Otherwise an outage
    -- would expire them all.
    perform _end_incarnations(array(
        select id from _incarnation
        where not cleared and kind in ('relay', 'server') and ended_at is null
            and greatest(renewed_at, me.steady_since) + lease < at and me.id is not null
    ), 'lease_expired');
    others := array(
        select id from _incarnation
        where not cleared and kind in ('relay', 'server') and ended_at is null and id <> own_id);
    dead := array(select id from _incarnation where not cleared and ended_at is not null);
end $$;

-- Ends these incarnations' backends that are not idle, or else those in `pids`. A frozen process would keep
-- its locks for ever. This runs with the caller's rights, which let it end backends of the same role.
create function _end_backends(incarnations text[], pids integer[]) returns void language plpgsql as $$
declare
    backend integer;
begin
    for backend in
        select pid from pg_catalog.pg_stat_activity
        where datname = current_database() and pid <> pg_backend_pid()
            and application_name = any(array(select 'jobledger ' || unnest(incarnations)))
            and coalesce(pid = any(pids), state is distinct from 'idle')
    loop
        begin
            perform pg_terminate_backend(backend);
        exception when insufficient_privilege then
            raise warning 'cannot end backend % of a dead relay; grant pg_signal_backend to %',
                backend, current_user;
        end;
    end loop;
end $$;

-- Returns those of the incarnations that have ended.
create function _keep_ended(ids uuid[]) returns text[] language plpgsql @entry as $$
begin
    return array(select id from _incarnation where id = any(ids) and ended_at is not null);
end $$;

-- The runs that the database has for a relay, to be compared with those that it has in memory.
create function _list_live_runs(own_id uuid, below_sequence bigint)
returns table (sequence bigint, job_id bigint, stopping boolean, mismatches integer)
language plpgsql @entry as $$
begin
    return query select s.sequence, s.job_id, s.stop is not null, s.mismatches from _live_run s
    where s.incarnation = own_id and s.sequence < below_sequence;
end $$;

-- The next runs of ended incarnations. `half` is 0 or 1, so that two connections can share the work.
create function _find_orphans(half integer, after bigint, max_rows integer) returns bigint[]
language plpgsql @entry as $$
declare
    dead uuid[] := array(select id from _incarnation where not cleared and ended_at is not null);
begin
    return array(
        select job_id from _live_run
        where job_id > after and job_id / 1024 % 2 = half and incarnation = any(dead)
        order by job_id limit max_rows);
end $$;

create function _list_orphans(half integer, max_rows integer, skipped bigint[], skipped_keys text[])
returns setof _due_item language plpgsql @entry as $$
begin
    return query
    select orphan, null::text, 'job ' || orphan
    from unnest(_find_orphans(half, 0, max_rows + cardinality(skipped))) orphan where orphan <> all(skipped);
end $$;

-- Marks the ended incarnations that have no run left.
create function _clear_incarnations() returns void language plpgsql @entry as $$
declare
    -- Skip an incarnation whose claim is under way. The next statement sees the runs of its earlier claims.
    dead uuid[] := array(
        select id from _incarnation where not cleared and ended_at is not null for update skip locked);
begin
    update _incarnation set cleared = true where id = any(array(
        select unnest(dead) except select incarnation from _live_run where incarnation = any(dead)));
end $$;

-- For each task that something alive serves: its `queues`, where a null is every queue, and the
-- `needs` that are met.
create function _served_queues() returns jsonb language plpgsql stable @entry as $$
begin
    return (select coalesce(jsonb_object_agg(task, served), '{}') from (
        select t.key as task, array_agg(distinct queue) as queues, bit_or(i.meets_needs) as needs
        from _incarnation i, jsonb_each(i.tasks) t, unnest(coalesce(i.queues, '{null}')) as queue
        where not i.cleared and i.ended_at is null and i.renewed_at + i.lease > (select _now())
            and (i.kind = 'agent' or i.kind = 'relay' and not t.value ? 'external')
        group by t.key) served);
end $$;

-- A job whose queue is still unnamed is served by whoever knows its task.
create function _is_served(served jsonb, queue text, needs smallint) returns boolean
language sql immutable as $$
    select served is not null and needs & ~(served -> 'needs')::smallint = 0
        and (queue = '' or served -> 'queues' @> 'null' or served -> 'queues' ? queue)
$$;

grant execute on function _served_queues, _is_served to follow, read, repair;
