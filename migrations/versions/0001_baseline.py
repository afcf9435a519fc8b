"""The baseline."""

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import postgresql

revision = "0001"
down_revision = None

NAME = sa.Text(collation="C")
INSTANT = sa.DateTime(timezone=True)
STAGE = postgresql.ENUM(
    "ready",
    "timer",
    "waiting",
    "held",
    "merged",
    "message",
    "unrouted",
    name="stage",
    create_type=False,
)
AGENT_PHASE = postgresql.ENUM(
    "booting", "ready", "running", "idle", "gone", name="agent_phase", create_type=False
)
DELIVERY_PHASE = postgresql.ENUM(
    "none", "pending", "retrying", "accepted", "exhausted", name="delivery_phase", create_type=False
)
RESOURCE_PHASE = postgresql.ENUM(
    "detached", "attached", "closing", "closed", name="resource_phase", create_type=False
)
RECOVERY_PHASE = postgresql.ENUM(
    "none", "idle_waiting", "idle_fault", "draining", name="recovery_phase", create_type=False
)

# These turn over quickly, so they are vacuumed after few dead rows, and without pauses.
BUSY = [
    "effect",
    "session",
    "signal",
    "owner",
    "tally",
    "rate_window",
    "incarnation",
    "stream",
    "batch",
]
# These are updated in place, which needs room on the page.
UPDATED = ["owner", "incarnation", "stream", "batch"]


def upgrade(op: Operations) -> None:
    for words in (STAGE, AGENT_PHASE, DELIVERY_PHASE, RESOURCE_PHASE, RECOVERY_PHASE):
        words.create(op.get_bind(), checkfirst=False)
    _create_tables(op)
    op.execute("insert into ledger values (gen_random_uuid())")
    for table in BUSY:
        op.execute(
            f"alter table {table} set (autovacuum_vacuum_scale_factor = 0.01, "
            "autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_delay = 0, "
            "vacuum_truncate = false)"
        )
    for table in UPDATED:
        op.execute(f"alter table {table} set (fillfactor = 50)")
    # The default compression, pglz, would take most of the time of a large submit.
    has_lz4 = op.get_bind().scalar(
        sa.text(
            "select 'lz4' = any(enumvals) from pg_settings where name = 'default_toast_compression'"
        )
    )
    storage = "compression lz4" if has_lz4 else "storage external"
    for table, column in [("job", "args"), ("outcome", "result"), ("checkpoint", "result")]:
        op.execute(f"alter table {table} alter {column} set {storage}")


