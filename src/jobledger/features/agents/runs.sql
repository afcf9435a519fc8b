-- What outside agents report about their runs. Decisions still go through `_write_decision`.

-- The live runs that are past their timeout and not yet asked to stop. Clears the other deadlines that have
-- passed.
create function _find_overdue_runs(max_rows integer) returns table (job_id bigint, incarnation text, sequence bigint)
language plpgsql @entry as $$
#variable_conflict use_column
begin
    return query
    with due as materialized (
        select r.ctid as run_row, r.job_id, r.sequence, r.incarnation, (
            select true from _live_run s
            where s.job_id = r.job_id and s.generation = r.generation and s.stop is null) as overdue
        from _agent_run r where deadline < (select _now())
        order by deadline limit max_rows for update skip locked
    ), forgotten as (
        update _agent_run set deadline = null where ctid = any(array(select run_row from due where overdue is null))
    )
    select job_id, incarnation::text, sequence from due where overdue;
end $$;

-- A run, its job's revision, and which of these event IDs its generation has stored.
create function _read_agent_run(agent_id uuid, run_sequence bigint, event_ids json) returns table (
    job_id bigint, generation bigint, revision bigint, fingerprint bytea, outcome text, state text, seen text[]
) language plpgsql @entry as $$
begin
    return query
    select r.job_id, r.generation, s.revision, r.fingerprint, r.outcome, r.state, array(
        select asked.id from json_array_elements_text(event_ids) as asked (id), lateral (
            select from _agent_event e
            where e.job_id = r.job_id and e.generation = r.generation and e.id = asked.id offset 0) stored)
    from _agent_run r, lateral (select * from _job_state t where t.job_id = r.job_id limit 1) s
    where r.incarnation = agent_id and r.sequence = run_sequence;
end $$;

-- Stores the result of one request's events, all or nothing. `written` is false if the job has changed
-- since it was read.
create function _record_events(
    agent_id uuid, run_sequence bigint, job bigint, run_generation bigint, decision json, run_error text,
    event_ids json, refusals json, max_refusals integer, out written boolean, out lanes json
) language plpgsql @entry set lock_timeout = '2s' as $$
begin
    written := true;
    if decision is not null then
        select w.missed = '{}', w.lanes into written, lanes
        from _write_decision(decision, array[job], array[run_sequence], errors => run_error, wait_for_locks => true) w;
        if not written then
            return;
        end if;
        insert into _agent_event (job_id, generation, id)
        select job, run_generation, json_array_elements_text(event_ids);
    end if;
    if json_array_length(refusals) > 0 then
        insert into _diagnostic (at, job_id, incarnation, sequence, generation, seq, event_id, kind, verdict, reason)
        select _now(), job, agent_id, run_sequence, r.generation, r.seq, r.id, r.kind, r.verdict, r.reason
        from json_to_recordset(refusals)
            as r (generation bigint, seq bigint, id text, kind text, verdict text, reason text);
        delete from _diagnostic where ctid = any(array(
            select ctid from _diagnostic
            where job_id = job and id <= (
                select id from _diagnostic where job_id = job order by id desc offset max_refusals limit 1)
            for update skip locked));
    end if;
end $$;

-- Ends a run, and keeps the answer for a repeat of the request. False if the job has changed since it was
-- read.
create function _finish_agent_run(
    agent_id uuid, run_sequence bigint, job bigint, decision json, run_result text, run_error text,
    min_wait float8, request_fingerprint bytea
) returns boolean language plpgsql @entry set lock_timeout = '2s' as $$
declare
    written boolean := (_write_decision(
        decision, array[job], array[run_sequence], run_result, run_error, array[min_wait],
        wait_for_locks => true)).missed = '{}';
begin
    update _agent_run set deadline = null, fingerprint = request_fingerprint,
        outcome = decision ->> 'run_outcome', state = decision ->> 'state'
    where written and incarnation = agent_id and sequence = run_sequence;
    return written;
end $$;

-- Appends the chunks that have not arrived before. `sent_before` is the number of the run's chunks that
-- come before these. Returns no row if there is no such run, and a null `stop` if it has been replaced.
create function _append_agent_chunks(
    agent_id uuid, run_sequence bigint, sent_before bigint, joined text, step text, step_repeats integer
) returns table (chunks bigint, stop boolean) language plpgsql @entry set lock_timeout = '2s' as $$
declare
    job bigint := (select job_id from _agent_run where incarnation = agent_id and sequence = run_sequence);
    fresh text[];
