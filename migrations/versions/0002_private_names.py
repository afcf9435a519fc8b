"""Private names start with an underscore, a job's kind is a column, and releases can coexist."""

from alembic.operations import Operations
from sqlalchemy import Connection, text

revision = "0002"
down_revision = "0001"

BACKFILL_CHUNK = 50_000

RENAMED_TABLES = {
    "effect": "_outbox",
    "session": "_live_run",
    "signal": "_notice",
    "owner": "_key_owner",
    "reservation": "_key_reservation",
    "event": "_event_id",
    "repair": "_audit",
    "tally": "_recent_count",
    "pruned_events": "_pruned_chunk",
}
PREFIXED_TABLES = """agent_event agent_run batch batch_part batch_request checkpoint chunk
    dead_letter diagnostic incarnation job ledger minute_count outcome past_run queue rate_window
    retention_pass retention_rule schedule stream subscription task total_count"""
# The new name of each table of revision 0001.
NEW_TABLE_NAMES = {name: f"_{name}" for name in PREFIXED_TABLES.split()} | RENAMED_TABLES

# The routines that 0.1.0 installed.
PUBLIC_VIEWS = """jobs runs sessions steps progress diagnostics owners outbox incarnations queues
    batches schedules totals history faults audit retention"""
PRIVATE_VIEWS = "standing lane_head wait every_run tally_by_minute first_in_line spent_batch"
PRIVATE_FUNCTIONS = """accept_checked accept_members accept_requests add_members add_part
    add_subscriptions admit_jobs announce_repair append_agent_chunks append_chunks append_jobs
    append_plain_jobs apply_retention arrival_kind assign_queue begin_prune cancel_members
    check_text check_value claim_for_agent claim_jobs clear_incarnations close_contests
    commit_durably core_answer core_decision core_lifecycle count_backlog count_batches
    dead_letters_of declare_tasks describe_incarnations drop_old_patterns end_agent end_backends
    end_if_silent end_incarnations erase_jobs expire_events fence_run find_batch find_busy_key
    find_contests find_full_queue find_jobs find_leftovers find_lost_claims find_orphans
    find_overdue_runs fingerprint finish_agent_run fire_schedule fire_timers fold_tally hand_on_keys
    hear_agents judge_agents knows_whole_input lane_of list_leases load_situations lock_batch
    lock_followers lock_id open_batch open_incarnation open_keys page_members pastable prune_jobs
    prune_remains reached_limits read_agent_run read_checkpoint read_members read_requests
    read_stream record_checkpoint record_events record_repair refuse refuse_unseen_merges
    renew_lease repair_held repair_job report_jobs requeue_jobs reroute_messages review_schedules
    room_under_limits route_messages sample_backlog seal_batch served_queues serves settle_jobs
    shown_error shows_payloads survey_outbox take_jobs try_lock wake_after wake_relays
    with_followers work_is_coming write_decision write_recovery"""
# A role had the access if it could call the function.
ACCESS_MARKERS = {
    "accept_jobs": "submit",
    "read_outcome": "follow",
    "find_faults": "read",
    "repair_jobs": "repair",
}

KIND = "case when starts_with(task, 'topic:') then 'message' else 'delivery' end"
HAS_PREFIX = "task ^@ any('{topic:,deliver:}')"
BUSY = """autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false"""
COUNTS = ("failures", "crashes", "deaths", "interruptions")


def upgrade(op: Operations) -> None:
    connection = op.get_bind()
    op.execute(
        "create table _access (submit boolean, follow boolean, read boolean, repair boolean, "
        "signal boolean)"
    )
    if connection.scalar(text("select to_regproc('describe_ledger')")):
        _remove_old_routines(connection)
    for statement in (*_renames(connection), *_changes(), *_operating_changes(), *_groups()):
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


