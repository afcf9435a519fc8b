-- Batches that were begun on 0.1.0, which kept no log, and whose digests covered every option.

-- The next members to log, as a JSON array of [ID, options, arguments]. A member that was retried with new
-- arguments gives its first ones.
create function _read_old_members(of_batch text, after text) returns text language plpgsql @entry as $$
begin
    return (
        select coalesce(json_agg(json_build_array(id, options::text, args::text) order by id), '[]')
        from (
            select j.id, json_build_object('task', task, 'key', key, 'event_id', event_id) as options, args,
                sum(octet_length(args::text)) over (
                    order by j.id rows between unbounded preceding and 1 preceding) as bytes_before
            from unnest(_page_members(of_batch::bigint, after::bigint)) as m (id),
                lateral (
                    select id, task, key, event_id, coalesce((
                        select old_values -> 'args' from _audit
                        where job_id = m.id and old_values -> 'args' is not null order by id + 0 limit 1), args) as args
                    from _job t where t.id = m.id offset 0) j) page
        where coalesce(bytes_before, 0) < 4 * 1024 * 1024);
end $$;

-- For a role that cannot read them: compares the next members with `requests`, a JSON array of options
-- and arguments. Gives how many are equal before the first that is not, the ID of the last of those, and
-- whether the batch has a member after it.
create function _match_old_members(of_batch text, after text, requests text) returns text
language plpgsql @entry as $$
declare
    last_id bigint := after;
    matched integer := 0;
    pair record;
begin
    for pair in
        select member, request from rows from (
            json_array_elements(_read_old_members(of_batch, after)::json), jsonb_array_elements(requests::jsonb)
        ) as p (member, request)
    loop
        exit when (pair.member ->> 2)::jsonb is distinct from pair.request -> 1
            or (pair.member ->> 1)::jsonb is distinct from jsonb_build_object(
                'task', pair.request #> '{0,task}', 'key', pair.request #> '{0,key}',
                'event_id', pair.request #> '{0,event_id}');
        last_id := pair.member ->> 0;
        matched := matched + 1;
    end loop;
    return json_build_array(matched, last_id, _page_members(of_batch::bigint, last_id) <> '{}');
end $$;

-- Logs the digests of the members that follow `place` others, except those that another call has logged.
-- Empty `digests` end the log.
create function _log_old_members(of_batch text, place text, digests text) returns text
language plpgsql @entry as $$
declare
    b _batch := _lock_batch(of_batch::bigint);
begin
    if b.lacks_log and place::bigint <= b.logged then
        perform _append_log(b, substr(decode(digests, 'hex'), 16 * (b.logged - place::bigint)::integer + 1));
        -- If members were pruned, an import could not tell their rows from new ones, so it may not grow.
        update _batch set lacks_log = false, may_grow = may_grow and logged = total
        where id = b.id and digests = '';
    end if;
    return null;
end $$;

-- Adds one chunk, judged by the digests that 0.1.0 stored. Those also cover pruned members and repeated
-- event IDs, and need no access to arguments. But once an option has changed, they match nothing. So a
-- request counts as new only after the call has repeated every member, and only while the batch has no log.
create function _add_by_old_digests(
    to_batch text, this_call text, place text, digests text, options text, arguments text
) returns text language plpgsql @entry as $$
declare
    b _batch := _lock_batch(to_batch::bigint);
    seen uuid[] := digests;
    is_new boolean[] := _find_new_requests(b.id, this_call::bigint, seen);
    repeats integer := cardinality(array_positions(is_new, false));
    answer record;
begin
    if true = any(is_new) and not (b.lacks_log and b.logged = 0 and place::bigint + repeats >= b.total) then
        return json_build_array(0, 0, 'undecided', null);
    end if;
    answer := _accept_members(b, options, arguments, is_new, false);
    perform _count_copies(b.id, this_call::bigint, seen[:answer.taken]);
    return json_build_array(answer.taken, answer.added, answer.refusal, answer.subject);
end $$;

grant execute on function _match_old_members, _log_old_members, _add_by_old_digests, _shows_payloads to submit;
grant execute on function _read_old_members to follow, repair;
