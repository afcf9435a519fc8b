-- Failing and failed jobs by cause. A job has a row in `_job_error` from a failed run until a run ends
-- without an error, or the job is cancelled, retried or pruned.

create type _failure as (
    job_id bigint, generation bigint, state text, failed_at timestamptz, task text, queue text, error text
);

-- An error's first line, with # for whatever differs from one job to the next.
create function _summarise_error(line text) returns text language plpgsql immutable as $$
declare
    -- The name of a class may hold digits.
    class text := coalesce(substring(line from '^[A-Za-z_][\w.]*(?:: |$)'), '');
    message text := substr(line, length(class) + 1) collate "C";
begin
    if strpos(message, '@') > 0 then
        message := regexp_replace(message, '[\w.+-]+@[\w.-]+', '#', 'g');
    end if;
    -- Mask quoted values, except in the errors that quote a name from the code.
    if strpos(message, '''') > 0 and class !~ '(Attribute|Import|Key|ModuleNotFound|Name|Type)Error' then
        message := regexp_replace(message, '\Y''([^'']|''\w)*''\Y|\Y''''', '''#''', 'g');
    end if;
    -- Postgres puts both names and values in double quotes. Only a value follows a colon.
    if strpos(message, ': "') > 0 then
        message := regexp_replace(message, ': "[^"]*"', ': "#"', 'g');
    end if;
    -- Words with a digit, and random letters such as those of cus_NffrFeUfNV.
    message := regexp_replace(message, '[\w-]*\d[\w-]*|\m[a-f]{6,}\M', '#', 'g');
    message := regexp_replace(message, '\w*[a-z][A-Z]+[a-z]?[A-Z]\w*|\m[a-z]+_[a-z]*[A-Z]\w{5,}', '#', 'g');
    -- Dates, addresses and lists of any length.
    return left(class || regexp_replace(message, '#([.:,/+'' ]{1,4}#)+', '#', 'g'), 200);
end $$;

create function _add_errors(failures _failure[]) returns void language plpgsql as $$
begin
    with alike as (
        -- Many errors differ only in their digits, so summarise each such set once.
        select task collate "C", coalesce(nullif(queue, ''), 'default') collate "C" as queue, state,
            array_agg(job_id) as ids, array_agg(generation) as generations, array_agg(failed_at) as times,
            _summarise_error(min(line)) as summary
        from unnest(failures), lateral (select left(split_part(error, e'\n', 1), 500) collate "C" as line) l
        group by 1, 2, 3, split_part(line, ':', 1), translate(line, '123456789', '000000000')
    ), failure as (
        select left(encode(sha256(convert_to(concat_ws(e'\n', task, queue, summary), 'UTF8')), 'hex'), 12)
            as fingerprint, task, queue, summary, state, f.*
        from alike, unnest(ids, generations, times) as f (job_id, generation, failed_at)
    ), noted as (
        insert into _job_error (job_id, failed_at, past_generation, error_state, fingerprint)
        select job_id, failed_at, case when state = 'retrying' then generation end, state, fingerprint from failure
        on conflict (job_id) do update set fingerprint = excluded.fingerprint
    )
    insert into _recent_cause (fingerprint, task, queue, summary, retrying, failed, first_at, last_at)
    select fingerprint, task, queue, summary, count(*) filter (where state = 'retrying'),
        count(*) filter (where state = 'failed'), min(failed_at), max(failed_at)
    from failure group by fingerprint, task, queue, summary;
end $$;

create function _remove_errors(ids bigint[]) returns void language plpgsql as $$
begin
    with gone as (delete from _job_error where job_id = any(ids) returning fingerprint, error_state)
    insert into _recent_cause (fingerprint, retrying, failed)
    select fingerprint, -count(*) filter (where error_state = 'retrying'), -count(*) filter (where error_state = 'failed')
    from gone where fingerprint is not null group by fingerprint;
end $$;

create function _track_errors(d _decision, jobs _moved_job[], ended timestamptz) returns void
language plpgsql @on(jobs_moved) as $$
declare
    tried_before bigint[];
