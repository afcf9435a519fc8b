-- The fence for records: checks that each run still owns its job, and locks its row until the transaction
-- ends. Each result is an array.
--   generations  each run's generation, or null if its record must not be written
--   missed       the places (from 1) of the runs that have been replaced
--   locked       the places of the runs whose rows someone else has locked
create function _fence_runs(
    run_incarnation uuid, job_ids bigint[], sequences bigint[], wait_for_locks boolean,
    out generations bigint[], out missed bigint[], out locked bigint[]
) language plpgsql as $$
declare
    ignored text := _commit_durably();
    is_alive boolean;
begin
    if wait_for_locks then
        perform from _live_run where job_id = any(job_ids) order by job_id for key share;
    end if;
    is_alive := exists (select from _incarnation where id = run_incarnation and ended_at is null);
    select array_agg(r.generation), '{}', '{}' into generations, missed, locked
    from unnest(job_ids, sequences) as i (id, sequence) left join lateral (
        select generation from _live_run
        where job_id = i.id and (incarnation, sequence) is not distinct from (run_incarnation, i.sequence)
            and is_alive
        for key share skip locked) r on true;
    if array_position(generations, null) is not null then
        select coalesce(array_agg(place) filter (where r.is_live is null), '{}'),
            coalesce(array_agg(place) filter (where r.is_live), '{}')
        into missed, locked
        from unnest(job_ids, sequences, generations) with ordinality as i (id, sequence, generation, place)
        left join lateral (
            select true as is_live from _live_run
            where job_id = i.id and (incarnation, sequence) is not distinct from (run_incarnation, i.sequence)
                and is_alive
            offset 0) r on true
        where i.generation is null;
    end if;
end $$;
