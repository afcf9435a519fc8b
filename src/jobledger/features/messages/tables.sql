-- A subscription has two patterns while a deploy changes it.
create table _subscription (
    name text collate "C",
    pattern text,
    regex text not null,
    queue text collate "C" not null,
    created_at timestamptz not null default clock_timestamp(),
    -- If set, it gets only the reports about this task.
    only_task text,
    primary key (name, pattern)
);

-- Failed deliveries that have no key. One with a key is found through `_key_owner`.
create table _dead_letter (job_id bigint primary key) @on(pruned_with_job);

create index _outbox_message on _outbox (job_id) where waits_for = 'message';
create index _outbox_unrouted on _outbox (task) where waits_for = 'unrouted';
