"""What is installed in a ledger's schema, and which of it the reference makes public."""

import re

from tests.upgrades.database import ROOT

_REFERENCE = (ROOT / "docs/reference/sql.md").read_text()


def _first_cells(header):
    table = _REFERENCE.partition(f"\n| {header} |")[2].partition("\n\n")[0]
    return " ".join(re.findall(r"^\| (.+?) \|", table, re.M))


PUBLIC_VIEWS = re.findall(r"`(\w+)`", _first_cells("View"))
PUBLIC_FUNCTIONS = re.findall(r"`(\w+)\(", _first_cells("Function"))

_DEFINITIONS = """
with relation as (select * from pg_class where relnamespace = 'jobledger'::regnamespace)
select 'function ' || oid::regprocedure, concat_ws(' ', pg_get_functiondef(oid),
    obj_description(oid, 'pg_proc'), has_function_privilege('public', oid, 'execute'))
from pg_proc where pronamespace = 'jobledger'::regnamespace
union all
select case relkind when 'v' then 'view ' else 'relation ' end || oid::regclass,
    concat_ws(' ', pg_get_viewdef(oid), pg_get_indexdef(oid), reloptions, relreplident,
        obj_description(oid, 'pg_class'))
from relation
union all
select format('column %s.%s', r.oid::regclass, attname),
    concat_ws(' ', format_type(atttypid, atttypmod), attnotnull, attstorage, attcompression,
        attcollation, attidentity, pg_get_expr(adbin, adrelid), col_description(r.oid, attnum))
from relation r join pg_attribute on attrelid = r.oid and attnum > 0 and not attisdropped
    left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
union all
select format('constraint %s on %s', conname, conrelid::regclass), pg_get_constraintdef(c.oid)
from relation r join pg_constraint c on conrelid = r.oid and contype <> 'n'
union all
select 'enum ' || t.oid::regtype, string_agg(enumlabel, ' ' order by enumsortorder)
from pg_type t join pg_enum on enumtypid = t.oid
where typnamespace = 'jobledger'::regnamespace group by t.oid
union all
select format('trigger %s on %s', tgname, tgrelid::regclass), pg_get_triggerdef(t.oid)
from relation r join pg_trigger t on tgrelid = r.oid and not tgisinternal"""


def definitions(database):
    """Each object's definition, by its kind and name."""
    return dict(database.sql(_DEFINITIONS))


def row_versions(database):
    """Changes when a function or relation is replaced, altered or granted, even to no effect."""
    return database.sql("""
        select oid, xmin::text from pg_proc where pronamespace = 'jobledger'::regnamespace
        union all select oid, xmin::text from pg_class
            where relnamespace = 'jobledger'::regnamespace
        union all select r.oid, r.xmin::text from pg_rewrite r join pg_class c on c.oid = ev_class
            where relnamespace = 'jobledger'::regnamespace
        order by 1""")


def open_functions(database):
    """Those that any role may call."""
    return database.column("""
        select proname::text from pg_proc where pronamespace = 'jobledger'::regnamespace
            and has_function_privilege('public', oid, 'execute') order by 1""")


def private_table(database, name):
    """The qualified name of a private table, with its underscore or without."""
    return database.value(
        """select oid::regclass::text from pg_class where relnamespace = 'jobledger'::regnamespace
            and relkind = 'r' and ltrim(relname, '_') = %s""",
        name,
    )
