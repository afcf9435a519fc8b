-- Each life of a relay, a server or an outside agent.
create table _incarnation (
    id uuid primary key,
    -- relay, server or agent
    kind text not null,
    host text,
    pid integer,
    -- The hash of the release that opened it, whose functions `migrate` keeps while it lives.
    release text,
    -- The bits of `Needs` that its release knows.
    meets_needs smallint not null default 0,
    -- The options of each task that it serves, so that anyone can recover its runs by its rules.
    tasks jsonb not null,
    -- Null serves every queue.
    queues text[],
    lease interval not null,
    started_at timestamptz not null,
    renewed_at timestamptz not null,
    -- It has reached the database without a gap since then.
    steady_since timestamptz not null,
    -- A claim with a lower first sequence is refused: its relay has stopped waiting for the reply.
    sequence_floor bigint not null default 0,
    ended_at timestamptz,
    -- left, proven_dead, lease_expired or declared_dead
    ended_by text,
    -- Its services that have been failing for a while: `service`, `error` and `seconds` of each.
    failures jsonb,
    -- It has ended and none of its runs is left.
    cleared boolean not null default false,
    -- For an agent, the tasks of the token that opened it; null for all.
    only_tasks text[],
    -- When it last began a claim, and last listed its runs in a heartbeat.
    last_claim_at timestamptz,
    last_listing_at timestamptz
) with (@busy, fillfactor = 50);
create index _incarnation_open on _incarnation (kind) where not cleared;
create index _incarnation_past on _incarnation (ended_at) where cleared;
create index _incarnation_ended on _incarnation (id) where not cleared and ended_at is not null;
