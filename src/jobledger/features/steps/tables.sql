-- The result of each step that a job has finished, and the outcome of each wait.
create table _checkpoint (
    job_id bigint,
    name text collate "C",
    generation bigint not null,
    recorded_at timestamptz not null,
    result json not null,
    -- Null for a step. For a wait: sleep, signal, timeout or children.
    kind text,
    primary key (job_id, name)
) @on(pruned_with_job);