def _remove_old_routines(connection: Connection) -> None:
    # Public views are emptied and not dropped, since users' own views may depend on them.
    empty_views = """
        select format('create or replace view %s as select %s where false', attrelid::regclass,
            string_agg(format('null::%s %s as %I', format_type(atttypid, atttypmod),
                'collate ' || nullif(attcollation, 0)::regcollation, attname),
                ', ' order by attnum))
        from pg_attribute
        where attrelid in (select to_regclass(name) from unnest(cast(:names as text[])) name)
            and attnum > 0
        group by attrelid"""
    record_access = """
        select format('grant references (%I) on _access to %I', access, rolname)
        from unnest(cast(:names as text[]), cast(:accesses as text[])) m (name, access)
            join pg_proc p on p.oid = to_regproc(name), aclexplode(proacl)
            join pg_roles r on r.oid = grantee
        where grantee <> proowner"""
    markers = {"names": list(ACCESS_MARKERS), "accesses": list(ACCESS_MARKERS.values())}
    statements = [
        *connection.scalars(text(record_access), markers),
        *connection.scalars(text(empty_views), {"names": PUBLIC_VIEWS.split()}),
        f"drop view if exists {', '.join(PRIVATE_VIEWS.split())}",
        f"drop function if exists {', '.join([*PRIVATE_FUNCTIONS.split(), *ACCESS_MARKERS])}",
        "drop type if exists request, decision, moved",
    ]
    for statement in statements:
        connection.exec_driver_sql(statement)


def _renames(connection: Connection) -> list[str]:
    # Their indexes and sequences start with their names.
    owned = """
        select c.relname from pg_class c
        where starts_with(c.relname, :table || '_') and c.relkind in ('i', 'S') and (
            c.oid in (select indexrelid from pg_index where indrelid = cast(:table as regclass))
            or c.oid in (select objid from pg_depend where refobjid = cast(:table as regclass)))"""
    statements = []
    for old, new in NEW_TABLE_NAMES.items():
        for name in connection.scalars(text(owned), {"table": old}):
            statements.append(f"alter table {name} rename to {new}{name.removeprefix(old)}")
        statements.append(f'alter table "{old}" rename to {new}')
    for phase in ("agent", "delivery", "resource", "recovery"):
        statements.append(f"alter type {phase}_phase rename to _{phase}_phase")
    return statements


