-- Jobs as JSON Lines, a page at a time.

-- As many of these jobs, in order, as fit in a page. `last_id` is the last that it looked at. A null
-- `wanted_state` means any. A raw line break in JSON is always white space, so it is replaced to keep each
-- job on one line.
create function _export_jobs(
    ids bigint[], wanted_state text, out last_id bigint, out jobs integer, out lines text
) language plpgsql stable @entry as $$
declare
    job record;
    page text[] := '{}';
    bytes bigint := 0;
begin
    for job in
        select m.id, case when wanted_state is null or coalesce(o.state, 'pending') = wanted_state then concat(
            '{"job_id":', m.id, ',"task":', to_json(j.task), ',"state":"', coalesce(o.state, 'pending'),
            '","args":', replace(replace(j.args::text, e'\n', ' '), e'\r', ' '),
            ',"result":', coalesce(replace(replace(o.result::text, e'\n', ' '), e'\r', ' '), 'null'),
            ',"error":', coalesce(to_json(case when o.state is not null then o.error else (
                select error from _past_run where job_id = m.id order by generation desc limit 1) end), 'null'),
            ',"key":', coalesce(to_json(j.key), 'null'), ',"event_id":', coalesce(to_json(j.event_id), 'null'),
            ',"group":', coalesce(to_json(j.group_name), 'null'), e'}\n') end as line
        from unnest(ids) as m (id)
        cross join lateral (select * from _job t where t.id = m.id offset 0) j
        left join lateral (select * from _outcome t where t.job_id = m.id offset 0) o on true
    loop
        continue when job.line is null;
        page := page || job.line;
        bytes := bytes + octet_length(job.line);
        if bytes > 2 * 1024 * 1024 then
            last_id := job.id;
            exit;
        end if;
    end loop;
    last_id := coalesce(last_id, ids[cardinality(ids)]);
    jobs := cardinality(page);
    lines := array_to_string(page, '');
end $$;

-- The same for the next members of a batch. `last_id` is null at the end.
create function _export_members(
    batch_name text, after bigint, wanted_state text, out last_id bigint, out jobs integer, out lines text
) language plpgsql @entry as $$
declare
    b _batch := _find_batch(batch_name);
begin
    select * into last_id, jobs, lines from _export_jobs(_page_members(b.id, after), wanted_state);
    if last_id is null then
        perform _check_not_pruned(b);
    end if;
end $$;

grant execute on function _export_jobs, _export_members to follow, repair;
