-- Outside agents' claims and leases.

-- Claims jobs for an agent, and adds `task_options` to the tasks that it serves. Its lease becomes the
-- shortest of those tasks'. `lease` is null if there is no such agent. The lock on its row keeps sequences
-- from repeating.
-- One request may call this several times. `earlier` is 'claimed' if an earlier request with this
-- `given_id` took runs, and 'overtaken' if a later one has begun. In both cases nothing is claimed.
create function _claim_for_agent(
    claimer uuid, task_options jsonb, lanes json, session json, max_bytes bigint, is_first boolean,
    queue_names text[], given_id text, request_id uuid,
    out lease float8, out ended_by text, out claims json, out earlier text
) language plpgsql @entry set lock_timeout = '2s' as $$
declare
    me _incarnation;
    next_sequence bigint;
    requested_at timestamptz := _now();
begin
    select * into me from _incarnation where id = claimer and kind = 'agent' for no key update;
    if not found then
        return;
    end if;
    task_options := me.tasks || task_options;
    lease := (select min((value ->> 'lease')::float8) from jsonb_each(task_options));
    ended_by := me.ended_by;
    if me.ended_at is not null then
        return;
    end if;
    if given_id is not null and is_first then
        insert into _agent_claim (incarnation, claim_id, request, asked_at)
        values (claimer, given_id, request_id, requested_at)
        on conflict (incarnation, claim_id) do update set request = excluded.request, asked_at = excluded.asked_at;
        earlier := (select 'claimed' from _agent_run where incarnation = claimer and claim_id = given_id limit 1);
    elsif given_id is not null then
        earlier := (
            select 'overtaken' from _agent_claim
            where incarnation = claimer and claim_id = given_id and request <> request_id);
    end if;
    if json_array_length(lanes) > 0 and earlier is null then
        with claimed as materialized (
            select * from _claim_jobs(claimer, greatest(me.sequence_floor, 1), lanes, session, max_bytes)
        ), remembered as (
            insert into _agent_run (incarnation, sequence, job_id, generation, claim_id, deadline)
            select claimer, c.sequence, c.job_id, c.generation, given_id, (select _now()) + make_interval(
                secs => (task_options -> (lanes -> c.lane ->> 'task') ->> 'timeout')::float8)
            from claimed c
        )
        select max(c.sequence) + 1, json_agg(c order by c.sequence) into next_sequence, claims from claimed c;
    end if;
    if is_first or claims is not null then
        update _incarnation set tasks = task_options, lease = make_interval(secs => _claim_for_agent.lease),
            renewed_at = _now(), sequence_floor = coalesce(next_sequence, sequence_floor),
            last_claim_at = case when is_first then requested_at else last_claim_at end,
            queues = case when queue_names is not null and (me.tasks = '{}' or me.queues is not null)
                then array(select distinct unnest(me.queues || queue_names) order by 1) end
        where id = claimer;
    end if;
end $$;

-- The runs of a claim that have not ended, with the fields that an agent is told.
create function _read_claimed_runs(agent_id uuid, given_id text) returns setof json
language plpgsql stable @entry as $$
begin
    return query
    select json_build_object(
        'task', s.task, 'job_id', s.job_id, 'sequence', s.sequence, 'generation', s.generation,
        'counts', array[s.failures], 'args', j.args::text, 'accepted', date_part('epoch', j.accepted_at),
        'key', s.key, 'wake', j.wake, 'queue', s.queue, 'context', j.context::text, 'group', j.group_name)
    from _agent_run r,
        lateral (select * from _live_run where job_id = r.job_id and generation = r.generation offset 0) s,
        lateral (select * from _job where id = r.job_id offset 0) j
    where r.incarnation = agent_id and r.claim_id = given_id order by r.sequence;
end $$;

-- The runs that an agent seems never to have received, if its heartbeats list none. A run counts if its
-- claim had no ID and so cannot be repeated, the agent has claimed again since, and it has not mentioned
-- the run for a whole lease.
create function _find_unconfirmed_runs(me _incarnation) returns bigint[] language plpgsql stable as $$
begin
    return array(
        select s.sequence from _live_run s
        where s.external and s.incarnation = me.id and s.seq = 0
            and s.started_at < me.last_claim_at and s.started_at < (select _now()) - me.lease
            and (s.mismatches > 0 or s.started_at > coalesce(me.last_listing_at, '-infinity'))
            and (select claim_id is null and chunks = 0 and not is_confirmed from _agent_run r
                where r.incarnation = me.id and r.sequence = s.sequence));
