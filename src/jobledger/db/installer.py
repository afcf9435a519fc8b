"""Installs a release's routines beside those of the release before, and drops older ones."""

import json
import re
from collections.abc import Iterable

from sqlalchemy import Connection, text

from jobledger.db.release import Release, Statement
from jobledger.errors import SchemaError
from jobledger.tuning import tuning

_SCHEMA = "(select oid from pg_namespace where nspname = current_schema())"
_HAS_LZ4 = (
    "(select 'lz4' = any(enumvals) from pg_settings where name = 'default_toast_compression')"
)

# Each type, function and view in the schema. `hash` ends the name of a private one.
_ROUTINES = f"""(
    select 'function', oid, proname::text, oid::regprocedure::text, right(proname, 8)
    from pg_proc where pronamespace = {_SCHEMA}
    union all
    select case relkind when 'v' then 'view' else 'type' end, oid, relname, oid::regclass::text,
        right(relname, 8)
    from pg_class where relnamespace = {_SCHEMA} and relkind in ('v', 'c')
) routine (kind, oid, name, signature, hash)"""

_CHECKSUM = f"""
select md5({_HAS_LZ4} || string_agg(signature || case kind
    when 'function' then pg_get_functiondef(oid) || has_function_privilege('public', oid, 'execute')
    when 'view' then pg_get_viewdef(oid) else '' end, '' order by signature))
from {_ROUTINES} where name = any(:names)"""

_RECORD = """
insert into _release (hash, grants) values (:hash, cast(cast(:grants as text) as jsonb))
on conflict (hash) do update set retired = false"""

# Keeps the two newest releases, and any that a relay or server still runs.
_RETIRE = """
update _release set retired = true
where hash not in (select hash from _release order by installed_at desc limit 2)
    and not exists (
        select from _incarnation where not cleared and ended_at is null and release = hash
            and renewed_at + lease > clock_timestamp())"""

_GRANT_AGAIN = """
select grant_access(rolname, attname)
from pg_attribute, aclexplode(attacl) join pg_roles r on r.oid = grantee
where attrelid = '_access'::regclass"""

# The queries from here on return SQL to be run.

# An optional parameter makes a new function, and calls are ambiguous while the old one exists.
_DROP_REPLACED_FUNCTIONS = f"""
select 'drop function ' || old.oid::regprocedure
from pg_proc old join pg_proc new using (proname, pronamespace)
where pronamespace = {_SCHEMA} and proname = any(:names)
    and new.pronargs - old.pronargs between 1 and new.pronargdefaults
    and starts_with(new.proargtypes::text, ltrim(old.proargtypes::text || ' '))"""

# Without lz4, large values are stored as they are: the other method, pglz, is too slow.
_SET_STORAGE = f"""
select format('alter table %s alter %I set storage %s', attrelid::regclass, attname, storage)
from pg_attribute, (select case when {_HAS_LZ4} then 'extended' else 'external' end as storage) s
where attrelid = any(cast(cast(:tables as text[]) as regclass[])) and attname in ('args', 'result')
    and attstorage <> case storage when 'extended' then 'x' else 'e' end::"char" """

_DROP_RETIRED = f"""
select format('drop %s %s', kind, string_agg(signature, ', '))
from {_ROUTINES} join _release using (hash) where retired
group by kind order by array_position('{{view,function,type}}', kind)"""

# For roles that were given a view with a plain GRANT: reading it takes the functions that it calls.
_GRANT_FOR_VIEWS = f"""
with recursive used (role, oid) as (
    select grantee, oid from pg_class, aclexplode(relacl)
    where relnamespace = {_SCHEMA} and relkind = 'v' and privilege_type = 'SELECT' and grantee <> 0
    union
    select role, refobjid from used left join pg_rewrite r on ev_class = used.oid
        join pg_depend on objid = coalesce(r.oid, used.oid)
)
select format('grant execute on function %s to %s', signature, role::regrole)
from used join {_ROUTINES} using (oid)
where kind = 'function' and name = any(:names)"""

_REVOKE_FROM_PUBLIC = f"""
select format('revoke all on function %s from public', signature) from {_ROUTINES}
where kind = 'function' and (name = any(:names) or hash in (select hash from _release))
    and has_function_privilege('public', oid, 'execute')"""


def run_script(connection: Connection, statements: Iterable[str]) -> None:
    # One DO block, because some drivers take only one statement at a time.
    if script := ";\n".join(statements):
        block = f"do $script$ begin execute $all${script}$all$; end $script$"
        connection.exec_driver_sql(block, execution_options={"no_parameters": True})


def refuse_clashes(connection: Connection, schema: str, release: Release) -> None:
    """Refuse a schema that already has one of our public names, which we would replace."""
    if clashes := _present_names(connection) & {routine.name for routine in release.routines}:
        raise SchemaError(
            f"schema {schema!r} already has {', '.join(sorted(clashes))}, which the ledger would "
            "replace; give the ledger a schema of its own"
        )


def install(connection: Connection, schema: str, release: Release) -> None:
    """Install or repair the routines. If they are intact, it changes and blocks nothing."""
    values = {
        "hash": release.hash,
        "names": [routine.name for routine in release.routines],
        "tables": release.table_names,
        "grants": json.dumps(release.grants),
    }

    def query(sql: str) -> list[str]:
        result = connection.execute(text(sql), values)
        return list(result.scalars()) if result.returns_rows else []

    installed = query("select hash from _release order by installed_at")
    present = _present_names(connection)
    # If a newer release is installed, leave the public routines as that one made them.
    is_newest = release.hash not in installed[:-1]
    if not is_newest:
        wanted = [r for r in release.routines if r.name[:1] == "_" and r.name not in present]
    elif query(f"select hash from _release where hash = :hash and checksum = ({_CHECKSUM})"):
        return
    else:
        wanted = [r for r in release.routines if r.kind != "type" or r.name not in present]

    run_script(connection, (_creating(r, schema) for r in wanted if r.kind != "comment"))
    query(_RECORD)
    if is_newest:
        query(_RETIRE)
        for changes in (_DROP_REPLACED_FUNCTIONS, _DROP_RETIRED, _SET_STORAGE):
            run_script(connection, query(changes))
        run_script(connection, (r.sql for r in wanted if r.kind == "comment"))
    run_script(connection, query(_REVOKE_FROM_PUBLIC))
    if wanted:
        query(_GRANT_AGAIN)
        run_script(connection, query(_GRANT_FOR_VIEWS))
        query(f"update _release set checksum = ({_CHECKSUM}) where hash = :hash")


def _present_names(connection: Connection) -> set[str]:
    return set(connection.scalars(text(f"select name from {_ROUTINES}")))


def _creating(routine: Statement, schema: str) -> str:
    sql = routine.sql.replace("{schema}", schema)
    if not tuning.refuse_ambiguous_sql and "#variable_conflict" not in sql:
        # The next release may add a column that has the name of one of this function's variables.
        sql = re.sub(r"language plpgsql[^$]*\$\$", r"\g<0>#variable_conflict use_variable ", sql)
    return sql if routine.kind == "type" else sql.replace("create", "create or replace", 1)
