-- A queue's `max_pending`: setting it, and checking requests against it.

create function bound_queue(queue_name text, most bigint) returns void language plpgsql @entry as $$
begin
    if (select max_pending from _queue where name = queue_name) is distinct from most then
        insert into _queue (name, max_pending, unmarked_from)
        values (queue_name, most, case when most is not null then 0 end)
        on conflict (name) do update set max_pending = most, unmarked_from = excluded.unmarked_from;
        perform _mark_bounded(queue_name);
    end if;
end $$;

-- Sets `bounded` on the next part of the backlog that this queue had before its bound. With no name, it takes
-- any such queue. Returns whether there was one.
create function _mark_bounded(queue_name text default null) returns boolean language plpgsql @entry as $$
declare
    max_rows constant integer := 10000;
    unmarked _queue;
    page record;
begin
    select * into unmarked from _queue where unmarked_from is not null and name = coalesce(queue_name, name)
    limit 1 for no key update skip locked;
    if not found then
        return false;
    end if;
    select max(job_id) as last_job, count(*) = max_rows as has_more into page
    from (select job_id from _outbox where job_id >= unmarked.unmarked_from order by job_id limit max_rows) e;
    update _outbox set bounded = true where ctid = any(array(
        select ctid from _outbox
        where job_id between unmarked.unmarked_from and page.last_job and queue = unmarked.name and not bounded
        for update skip locked));
    update _queue set unmarked_from = case when page.has_more then page.last_job + 1 end where name = unmarked.name;
    return true;
end $$;

create function _due_marking() returns jsonb language plpgsql stable @on(due_work) as $$
begin
    return coalesce((
        select jsonb_build_object('bound', 'job ' || unmarked_from) from _queue
        where unmarked_from is not null limit 1), '{}');
end $$;

grant execute on function bound_queue to submit;

-- The first queue that these requests would take past its bound.
create function _find_full_queue(requests _request[]) returns text language plpgsql as $$
declare
    wanted record;
    setting text;
    -- The queue's size when this connection last counted it, and the last job ID at that time.
    counted bigint[];
    last_id bigint := (select last_value from _job_id_seq);
begin
    for wanted in
        select q.name, q.max_pending, count(*) as jobs
        from unnest(requests) r join _queue q on q.name = r.queue
        where q.max_pending is not null
        group by q.name
    loop
        -- The queue cannot have grown by more than the IDs given out since, so most submits need no
        -- count.
        setting := 'jobledger.pending_' || md5('_job'::regclass::oid || wanted.name);
        counted := nullif(current_setting(setting, true), '')::bigint[];
        continue when counted[1] + last_id - counted[2] <= wanted.max_pending
            and last_id - counted[2] <= wanted.max_pending / 20;
        counted := array[
            wanted.jobs
            + (select count(*) from (
                select from _outbox where bounded and queue = wanted.name
                union all
                select from _outbox where not bounded and queue = wanted.name
                    and job_id >= (select unmarked_from from _queue where name = wanted.name)
                limit wanted.max_pending) queued)
            + (select count(*) from _live_run where queue = wanted.name),
            last_id];
        if counted[1] > wanted.max_pending then
            return wanted.name;
        end if;
        perform set_config(setting, counted::text, false);
    end loop;
    return null;
end $$;
