-- The server's tokens. Only the owner creates one, since a token can do more than its maker's role.

-- False if the name is taken.
create function _create_token(
    token_name text, secret_digest bytea, given_access text[], only_tasks text[], why text, who text
) returns boolean language plpgsql @entry as $$
begin
    insert into _token (name, digest, access, tasks, created_at, created_by)
    values (token_name, secret_digest, given_access, only_tasks, _now(), _who(who))
    on conflict (name) do nothing;
    if not found then
        return false;
    end if;
    perform _record_repair('create_token', token_name, who, why);
    return true;
end $$;

create function _revoke_token(token_name text, why text, who text) returns boolean language plpgsql @entry as $$
begin
    delete from _token where name = token_name;
    if not found then
        return false;
    end if;
    perform _record_repair('revoke_token', token_name, who, why);
    return true;
end $$;

create function _find_token(secret_digest bytea) returns table (name text, access text[], tasks text[])
language plpgsql stable @entry as $$
begin
    return query select t.name::text collate "default", t.access, t.tasks from _token t where digest = secret_digest;
end $$;

create view tokens as select name, access, tasks, created_at, created_by from (table _token) read_only;

comment on view tokens is 'Each token that jobledger serve accepts, besides JOBLEDGER_TOKEN.';
comment on column tokens.tasks is 'The only tasks that it reaches; null for all.';

grant select on tokens to read, repair;
grant execute on function _find_token to submit, follow, signal, read, repair;
grant execute on function _revoke_token to repair;