def _changes() -> list[str]:
    add_counts = ", ".join(f"add {name} integer not null default 0" for name in COUNTS)
    fill_counts = ", ".join(
        f"alter {name} type integer using coalesce(setbacks[{n}], 0)"
        for n, name in enumerate(COUNTS, 1)
    )
    return f"""
        create table _release (
            hash text primary key, grants jsonb not null,
            installed_at timestamptz not null default clock_timestamp(),
            retired boolean not null default false, checksum text);
        create table _backfill (revision text primary key, after bigint default 0);
        insert into _backfill (revision) values ('{revision}');
        create table _clock_shift (id bigserial primary key, shift interval not null);
        alter table _rate_window replica identity full;
        alter table _recent_count replica identity full;
        alter table _incarnation add release text, add meets_needs smallint not null default 0,
            add failures jsonb;

        alter table _job rename quiet to suppress_reports;
        alter table _job add kind text not null default 'task',
            add needs smallint not null default 0, alter args set compression default;
        alter table _job add context json, add parent_id bigint, add expires_at timestamptz;
        alter table _job add group_name text collate "C";
        alter table _subscription add only_task text;
        alter table _queue add slowed_until timestamptz, add held_by bigint,
            add unmarked_from bigint;
        alter table _audit add role text;
        alter table _audit alter role set default session_user;
        create table _token (
            name text collate "C" primary key, digest bytea not null unique, access text[] not null,
            tasks text[], created_at timestamptz not null, created_by text not null);
        create table _submitter (
            job_id bigint primary key, who text not null, role text not null, only_tasks jsonb);
        create table _unfinished_merge (
            job_id bigint primary key, target bigint not null, revision bigint not null,
            state text not null, reason text, result text, error text) with ({BUSY});
        alter table _incarnation add only_tasks text[], add last_claim_at timestamptz,
            add last_listing_at timestamptz;
        alter table _agent_run add claim_id text collate "C",
            add is_confirmed boolean not null default false;
        create index _agent_run_by_claim on _agent_run (incarnation, claim_id)
            where claim_id is not null;
        create table _agent_claim (
            incarnation uuid, claim_id text collate "C", request uuid not null,
            asked_at timestamptz not null, primary key (incarnation, claim_id)
        ) with (
            autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,
            autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
        create index _agent_claim_by_age on _agent_claim (asked_at);
        alter table _outcome alter result set compression default,
            add failures integer not null default 0, add crashes integer not null default 0;
        alter table _checkpoint alter result set compression default;
        update _job set kind = {KIND} where {HAS_PREFIX} and id in (
            select job_id from _outbox union all select job_id from _live_run
            union all select job_id from _outcome where state <> 'done');

        alter table _live_run {add_counts};
        alter table _live_run {fill_counts};
        alter table _live_run drop setbacks;

        create type _stage as enum ('ready', 'timer', 'waiting', 'held', 'merged', 'suspended',
            'stopping');
        drop index _outbox_ready, _outbox_timer, _outbox_timer_by_key, _outbox_waiting,
            _outbox_held, _outbox_merged, _outbox_message, _outbox_unrouted;
        alter table _outbox rename isolated to needs;
        alter table _outbox {add_counts}, add waits_for text, alter needs drop default;
        alter table _outbox {fill_counts}, alter needs type smallint using needs::integer,
            alter waits_for type text using (
                case when stage in ('message', 'unrouted') then stage::text end),
            alter stage type _stage using (
                case when stage in ('message', 'unrouted') then 'suspended' else stage::text end
            )::_stage;
        alter table _outbox drop setbacks, alter needs set default 0;
        alter table _outbox add resume_after text collate "C", add wake text,
            add expires_at timestamptz;
        create index _outbox_expiry on _outbox (expires_at) where expires_at is not null;
        update _outbox o set wake = j.wake from _job j
        where j.id = o.job_id and o.key is not null and j.wake is not null;
        drop type stage;
        create index _outbox_wake on _outbox (hashtextextended(wake, hashtextextended(key, 0)))
            where wake is not null;
        create index _outbox_ready on _outbox (
            hashtextextended(queue, hashtextextended(task, needs::bigint)), rank, job_id
        ) where stage = 'ready';
        create index _outbox_timer on _outbox (due_at) where stage = 'timer';
        create index _outbox_timer_by_key on _outbox (key, due_at)
            where stage = 'timer' and key is not null;
        create index _outbox_waiting on _outbox (key, position, due_at, job_id)
            where stage = 'waiting';
        create index _outbox_held on _outbox (job_id) where stage = 'held';
        create index _outbox_merged on _outbox (merged_into) where stage = 'merged';
        create index _outbox_message on _outbox (job_id) where waits_for = 'message';
        create index _outbox_unrouted on _outbox (task) where waits_for = 'unrouted';

        alter table _schedule alter cron drop not null, alter seen_at drop not null,
            add every bigint, add declared boolean not null default true, add options text,
            add arguments text, add paused_at timestamptz, add next_slot timestamptz,
            add error text, add retry_at timestamptz, add triggered_at timestamptz,
            set (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,
                autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
        create index _schedule_due on _schedule (coalesce(retry_at, next_slot, since))
            where not declared and paused_at is null;
        create index _schedule_late on _schedule (retry_at) where retry_at is not null;
        create index _schedule_clash on _schedule (seen_at)
            where not declared and seen_at is not null;

        alter table _notice rename batch_id to subject_id;
        alter index _notice_contest rename to _notice_conflict;
        alter index _notice_by_batch rename to _notice_batch;
        alter table _notice_batch rename batch_id to subject_id;
        alter table _pruned_chunk rename repair_ids to audit_ids;
        alter table _batch_request rename pass to call_id;
        alter table _batch_request_pkey rename pass to call_id;
        alter table _batch rename final_heads to final_options;
        alter table _batch rename final_body to final_arguments;
        update _batch set final_options = '{{"suppress_reports"' || substr(final_options, 9)
        where starts_with(final_options, '{{"quiet"');

        alter table _outbox add stop_reason text;
        alter table _checkpoint add kind text;
        create table _wait (
            job_id bigint, name text collate "C", kind text not null, generation bigint not null,
            opened_at timestamptz not null, ended_at timestamptz, until timestamptz,
            subject text collate "C", awaited integer not null default 0, blocker bigint,
            is_uncaught boolean not null default false, in_cycle boolean not null default false,
            primary key (job_id, name)
        ) with ({BUSY}, fillfactor = 80);
        create index _wait_open on _wait (job_id) where ended_at is null;
        create index _wait_in_cycle on _wait (job_id) where in_cycle;
        create table _awaited_job (
            job_id bigint, wait_name text collate "C", awaited_id bigint,
            primary key (job_id, wait_name, awaited_id));
        create index _awaited_job_by_awaited on _awaited_job (awaited_id, job_id);
        create table _signal (
            job_id bigint, id bigint generated by default as identity,
            sent_at timestamptz not null, name text collate "C" not null, event_id text collate "C",
            read_by text, value json not null, primary key (job_id, id));
        create index _signal_unread on _signal (job_id, name, id) where read_by is null;
        create unique index _signal_by_event on _signal (job_id, event_id)
            where event_id is not null;

        alter table _chunk add step_name text, add step_repeat integer;
        alter table _batch add logged bigint not null default 0,
            add indexed bigint not null default 0, add may_grow boolean not null default false,
            add is_old boolean not null default false, add lacks_log boolean not null default false,
            add older_mark_at timestamptz, add older_mark bigint,
            add newer_mark_at timestamptz, add newer_mark bigint;
        update _batch set is_old = true, lacks_log = true, may_grow = input_digest is not null;
        alter table _batch drop input_digest;
        drop table _batch_part;
        create table _batch_log (
            batch_id bigint, start bigint, digests bytea not null, primary key (batch_id, start));

        drop index _dead_letter_by_job;
        delete from _dead_letter;
        alter table _dead_letter add primary key (job_id);
        insert into _dead_letter (job_id)
        select id from _outcome join _job on id = job_id
        where state = 'failed' and kind = 'delivery' and key is null
    """.split(";")


