-- Answers for those who wait on batches, in the form that db/watch/waits.py describes. Each question is
-- a batch's name. The facts are whether it has ended, and the payload is its row of `batches`, or null.

create function _has_ended(state text, pending bigint, final_task text, finished_at timestamptz) returns boolean
language sql immutable
return state <> 'open' and pending = 0 and (final_task is null or finished_at is not null);

create function _read_batches(names json) returns table (n integer, facts text, payload text)
language plpgsql stable @entry as $$
begin
    return query
    select q.place::integer, coalesce(f.has_ended, false)::text, f.snapshot
    from json_array_elements_text(names) with ordinality as q (name, place)
    left join lateral (
        select _has_ended(state, pending, final_task, finished_at) as has_ended, to_json(b)::text as snapshot
        from batches b where b.name = q.name offset 0) f on true;
end $$;

create function _watch_batches(names json) returns table (n integer, facts text, payload text)
language plpgsql stable @entry as $$
begin
    return query
    select q.place::integer, 'true', f.snapshot
    from json_array_elements_text(names) with ordinality as q (name, place),
        lateral (
            select to_json(b)::text as snapshot from batches b
            where b.name = q.name and _has_ended(state, pending, final_task, finished_at) offset 0) f
    limit 2500;
end $$;

grant execute on function _read_batches, _watch_batches to follow, read, repair;
