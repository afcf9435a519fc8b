-- For each job, the next IDs of its prerequisites, children or dependants. Each is one range of an index.
create function _list_relatives(ids bigint[], relations text[], after bigint, max_rows integer)
returns table (relatives bigint[]) language plpgsql stable @entry as $$
begin
    return query
    select case relation
        when 'prerequisites' then array(
            select awaited_id from _awaited_job where job_id = i.id and wait_name = '' and awaited_id > after
            order by job_id, wait_name, awaited_id limit max_rows)
        when 'children' then array(
            select j.id from _job j where (parent_id, j.id) > (i.id, after) and parent_id <= i.id
            order by parent_id, j.id limit max_rows)
        else array(
            select job_id from _awaited_job where awaited_id = i.id and job_id > after and wait_name || '' = ''
            order by awaited_id, job_id limit max_rows) end
    from unnest(ids, relations) with ordinality as i (id, relation, place) order by place;
end $$;

grant execute on function _list_relatives to read, repair;