end $$;

-- Renews the leases of the agents in `beating`, and of those in `polling` that have no run. An open
-- long-poll does not prove that an agent is working, so it keeps no run alive. A locked row is skipped.
-- Returns each agent's runs. An agent that has not claimed yet is told `shortest_lease`. `silent` are those
-- of `beating` that list no runs.
create function _renew_agents(beating uuid[], polling uuid[], silent uuid[], shortest_lease float8)
returns table (id text, lease float8, ended_by text, renewed boolean, runs json, unconfirmed bigint[])
language plpgsql @entry as $$
#variable_conflict use_column
declare
    renewal timestamptz := _now();
begin
    update _incarnation set renewed_at = renewal,
        last_listing_at = case when id <> all(silent) and id = any(beating) then renewal else last_listing_at end
    where ctid = any(array(
        select i.ctid
        from (
            select unnest(beating)
            union
            select p from unnest(polling) p
            where (select true from _live_run where external and incarnation = p limit 1) is null
        ) as asking (id), lateral (
            select ctid from _incarnation where id = asking.id and kind = 'agent' and ended_at is null
            for no key update skip locked) i));
    return query
    select asking.id::text, case when i.tasks = '{}' then shortest_lease else date_part('epoch', i.lease) end,
        i.ended_by, i.renewed_at >= renewal, (
        select json_agg(json_build_array(sequence, job_id, stop is not null, mismatches))
        from _live_run where external and incarnation = asking.id),
        case when asking.id = any(silent) then _find_unconfirmed_runs(i.whole) end
    from (select distinct unnest(beating || polling)) as asking (id), lateral (
        select lease, tasks, ended_by, renewed_at, agent as whole from _incarnation agent
        where id = asking.id and kind = 'agent' offset 0) i;
end $$;

-- Ends the agents that were silent for a whole lease while this server was listening. It ends only those
-- that have one of the `served` tasks, or no task yet: the others call another server. The server passes
-- back the two times that it was last given. After a gap over `max_gap`, listening counts from now.
create function _expire_agents(
    served text[], max_gap float8, inout checked_at timestamptz, inout listening_since timestamptz
) language plpgsql @entry as $$
declare
    at timestamptz := _now();
    since timestamptz := case when at - checked_at between '0' and make_interval(secs => max_gap)
        then listening_since else at end;
    silent uuid[] := array(
        select id from _incarnation
        where not cleared and kind = 'agent' and ended_at is null
            and greatest(renewed_at, since) + lease < at and (tasks ?| served or tasks = '{}')
        limit 5000 for no key update skip locked);
    -- Well past the longest wait of a claim.
    forget_before timestamptz := at - interval '5 minutes';
begin
    if silent <> '{}' then
        perform _end_incarnations(silent, 'lease_expired');
    end if;
    delete from _agent_claim where ctid = any(array(
        select ctid from _agent_claim where asked_at < forget_before limit 5000 for update skip locked));
    checked_at := at;
    listening_since := since;
end $$;

-- Returns false, and ends nothing, if `only_if_idle` and the agent has a run. Claims take the same lock.
create function _end_agent(agent_id uuid, only_if_idle boolean) returns boolean
language plpgsql @entry set lock_timeout = '2s' as $$
begin
    perform from _incarnation where id = agent_id and kind = 'agent' for no key update;
    if not found then
        return true;
    elsif only_if_idle and exists (select from _live_run where incarnation = agent_id) then
        return false;
    end if;
    perform _end_incarnations(array[agent_id], 'left');
    return true;
end $$;

-- From now on, only a token that has all of these tasks may act as the agent.
create function _confine_agent(agent_id uuid, task_names text[]) returns void language plpgsql @entry as $$
begin
    perform _commit_durably();
    update _incarnation set only_tasks = task_names where id = agent_id;
end $$;

create function _read_agent_tasks(agent_id uuid) returns table (task_names text[])
language plpgsql stable @entry as $$
begin
    return query select only_tasks from _incarnation where id = agent_id and kind = 'agent';
end $$;
