-- The views of jobs, runs, keys and relays. A branch of a union has no WHERE of its own, so that a
-- join can reach its index.

-- Each `(select f())` runs once for a whole query. Inlined, its cost would count for every row, and
-- Postgres would JIT-compile even a query for one page of jobs.
create view _waiting_job as
select e.job_id, e.revision, e.generation, e.failures, e.crashes, e.due_at, e.merged_into, case
    when e.stage = 'held' then 'held for an operator'
    when e.stage = 'merged' then 'merged into job ' || e.merged_into
    when e.stage = 'stopping' then 'stopping: its children have yet to end'
    when e.waits_for is not null and (e.stage <> 'timer' or e.due_at > (select _read_clock())) then coalesce(
        (select waiting_on from _open_wait w where w.job_id = e.job_id and w.generation = e.generation),
        (select _view_labels()) -> e.waits_for ->> 'waiting_on', e.waits_for)
    when e.stage = 'timer' and e.due_at > (select _read_clock()) then
        case when e.generation > 0 then 'backoff until ' else 'not due until ' end
        || _time_text(e.due_at)
    else coalesce(
        case when e.stage <> 'ready' and e.key is not null then (
            select 'behind job ' || o.job_id
                || case when o.held_at is null then '' else ', which holds the key' end
            from (
                select job_id, held_at from _key_owner where key = e.key
                union all
                -- No relay has given the key to anyone yet.
                (select job_id, null from _outbox where stage = 'waiting' and key = e.key
                    order by position, due_at, job_id limit 1)
                limit 1) o
            where o.job_id <> e.job_id) end,
        _pause_of((select _read_pauses()), e.task, coalesce(nullif(e.queue, ''), 'default')),
        case
            when e.group_name is not null and _group_wait(e.group_name, e.task, e.queue, e.needs) = 'paused group'
                then 'paused group'
            when not _is_served((select _served_queues()) -> e.task, e.queue, e.needs)
                then 'unserved: no live relay or agent takes this task from this queue'
            else coalesce(
                case when e.group_name is not null then _group_wait(e.group_name, e.task, e.queue, e.needs) end,
                'limit: ' || ((select _reached_limits()) ->> e.task), 'ready for a free worker')
        end)
    end collate "default" as waiting_on
from _outbox e;

create view jobs as
select s.job_id as id, j.task::text, coalesce(nullif(j.queue, ''), 'default') as queue, j.key,
    j.event_id, s.state, s.waiting_on,
    case when _shows_payloads() then j.args end as args,
    case when _shows_payloads() then s.result end as result,
    _shown_error(coalesce(s.error, p.error)) as error, j.accepted_at, s.settled_at, j.priority, j.wake, j.batch_id,
    s.generation, s.revision, s.failures, s.crashes, s.merged_into, s.due_at,
    case when _shows_payloads() then j.context end as context, j.parent_id, j.group_name,
    f.fingerprint::text, f.failed_at
from (
    select job_id, state, null::text as waiting_on, result, error, settled_at, generation, revision,
        failures, crashes, merged_into, null::timestamptz as due_at
    from _outcome
    union all
    select job_id, 'pending', waiting_on, null, null, null, generation, revision, failures, crashes,
        merged_into, due_at
    from _waiting_job
    union all
    select job_id, 'pending', coalesce('stopping: ' || stop, 'running'), null, null, null,
        generation, revision, failures, crashes, null, null
    from _live_run
) s
-- Every job has this row; an outer join is left out of a query that does not need it.
left join _job j on j.id = s.job_id
left join _job_error f on f.job_id = s.job_id
left join _past_run p on p.job_id = f.job_id and p.generation = f.past_generation;

comment on view jobs is 'Every accepted job that has not been pruned.';
comment on column jobs.task is 'A message has topic:TOPIC; its delivery has deliver:SUBSCRIPTION.';
comment on column jobs.state is 'pending, done, failed or cancelled.';
comment on column jobs.waiting_on is
'Starts with ready, running, stopping, not due, backoff, sleeping, signal, children, depends on, batch, behind job N, paused, limit, held, unserved, unrouted or merged into job N. Null when settled.';
comment on column jobs.args is 'Null for a role that only reads, as are result and context.';
comment on column jobs.parent_id is 'The job whose handler submitted it; for a delivery or a report, its message or job.';
comment on column jobs.error is 'Why it failed or was cancelled; while it is pending, why its latest run failed.';
comment on column jobs.fingerprint is 'Its cause in the view errors, while it is failing or failed.';
comment on column jobs.failed_at is 'When it last failed, while it has a fingerprint.';
comment on column jobs.wake is 'The tag of a scheduled wake; null for a requested job.';
comment on column jobs.generation is 'The generation of its latest run; 0 if it never ran. It can skip a number, so count runs in runs.';
comment on column jobs.revision is 'Rises with every change.';
comment on column jobs.failures is 'Attempts used since it was accepted or retried.';
comment on column jobs.crashes is 'Runs lost with their incarnation. They cost no attempt.';
comment on column jobs.due_at is 'When a job that waits became, or becomes, due.';

