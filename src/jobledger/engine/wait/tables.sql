-- Each wait that a job has begun. A suspended job is waiting at the open one that has its generation.
create table _wait (
    job_id bigint,
    -- Empty for the job's prerequisites.
    name text collate "C",
    -- What `_outbox.waits_for` says meanwhile: prerequisites, children, or a feature's word.
    kind text not null,
    -- The last run that came to it.
    generation bigint not null,
    opened_at timestamptz not null,
    ended_at timestamptz,
    -- Its deadline, if it has one.
    until timestamptz,
    -- What it waits for, where its kind does not say: the name of a signal.
    subject text collate "C",
    -- How many jobs it awaits, and one of them that was pending at the last review.
    awaited integer not null default 0,
    blocker bigint,
    -- Its error failed the job, so a retry reopens it.
    is_uncaught boolean not null default false,
    -- At the last review, the job was waiting for itself through its blocker: a deadlock.
    in_cycle boolean not null default false,
    primary key (job_id, name)
) with (@busy, fillfactor = 80) @on(pruned_with_job);
create index _wait_open on _wait (job_id) where ended_at is null;
create index _wait_in_cycle on _wait (job_id) where in_cycle;

-- The jobs that a wait awaits. Children's IDs rise in the order of their requests.
create table _awaited_job (
    job_id bigint,
    wait_name text collate "C",
    awaited_id bigint,
    primary key (job_id, wait_name, awaited_id)
) @on(pruned_with_job);
create index _awaited_job_by_awaited on _awaited_job (awaited_id, job_id);
