-- A batch's final job is suspended from the seal until the batch finishes. Callers have locked the batch's
-- row.

create function _accept_final_job(b _batch) returns bigint language plpgsql as $$
declare
    final _request := (_parse_requests(b.final_options, b.final_arguments))[1];
begin
    -- This keeps its prerequisites from being pruned before it waits for them.
    insert into _awaited_job select distinct final.id, '', unnest(final.depends_on);
    -- These, and a wake tag, take effect when it is released.
    final.delay := null;
    final.depends_on := null;
    -- The final job must be accepted, even into a full queue.
    perform _append_jobs(
        array[final], final.wake is null, array(select name::text from _queue where max_pending is not null));
    update _outbox set expires_at = null where job_id = final.id;
    perform _suspend_jobs(array[final.id], 'batch');
    -- If the job is cancelled and retried, this open wait makes it wait for the batch again.
    insert into _wait (job_id, name, kind, generation, opened_at, subject)
    values (final.id, '', 'batch', 0, _now(), b.name);
    update _batch set final_job_id = final.id where id = b.id;
    return final.id;
end $$;

-- Lets the final job start. Returns false, and changes nothing, if someone else has locked the job.
create function _release_final_job(b _batch) returns boolean language plpgsql as $$
declare
    final _request := json_populate_record(null::_request, b.final_options::json);
    -- Null if the job has been cancelled.
    postponed interval;
begin
    final.id := b.final_job_id;
    select greatest(due_at, _now() + make_interval(secs => final.delay)) - due_at into postponed
    from _outbox where job_id = final.id for update skip locked;
    if not found then
        perform from _outcome where job_id = final.id for update skip locked;
        if not found then
            return not exists (select from _job where id = final.id);
        end if;
    end if;
    update _wait set ended_at = _now() where job_id = final.id and name = '';
    update _outbox set due_at = due_at + postponed where job_id = final.id;
    update _job set expires_at = expires_at + postponed where id = final.id and expires_at is not null;
    if final.depends_on is not null then
        delete from _wait where job_id = final.id and name = '';
        delete from _awaited_job where job_id = final.id and wait_name = '';
        perform _await_prerequisites(array[final]);
    else
        perform _resume_jobs(array[final.id], 'batch');
    end if;
    if final.wake is not null and final.key is not null and postponed is not null then
        insert into _notice (kind, key, job_id) values ('wake', final.key, final.id);
        perform _bound_timers(array[final], _now()) where final.max_delay is not null;
    end if;
    return true;
end $$;

-- Whether it has started and not settled. If it has not started, it cannot until the transaction ends.
create function _is_final_job_under_way(b _batch) returns boolean language plpgsql as $$
begin
    perform _lock_unmerged_jobs(array[b.final_job_id]) where b.final_job_id is not null;
    return exists (select from _live_run where job_id = b.final_job_id)
        or exists (select from _outbox where job_id = b.final_job_id and generation > 0);
end $$;

-- Cancels the final job unless it has settled, so that the batch can accept another.
create function _withdraw_final_job(b _batch, reason text) returns void language plpgsql as $$
begin
    if b.final_job_id is not null then
        perform _command_jobs('cancel', array[b.final_job_id], reason);
        delete from _wait where job_id = b.final_job_id and kind = 'batch' and ended_at is null;
        update _batch set final_job_id = null where id = b.id;
    end if;
end $$;
