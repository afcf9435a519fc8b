-- Stores a checkpoint for each step. `names` are JSON strings. An existing checkpoint stays, and `answers`
-- then has the stored results. But in a step's own transaction, which passes `wait_for_locks`, an existing
-- one is an error: committing would repeat the step's writes.
create function _record_checkpoints(
    run_incarnation uuid, job_ids bigint[], sequences bigint[], wait_for_locks boolean, names text,
    results text, follow_ups text, out missed bigint[], out locked bigint[], out answers text[]
) language plpgsql @entry @compresses as $$
declare
    fence record := _fence_runs(run_incarnation, job_ids, sequences, wait_for_locks);
    step_names text[] := array(select json_array_elements_text(('[' || replace(names, e'\x1e', ',') || ']')::json));
    recorded timestamptz := _now();
    new_follow_ups text;
    stored integer;
    all_are_new boolean;
begin
    missed := fence.missed;
    locked := fence.locked;
    if octet_length(results) > 2000 then
        perform _prefer_lz4();
    end if;
    insert into _checkpoint (job_id, name, generation, recorded_at, result)
    select id, name, generation, recorded, result::json
    from rows from (unnest(job_ids), unnest(step_names), unnest(fence.generations), string_to_table(results, e'\x1e'))
        as i (id, name, generation, result)
    where generation is not null
    on conflict do nothing;
    get diagnostics stored = row_count;
    all_are_new := stored = cardinality(array_remove(fence.generations, null));
    if not all_are_new then
        if wait_for_locks then
            raise unique_violation using message = format('step %L is recorded already', step_names[1]);
        end if;
        answers := array(
            select (select result::text from _checkpoint c where c.job_id = i.id and c.name = i.name)
            from unnest(job_ids, step_names) as i (id, name));
    end if;
    -- The text is longer than its separators, so some step has follow-ups.
    if octet_length(follow_ups) >= cardinality(job_ids) then
        -- Several tries of a step can be under way. Only the one whose checkpoint was stored counts.
        select string_agg(nullif(jobs, ''), ',') into new_follow_ups from (
            select distinct on (id, name) jobs
            from rows from (
                unnest(job_ids), unnest(step_names), unnest(fence.generations), string_to_table(follow_ups, e'\x1e')
            ) with ordinality as i (id, name, generation, jobs, place)
            where generation is not null and (all_are_new or exists (
                select from _checkpoint c
                where c.job_id = i.id and c.name = i.name and c.xmin = pg_current_xact_id()::xid offset 0))
            order by id, name, place) first_tries;
        perform _append_follow_ups(new_follow_ups, true);
    end if;
end $$;

-- The job's checkpoints, or the one of this name. Past `max_bytes`, the results are left empty.
create function _read_checkpoints(job bigint, step text, max_bytes bigint)
returns table (name text, kind text, result text) language plpgsql @entry as $$
begin
    if step is not null then
        return query
        select c.name::text collate "default", coalesce(c.kind, 'step'), c.result::text
        from _checkpoint c where job_id = job and c.name = step;
    else
        return query
        select c.name::text collate "default", coalesce(c.kind, 'step'),
            case when sum(octet_length(c.result::text)) over (order by c.name) <= max_bytes then c.result::text else '' end
        from _checkpoint c where job_id = job;
    end if;
end $$;

-- Deletes a step and those that were recorded after it, and returns their results by name.
create function _forget_steps(job bigint, step text) returns json language plpgsql @on(forget_steps) as $$
declare
    forgotten json;
begin
    with gone as (
        delete from _checkpoint
        where job_id = job and recorded_at >= (select recorded_at from _checkpoint where job_id = job and name = step)
        returning name, result, recorded_at
    )
    select json_object_agg(name, result order by recorded_at) into forgotten from gone;
    if forgotten is null then
        perform _raise_invalid(format('job %s has recorded no step %L; it has %s', job, step, coalesce((
            select string_agg(quote_literal(name), ', ')
            from (select name from _checkpoint where job_id = job order by recorded_at limit 20) s), 'none')));
    end if;
    perform _forget_waits(job);
    return forgotten;
end $$;

create view steps as
select job_id, name, generation, recorded_at, case when _shows_payloads() then result end as result,
    coalesce(kind, 'step') as kind
from (table _checkpoint) read_only;

comment on view steps is 'The steps that handlers have recorded, and will not run again.';
comment on column steps.kind is 'step, or how a wait ended: sleep, signal, timeout or children.';

grant select on steps to read, repair;