begin
    if job is null then
        return;
    end if;
    -- The live run is locked first, as by a finish.
    if (_fence_runs(agent_id, array[job], array[run_sequence], true)).missed = '{}' then
        select r.chunks into chunks from _agent_run r
        where incarnation = agent_id and sequence = run_sequence for update;
        if sent_before > chunks then
            perform _raise_invalid(format(
                'offset is %s, but only %s chunks of this run have arrived; send from there', sent_before, chunks));
        end if;
        fresh := (string_to_array(joined, e'\x1e'))[least(coalesce(chunks - sent_before, 0), 1e6) + 1:];
        if fresh = '{}' or (_record_chunks(
            agent_id, array_fill(job, array[cardinality(fresh)]), array_fill(run_sequence, array[cardinality(fresh)]),
            true, array_to_string(fresh, e'\x1e'), array_to_string(array_fill(
                case when step is not null then json_build_array(step, step_repeats) end, array[cardinality(fresh)]), e'\x1e')
        )).missed = '{}'
        then
            update _agent_run r set chunks = r.chunks + cardinality(fresh)
            where incarnation = agent_id and sequence = run_sequence returning r.chunks into chunks;
            stop := (select s.stop is not null from _live_run s where job_id = job);
        end if;
    end if;
    return next;
end $$;

-- Locks a run for a record, and notes that its agent knows of it. `job` is null if there is no such
-- run, and `stop` if it has been replaced.
create function _fence_agent_run(agent_id uuid, run_sequence bigint, out job bigint, out stop boolean)
language plpgsql as $$
begin
    job := (select job_id from _agent_run where incarnation = agent_id and sequence = run_sequence);
    if job is not null and (_fence_runs(agent_id, array[job], array[run_sequence], true)).missed = '{}' then
        update _agent_run set is_confirmed = true
        where incarnation = agent_id and sequence = run_sequence and not is_confirmed;
        stop := (select s.stop is not null from _live_run s where job_id = job);
    end if;
end $$;

create function _record_agent_progress(
    agent_id uuid, run_sequence bigint, new_done bigint, new_total bigint, out job bigint, out stop boolean
) language plpgsql @entry set lock_timeout = '2s' as $$
begin
    select f.job, f.stop into job, stop from _fence_agent_run(agent_id, run_sequence) f;
    if stop is not null
        and (_record_progress(agent_id, array[job], array[run_sequence], true, new_done::text, new_total::text)).missed <> '{}'
    then
        stop := null;
    end if;
end $$;

-- Records the step if `new_result` is given and none is stored, and gives the stored result.
create function _record_agent_step(
    agent_id uuid, run_sequence bigint, step text, new_result text, out job bigint, out stop boolean, out stored text
) language plpgsql @entry set lock_timeout = '2s' as $$
begin
    select f.job, f.stop into job, stop from _fence_agent_run(agent_id, run_sequence) f;
    if stop is not null and new_result is not null and (_record_checkpoints(
        agent_id, array[job], array[run_sequence], false, to_json(step)::text, new_result, '')).missed <> '{}'
    then
        stop := null;
    end if;
    stored := (select result::text from _checkpoint where job_id = job and name = step);
end $$;

create function _find_agent_faults() returns setof _fault language plpgsql stable @on(faults) as $$
begin
    return query
    select f.* from _live_run s, _repairable_fault(
        case when delivery = 'exhausted' then 'exhausted_completion' else 'idle_fault' end,
        s.job_id, s.key, started_at,
        format(case when delivery = 'exhausted' then 'The agent that runs %s gave up sending its result.'
            else 'The agent that runs %s is idle and faulty.' end || ' End it, and the job runs again.', task),
        'declare_dead', incarnation::text) f
    where external and (recovery = 'idle_fault' or delivery = 'exhausted')
        and (select ended_at is null from _incarnation where id = s.incarnation);
end $$;

create view diagnostics as
select job_id, at, generation, seq, event_id, kind, verdict, reason, incarnation, sequence
from (table _diagnostic) read_only;

comment on view diagnostics is
'The newest 100 events of each job that an outside agent sent and the ledger ignored or rejected.';
comment on column diagnostics.generation is 'With seq, the version that the event claimed.';
comment on column diagnostics.kind is 'The kind of the event.';
comment on column diagnostics.verdict is 'ignored or rejected.';
comment on column diagnostics.incarnation is 'With sequence, the run that sent the event.';

grant select on diagnostics to read, repair;
