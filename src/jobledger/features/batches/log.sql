-- A batch's log, and the index that is made from it when a call first differs. Callers have locked the
-- batch's row.

create function _read_log(of_batch bigint, place bigint, size integer) returns bytea language plpgsql as $$
declare
    first bigint := (
        select start from _batch_log where batch_id = of_batch and start <= place order by start desc limit 1);
begin
    return coalesce((
        select substr(string_agg(digests, '' order by start), 16 * (place - first)::integer + 1, 16 * size)
        from _batch_log where batch_id = of_batch and start >= first and start < place + size), '');
end $$;

create function _append_log(b _batch, more bytea) returns void language plpgsql as $$
begin
    if more <> '' then
        insert into _batch_log (batch_id, start, digests) values (b.id, b.logged, more);
        update _batch set logged = logged + length(more) / 16 where id = b.id;
    end if;
end $$;

create function _split_digests(packed bytea) returns uuid[] language plpgsql immutable as $$
begin
    return array(select encode(substr(packed, n, 16), 'hex')::uuid from generate_series(1, length(packed), 16) n);
end $$;

create function _count_copies(of_batch bigint, of_call bigint, seen uuid[]) returns void language plpgsql as $$
begin
    insert into _batch_request as r (batch_id, digest, call_id, copies)
    select of_batch, digest, of_call, count(*) from unnest(seen) digest group by digest
    on conflict (batch_id, digest, call_id) do update set copies = r.copies + excluded.copies;
end $$;

-- Moves a call that differs from the log after `place` requests over to the index, a bounded step at a
-- time. The first steps index the log. The later ones count the call's first `place` requests under its own
-- ID. Returns the `counted` to pass next, or null at the end. Nothing is appended to a log once its index
-- is begun.
create function _leave_log(of_batch text, this_call text, place text, counted text) returns text
language plpgsql @entry as $$
declare
    max_rows constant integer := 5000;
    b _batch := _lock_batch(of_batch::bigint);
    size integer := least(place::bigint - counted::bigint, max_rows);
begin
    if b.indexed < b.logged then
        perform _count_copies(b.id, 0, _split_digests(_read_log(b.id, b.indexed, max_rows)));
        update _batch set indexed = least(indexed + max_rows, logged) where id = b.id;
        return counted;
    elsif size > 0 then
        perform _count_copies(b.id, this_call::bigint, _split_digests(_read_log(b.id, counted::bigint, size)));
        return counted::bigint + size;
    end if;
    return null;
end $$;

-- For each request: whether this call has now seen more copies of it than any call before.
create function _find_new_requests(of_batch bigint, this_call bigint, seen uuid[]) returns boolean[]
language plpgsql as $$
begin
    return array(
        select coalesce(in_this_call, 0) + copy > coalesce(in_batch, 0)
        from (
            select digest, place, row_number() over (partition by digest order by place) as copy
            from unnest(seen) with ordinality as s (digest, place)) s,
            lateral (
                select max(copies) as in_batch, max(copies) filter (where call_id = this_call) as in_this_call
                from _batch_request where batch_id = of_batch and digest = s.digest) before
        order by place);
end $$;

grant execute on function _leave_log to submit;
