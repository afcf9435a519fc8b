-- Writing decisions. After its claim, a job changes only through `_write_decision`: it leaves one
-- table under a guard, and enters the next.

-- What the core decided for jobs in the same situation. Null keeps what is stored.
create type _decision as (
    -- The guard. With `by_run`, the incarnation must also be alive.
    source text, revision bigint, incarnation uuid, by_run boolean,
    -- Where the jobs go: live_run, outbox or outcome. `stage` is null for a job that is to run again.
    target text, stage _stage, state text, reason text, hold_key boolean, earliest float8,
    latest float8, needs smallint, stop text, ask_to_stop boolean,
    failures integer, crashes integer, deaths integer, interruptions integer, snoozes integer,
    -- The run's end, and its session. `run_error` replaces the result or error that it reported.
    run_outcome text, run_error text, generation bigint, seq bigint, agent _agent_phase,
    delivery _delivery_phase, resource _resource_phase, recovery _recovery_phase, mismatches integer,
    host json
);

-- A job between the table that it left and the one that it goes to.
create type _moved_job as (
    job_id bigint, generation bigint, task text, queue text, key text, on_busy text, batch_id bigint,
    failures integer, crashes integer, deaths integer, interruptions integer, snoozes integer, sequence bigint,
    started_at timestamptz, merged_into bigint, result text, error text, min_wait float8, due_at timestamptz
);

-- Takes the jobs out of `d.source`. A row that has changed, or that someone has locked, stays.
create function _take_jobs(
    d _decision, job_ids bigint[], sequences bigint[], results text, errors text, min_waits float8[],
    merge_targets bigint[], merged_are_locked boolean
) returns _moved_job[] language plpgsql as $$
declare
    taken _moved_job[];
    old_states text[];
begin
    if d.source = 'live_run' then
        with gone as (
            delete from _live_run s
            using rows from (
                unnest(job_ids), unnest(sequences), string_to_table(results, e'\x1e'),
                string_to_table(errors, e'\x1e'), unnest(min_waits)
            ) as i (id, sequence, result, error, min_wait), lateral (
                select ctid from _live_run
                where job_id = i.id and revision = d.revision
                    and (incarnation, sequence) is not distinct from (d.incarnation, i.sequence)
                for update skip locked) fenced
            where s.ctid = fenced.ctid
            returning s.group_limited, s.group_name, s.task, row(
                s.job_id, s.generation, s.task, s.queue, s.key, s.on_busy, s.batch_id, s.failures,
                s.crashes, s.deaths, s.interruptions, s.snoozes, s.sequence, s.started_at, null,
                nullif(i.result, ''), nullif(i.error, ''), i.min_wait, s.due_at)::_moved_job as job
        ), freed as (
            insert into _group_notice (kind, task, group_name, claimed_at)
            select distinct 'ended', task, group_name, null::timestamptz from gone where group_limited
            union all
            select 'released', task, group_name, (job).started_at from gone
            where group_limited and d.run_outcome = 'released'
        )
        select array_agg(job) into taken from gone;
        if d.run_outcome = 'released' then
            perform _refund_fleet_starts(task, started_at, count(*)) from unnest(taken) group by task, started_at;
        end if;
        if d.stop is not null then
            delete from _notice where kind = 'stop' and incarnation = d.incarnation
                and job_id = any(array(select job_id from unnest(taken)));
        end if;
    elsif d.source = 'outbox' then
        with gone as (
            delete from _outbox e
            using rows from (unnest(job_ids), string_to_table(errors, e'\x1e'), unnest(merge_targets))
                as i (id, error, merge_target), lateral (
                select ctid from _outbox where job_id = i.id and revision = d.revision
                for update skip locked) unchanged
            where e.ctid = unchanged.ctid and case
                -- The target must not have started or been retried: only a coalescing job settles
                -- the jobs that merged into it.
                when d.stage = 'merged' then exists (
                    select from _outbox
                    where job_id = i.merge_target and generation = 0 and stage <> 'merged'
                        and on_busy = 'coalesce'
                    for share skip locked)
                when e.stage = 'merged' and e.on_busy = 'coalesce' and not merged_are_locked
                then _try_lock_merged_jobs(e.job_id) else true end
            returning row(
                e.job_id, e.generation, e.task, e.queue, e.key, e.on_busy, e.batch_id, e.failures,
                e.crashes, e.deaths, e.interruptions, e.snoozes, null, null, coalesce(i.merge_target, e.merged_into),
                null, nullif(i.error, ''), null, null)::_moved_job as job
        )
        select array_agg(job) into taken from gone;
    else
        with gone as (
            delete from _outcome o
            using unnest(job_ids) as i (id), lateral (
                select ctid from _outcome where job_id = i.id and revision = d.revision
                for update skip locked) unchanged,
                lateral (select kind, task, queue, key, batch_id from _job where id = i.id offset 0) j
            where o.ctid = unchanged.ctid
            returning o.*, row(
                o.job_id, o.generation, j.task, j.queue, _turn_key(j.kind, j.key), null, j.batch_id,
                0, 0, 0, 0, 0, null, null, null, null, null, null, null)::_moved_job as job
        ), remembered as (
            insert into _past_run (
                job_id, generation, ended_at, incarnation, sequence, seq, started_at, agent,
                delivery, resource, recovery, run_outcome, error)
            select job_id, generation, settled_at, incarnation, sequence, seq, started_at, agent,
                delivery, resource, recovery, run_outcome, error
            from gone where incarnation is not null
        )
        select array_agg(job), array_agg(state) into taken, old_states from gone;
        perform @each(jobs_reopened)(taken, old_states);
    end if;
    return taken;
