"""The baseline."""

from alembic.operations import Operations

from jobledger.store.tables import metadata

revision = "0001"
down_revision = None


def upgrade(op: Operations) -> None:
    metadata.create_all(op.get_bind(), checkfirst=False)
    op.execute("insert into ledger values (gen_random_uuid())")
    # These turn over quickly, so they are vacuumed by the count of dead rows, not by their share.
    for table in ("effect", "session", "signal", "owner", "tally", "rate_window", "incarnation"):
        op.execute(
            f"alter table {table} set (autovacuum_vacuum_scale_factor = 0.01, "
            "autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_delay = 0, "
            "vacuum_truncate = false)"
        )
    for table in ("owner", "incarnation"):
        op.execute(f"alter table {table} set (fillfactor = 50)")
