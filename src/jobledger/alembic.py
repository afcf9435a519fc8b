"""For an application that has its own Alembic migrations."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from alembic import op
from sqlalchemy import Connection, text

from jobledger.db import migrate
from jobledger.db.database import check_schema_name
from jobledger.engine.settle.lookups import RELEASE
from jobledger.errors import SchemaError

__all__ = ["name_filter", "upgrade"]

# Every ledger's tables, and whether each is on the search path.
_FIND_TABLES = f"""
select nspname::text, t.relname::text, pg_table_is_visible(t.oid)
from pg_class marker join pg_namespace n on n.oid = marker.relnamespace
    join pg_class t on t.relnamespace = n.oid and t.relkind = 'r'
where marker.relname = '{migrate.VERSION_TABLE}' and (t.oid = marker.oid or t.relname = any(case
    when exists (select from pg_class where relnamespace = n.oid and relname = '_release')
    then cast(:names as text[]) else cast(:names_at_0001 as text[]) end))"""


def upgrade(schema: str = "jobledger") -> None:
    """Create or upgrade the ledger's schema, in the transaction of one of your own revisions.

        def upgrade():
            jobledger.alembic.upgrade()

    Raises SchemaError in Alembic's offline mode (`--sql`).
    """
    context = op.get_context()
    if context.as_sql or context.bind is None:
        raise SchemaError("the ledger cannot be migrated with --sql; run `jobledger migrate`")
    migrate.upgrade(context.bind, check_schema_name(schema), RELEASE)


def name_filter(connection: Connection) -> Callable[[str | None, str, Mapping[Any, Any]], bool]:
    """Return an `include_name` for env.py, so that autogenerate ignores every ledger's tables.

    context.configure(connection=connection, include_name=name_filter(connection), ...)
    """

    # Read at first use: after a statement before its own BEGIN, Alembic would not commit.
    @cache
    def ledger_tables() -> set[tuple[str | None, str]]:
        renamed = migrate.load_revisions().get_revision("0002").module.NEW_TABLE_NAMES
        names = {"names": RELEASE.table_names, "names_at_0001": list(renamed)}
        rows = connection.execute(text(_FIND_TABLES), names)
        return {
            (s, name) for schema, name, seen in rows for s in (schema, None if seen else schema)
        }

    def include_name(name: str | None, type_: str, parent_names: Mapping[Any, Any]) -> bool:
        return type_ != "table" or (parent_names.get("schema_name"), name) not in ledger_tables()

    return include_name