def _create_tables(op: Operations) -> None:
    op.create_table(
        "agent_event",
        sa.Column("job_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("generation", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("id", NAME, autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("job_id", "generation", "id", name="agent_event_pkey"),
    )
    op.create_table(
        "agent_run",
        sa.Column("incarnation", sa.Uuid(), autoincrement=False, nullable=False),
        sa.Column("sequence", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.Column("chunks", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("deadline", INSTANT),
        sa.Column("fingerprint", sa.LargeBinary()),
        sa.Column("outcome", sa.Text()),
        sa.Column("state", sa.Text()),
        sa.PrimaryKeyConstraint("incarnation", "sequence", name="agent_run_pkey"),
    )
    op.create_index(
        "agent_run_by_deadline",
        "agent_run",
        ["deadline"],
        postgresql_where=sa.text("deadline is not null"),
    )
    op.create_index("agent_run_by_job", "agent_run", ["job_id"])
    op.create_table(
        "batch",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("name", NAME, nullable=False),
        sa.Column(
            "created_at", INSTANT, server_default=sa.text("clock_timestamp()"), nullable=False
        ),
        sa.Column("total", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("done", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("failed", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("cancelled", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("sealed_at", INSTANT),
        sa.Column("cancelled_at", INSTANT),
        sa.Column("finished_at", INSTANT),
        sa.Column("final_heads", sa.Text()),
        sa.Column("final_body", sa.Text()),
        sa.Column("final_digest", sa.Uuid()),
        sa.Column("final_job_id", sa.BigInteger()),
        sa.Column("input_digest", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("id", name="batch_pkey"),
    )
    op.create_index("batch_by_name", "batch", ["name"], unique=True)
    op.create_table(
        "batch_part",
        sa.Column("batch_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("number", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("taken", sa.Integer(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("batch_id", "number", name="batch_part_pkey"),
    )
    op.create_table(
        "batch_request",
        sa.Column("batch_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("digest", sa.Uuid(), autoincrement=False, nullable=False),
        sa.Column("pass", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("copies", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("batch_id", "digest", "pass", name="batch_request_pkey"),
    )
    op.create_table(
        "checkpoint",
        sa.Column("job_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("name", NAME, autoincrement=False, nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.Column("recorded_at", INSTANT, nullable=False),
        sa.Column("result", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "name", name="checkpoint_pkey"),
    )
    op.create_table(
        "chunk",
        sa.Column("job_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("position", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("value", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "position", name="chunk_pkey"),
    )
    op.create_table("dead_letter", sa.Column("job_id", sa.BigInteger(), nullable=False))
    op.create_index("dead_letter_by_job", "dead_letter", ["job_id"])
    op.create_table(
        "diagnostic",
        sa.Column("job_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("at", INSTANT, server_default=sa.text("clock_timestamp()"), nullable=False),
        sa.Column("incarnation", sa.Uuid(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("event_id", sa.Text()),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "id", name="diagnostic_pkey"),
    )
    op.create_table(
        "effect",
        sa.Column("job_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("generation", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("revision", sa.BigInteger(), server_default=sa.text("1"), nullable=False),
        sa.Column("setbacks", postgresql.ARRAY(sa.Integer())),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("due_at", INSTANT, nullable=False),
        sa.Column("merged_into", sa.BigInteger()),
        sa.Column("stage", STAGE, nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("isolated", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("bounded", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("task", NAME, nullable=False),
        sa.Column("queue", NAME, nullable=False),
        sa.Column("key", NAME),
        sa.Column("on_busy", sa.Text()),
        sa.Column("batch_id", sa.BigInteger()),
        sa.PrimaryKeyConstraint("job_id", name="effect_pkey"),
    )
    op.create_index("effect_bounded", "effect", ["queue"], postgresql_where=sa.text("bounded"))
    op.create_index("effect_held", "effect", ["job_id"], postgresql_where=sa.text("stage = 'held'"))
    op.create_index(
        "effect_merged", "effect", ["merged_into"], postgresql_where=sa.text("stage = 'merged'")
    )
    op.create_index(
        "effect_message", "effect", ["job_id"], postgresql_where=sa.text("stage = 'message'")
    )
    op.create_index(
        "effect_ready",
        "effect",
        [
            sa.literal_column(
                "hashtextextended(queue, hashtextextended(task, isolated::integer::bigint))"
            ),
            "rank",
            "job_id",
        ],
        postgresql_where=sa.text("stage = 'ready'"),
    )
    op.create_index(
        "effect_timer", "effect", ["due_at"], postgresql_where=sa.text("stage = 'timer'")
    )
    op.create_index(
        "effect_timer_by_key",
        "effect",
        ["key", "due_at"],
        postgresql_where=sa.text("stage = 'timer' and key is not null"),
    )
    op.create_index(
        "effect_unrouted", "effect", ["task"], postgresql_where=sa.text("stage = 'unrouted'")
    )
    op.create_index(
        "effect_waiting",
        "effect",
        ["key", "position", "due_at", "job_id"],
        postgresql_where=sa.text("stage = 'waiting'"),
    )
    op.create_table(
        "event",
        sa.Column("event_id", NAME, autoincrement=False, nullable=False),
        sa.Column("task", NAME, autoincrement=False, nullable=False),
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        sa.Column("accepted_at", INSTANT, nullable=False),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=False),
        sa.CheckConstraint("octet_length(event_id) between 1 and 512", name="event_id_fits"),
        sa.PrimaryKeyConstraint("event_id", "task", name="event_pkey"),
    )
    op.create_table(
        "incarnation",
        sa.Column("id", sa.Uuid(), autoincrement=False, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("host", sa.Text()),
        sa.Column("pid", sa.Integer()),
        sa.Column("tasks", postgresql.JSONB(), nullable=False),
        sa.Column("queues", postgresql.ARRAY(sa.Text())),
        sa.Column("lease", postgresql.INTERVAL(), nullable=False),
        sa.Column("started_at", INSTANT, nullable=False),
        sa.Column("renewed_at", INSTANT, nullable=False),
        sa.Column("steady_since", INSTANT, nullable=False),
        sa.Column("sequence_floor", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("ended_at", INSTANT),
        sa.Column("ended_by", sa.Text()),
        sa.Column("cleared", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.PrimaryKeyConstraint("id", name="incarnation_pkey"),
    )
    op.create_index(
        "incarnation_ended",
        "incarnation",
        ["id"],
        postgresql_where=sa.text("not cleared and ended_at is not null"),
    )
    op.create_index(
        "incarnation_open", "incarnation", ["kind"], postgresql_where=sa.text("not cleared")
    )
    op.create_index(
        "incarnation_past", "incarnation", ["ended_at"], postgresql_where=sa.text("cleared")
    )
    op.create_table(
        "job",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("accepted_at", INSTANT, nullable=False),
        sa.Column("batch_id", sa.BigInteger()),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("quiet", sa.Boolean(), nullable=False),
        sa.Column("task", NAME, nullable=False),
        sa.Column("queue", NAME, nullable=False),
        sa.Column("key", NAME),
        sa.Column("event_id", NAME),
        sa.Column("wake", sa.Text()),
        sa.Column("trace", sa.Text()),
        sa.Column("args", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="job_pkey"),
    )
    op.create_index(
        "job_by_batch", "job", ["batch_id", "id"], postgresql_where=sa.text("batch_id is not null")
    )
    op.create_index(
        "job_by_event", "job", ["event_id"], postgresql_where=sa.text("event_id is not null")
    )
    op.create_index("job_by_key", "job", ["key", "id"], postgresql_where=sa.text("key is not null"))
    op.create_table(
        "ledger",
        sa.Column("id", sa.Uuid(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("id", name="ledger_pkey"),
    )
    op.create_table(
        "minute_count",
        sa.Column("minute", INSTANT, autoincrement=False, nullable=False),
        sa.Column("queue", NAME, autoincrement=False, nullable=False),
        sa.Column("done", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("failed", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("cancelled", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("pending", sa.BigInteger()),
        sa.PrimaryKeyConstraint("minute", "queue", name="minute_count_pkey"),
    )
    op.create_table(
        "outcome",
        sa.Column("job_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("generation", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("revision", sa.BigInteger(), server_default=sa.text("1"), nullable=False),
        sa.Column("setbacks", postgresql.ARRAY(sa.Integer())),
        sa.Column("settled_at", INSTANT, nullable=False),
        sa.Column("incarnation", sa.Uuid()),
        sa.Column("sequence", sa.BigInteger()),
        sa.Column("seq", sa.BigInteger()),
        sa.Column("started_at", INSTANT),
        sa.Column("agent", AGENT_PHASE),
        sa.Column("delivery", DELIVERY_PHASE),
        sa.Column("resource", RESOURCE_PHASE),
        sa.Column("recovery", RECOVERY_PHASE),
        sa.Column("run_outcome", sa.Text()),
        sa.Column("error", sa.Text()),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("merged_into", sa.BigInteger()),
        sa.Column("result", sa.JSON()),
        sa.PrimaryKeyConstraint("job_id", name="outcome_pkey"),
    )
    op.create_index(
        "outcome_not_done",
        "outcome",
        ["state", "settled_at"],
        postgresql_where=sa.text("state <> 'done'"),
    )
    op.create_table(
        "owner",
        sa.Column("key", NAME, autoincrement=False, nullable=False),
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        sa.Column("held_at", INSTANT),
        sa.CheckConstraint("octet_length(key) between 1 and 1024", name="key_fits"),
        sa.PrimaryKeyConstraint("key", name="owner_pkey"),
    )
    op.create_index(
        "owner_held", "owner", ["held_at"], postgresql_where=sa.text("held_at is not null")
    )
    op.create_table(
        "past_run",
        sa.Column("job_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("generation", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("ended_at", INSTANT, nullable=False),
        sa.Column("incarnation", sa.Uuid(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("started_at", INSTANT, nullable=False),
        sa.Column("agent", AGENT_PHASE, nullable=False),
        sa.Column("delivery", DELIVERY_PHASE, nullable=False),
        sa.Column("resource", RESOURCE_PHASE, nullable=False),
        sa.Column("recovery", RECOVERY_PHASE, nullable=False),
        sa.Column("run_outcome", sa.Text(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.PrimaryKeyConstraint("job_id", "generation", name="past_run_pkey"),
    )
    op.create_table(
        "pruned_events",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("pruned_at", INSTANT, nullable=False),
        sa.Column("event_ids", postgresql.ARRAY(sa.Text()), nullable=False),
        sa.Column("tasks", postgresql.ARRAY(sa.Text()), nullable=False),
        sa.Column("repair_ids", postgresql.ARRAY(sa.BigInteger()), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pruned_events_pkey"),
    )
    op.create_table(
        "queue",
        sa.Column("name", NAME, autoincrement=False, nullable=False),
        sa.Column("paused_at", INSTANT),
        sa.Column("max_pending", sa.BigInteger()),
        sa.PrimaryKeyConstraint("name", name="queue_pkey"),
    )
    op.create_table(
        "rate_window",
        sa.Column("task", NAME, nullable=False),
        sa.Column("at", INSTANT, nullable=False),
        sa.Column("starts", sa.Integer(), nullable=False),
    )
    op.create_index("rate_window_by_task", "rate_window", ["task", "at"])
    op.create_table(
        "repair",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("at", INSTANT, server_default=sa.text("clock_timestamp()"), nullable=False),
        sa.Column("job_id", sa.BigInteger()),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text()),
        sa.Column("who", sa.Text(), nullable=False),
        sa.Column("why", sa.Text()),
        sa.PrimaryKeyConstraint("id", name="repair_pkey"),
    )
    op.create_index("repair_by_job", "repair", ["job_id"])
    op.create_table(
        "reservation",
        sa.Column("key", NAME, autoincrement=False, nullable=False),
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="reservation_pkey"),
    )
    op.create_table(
        "retention_pass",
        sa.Column("after", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("spared", sa.BigInteger(), nullable=False),
        sa.Column("due_at", INSTANT, nullable=False),
        sa.PrimaryKeyConstraint("after", name="retention_pass_pkey"),
    )
    op.create_table(
        "retention_rule",
        sa.Column("subject", NAME, autoincrement=False, nullable=False),
        sa.Column("keep", postgresql.INTERVAL(), nullable=False),
        sa.PrimaryKeyConstraint("subject", name="retention_rule_pkey"),
    )
    op.create_table(
        "schedule",
        sa.Column("name", NAME, autoincrement=False, nullable=False),
        sa.Column("definition", sa.Text(), nullable=False),
        sa.Column(
            "replaced", postgresql.ARRAY(sa.Text()), server_default=sa.text("'{}'"), nullable=False
        ),
        sa.Column("task", NAME, nullable=False),
        sa.Column("cron", sa.Text(), nullable=False),
        sa.Column("tz", sa.Text(), nullable=False),
        sa.Column("since", INSTANT, nullable=False),
        sa.Column("seen_at", INSTANT, nullable=False),
        sa.Column("last_slot", INSTANT),
        sa.Column("last_job_id", sa.BigInteger()),
        sa.PrimaryKeyConstraint("name", name="schedule_pkey"),
    )
    op.create_table(
        "session",
        sa.Column("job_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("generation", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("revision", sa.BigInteger(), server_default=sa.text("1"), nullable=False),
        sa.Column("setbacks", postgresql.ARRAY(sa.Integer())),
        sa.Column("incarnation", sa.Uuid(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("started_at", INSTANT, nullable=False),
        sa.Column("agent", AGENT_PHASE, nullable=False),
        sa.Column("delivery", DELIVERY_PHASE, nullable=False),
        sa.Column("resource", RESOURCE_PHASE, nullable=False),
        sa.Column("recovery", RECOVERY_PHASE, nullable=False),
        sa.Column("mismatches", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("external", sa.Boolean(), nullable=False),
        sa.Column("limited", sa.Boolean(), nullable=False),
        sa.Column("task", NAME, nullable=False),
        sa.Column("queue", NAME, nullable=False),
        sa.Column("key", NAME),
        sa.Column("on_busy", sa.Text()),
        sa.Column("batch_id", sa.BigInteger()),
        sa.Column("stop", sa.Text()),
        sa.Column("host", sa.JSON()),
        sa.PrimaryKeyConstraint("job_id", name="session_pkey"),
    )
    op.create_index(
        "session_external",
        "session",
        ["incarnation", "sequence"],
        postgresql_where=sa.text("external"),
    )
    op.create_index("session_limited", "session", ["task"], postgresql_where=sa.text("limited"))
    op.create_table(
        "signal",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("at", INSTANT, server_default=sa.text("clock_timestamp()"), nullable=False),
        sa.Column("kind", NAME, nullable=False),
        sa.Column("job_id", sa.BigInteger()),
        sa.Column("key", NAME),
        sa.Column("incarnation", sa.Uuid()),
        sa.Column("sequence", sa.BigInteger()),
        sa.Column("batch_id", sa.BigInteger()),
        sa.Column("state", sa.Text()),
        sa.Column("jobs", sa.BigInteger()),
        sa.PrimaryKeyConstraint("id", name="signal_pkey"),
    )
    op.create_index(
        "signal_by_batch", "signal", ["batch_id"], postgresql_where=sa.text("kind = 'batch'")
    )
    op.create_index("signal_by_kind", "signal", ["kind", "id"])
    op.create_index(
        "signal_contest", "signal", ["key"], postgresql_where=sa.text("kind in ('join', 'wake')")
    )
    op.create_index(
        "signal_stop",
        "signal",
        ["incarnation", "job_id"],
        postgresql_where=sa.text("kind = 'stop'"),
    )
    op.create_table(
        "stream",
        sa.Column("job_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("chunks", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("bytes", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("done", sa.BigInteger()),
        sa.Column("total", sa.BigInteger()),
        sa.Column("progress_generation", sa.BigInteger()),
        sa.PrimaryKeyConstraint("job_id", name="stream_pkey"),
    )
    op.create_table(
        "subscription",
        sa.Column("name", NAME, autoincrement=False, nullable=False),
        sa.Column("pattern", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("regex", sa.Text(), nullable=False),
        sa.Column("queue", NAME, nullable=False),
        sa.Column(
            "created_at", INSTANT, server_default=sa.text("clock_timestamp()"), nullable=False
        ),
        sa.PrimaryKeyConstraint("name", "pattern", name="subscription_pkey"),
    )
    op.create_table(
        "tally",
        sa.Column("at", INSTANT, nullable=False),
        sa.Column("jobs", sa.BigInteger(), nullable=False),
        sa.Column("queue", NAME, nullable=False),
        sa.Column("task", NAME, nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
    )
    op.create_table(
        "task",
        sa.Column("name", NAME, autoincrement=False, nullable=False),
        sa.Column("queue", NAME, nullable=False),
        sa.Column("options", postgresql.JSONB(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="task_pkey"),
    )
    op.create_table(
        "total_count",
        sa.Column("queue", NAME, autoincrement=False, nullable=False),
        sa.Column("task", NAME, autoincrement=False, nullable=False),
        sa.Column("state", NAME, autoincrement=False, nullable=False),
        sa.Column("jobs", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("queue", "task", "state", name="total_count_pkey"),
    )
