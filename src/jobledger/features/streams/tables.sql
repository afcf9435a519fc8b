-- Each job that has emitted a chunk or reported progress. This row's lock puts its chunks in order.
create table _stream (
    job_id bigint primary key,
    chunks bigint not null default 0,
    bytes bigint not null default 0,
    done bigint,
    total bigint,
    progress_generation bigint
) with (@busy, fillfactor = 50) @on(pruned_with_job);

create table _chunk (
    job_id bigint,
    -- From 1, without gaps.
    position bigint,
    generation bigint not null,
    size integer not null,
    value json not null,
    -- Both are null outside steps. The second rises when one run starts the step over.
    step_name text,
    step_repeat integer,
    primary key (job_id, position)
) @on(pruned_with_job);
