create type _agent_phase as enum ('booting', 'ready', 'running', 'idle', 'gone');
create type _delivery_phase as enum ('none', 'pending', 'retrying', 'accepted', 'exhausted');
create type _resource_phase as enum ('detached', 'attached', 'closing', 'closed');
create type _recovery_phase as enum ('none', 'idle_waiting', 'idle_fault', 'draining');

-- Each running job, with the session of its run. The columns that it shares with `_outbox` are
-- explained there.
create table _live_run (
    job_id bigint primary key,
    generation bigint not null default 0,
    revision bigint not null default 1,
    incarnation uuid not null,
    sequence bigint not null,
    seq bigint not null,
    started_at timestamptz not null,
    agent _agent_phase not null,
    delivery _delivery_phase not null,
    resource _resource_phase not null,
    recovery _recovery_phase not null,
    mismatches integer not null default 0,
    failures integer not null default 0,
    crashes integer not null default 0,
    deaths integer not null default 0,
    interruptions integer not null default 0,
    -- An outside agent runs it.
    external boolean not null,
    -- Its task has a `global_concurrency`.
    limited boolean not null,
    task text collate "C" not null,
    queue text collate "C" not null,
    key text collate "C",
    on_busy text,
    batch_id bigint,
    -- Why it has been asked to stop: cancel or timeout.
    stop text,
    -- When the job fell due for this run.
    due_at timestamptz,
    host json,
    group_name text collate "C",
    -- A limit of its group applied at its start, so its end leaves a notice.
    group_limited boolean,
    snoozes integer not null default 0
) with (@busy);
create index _live_run_limited on _live_run (task) where limited;

-- The first column is what `_lane_id` computes: one number compares much faster than two names.
create index _outbox_ready on _outbox (
    hashtextextended(queue, hashtextextended(task, needs::bigint)), rank, job_id
) where stage = 'ready';

-- Each task, as the last relay to start declared it.
create table _task (name text collate "C" primary key, queue text collate "C" not null, options jsonb not null);

-- Recent starts of the tasks that have a `global_rate`. Those that were handed back count below zero.
create table _rate_window (task text collate "C" not null, at timestamptz not null, starts integer not null)
with (@busy);
create index _rate_window_by_task on _rate_window (task, at);
alter table _rate_window replica identity full;
