-- Building blocks for the functions that give rows to the view `faults`.

create type _fault as (
    kind text, job_id bigint, key text, since timestamptz, detail text, remedy text, action text, subject text
);

-- The text as a SQL literal that can be copied from a terminal or a web page without change.
create function _quote_pastable(value text) returns text language sql stable as $$
    select case when value collate "C" ~ '^[!-~]+( [!-~]+)*$' then quote_literal(value)
        else format('convert_from(decode(%L, ''hex''), ''UTF8'')', encode(convert_to(value, 'UTF8'), 'hex'))
    end
$$;

create function _call_text(function_name text, argument text) returns text language sql stable as $$
    select format('select %I.%s(%s);', current_schema(), function_name, argument)
$$;

-- A fault whose remedy calls the public function `action` with `subject`. The call also names the state that
-- the operator saw, such as the job's revision, so it does nothing if that has changed since.
create function _repairable_fault(
    kind text, job_id bigint, key text, since timestamptz, detail text, action text, subject text
) returns _fault language sql stable as $$
    select kind, job_id, key, since, detail,
        case when action = 'declare_dead' then '/* Once its process is gone: */ ' else '' end
            || _call_text(action, concat_ws(', ',
                case when action in ('retry', 'cancel') then subject else _quote_pastable(subject) end,
                case when action = 'release_key' then 'job_id => ' || job_id end,
                case when action in ('retry', 'cancel', 'release_key') then (
                    select 'revision => ' || s.revision from _job_state s where s.job_id = $2 limit 1) end,
                case when kind = 'unrecovered_runs' then (
                    select format('renewed_at => %L', to_json(i.renewed_at) #>> '{}')
                    from _incarnation i where i.id = subject::uuid) end)),
        action, subject
$$;

-- A fault for jobs that no relay or agent serves. Its remedy only shows what is alive.
create function _unserved_fault(kind text, job_id bigint, task text, queue text, since timestamptz)
returns _fault language sql stable as $$
    select kind, job_id, null, since,
        format('Nothing alive takes %s from queue %s. Start a relay or agent that does.', task, queue),
        format('/* Run: jobledger relay MODULE:LEDGER. To see what is alive: */ '
            'select kind, host, pid, queues, tasks from %I.incarnations where status = ''alive'';', current_schema()),
        null, task
$$;

-- One due job of each task and queue that nothing alive serves.
create view _unserved_job as
select distinct on (task, queue) (select kind from _job where id = job_id) as kind, job_id, task,
    coalesce(nullif(queue, ''), 'default') as queue, due_at
from (
    select task, queue, needs, job_id, due_at from _lane_head
    -- These become ready only while some relay lives.
    union all
    (select task, queue, needs, job_id, due_at from _outbox
        where stage = 'timer' and due_at <= (select _now()) order by due_at limit 1)
    union all
    select e.* from (select key from _notice where kind = 'admit' order by kind, id limit 100) s, lateral (
        select task, queue, needs, job_id, due_at from _outbox where stage = 'waiting' and key = s.key
        order by position, due_at, job_id limit 1) e
) first_job
where not _is_served((select _served_queues()) -> task, first_job.queue, needs)
order by task, queue, job_id;
