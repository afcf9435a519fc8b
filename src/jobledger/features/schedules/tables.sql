create table _schedule (
    name text collate "C" primary key,
    -- The definition in force and, for a declared schedule, those that it replaced, newest first.
    definition text not null,
    replaced text[] not null default '{}',
    task text collate "C" not null,
    -- Either this or `every` is set.
    cron text,
    tz text not null,
    -- When it got its timing, or was resumed.
    since timestamptz not null,
    -- When a relay that declares it last looked.
    seen_at timestamptz,
    last_slot timestamptz,
    last_job_id bigint,
    -- In seconds.
    every bigint,
    -- False if it was put.
    declared boolean not null default true,
    -- The request, as JSON. Null in a row from 0.1.0, until it is declared again.
    options text,
    arguments text,
    paused_at timestamptz,
    -- The earliest slot that has not fired. SQL cannot read cron, so it leaves this null for a relay
    -- to fill in: the first slot after `since` and `last_slot`.
    next_slot timestamptz,
    -- Why that slot could not fire, and when it is tried again.
    error text,
    retry_at timestamptz,
    triggered_at timestamptz
) with (@busy);
create index _schedule_due on _schedule (coalesce(retry_at, next_slot, since))
where not declared and paused_at is null;
create index _schedule_late on _schedule (retry_at) where retry_at is not null;
create index _schedule_clash on _schedule (seen_at) where not declared and seen_at is not null;
