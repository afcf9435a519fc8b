-- Adding to a batch and sealing it, each with the batch's row locked. The functions that may run in a
-- caller's transaction take and return text. They return a refusal, since raising it would abort that
-- transaction.

-- Stores the batch if it is new. Returns its ID, whether it was begun on 0.1.0, whether it lacks its log,
-- whether the whole log is indexed, and whether it is sealed or cancelled.
create function _open_batch(batch_name text) returns text language plpgsql @entry as $$
begin
    if not exists (select from _batch where name = batch_name) then
        perform _commit_durably();
        insert into _batch (name, created_at) values (batch_name, _now()) on conflict do nothing;
    end if;
    return (
        select json_build_array(
            id, is_old, lacks_log, indexed > 0 and indexed = logged, coalesce(sealed_at, cancelled_at) is not null)
        from _batch where name = batch_name);
end $$;

create function _lock_batch(wanted_id bigint) returns _batch language plpgsql as $$
declare
    b _batch;
begin
    perform _commit_durably();
    select * into strict b from _batch where id = wanted_id for no key update;
    return b;
end $$;

-- Accepts the requests that are new: all, none or, if a queue has no room for all, some. `taken` counts the
-- requests, new or not, before the first that was refused. `added` counts the new jobs, which leaves out
-- requests whose event ID was used before.
create function _accept_members(
    b _batch, options text, arguments text, is_new boolean[], is_import boolean,
    out taken integer, out added integer, out refusal text, out subject text
) language plpgsql as $$
declare
    places integer[] := array_positions(is_new, true);
    trying integer := cardinality(places);
    shared jsonb := case when starts_with(options, '{') then options::jsonb end;
    requests _request[];
    answer record;
begin
    added := 0;
    if trying > 0 and b.cancelled_at is not null then
        refusal := 'cancelled';
    elsif trying > 0 and b.sealed_at is not null then
        if not (is_import and b.may_grow) then
            refusal := 'sealed';
        elsif _is_final_job_under_way(b) then
            refusal := 'finishing';
            subject := b.final_job_id;
        end if;
    end if;
    if refusal is not null then
        trying := 0;
    elsif trying = cardinality(is_new) and shared - '{task,queue,batch_id}'::text[] = '{}' then
        if _append_plain_jobs('task', shared ->> 'task', shared ->> 'queue', arguments, b.id) is not null then
            added := trying;
        end if;
    end if;

    if trying > added then
        requests := array(
            select r from (select unnest(_parse_requests(options, arguments)) as r, unnest(is_new) as wanted) p
            where wanted);
        while trying > 0 loop
            answer := _accept_requests(case when refusal is null then requests else requests[:trying] end);
            if answer.refusal is null then
                added := (select count(*) from unnest(answer.ids) id where id > 0);
                exit;
            end if;
            refusal := answer.refusal;
            subject := answer.subject;
            trying := case when refusal = 'full' then trying / 2 else 0 end;
        end loop;
    end if;
    if added > 0 then
        if b.finished_at is not null then
            perform _withdraw_final_job(b, 'its batch has grown, and gets another final job');
        end if;
        update _batch set total = total + added, sealed_at = null, finished_at = null where id = b.id;
    end if;
    taken := coalesce(places[trying + 1] - 1, cardinality(is_new));
end $$;

-- Adds one chunk of a call that has so far repeated the first `place` requests of the log. Requests past
-- the end of the log are new. The refusal is 'differs' if a request is not the one that the log has there,
-- or if the chunk goes past the end of a log that has been indexed.
create function _add_in_order(
    to_batch text, place text, digests text, options text, arguments text, is_import text
) returns text language plpgsql @entry as $$
declare
    b _batch := _lock_batch(to_batch::bigint);
    seen bytea := decode(digests, 'hex');
    size integer := length(seen) / 16;
    known bytea := _read_log(b.id, place::bigint, size);
    repeats integer := length(known) / 16;
    answer record;
