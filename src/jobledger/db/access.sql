-- Rights for other roles. These functions run with their caller's rights, so only the ledger's
-- owner can give any.

create function grant_access(role_name text, access text) returns void
language plpgsql set search_path from current as $$
declare
    granted text;
begin
    if access is null or access not in ('submit', 'follow', 'read', 'repair', 'signal') then
        perform _raise_invalid(format('access must be submit, follow, signal, read or repair, not %L', access));
    end if;
    execute format(
        'grant usage on schema %I to %2$I; grant references (%3$I) on _access to %2$I',
        current_schema(), role_name, access);
    -- Grant on every installed release's routines, skipping any that no longer exists.
    for granted in
        select distinct g.privilege || ' ' || coalesce(p.oid::regprocedure::text, g.name)
        from _release, jsonb_to_recordset(grants) g (access text, privilege text, name name)
            left join pg_proc p on proname = g.name and pronamespace = quote_ident(current_schema())::regnamespace
        where not retired and g.access = grant_access.access and coalesce(p.oid, to_regclass(g.name)) is not null
    loop
        execute format('grant %s to %I', granted, role_name);
    end loop;
end $$;

comment on function grant_access is
'Adds to a role''s rights: submit; follow, to wait for jobs and cancel them; signal, to send jobs signals; read, which hides arguments, results and errors; or repair, which reads everything.';

create function revoke_access(role_name text) returns void
language plpgsql set search_path from current as $$
begin
    execute format(
        'revoke all on all tables in schema %1$I from %2$I;
        revoke all on all functions in schema %1$I from %2$I;
        revoke all on schema %1$I from %2$I', current_schema(), role_name);
end $$;

comment on function revoke_access is 'Takes back all that grant_access gave the role.';

-- What `grant_access` has given the caller. The owner has them all, and `owner`.
create function _list_access() returns text[] language sql stable set search_path from current as $$
    select array(
        select attname::text from pg_attribute
        where attrelid = '_access'::regclass and attnum > 0 and has_column_privilege(attrelid, attnum, 'references')
        union all
        select 'owner' from pg_class where oid = '_access'::regclass and pg_has_role(relowner, 'usage'))
$$;

grant execute on function _list_access to submit, follow, signal, read, repair;

-- The caller's role, even inside a function that has its owner's rights.
create function _callers_role() returns name language sql stable
return coalesce(nullif(current_setting('role'), 'none'), session_user);

-- Raises unless the caller has all of these accesses, which GRANT alone cannot demand. It checks the caller's
-- role, and the token or user that the role acts for.
create function _require_access(what text, accesses text[]) returns void language plpgsql as $$
declare
    caller name := _callers_role();
    lacking text := (
        select min(a) from unnest(accesses) a where not has_column_privilege(caller, '_access', a, 'references'));
begin
    if not nullif(current_setting('jobledger.only_access', true), '')::jsonb ?& accesses then
        raise insufficient_privilege using message = format(
            'permission denied: %s needs the accesses %s, which %s does not have',
            what, array_to_string(accesses, ' and '), _who(null));
    elsif lacking is not null then
        raise insufficient_privilege using message = format(
            'permission denied: %s needs the accesses %s; the ledger''s owner can run grant_access(%L, %L)',
            what, array_to_string(accesses, ' and '), caller, lacking);
    end if;
end $$;

-- The name for the audit. db/callers.py makes the settings that this file reads.
create function _who(given text) returns text language sql stable
return coalesce(given, nullif(current_setting('jobledger.who', true), ''), session_user);

-- The only tasks whose jobs the caller may displace, as a JSON array; null for all.
create function _callers_tasks() returns jsonb language sql stable
return nullif(current_setting('jobledger.only_tasks', true), '')::jsonb;

-- Arguments, results and errors show only to a role that may read them in the table, and not while
-- it acts for someone who may not. Inside an `@entry` function the role is the owner.
create function _shows_payloads() returns boolean language sql stable parallel safe
return has_column_privilege('_job'::regclass, 'args', 'select')
    and current_setting('jobledger.hide_payloads', true) is distinct from 'on';

create function _shown_error(error text) returns text language sql stable parallel safe
return case when error is null or _shows_payloads() then error else '(hidden)' end;

-- `_shown_error`, for use inside an `@entry` function.
create function _error_for_caller(error text) returns text language sql stable
return case when has_column_privilege(_callers_role(), '_job'::regclass, 'args', 'select')
    then _shown_error(error) else '(hidden)' end;

grant select (args) on _job to follow, repair;
grant execute on function _shows_payloads, _shown_error to follow, read, repair;