end $$;

-- Puts the jobs back in the outbox. Returns the lanes that gained jobs.
create function _requeue_jobs(d _decision, jobs _moved_job[]) returns json language plpgsql as $$
declare
    ended timestamptz := _now();
    lanes json;
    grouped bigint[];
begin
    with remembered as (
        insert into _past_run (
            job_id, generation, ended_at, incarnation, sequence, seq, started_at, agent, delivery,
            resource, recovery, run_outcome, error)
        select job_id, generation, ended, d.incarnation, sequence, d.seq, started_at, d.agent,
            d.delivery, d.resource, d.recovery, d.run_outcome, error
        from unnest(jobs) where sequence is not null
    ), queued as (
        insert into _outbox (
            job_id, generation, revision, failures, crashes, deaths, interruptions, snoozes, position, due_at,
            merged_into, stage, waits_for, rank, size, needs, bounded, task, queue, key, on_busy, batch_id, wake,
            group_name, expires_at, stop_reason)
        select m.job_id, coalesce(d.generation, m.generation), d.revision + 1,
            coalesce(d.failures, m.failures), coalesce(d.crashes, m.crashes),
            coalesce(d.deaths, m.deaths), coalesce(d.interruptions, m.interruptions), coalesce(d.snoozes, m.snoozes),
            -- One that has lost its turn goes behind the others on its key.
            case when t.has_turn then m.job_id else nextval('_job_id_seq') end,
            coalesce(w.until, ended + make_interval(secs => t.delay)), case when d.stage = 'merged' then m.merged_into end,
            -- If a failover has lost the job's wait, the job runs again and opens a new one.
            case when w.until is not null then 'timer' else coalesce(
                nullif(d.stage, 'suspended'), _stage_for(coalesce(w.kind, _first_wait(j.kind)), t.delay > 0, t.has_turn)) end,
            coalesce(w.kind, _first_wait(j.kind)),
            -j.priority, j.size, j.needs | coalesce(d.needs, 0),
            m.queue = any(array(select name from _queue where max_pending is not null)),
            m.task, m.queue, m.key, m.on_busy, m.batch_id, j.wake, j.group_name,
            -- A job that is handed back has still not started.
            case when d.run_outcome = 'released' then j.expires_at end,
            case when d.stage = 'stopping' then coalesce(d.reason, m.error) end
        from unnest(jobs) m
            -- The wait that suspended it. For a retried job that never started, its prerequisites.
            left join lateral (
                select kind, until from _wait
                where (d.stage = 'suspended' or d.source = 'outcome' and m.generation = 0)
                    and job_id = m.job_id and ended_at is null and generation = m.generation
                offset 0) w on true,
            -- The stored size of a small value is close enough, and saves reading it.
            lateral (
                select kind, priority, needs, wake, expires_at, group_name,
                    case when pg_column_size(args) < 1900 and pg_column_compression(args) is null
                        then pg_column_size(args) else octet_length(args::text) end as size
                from _job where id = m.job_id offset 0) j,
            lateral (
                select m.key is null or m.sequence is not null or exists (
                    select from _key_owner where key = m.key and job_id = m.job_id for update
                ) as has_turn,
                case when d.stage is null
                    then greatest(d.earliest + random() * (d.latest - d.earliest), m.min_wait)
                    else 0 end as delay
                offset 0) t
        returning job_id, stage, task, queue, needs, rank, key, waits_for, group_name
    ), unexpired as (
        update _job set expires_at = null
        where d.run_outcome is distinct from 'released' and expires_at is not null
            and id = any(array(select job_id from unnest(jobs)))
    ), noticed as (
        insert into _notice (kind, key, job_id)
        select distinct 'admit', key, null::bigint from queued where stage = 'waiting'
        union all
        select 'review', null, job_id from queued where waits_for is not null or stage = 'stopping'
    )
    select json_agg(lane), (select array_agg(job_id) from queued where group_name is not null)
    into lanes, grouped from (
        select json_build_array(task, queue, needs, rank, min(job_id)) as lane
        from queued where stage = 'ready' group by task, queue, needs, rank) l;
    if grouped is not null then
        perform _announce_grouped(grouped);
    end if;

    if d.source = 'outcome' then
        update _key_owner set held_at = null where ctid = any(array(
            select o.ctid from unnest(jobs) m, lateral (
                select ctid from _key_owner where key = m.key and job_id = m.job_id offset 0) o));
    end if;
    perform @each(jobs_moved)(d, jobs, ended);
    return lanes;