def _operating_changes() -> list[str]:
    """For errors by cause, timings, searching and repairs of many jobs."""
    busy = """with (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,
        autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false)"""
    cause = """retrying bigint not null, failed bigint not null, first_at timestamptz,
        last_at timestamptz, task text collate "C", queue text collate "C",
        summary text collate "C", fingerprint text collate "C" not null"""
    return f"""
        alter table _live_run add due_at timestamptz;
        create index _job_by_parent on _job (parent_id, id) where parent_id is not null;
        alter table _audit add bulk_name text, add job_count bigint, add old_values json;
        create index _audit_by_bulk on _audit (bulk_name) where bulk_name is not null;
        create table _repaired_job (audit_id bigint, job_id bigint, primary key (audit_id, job_id));
        create index _repaired_job_by_job on _repaired_job (job_id);

        with taken as (
            delete from _recent_count
            returning at, coalesce(nullif(queue, ''), 'default') as queue, task, state, jobs
        ), for_all_time as (
            insert into _total_count as t (queue, task, state, jobs)
            select queue, task, state, sum(jobs) from taken group by 1, 2, 3
            on conflict (queue, task, state) do update set jobs = t.jobs + excluded.jobs)
        insert into _minute_count as m (minute, queue, done, failed, cancelled)
        select date_trunc('minute', at), queue, sum(jobs * (state = 'done')::integer),
            sum(jobs * (state = 'failed')::integer), sum(jobs * (state = 'cancelled')::integer)
        from taken group by 1, 2
        on conflict (minute, queue) do update set done = m.done + excluded.done,
            failed = m.failed + excluded.failed, cancelled = m.cancelled + excluded.cancelled;
        alter table _recent_count add batch_id bigint, add id_range bigint, add outcome text,
            add wait_bucket integer, add run_bucket integer, add wait_seconds float8,
            add run_seconds float8;
        alter table _total_count add kept bigint not null default 0;
        create table _range_count (
            id_range bigint, batch_id bigint, jobs bigint not null, first_at timestamptz,
            last_at timestamptz, state text collate "C", task text collate "C",
            queue text collate "C", primary key (state, task, queue, id_range, batch_id));
        create index _range_count_by_batch on _range_count (batch_id) where batch_id > 0;
        create table _run_count (
            start timestamptz, seconds float8 not null, minutes integer, task text collate "C",
            queue text collate "C", measure text collate "C", histogram bigint[] not null,
            primary key (minutes, start, task, queue, measure)) {busy};

        create table _recent_cause ({cause}) {busy};
        alter table _recent_cause replica identity full;
        create table _cause ({cause} primary key) {busy};
        create table _job_error (
            job_id bigint primary key, failed_at timestamptz not null, past_generation bigint,
            error_state text collate "C" not null, fingerprint text collate "C") {busy};
        insert into _job_error (job_id, failed_at, past_generation, error_state)
        select job_id, settled_at, null, 'failed' from _outcome where state = 'failed'
        union all
        select job_id, ended_at, p.generation, 'retrying'
        from _outbox e join _past_run p using (job_id, generation)
        where e.failures > 0 and run_outcome in ('failed', 'timed_out', 'interrupted', 'died');
        create index _job_error_by_cause on _job_error (fingerprint, error_state, job_id)
    """.split(";")


