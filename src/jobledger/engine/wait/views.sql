-- What operators see of waits.

create function _time_text(moment timestamptz) returns text language sql stable
return to_char(moment at time zone 'UTC', 'YYYY-MM-DD HH24:MI:SS "UTC"');

-- Each open wait, as `jobs.waiting_on` gives it.
create view _open_wait as
select job_id, generation, case kind
    when 'sleep' then 'sleeping'
    when 'prerequisites' then 'depends on ' || coalesce('job ' || blocker, awaited || ' jobs')
    when 'children' then format('children of %s: %s in all', name, awaited) || coalesce(', next job ' || blocker, '')
    else concat_ws(' ', kind, subject)
    end || coalesce(' until ' || _time_text(until), '') as waiting_on
from _wait where ended_at is null;

create view waits as
select job_id, nullif(name, '')::text as name, kind, subject::text as signal, opened_at, until, ended_at,
    awaited as jobs
from (table _wait) read_only;

comment on view waits is 'Each wait that a job has begun.';
comment on column waits.name is 'Its name among the job''s steps; null for prerequisites or a batch.';
comment on column waits.kind is 'sleep, signal, children, prerequisites or batch.';
comment on column waits.signal is 'The name of the signal, or of the batch.';
comment on column waits.until is 'Its deadline, if it has one.';
comment on column waits.ended_at is 'When its outcome was recorded.';
comment on column waits.jobs is 'How many jobs it awaits; awaited_jobs lists them.';

grant select on waits to read, repair;
grant execute on function _time_text to follow, read, repair;

create function _find_deadlocks() returns setof _fault language plpgsql stable @on(faults) as $$
begin
    return query
    select distinct on (n.newest) f.*
    from _wait w, lateral (select _find_cycle(w.job_id, w.blocker) as ids offset 0) c,
        lateral (select max(id) as newest from unnest(c.ids) id) n,
        _repairable_fault(
            'deadlock', newest, (select key from _job where id = newest), w.opened_at,
            format('Jobs %s wait for each other, through their children, prerequisites or keys. Cancel one of them.',
                array_to_string(array(select unnest(c.ids) order by 1), ', ')),
            'cancel', newest::text) f
    where w.in_cycle and c.ids is not null and w.ended_at is null
        and exists (select from _outbox where job_id = w.job_id and waits_for = w.kind offset 0)
    order by n.newest, w.opened_at desc;
end $$;
