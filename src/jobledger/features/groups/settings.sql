-- Pausing a group and overriding its limits, in one task or in all.

-- Locks and returns the setting's row, which it creates if there is none.
create function _lock_group_setting(name text, task_name text) returns _group_setting language plpgsql as $$
declare
    setting _group_setting;
begin
    perform _check_text('a group name', coalesce(name, ''), 200);
    if task_name is not null and not exists (select from _task t where t.name = task_name) then
        perform _raise_invalid(format(
            'no relay has declared a task %L; check the name, or leave it out to mean every task', task_name));
    end if;
    insert into _group_setting as s (group_name, task) values (name, coalesce(task_name, ''))
    on conflict (group_name, task) do update set paused_at = s.paused_at
    returning * into setting;
    return setting;
end $$;

-- Stores a setting that has changed, and has the relays look at the group again.
create function _store_group_setting(setting _group_setting, action text, detail text, who text, why text)
returns void language plpgsql as $$
begin
    update _group_setting s set
        paused_at = setting.paused_at, concurrency = setting.concurrency, rate = setting.rate, period = setting.period
    where s.group_name = setting.group_name and s.task = setting.task;
    -- Tell every task, not only those where the group is blocked: a claim may be about to block it.
    insert into _group_notice (kind, task, group_name)
    select 'changed', name, setting.group_name from _task where setting.task in ('', name)
    union all
    -- An empty name covers the tasks that are being declared, which this transaction cannot see.
    select 'changed', '', setting.group_name where setting.task = '';
    perform _record_repair(
        action, setting.group_name || coalesce(' in ' || nullif(setting.task, ''), '') || coalesce(': ' || detail, ''),
        who, why);
end $$;

-- Claims skip the lookup of settings while the table is empty.
create function _drop_empty_settings(name text) returns void language plpgsql as $$
begin
    delete from _group_setting where group_name = name and num_nonnulls(paused_at, concurrency, rate) = 0;
end $$;

create function pause_group(group_name text, why text default null, who text default null, task text default null)
returns text language plpgsql @entry as $$
declare
    setting _group_setting := _lock_group_setting(group_name, task);
begin
    if setting.paused_at is not null then
        return 'already_paused';
    end if;
    setting.paused_at := _now();
    perform _store_group_setting(setting, 'pause_group', null, who, why);
    return 'paused';
end $$;

comment on function pause_group is 'Starts no more jobs of the group, in one task or in all. It still accepts them.';

create function resume_group(group_name text, why text default null, who text default null, task text default null)
returns text language plpgsql @entry as $$
declare
    setting _group_setting := _lock_group_setting(group_name, task);
    answer text := 'not_paused';
begin
    if task is not null and exists (
        select from _group_setting s where s.group_name = setting.group_name and s.task = '' and s.paused_at is not null)
    then
        perform _raise_invalid(format('group %L is paused in every task; resume it without naming one', group_name));
    end if;
    for setting in
        select * from _group_setting s
        where s.group_name = resume_group.group_name and coalesce(s.task = resume_group.task, true)
            and s.paused_at is not null
        order by s.task for update
    loop
        setting.paused_at := null;
        perform _store_group_setting(setting, 'resume_group', null, who, why);
        answer := 'resumed';
    end loop;
    perform _drop_empty_settings(group_name);
    return answer;
end $$;

comment on function resume_group is 'Ends the group''s pause in one task, or all of its pauses.';

create function limit_group(
    group_name text, concurrency integer default null, rate integer default null, period interval default null,
    why text default null, who text default null, task text default null
) returns text language plpgsql @entry as $$
declare
    seconds float8 := case when rate is not null then extract(epoch from coalesce(period, '1 s')) end;
    setting _group_setting;
    answer text := 'unchanged';
begin
    if concurrency < 1 or rate < 1 then
        perform _raise_invalid('concurrency and rate must be 1 or more; to start no job, use pause_group');
    elsif period is not null and rate is null then
        perform _raise_invalid('period needs a rate: the most starts in any such period');
    elsif period <= interval '0' or period > interval '1000 years' then
        perform _raise_invalid('period must be above 0 and at most 1,000 years');
    end if;
    setting := _lock_group_setting(group_name, task);
    if (setting.concurrency, setting.rate, setting.period) is distinct from (concurrency, rate, seconds) then
        setting := row(setting.group_name, setting.task, setting.paused_at, concurrency, rate, seconds);
        answer := case when concurrency is null and rate is null then 'cleared' else 'limited' end;
        perform _store_group_setting(setting, 'limit_group', coalesce(
            nullif(concat_ws(', ', concurrency || ' at once', rate || ' in ' || seconds || ' s'), ''), 'as declared'),
            who, why);
    end if;
    perform _drop_empty_settings(group_name);
    return answer;
end $$;

comment on function limit_group is
'Replaces the group''s overrides, in one task or in each. A limit that is left out is as the task declares it.';

grant execute on function pause_group, resume_group, limit_group to repair;
