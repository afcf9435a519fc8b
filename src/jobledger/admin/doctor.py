"""The checks of `jobledger doctor`."""

from contextlib import closing
from typing import Literal, NamedTuple

from jobledger.admin.queries import Queries
from jobledger.db.citus import refuse_coordinator
from jobledger.db.operation import Query, rows_of
from jobledger.db.release import REVISION
from jobledger.errors import SchemaError
from jobledger.tuning import tuning

_SETTINGS_OFF = "select name from pg_settings where name = any(%s) and setting = 'off'"
_WHEN_OFF = {
    "fsync": "a power cut can corrupt the database",
    "full_page_writes": "a power cut can corrupt the database, unless storage never tears a page",
    "synchronous_commit": "a crash can lose callers' last transactions, with their jobs",
    "autovacuum": "the outbox fills with dead rows",
}

# A restore without privileges leaves every function open.
_OPEN_FUNCTIONS = """
select count(*) from pg_proc
where pronamespace = quote_ident(%s)::regnamespace and proname = any(%s) and prosecdef
    and has_function_privilege('public', oid, 'execute')"""

# These read only the catalog, and so answer while the ledger's tables do not.
_BLOCKED = """
select format('backend %%s (%%s) has locked %%s against %%s for %%s', pid, application_name,
        string_agg(distinct relname, ', '),
        case when bool_or(mode = 'AccessExclusiveLock') then 'all use' else 'writes' end,
        coalesce(date_trunc('second', now() - xact_start)::text, 'an unknown time')),
    format('wait for it, or: select pg_terminate_backend(%%s);', pid)
from pg_locks join pg_class c on c.oid = relation join pg_stat_activity using (pid)
where relnamespace = to_regnamespace(quote_ident(%s)) and relkind = 'r' and granted
    and database = (select oid from pg_database where datname = current_database())
    and mode in ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
group by pid, application_name, xact_start
union all
select format('%%s commits are waiting for a synchronous standby', count(*)),
    'bring it back, or change synchronous_standby_names'
from pg_stat_activity where wait_event = 'SyncRep' and query_start < now() - interval '2 s'
having count(*) > 0"""

_READ_ONLY = "select current_setting('transaction_read_only') = 'on'"

_BLOAT = """
select relname, n_dead_tup, n_live_tup from pg_stat_user_tables
where schemaname = %s and n_dead_tup > greatest(%s, n_live_tup) order by n_dead_tup desc"""

# What keeps vacuum from removing rows. Query texts stay out: they may contain arguments.
_OLDEST_HOLDER = """
select holder, fix, behind from (
    select format('backend %%s (%%s), in a transaction since %%s', pid, application_name,
            coalesce(date_trunc('second', xact_start)::text, 'an unknown time')),
        format('select pg_terminate_backend(%%s);', pid),
        greatest(age(backend_xmin), age(backend_xid))
    from pg_stat_activity
    where datname = current_database() and pid <> pg_backend_pid()
        and backend_type is distinct from 'autovacuum worker'
    union all
    select format('prepared transaction %%L', gid), format('rollback prepared %%L;', gid),
        age(transaction)
    from pg_prepared_xacts where database = current_database()
    union all
    select format('replication slot %%s', slot_name),
        format('select pg_drop_replication_slot(%%L);', slot_name), age(xmin)
    from pg_replication_slots
) h (holder, fix, behind) where behind > 0 order by behind desc limit %s"""


class Finding(NamedTuple):
    """The result of one of `doctor`'s checks. `fix` says what to do, if there is a known remedy."""

    check: str
    level: Literal["ok", "warning", "problem"]
    detail: str
    fix: str | None = None


class Doctor(Queries):
    def doctor(self) -> list[Finding]:
        """Check the schema, access rights, relays, faults, bloat and settings.

        Returns findings whose `level` is "ok", "warning" or "problem". It changes nothing.
        """
        with closing(self._database.connection()) as connection:
            if blocked := connection.run(rows_of(Query(_BLOCKED, (self._database.schema,)))):
                return [Finding("database", "problem", detail, fix) for detail, fix in blocked]
        checks = (
            self._check_writable,
            self._check_access,
            self._check_relays,
            self._check_faults,
            self._check_bloat,
            self._check_settings,
        )
        try:
            self._database.run(refuse_coordinator())  # Tables may be distributed at any time.
            findings = [finding for check in checks for finding in check()]
        except SchemaError as error:
            return [Finding("schema", "problem", str(error))]
        return [Finding("schema", "ok", f"at revision {REVISION}"), *findings]

    def _check_writable(self) -> list[Finding]:
        if self._execute(Query(_READ_ONLY))[0][0]:
            return [
                Finding("database", "problem", "this server is read-only", "use the primary's URL")
            ]
        return [Finding("database", "ok", "writable, and no table is locked")]

    def _check_access(self) -> list[Finding]:
        names = [routine.name for routine in self._database.release.routines]
        if count := self._execute(Query(_OPEN_FUNCTIONS, (self._database.schema, names)))[0][0]:
            detail = f"every role may call {count} functions that run with the owner's rights"
            return [Finding("access", "problem", detail, "run `jobledger migrate`")]
        return [Finding("access", "ok", "no function is open to every role")]

    def _check_relays(self) -> list[Finding]:
        relays = [row for row in self.incarnations() if row.kind != "agent"]
        if alive := sum(relay.status == "alive" for relay in relays):
            findings = [Finding("relays", "ok", f"{alive} alive")]
        else:
            fix = "run `jobledger relay MODULE:LEDGER`"
            findings = [Finding("relays", "problem", "none is alive", fix)]
        for relay in relays:
            if relay.status == "expired" or (relay.status == "ended" and relay.runs):
                detail = (
                    f"process {relay.pid} on {relay.host} has been silent since "
                    f"{relay.renewed_at:%F %T} UTC, and has {relay.runs} runs open"
                )
                fix = "start a relay, or run `jobledger recover`"
                findings.append(Finding("relays", "problem", detail, fix))
        return findings

    def _check_faults(self) -> list[Finding]:
        findings = [
            Finding("faults", "problem", f"{fault.kind}: {fault.detail}", fault.remedy)
            for fault in self.faults(20)
        ]
        if (more := sum(self.fault_counts().values()) - len(findings)) > 0:
            findings.append(Finding("faults", "problem", f"{more:,} more are in the view faults"))
        return findings or [Finding("faults", "ok", "none")]

    def _check_bloat(self) -> list[Finding]:
        schema, findings = self._database.schema, []
        for table, dead, live in self._execute(Query(_BLOAT, (schema, tuning.bloat_rows))):
            detail = f"table {table} has {dead:,} dead rows and {live:,} live ones"
            findings.append(Finding("bloat", "warning", detail, f'vacuum "{schema}".{table};'))
        if not findings:
            return [Finding("bloat", "ok", "none")]
        for holder, fix, behind in self._execute(Query(_OLDEST_HOLDER, (1,))):
            detail = f"vacuum cannot pass {holder}, which is {behind:,} transactions old"
            findings.append(Finding("bloat", "warning", detail, fix))
        return findings

    def _check_settings(self) -> list[Finding]:
        return [
            Finding("settings", "problem", f"{name} is off: {_WHEN_OFF[name]}", f"turn {name} on")
            for (name,) in self._execute(Query(_SETTINGS_OFF, (list(_WHEN_OFF),)))
        ] or [Finding("settings", "ok", "commits are durable, and autovacuum is on")]
