-- For bulk tasks, where one call of a handler serves several runs.

-- Writes several decisions in one statement. Each entry of `groups` is an array of the first six parameters
-- of `_write_decision`, as texts.
create function _write_decisions(job_ids bigint[], groups json, out missed bigint[], out lanes json)
language plpgsql @entry as $$
declare
    given json;
    written record;
    opened jsonb := '[]';
begin
    -- Lock all of the runs first, to keep to the lock order.
    perform from _live_run where job_id = any(job_ids) order by job_id for update;
    missed := '{}';
    for given in select json_array_elements(groups) loop
        select * into written from _write_decision(
            (given ->> 0)::json, (given ->> 1)::bigint[], (given ->> 2)::bigint[], given ->> 3,
            given ->> 4, (given ->> 5)::float8[], null, true);
        missed := missed || written.missed;
        opened := opened || coalesce(written.lanes::jsonb, '[]');
    end loop;
    lanes := opened::json;
end $$;

-- Whether all of these runs are still live. It waits for a commit of theirs that is under way.
create function _are_runs_live(run_incarnation uuid, job_ids bigint[], sequences bigint[]) returns boolean
language plpgsql @entry as $$
begin
    return (select missed = '{}' from _fence_runs(run_incarnation, job_ids, sequences, true));
end $$;
