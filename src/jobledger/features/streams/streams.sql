-- Appends chunks, keeping each job's in their order. An origin is [step, repeat], or empty outside steps.
create function _record_chunks(
    run_incarnation uuid, job_ids bigint[], sequences bigint[], wait_for_locks boolean, joined text,
    origins text, out missed bigint[], out locked bigint[], out answers text[]
) language plpgsql @entry as $$
declare
    fence record := _fence_runs(run_incarnation, job_ids, sequences, wait_for_locks);
    items text[] := string_to_array(joined, e'\x1e');
    full_job bigint;
begin
    missed := fence.missed;
    locked := fence.locked;
    with grown as (
        insert into _stream as s (job_id, chunks, bytes)
        select id, count(*), sum(octet_length(item))
        from unnest(job_ids, fence.generations, items) as i (id, generation, item)
        where generation is not null group by id order by id
        on conflict (job_id) do update set chunks = s.chunks + excluded.chunks, bytes = s.bytes + excluded.bytes
        returning job_id, chunks, bytes
    )
    select min(job_id) into full_job from grown where chunks > 1000000 or bytes > 64 * 1024 * 1024;
    if full_job is not null then
        perform _raise_invalid(format(
            'the stream of job %s is full: it holds 1,000,000 chunks or 64 MiB over all of its '
            'runs; store large output elsewhere and emit a reference', full_job));
    end if;
    insert into _chunk (job_id, position, generation, size, value, step_name, step_repeat)
    select id, (select chunks from _stream where job_id = id) + 1 - row_number() over (partition by id order by place desc),
        generation, octet_length(item), item::json, origin::json ->> 0, (origin::json ->> 1)::integer
    from unnest(job_ids, fence.generations, items, string_to_array(origins, e'\x1e', ''))
        with ordinality as i (id, generation, item, origin, place)
    where generation is not null;
end $$;

-- Stores reports of progress. If a job has several, the last counts.
create function _record_progress(
    run_incarnation uuid, job_ids bigint[], sequences bigint[], wait_for_locks boolean, dones text,
    totals text, out missed bigint[], out locked bigint[], out answers text[]
) language plpgsql @entry as $$
declare
    fence record := _fence_runs(run_incarnation, job_ids, sequences, wait_for_locks);
begin
    missed := fence.missed;
    locked := fence.locked;
    insert into _stream (job_id, done, total, progress_generation)
    select distinct on (id) id, new_done::bigint, nullif(new_total, '')::bigint, generation
    from rows from (
        unnest(job_ids), unnest(fence.generations), string_to_table(dones, e'\x1e'), string_to_table(totals, e'\x1e')
    ) with ordinality as i (id, generation, new_done, new_total, place)
    where generation is not null order by id, place desc
    on conflict (job_id) do update
    set done = excluded.done, total = excluded.total, progress_generation = excluded.progress_generation;
end $$;

create view progress as
select job_id, done, total, progress_generation as generation, chunks, bytes from (table _stream) read_only;

comment on view progress is 'Each job that has emitted a chunk or reported its progress.';
comment on column progress.done is 'What the job last reported, out of total.';
comment on column progress.generation is 'The run that reported it.';
comment on column progress.chunks is 'Chunks in its stream, over all runs; also the last cursor.';

grant select on progress to follow, read, repair;
