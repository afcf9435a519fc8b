-- Keys are shared by all tasks, so a job can replace or supersede a job of another task. The audit records
-- that. A caller whose token is limited to some tasks can displace only jobs of those tasks.

-- Whether the key's owner, or one of its next jobs, has a task that is not in `tasks`.
create function _key_has_other_tasks(asked_key text, tasks text[]) returns boolean
language plpgsql stable @entry as $$
begin
    return exists (
        select from (
            select j.task from _key_owner o, lateral (select task from _job where id = o.job_id offset 0) j
            where o.key = asked_key
            union all
            (select task from _outbox where stage = 'waiting' and key = asked_key
                order by position, due_at, job_id limit 1000)
            union all
            (select task from _outbox where stage = 'timer' and key = asked_key order by due_at limit 1000)
        ) pending where task <> all(tasks));
end $$;

-- `_write_decision`, plus an audit row for each job that names who submitted the job that displaced it.
create function _write_displacement(
    decision json, job_ids bigint[], sequences bigint[], reasons text, command text, newcomers bigint[],
    out missed bigint[], out lanes json
) language plpgsql @entry as $$
begin
    select w.missed, w.lanes into missed, lanes from _write_decision(decision, job_ids, sequences, errors => reasons) w;
    insert into _audit (at, action, job_id, subject, who, why, role)
    select (select _now()), command, d.id, j.key, coalesce(s.who, 'job ' || d.newcomer), d.reason, s.role
    from rows from (unnest(job_ids), unnest(newcomers), string_to_table(reasons, e'\x1e')) as d (id, newcomer, reason)
    cross join lateral (select key from _job where id = d.newcomer offset 0) j
    left join lateral (select * from _submitter where job_id = d.newcomer offset 0) s on true
    where d.id <> all(missed);
end $$;

grant execute on function _key_has_other_tasks to submit;
