-- A batch's failing and failed members, by cause. It looks at no more than `max_checked` failures.

create function _count_batch_errors(of_batch bigint, max_checked integer)
returns table (fingerprint text, retrying bigint, failed bigint, sample_job_id bigint, is_partial boolean)
language plpgsql stable @entry as $$
declare
    -- Written as a range, so that the planner must use the index of batch members.
    first_id bigint := (
        select id from _job where (batch_id, id) > (of_batch, 0) and batch_id <= of_batch
        order by batch_id, id limit 1);
    last_id bigint := (
        select id from _job where (batch_id, id) < (of_batch + 1, 0) and batch_id >= of_batch
        order by batch_id desc, id desc limit 1);
begin
    return query
    with checked as materialized (
        select e.job_id, e.error_state, e.fingerprint from _job_error e
        where e.job_id between first_id and last_id order by e.job_id limit max_checked
    )
    select c.fingerprint::text, count(*) filter (where c.error_state = 'retrying'),
        count(*) filter (where c.error_state = 'failed'), min(c.job_id), (select count(*) = max_checked from checked)
    from checked c, lateral (select batch_id from _job where id = c.job_id offset 0) j
    where j.batch_id = of_batch group by c.fingerprint;
end $$;

grant execute on function _count_batch_errors to read, repair;