# Counts a chunk of settled jobs for each range of 1,024 IDs.
COUNT_SETTLED = """
with counted as (
    select state, task, coalesce(nullif(queue, ''), 'default') as queue, id / 1024 as id_range,
        coalesce(batch_id, 0) as batch_id, count(*) as jobs, min(settled_at), max(settled_at)
    from _job join _outcome on job_id = id
    where id between :first and :last and job_id between :first and :last group by 1, 2, 3, 4, 5
), by_range as (
    insert into _range_count as r (state, task, queue, id_range, batch_id, jobs, first_at, last_at)
    table counted on conflict (state, task, queue, id_range, batch_id) do update
    set jobs = r.jobs + excluded.jobs, first_at = least(r.first_at, excluded.first_at),
        last_at = greatest(r.last_at, excluded.last_at))
insert into _total_count as t (queue, task, state, jobs, kept)
select queue, task, state, sum(jobs), sum(jobs) from counted group by 1, 2, 3
on conflict (queue, task, state) do update set kept = t.kept + excluded.kept"""


def _groups() -> list[str]:
    busy = """autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,
        autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false"""
    lane = "hashtextextended(queue, hashtextextended(task, needs::bigint))"
    return f"""
        alter table _outbox add group_name text collate "C", add wake_by timestamptz,
            add snoozes integer not null default 0;
        alter table _live_run add group_name text collate "C", add group_limited boolean,
            add snoozes integer not null default 0;
        create table _group_turn (
            round bigint not null, place bigint not null, job_id bigint not null,
            rank integer not null, needs smallint not null, group_name text collate "C",
            task text collate "C", queue text collate "C", blocked_by text,
            blocked_until timestamptz, primary key (group_name, task, queue, needs)) with ({busy});
        create index _group_turn_in_line on _group_turn ({lane}, rank, round, place)
            where blocked_by is null;
        create index _group_turn_timer on _group_turn (task, blocked_until)
            where blocked_until is not null;
        create table _group_line (
            task text collate "C", queue text collate "C", needs smallint,
            open_round bigint not null default 0, rank integer, round bigint, place bigint,
            job_id bigint, ungrouped_round bigint, ungrouped_place bigint, served_at timestamptz,
            primary key (task, queue, needs)) with ({busy}, fillfactor = 50);
        create index _group_line_open on _group_line (task) where rank is not null;
        create table _group_notice (
            id bigint generated by default as identity, job_id bigint, rank integer, needs smallint,
            kind text collate "C" not null, task text collate "C", group_name text collate "C",
            queue text collate "C", claimed_at timestamptz, primary key (task, id)) with ({busy});
        create table _group_start (
            at timestamptz, expires_at timestamptz not null, total bigint, starts integer not null,
            group_name text collate "C", task text collate "C",
            primary key (group_name, task, at, total)) with ({busy});
        create index _group_start_expiry on _group_start (expires_at);
        create table _group_setting (
            group_name text collate "C", task text collate "C", paused_at timestamptz,
            concurrency integer, rate integer, period float8, primary key (group_name, task));
        create index _outbox_grouped on _outbox (hashtextextended(group_name, {lane}), rank, job_id)
            where stage = 'ready' and group_name is not null;
        create index _live_run_grouped on _live_run (group_name, task) where group_name is not null
    """.split(";")


def backfill(connection: Connection, after: int) -> int | None:
    """Fills the next jobs' new columns. Returns where to go on, or None at the end."""
    first = connection.scalar(text("select min(id) from _job where id > :after"), {"after": after})
    if first is None:
        connection.execute(text("alter table _outcome drop setbacks"))
        return None
    chunk = {"first": first, "last": first + BACKFILL_CHUNK}
    for statement in (
        f"update _job set kind = {KIND} where id between :first and :last and {HAS_PREFIX}",
        """update _outcome set failures = setbacks[1], crashes = setbacks[2]
        where job_id between :first and :last and setbacks is not null""",
        COUNT_SETTLED,
    ):
        connection.execute(text(statement), chunk)
    return chunk["last"]