begin
    -- A run that was cut short tells nothing new about the job.
    if d.state = 'done' and d.generation = 1
        or d.state = 'pending' and d.run_outcome in ('released', 'stopped', 'crashed')
    then
        return;
    end if;
    tried_before := array(
        select job_id from unnest(jobs) where d.source = 'outcome' or generation > (sequence is not null)::integer);
    if tried_before <> '{}' then
        perform _remove_errors(tried_before);
    end if;
    if d.state = 'failed' or d.state = 'pending' and d.run_outcome in ('failed', 'timed_out', 'interrupted', 'died') then
        perform _add_errors(array(
            select row(job_id, generation, replace(d.state, 'pending', 'retrying'), ended, task, queue,
                coalesce(d.reason, error, d.run_outcome, 'no error was given'))::_failure
            from unnest(jobs)));
    end if;
end $$;

-- Moves recent counts into `_cause`, and gives a cause to jobs that failed under 0.1.0. Returns whether
-- more is left.
create function _sum_causes(max_rows integer) returns boolean language plpgsql as $$
declare
    unsorted _failure[] := array(
        select row(f.job_id, f.past_generation, f.error_state, f.failed_at, j.task, j.queue, coalesce(
            (select error from _past_run where job_id = f.job_id and generation = f.past_generation),
            (select error from _outcome where job_id = f.job_id), 'no error was given'))::_failure
        from (select * from _job_error where fingerprint is null limit max_rows / 10 for update skip locked) f,
            lateral (select task, queue from _job where id = f.job_id offset 0) j);
    moved bigint;
    emptied tid[];
begin
    if cardinality(unsorted) > 0 then
        perform _add_errors(unsorted);
    end if;
    with taken as (
        delete from _recent_cause where ctid = any(array(select ctid from _recent_cause limit max_rows)) returning *
    ), summed as (
        insert into _cause as c (fingerprint, task, queue, summary, retrying, failed, first_at, last_at)
        select fingerprint, max(task), max(queue), max(summary), sum(retrying), sum(failed), min(first_at), max(last_at)
        from taken group by fingerprint
        on conflict (fingerprint) do update set task = coalesce(c.task, excluded.task),
            queue = coalesce(c.queue, excluded.queue), summary = coalesce(c.summary, excluded.summary),
            retrying = c.retrying + excluded.retrying, failed = c.failed + excluded.failed,
            first_at = least(c.first_at, excluded.first_at), last_at = greatest(c.last_at, excluded.last_at)
        returning c.ctid, c.retrying, c.failed
    )
    select (select count(*) from taken), array(select ctid from summed where retrying = 0 and failed = 0)
    into moved, emptied;
    delete from _cause where ctid = any(emptied);
    return moved = max_rows or cardinality(unsorted) > 0;
end $$;

create view _open_cause as
select fingerprint, max(task) as task, max(queue) as queue, max(summary) as summary,
    sum(retrying)::bigint as retrying, sum(failed)::bigint as failed, min(first_at) as first_at, max(last_at) as last_at
from (
    select fingerprint, task, queue, summary, retrying, failed, first_at, last_at from _cause
    union all
    select fingerprint, task, queue, summary, retrying, failed, first_at, last_at from _recent_cause
) c group by fingerprint having sum(retrying + failed) > 0;

create function _sample_job(cause text) returns bigint language plpgsql stable @entry as $$
begin
    return (select job_id from _job_error where fingerprint = cause order by error_state desc, job_id desc limit 1);
end $$;

create view errors as
select fingerprint::text, task::text, queue::text, _shown_error(summary) as summary, retrying, failed, first_at,
    last_at, _sample_job(fingerprint) as sample_job_id
from _open_cause;

comment on view errors is 'Failing and failed jobs, by cause. Retrying, cancelling or pruning a job takes it out.';
comment on column errors.fingerprint is 'Names the cause. Its jobs have it in the view jobs.';
comment on column errors.summary is 'The first line of the error, with # for IDs, numbers and quoted values.';
comment on column errors.retrying is 'Pending jobs whose latest run failed for this cause.';
comment on column errors.failed is 'Jobs that have settled as failed.';
comment on column errors.first_at is 'The first failure since the cause last had no jobs.';

grant execute on function _sample_job to read, repair;
grant select on errors to read, repair;