end $$;

-- Records the jobs' end, and announces it to every function that is registered for `jobs_ended`.
create function _settle_jobs(d _decision, jobs _moved_job[]) returns void language plpgsql @compresses as $$
declare
    ended timestamptz := _now();
begin
    if pg_column_size(jobs) > 2000 then
        perform _prefer_lz4();
    end if;
    insert into _outcome (
        job_id, generation, revision, failures, crashes, settled_at, incarnation, sequence, seq,
        started_at, agent, delivery, resource, recovery, run_outcome, error, state, merged_into, result)
    select job_id, generation, d.revision + 1, coalesce((run).failures, failures),
        coalesce((run).crashes, crashes), ended, (run).incarnation, sequence, (run).seq, started_at,
        (run).agent, (run).delivery, (run).resource, (run).recovery, (run).run_outcome,
        case when d.state <> 'done' then nullif(concat_ws(e'\n', d.reason, error), '') end,
        d.state, merged_into, result::json
    from unnest(jobs), lateral (select case when sequence is not null then d end as run) r;
    perform @each(jobs_moved)(d, jobs, ended);
    perform @each(jobs_ended)(jobs, d.state, ended);
end $$;

-- Changes runs that go on. Returns the jobs whose guard missed.
create function _update_runs(d _decision, job_ids bigint[], sequences bigint[]) returns bigint[]
language plpgsql as $$
declare
    missed bigint[];