begin
    if place::bigint > b.logged then
        return json_build_array(0, 0, 'lost', null);
    elsif known <> substr(seen, 1, length(known)) or (b.indexed > 0 and repeats < size) then
        return (
            select json_build_array(min(n), 0, 'differs', b.total::text) from generate_series(0, repeats) n
            where substr(known, 16 * n + 1, 16) <> substr(seen, 16 * n + 1, 16));
    end if;
    answer := _accept_members(
        b, options, arguments, array_fill(false, array[repeats]) || array_fill(true, array[size - repeats]),
        is_import::boolean);
    perform _append_log(b, substr(seen, 16 * repeats + 1, 16 * (answer.taken - repeats)));
    return json_build_array(answer.taken, answer.added, answer.refusal, answer.subject);
end $$;

-- Adds one chunk of a call that has differed from the log. A request is new once this call has brought more
-- copies of it than any earlier call, so neither the order of the source nor its length matters.
create function _add_in_any_order(
    to_batch text, this_call text, digests text, options text, arguments text, is_import text
) returns text language plpgsql @entry as $$
declare
    b _batch := _lock_batch(to_batch::bigint);
    this_call_id bigint := this_call;
    seen uuid[] := _split_digests(decode(digests, 'hex'));
    is_new boolean[];
    answer record;
begin
    if b.indexed = 0 or b.indexed < b.logged then
        return json_build_array(0, 0, 'lost', null);
    end if;
    is_new := _find_new_requests(b.id, this_call_id, seen);
    answer := _accept_members(b, options, arguments, is_new, is_import::boolean);
    perform _count_copies(b.id, this_call_id, seen[:answer.taken]);
    return json_build_array(answer.taken, answer.added, answer.refusal, answer.subject);
end $$;

-- `digests` has the final job's digest, and then the one that 0.1.0 would have stored for it. `rows` is
-- null except for an import. That passes its number of rows, which must cover the whole log, or -1 if their
-- order did not matter.
create function _seal_batch(sealed_id text, digests text, options text, arguments text, rows text)
returns text language plpgsql @entry as $$
declare
    b _batch := _lock_batch(sealed_id::bigint);
    final uuid[] := digests;
    unknown bigint;
begin
    if rows::bigint between 0 and b.logged - 1 then
        return json_build_array(0, 0, 'shorter', b.total::text);
    elsif b.sealed_at is null or (b.may_grow and rows is not null and b.final_digest is null and final is not null) then
        unknown := _find_unknown_prerequisite(array[json_populate_record(null::_request, options::json)]);
        if unknown is not null then
            return json_build_array(0, 0, 'unknown', unknown::text);
        end if;
        -- A batch that an import has reopened keeps its final job, unless it is given another.
        if b.final_digest <> all(final) then
            perform _withdraw_final_job(b, 'its batch was given another final job');
        end if;
        update _batch
        set sealed_at = coalesce(sealed_at, _now()), finished_at = null,
            may_grow = rows is not null, final_digest = coalesce(final[1], final_digest),
            final_options = coalesce(options, final_options), final_arguments = coalesce(arguments, final_arguments)
        where id = b.id returning * into b;
        if b.final_options is not null and b.final_job_id is null then
            perform _accept_final_job(b);
        end if;
        -- Every member may have been counted already.
        insert into _notice (kind, subject_id, jobs) values ('batch', b.id, 0);
    elsif final is not null and not coalesce(b.final_digest = any(final), false) then
        return json_build_array(0, 0, 'resealed', null);
    end if;
    return json_build_array(0, 0, null, null);
end $$;

-- What an import checks first: whether the batch has members, and which tasks relays have declared.
create function _describe_import(batch_name text, out is_begun boolean, out tasks text[])
language plpgsql stable @entry as $$
begin
    is_begun := exists (select from _batch where name = batch_name and (total > 0 or logged > 0));
    tasks := array(select name::text from _task);
end $$;

grant execute on function _open_batch, _add_in_order, _add_in_any_order, _seal_batch, _describe_import to submit;
