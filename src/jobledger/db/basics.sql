-- Small functions that the other SQL files share. db/release.py explains the marks in these files.

create function _clock_offset() returns interval language plpgsql stable as $$
begin
    return (select coalesce(sum(shift), '0') from _clock_shift);
end $$;

-- The ledger's only clock. Call it once for a statement, not for each row.
create function _now() returns timestamptz language plpgsql stable as $$
begin
    -- The sequence says, at far less cost than the table, that the clock has never been moved.
    return clock_timestamp()
        + case when pg_sequence_last_value('_clock_shift_id_seq') is null then '0' else _clock_offset() end;
end $$;

create function _shift_clock(seconds float8) returns void language plpgsql @entry as $$
begin
    insert into _clock_shift (shift) values (make_interval(secs => seconds));
end $$;

-- `_now`, for views and for Python.
create function _read_clock() returns timestamptz language plpgsql stable @entry as $$
begin
    return _now();
end $$;

-- Makes this commit wait for the disk even where the database's default does not.
create function _commit_durably() returns text language sql as $$
    select case when current_setting('synchronous_commit') = 'off'
        then set_config('synchronous_commit', 'on', true) end
$$;

-- The default compression, pglz, would take most of the time of a large write. lz4 is chosen here
-- and not on the columns, because a dump that names it cannot be restored on a server without it.
-- The caller must be marked `@compresses`, which ends the setting when it returns.
create function _prefer_lz4() returns void language plpgsql as $$
begin
    perform set_config('default_toast_compression', 'lz4', true);
exception when invalid_parameter_value then
    -- This server has no lz4, so `migrate` has turned the compression of large values off.
end $$;

-- The ID of an advisory lock that belongs to this ledger alone.
create function _lock_id(name text) returns bigint language plpgsql as $$
begin
    return hashtextextended(name, '_job'::regclass::oid::bigint);
end $$;

-- Takes that lock, if it is free, until the transaction ends.
create function _try_lock(name text) returns boolean language plpgsql as $$
begin
    return pg_try_advisory_xact_lock(_lock_id(name));
end $$;

create function _raise_invalid(message text) returns void language plpgsql as $$
begin
    raise invalid_parameter_value using message = message;
end $$;

create function _check_text(what text, value text, max_bytes integer) returns text language plpgsql as $$
begin
    if octet_length(value) not between 1 and max_bytes then
        perform _raise_invalid(
            format('%s must be 1 to %s bytes, not %s', what, max_bytes, octet_length(value)));
    end if;
    return value;
end $$;

-- Every release keeps this name and these columns, so that one whose own functions are missing can
-- still say why.
create function describe_ledger(out revision text, out ledger_id text, out encoding text)
language plpgsql @entry as $$
begin
    select version_num, (select id from _ledger), current_setting('server_encoding')
    into revision, ledger_id, encoding from jobledger_version;
end $$;

create function _is_migrated(needed_revision text) returns boolean language plpgsql @entry as $$
begin
    return (select version_num >= needed_revision from jobledger_version)
        and not exists (select from _backfill where revision <= needed_revision);
end $$;

grant execute on function describe_ledger, _is_migrated to submit, follow, signal, read, repair;
grant execute on function _read_clock to follow, read, repair;
