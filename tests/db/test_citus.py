"""Plain tables stand in for Citus's catalog, with its names, columns and rights."""

from contextlib import closing

import psycopg
import pytest

from jobledger import Ledger, SchemaError

CATALOG = """
set allow_system_table_mods = on;
create table pg_catalog.pg_dist_local_group as select 0 as groupid;
create table pg_catalog.pg_dist_shard (logicalrelid regclass, shardid bigint);
create table pg_catalog.pg_dist_placement (shardid bigint, groupid integer);
grant select on pg_dist_local_group, pg_dist_shard, pg_dist_placement to public;
create table orders ();
insert into pg_dist_shard values ('orders', 102008);
insert into pg_dist_placement values (102008, 0)"""
REFUSAL = r"Citus coordinator, and table \S*orders is on its workers.* a ledger on each worker"


def test_only_a_coordinator_with_tables_on_workers_is_refused(new_database):
    url = new_database()
    with psycopg.connect(url, autocommit=True) as node, closing(Ledger(url)) as running:
        node.execute(CATALOG)
        running.migrate()
        running.ref("on a single node").submit()

        node.execute("update pg_dist_placement set groupid = 1")
        (finding,) = running.admin.doctor()
        assert (finding.level, "Citus coordinator" in finding.detail) == ("problem", True)
        ledger = Ledger(url)
        for use in (ledger.ref("t").submit, ledger.relay().run, Ledger(url, "another").migrate):
            with pytest.raises(SchemaError, match=REFUSAL):
                use()

        node.execute("update pg_dist_local_group set groupid = 1")
        assert ledger.ref("on a worker").submit().id == 2
        ledger.close()
