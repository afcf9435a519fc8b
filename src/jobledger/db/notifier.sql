-- Telling idle relays that there is work.

create function _notify_relays() returns void language plpgsql @entry as $$
begin
    perform pg_notify(current_schema(), '');
end $$;

-- Notifies once one of these callers' transactions has ended, and returns those that are still
-- open. A NOTIFY in the caller's own transaction would take a lock that all commits queue for.
create function _notify_after(transactions xid8[]) returns text[]
language plpgsql @entry set lock_timeout = '10ms' as $$
declare
    still_open xid8[];
begin
    begin
        -- Before the wait, so that little is left to do after it. A timeout undoes the notification.
        perform _notify_relays(), pg_advisory_xact_lock_shared(
            hashtextextended(transactions[cardinality(transactions)]::text, 0));
        if cardinality(transactions) = 1 then
            return '{}';
        end if;
    exception when lock_not_available then
        -- The newest is still open, as the next statement finds too.
    end;
    still_open := array(
        select t from unnest(transactions) t
        where not pg_try_advisory_xact_lock_shared(hashtextextended(t::text, 0)));
    if cardinality(still_open) < cardinality(transactions) then
        perform _notify_relays();
    end if;
    return still_open;
end $$;

grant execute on function _notify_relays to submit, follow, signal, repair;
grant execute on function _notify_after to submit, signal;