-- Every run, with the last facts of its session.
create view _every_run as
select * from (
    select job_id, generation, incarnation, sequence, seq, agent, delivery, resource, recovery,
        mismatches, host, null::text as outcome, null::text as error, started_at,
        null::timestamptz as ended_at, 'pending' as state
    from _live_run
    union all
    select job_id, generation, incarnation, sequence, seq, agent, delivery, resource, recovery,
        null, null, run_outcome, error, started_at, ended_at, null
    from _past_run
    union all
    select job_id, generation, incarnation, sequence, seq, agent, delivery, resource, recovery,
        null, null, run_outcome, error, started_at, settled_at, state
    from _outcome
) r where incarnation is not null;

create view runs as
select job_id, generation, incarnation, sequence, outcome, _shown_error(error) as error, started_at,
    ended_at
from _every_run;

comment on view runs is 'Each try at a job. A run''s ID is (incarnation, sequence).';
comment on column runs.outcome is
'Null while it runs; then done, failed, fatal, timed_out, snoozed, suspended, abandoned, released, stopped, interrupted, crashed or died.';

create view sessions as
select job_id, incarnation, sequence, generation, seq, agent::text, delivery::text, resource::text,
    recovery::text, mismatches, host,
    _core_lifecycle(agent::text || ' ' || delivery::text || ' ' || recovery::text || ' ' || coalesce(
        state, (select o.state from _outcome o where o.job_id = r.job_id), 'pending')) as lifecycle
from _every_run r
where state is not null or not exists (
    select from _every_run later where later.job_id = r.job_id and later.generation > r.generation);

comment on view sessions is 'The execution facts of each job''s latest run.';
comment on column sessions.seq is 'With generation, the watermark: older events are ignored.';
comment on column sessions.agent is 'booting, ready, running, idle or gone.';
comment on column sessions.delivery is
'The completion on its way to the ledger: none, pending, retrying, accepted or exhausted.';
comment on column sessions.resource is 'detached, attached, closing or closed.';
comment on column sessions.recovery is 'none, idle_waiting, idle_fault or draining.';
comment on column sessions.lifecycle is 'Derived: created, working, idle or exited.';

create view owners as
select o.key,
    case when s.stop is not null then 'stopping' when s.job_id is not null then 'running' else 'idle'
    end as phase,
    o.job_id, s.incarnation, s.sequence, s.started_at,
    coalesce(o.held_at, (
        select due_at from _outbox e where e.job_id = o.job_id and e.stage::text = 'held')) as held_at,
    (select count(*) from _outbox e where e.stage = 'waiting' and e.key = o.key) as waiting
from _key_owner o left join _live_run s on s.job_id = o.job_id;

comment on view owners is 'Each key that some job has. A free key has no row.';
comment on column owners.phase is 'running, stopping, or idle while its job is ready, in backoff or held.';
comment on column owners.job_id is 'The job whose turn it is.';
comment on column owners.held_at is 'Since when the key has waited for an operator.';
comment on column owners.waiting is 'Due jobs that wait behind it.';

create view outbox as
select coalesce((select _view_labels()) -> waits_for ->> 'effect', 'start') as kind,
    job_id, coalesce(waits_for, stage::text) as stage, task, queue, key, due_at
from _outbox
union all
select coalesce((select _view_labels()) -> kind ->> 'notice', kind), job_id, 'ready', null, null, key, at
from _notice;

comment on view outbox is 'The effects that relays have yet to carry out.';
comment on column outbox.kind is
'start, stop, report or deliver; admit, join and wake tell that a job has reached its key; review and dependants, that a wait may be over.';
comment on column outbox.stage is 'ready, timer, waiting, held, merged, stopping, sleep, signal, children, prerequisites, batch, message or unrouted.';

create view incarnations as
select id, kind, host, pid, queues, lease, started_at, renewed_at, renewed_at + lease as expires_at,
    ended_at, ended_by,
    case
        when ended_at is not null then 'ended'
        when renewed_at + lease > (select _read_clock()) then 'alive'
        else 'expired'
    end as status,
    array(select jsonb_object_keys(tasks) order by 1) as tasks,
    coalesce((
        (select jsonb_object_agg(incarnation, runs)
        from (select incarnation, count(*) as runs from _live_run group by incarnation) live)
        ->> id::text)::bigint, 0) as runs,
    cleared
from _incarnation, (select) read_only;

comment on view incarnations is 'Each life of a relay, a server or an outside agent.';
comment on column incarnations.queues is 'The queues that it serves; null for all.';
comment on column incarnations.status is 'alive, expired (silent past its lease) or ended.';
comment on column incarnations.ended_by is 'left, proven_dead, lease_expired or declared_dead.';
comment on column incarnations.runs is 'Its runs that have not ended.';
comment on column incarnations.cleared is 'It has ended, and its runs have been recovered.';

grant select on jobs to follow, read, repair;
grant select on runs, sessions, owners, outbox, incarnations to read, repair;
grant execute on function _core_lifecycle to read, repair;