begin
    with changed as (
        update _live_run s set
            revision = revision + 1, stop = d.stop, seq = coalesce(d.seq, seq),
            agent = coalesce(d.agent, agent), delivery = coalesce(d.delivery, delivery),
            resource = coalesce(d.resource, resource), recovery = coalesce(d.recovery, recovery),
            mismatches = coalesce(d.mismatches, mismatches),
            host = case when d.seq is null then host else d.host end
        from unnest(job_ids, sequences) as i (id, sequence), lateral (
            select ctid from _live_run
            where job_id = i.id and revision = d.revision
                and (incarnation, sequence) is not distinct from (d.incarnation, i.sequence)
            for update skip locked) fenced
        where s.ctid = fenced.ctid
        returning s.job_id, s.sequence
    ), asked as (
        insert into _notice (at, kind, job_id, incarnation, sequence)
        select (select _now()), 'stop', job_id, d.incarnation, sequence from changed where d.ask_to_stop
    )
    select array(select unnest(job_ids) except select job_id from changed) into missed;
    return missed;
end $$;

-- Writes one decision for many jobs. The parameters from `sequences` to `merge_targets`, and the last two,
-- have an entry for each job, or are null. Without `wait_for_locks`, it skips locked jobs. Returns the jobs
-- whose guard missed, to be loaded and decided again, and the lanes that gained jobs.
create function _write_decision(
    decision json, job_ids bigint[], sequences bigint[] default null, results text default null,
    errors text default null, min_waits float8[] default null, merge_targets bigint[] default null,
    wait_for_locks boolean default false, follow_ups text default null, failed_waits text default null,
    out missed bigint[], out lanes json
) language plpgsql @entry as $$
declare
    d _decision := json_populate_record(null::_decision, decision);
    jobs _moved_job[];
    any_keyed boolean;
    any_on_busy boolean;
    keys text[];
    ignored text := _commit_durably();
begin
    if wait_for_locks then
        -- A job in the outbox comes here from `_command_jobs`, which has locked it.
        perform from _live_run where job_id = any(job_ids) order by job_id for update;
    end if;
    if d.by_run and not exists (select from _incarnation where id = d.incarnation and ended_at is null) then
        missed := job_ids;
        return;
    elsif d.target = 'live_run' then
        missed := _update_runs(d, job_ids, sequences);
        return;
    elsif d.run_error is not null then
        results := null;
        -- Keep an error that starts with `run_error`: it is the timeout, with the handler's stack.
        errors := (
            select string_agg(
                case when d.run_error <> '' and starts_with(error, d.run_error) then error else d.run_error end,
                e'\x1e' order by place)
            from rows from (unnest(job_ids), string_to_table(errors, e'\x1e')) with ordinality as i (id, error, place));
    end if;

    jobs := _take_jobs(d, job_ids, sequences, results, errors, min_waits, merge_targets, wait_for_locks);
    missed := '{}';
    if cardinality(jobs) is distinct from cardinality(job_ids) then
        missed := array(select unnest(job_ids) except select job_id from unnest(jobs));
    end if;
    if jobs is null then
        return;
    elsif follow_ups is not null then
        perform _append_follow_ups(string_agg(its_jobs, ','), true)
        from rows from (unnest(job_ids), string_to_table(follow_ups, e'\x1e')) as f (id, its_jobs)
        where its_jobs <> '' and id <> all(missed);
    elsif failed_waits is not null then
        update _wait set is_uncaught = true where ctid = any(array(
            select w.ctid from rows from (unnest(job_ids), string_to_table(failed_waits, e'\x1e', '')) as f (id, its_name),
                lateral (select ctid from _wait where job_id = f.id and name = its_name::json #>> '{}' offset 0) w
            where id <> all(missed)));
    end if;
    select bool_or(key is not null), bool_or(on_busy is not null) into any_keyed, any_on_busy
    from unnest(jobs);

    if d.target = 'outcome' then
        perform _settle_jobs(d, case when any_on_busy then _add_merged_jobs(d, jobs) else jobs end);
    else
        lanes := _requeue_jobs(d, jobs);
    end if;

    if any_keyed and (d.target = 'outcome' or d.stage = 'merged') then
        keys := array(
            select o.key from unnest(jobs) m, lateral (
                select key from _key_owner where key = m.key and job_id = m.job_id for update) o);
        if d.hold_key then
            update _key_owner set held_at = (select _now()) where key = any(keys);
        elsif keys <> '{}' then
            lanes := _pass_keys_on(keys);
        end if;
    end if;
end $$;
