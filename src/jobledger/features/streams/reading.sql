-- Answers for those who read streams, in the form that db/watch/waits.py describes.

-- The facts are [state, accepted], and the payload is the next page, as the fields of `Chunk`,
-- or null. Both are from one snapshot, so a settled job with no page has been read to its end.
create function _read_page(job bigint, submitter xid8, after bigint, out facts text, out payload text)
language plpgsql stable as $$
declare
    seen record := _find_job(job, submitter);
begin
    facts := json_build_array(seen.state, seen.accepted);
    select json_agg(json_build_array(position, generation, value, step_name, coalesce(step_repeat, 0)) order by position)
    into payload
    from (
        select position, generation, value, step_name, step_repeat,
            sum(size) over (order by position) - size as bytes_before
        from _chunk where job_id = job and position > after
        order by position limit 1000) page
    where bytes_before < 4 * 1024 * 1024;
end $$;

-- Each question is [job, submitter, cursor].
create function _read_streams(questions json) returns table (n integer, facts text, payload text)
language plpgsql stable @entry as $$
declare
    question json;
    bytes bigint := 0;
begin
    for question, n in select * from json_array_elements(questions) with ordinality loop
        select * into facts, payload
        from _read_page((question ->> 0)::bigint, nullif(question ->> 1, '')::xid8, (question ->> 2)::bigint);
        return next;
        bytes := bytes + coalesce(octet_length(payload), 0);
        exit when _is_full_reply(n, bytes);
    end loop;
end $$;

-- The jobs are given as `_find_settled` takes them, with a cursor for each.
create function _watch_streams(firsts bigint[], lasts bigint[], places integer[], cursors bigint[])
returns table (n integer, facts text, payload text) language plpgsql stable @entry as $$
declare
    changed bigint;
    answers integer := 0;
    bytes bigint := 0;
begin
    for n, changed in
        select r.first_place + (s.job_id - r.first_id)::integer, s.job_id
        from unnest(firsts, lasts, places) as r (first_id, last_id, first_place),
            lateral (select job_id, chunks from _stream where job_id between r.first_id and r.last_id offset 0) s
        where s.chunks > cursors[r.first_place + (s.job_id - r.first_id)::integer]
        union
        select * from _find_settled(firsts, lasts, places)
    loop
        select * into facts, payload from _read_page(changed, null, cursors[n]);
        return next;
        answers := answers + 1;
        bytes := bytes + coalesce(octet_length(payload), 0);
        exit when _is_full_reply(answers, bytes);
    end loop;
end $$;

grant execute on function _read_streams, _watch_streams to follow, repair;
