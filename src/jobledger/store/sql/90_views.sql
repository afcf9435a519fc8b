-- The views of jobs and their runs.

create or replace view jobs as
select j.id, j.task::text, coalesce(nullif(j.queue, ''), 'default') as queue, j.key, j.event_id,
    s.state, nullif(s.stage, 'settled') as waiting_on, j.args, o.result, o.error, j.accepted_at,
    o.settled_at, j.priority, j.wake, j.batch_id, s.generation, s.revision,
    coalesce(s.setbacks[1], 0) as failures, coalesce(s.setbacks[2], 0) as crashes, o.merged_into
from job j
join standing s on s.job_id = j.id
left join outcome o on o.job_id = j.id;

create or replace view runs as
select job_id, generation, incarnation, sequence, null::text as outcome, null::text as error,
    started_at, null::timestamptz as ended_at
from session
union all
select job_id, generation, incarnation, sequence, run_outcome, error, started_at, ended_at
from past_run
union all
select job_id, generation, incarnation, sequence, run_outcome, error, started_at, settled_at
from outcome where incarnation is not null;

create or replace view sessions as
select s.job_id, s.incarnation, s.sequence, s.generation, s.seq, s.agent::text, s.delivery::text,
    s.resource::text, s.recovery::text, s.mismatches, s.host,
    core_lifecycle(s.agent::text, s.delivery::text, s.recovery::text, s.state) as lifecycle
from (
    select job_id, incarnation, sequence, generation, seq, agent, delivery, resource, recovery,
        mismatches, host, 'pending' as state
    from session
    union all
    select job_id, incarnation, sequence, generation, seq, agent, delivery, resource, recovery,
        null, null, state
    from outcome where incarnation is not null
    union all
    -- A job whose last run did not settle it.
    select p.job_id, p.incarnation, p.sequence, p.generation, p.seq, p.agent, p.delivery,
        p.resource, p.recovery, null, null, 'pending'
    from past_run p
    where not exists (select from session where job_id = p.job_id)
        and not exists (select from outcome where job_id = p.job_id and incarnation is not null)
        and not exists (select from past_run where job_id = p.job_id and generation > p.generation)
) s;

create or replace view outbox as
select case when stage in ('message', 'unrouted') then 'deliver' else 'start' end as kind,
    job_id, stage::text, task, queue, key, due_at
from effect
union all
select case when kind = 'batch' then 'report' else kind end, job_id, 'ready', null, null, key, at
from signal;

create or replace view incarnations as
select id, kind, host, pid, queues, lease, started_at, renewed_at, renewed_at + lease as expires_at,
    ended_at, ended_by
from incarnation;

create or replace view audit as select id, at, action, job_id, subject, who, why from repair;
