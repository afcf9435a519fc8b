"""Refuses a Citus coordinator whose tables are on workers.

Citus commits a write to a single worker just after the coordinator's own tables, without two-phase
commit. A crash in between would commit a job without the rows that belong with it.
"""

from jobledger.db.operation import Operation, Query
from jobledger.errors import SchemaError

_HAS_CITUS = "select to_regclass('pg_catalog.pg_dist_placement') is not null"
# Group 0 is the coordinator. Workers have a copy of this catalog, and may have a ledger.
_FIND_TABLE_ON_WORKERS = """
select logicalrelid::text
from pg_catalog.pg_dist_shard join pg_catalog.pg_dist_placement p using (shardid)
where p.groupid <> 0 and (select groupid from pg_catalog.pg_dist_local_group) = 0 limit 1"""


def refuse_coordinator() -> Operation[None]:
    if (yield Query(_HAS_CITUS))[0][0]:
        for (table,) in (yield Query(_FIND_TABLE_ON_WORKERS)):
            raise SchemaError(
                f"this database is a Citus coordinator, and table {table} is on its workers. Citus "
                "commits a worker's rows and the ledger's apart, so a crash could lose a job or "
                "double a write. Put a ledger on each worker, beside its rows: ledger.on(url)"
            )
