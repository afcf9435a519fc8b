-- `max_delay`. Timers that supersede one another form a series, and share its deadline, `wake_by`. A
-- timer that is set after that deadline begins the next series.

-- Brings each new timer forward to the deadline of its series.
create function _bound_timers(requests _request[], accepted timestamptz) returns void language plpgsql as $$
begin
    with series as (
        select r.id, r.expires, least(accepted + make_interval(secs => r.max_delay), earlier.wake_by) as deadline
        from (
            select key, wake, hashtextextended(wake, hashtextextended(key, 0)) as tag, array_agg(r) as timers
            from unnest(requests) r where max_delay is not null group by key, wake) t
        -- Any timer of the series will do. A range is read from its newest row, past no older series.
        left join lateral (
            select wake_by from _outbox
            where wake is not null and hashtextextended(wake, hashtextextended(key, 0)) between t.tag and t.tag
                and wake || key = t.wake || t.key and wake_by > accepted
            order by hashtextextended(wake, hashtextextended(key, 0)) desc limit 1) earlier on true
        cross join lateral unnest(t.timers) r
    ), bounded as (
        update _outbox e set wake_by = s.deadline, due_at = least(e.due_at, s.deadline),
            expires_at = _expiry(least(e.due_at, s.deadline), s.expires)
        from series s, lateral (select ctid from _outbox where job_id = s.id offset 0) located
        where e.ctid = located.ctid
        returning e.job_id, e.expires_at
    )
    update _job j set expires_at = b.expires_at
    from bounded b, lateral (select ctid from _job where id = b.job_id offset 0) located
    where b.expires_at is not null and j.ctid = located.ctid;
end $$;

-- The rival that a new timer with a `max_delay` must not supersede: the last timer of the oldest series that
-- was already past its deadline. Without this, while all workers are busy, no timer would ever start.
create function _spared_timer(newcomer bigint, rivals bigint[]) returns bigint language plpgsql stable as $$
declare
    set_at timestamptz := (select accepted_at from _job where id = newcomer);
begin
    return (
        select e.job_id from unnest(rivals) as r (id),
            lateral (select job_id, wake_by from _outbox where job_id = r.id offset 0) e
        where e.wake_by <= set_at order by e.wake_by, e.job_id desc limit 1);
end $$;

-- Whether the new timer was set after this deadline. Such a timer must not block the key, or a steady stream
-- of them would keep the spared timer from starting.
create function _is_later_series(newcomer bigint, deadline timestamptz) returns boolean language plpgsql stable as $$
begin
    return exists (select from _outbox where job_id = newcomer and wake_by is not null)
        and (select accepted_at from _job where id = newcomer) >= deadline;
end $$;
