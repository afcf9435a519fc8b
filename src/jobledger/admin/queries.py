"""Queries about the whole ledger. A role that may only read gets no payloads from them."""

from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter

from jobledger.admin import rows
from jobledger.checks import MAX_ID, check_count, check_id, check_incarnation, check_optional_text
from jobledger.db.operation import Query, Rows, call, rows_of
from jobledger.engine.store import Store
from jobledger.features.batches.batch import BatchSnapshot

Row = TypeVar("Row", bound=NamedTuple)

# How long counts for each minute are kept.
MAX_MINUTES = 7 * 24 * 60

# An interval's text follows the setting IntervalStyle, so `lease` is replaced by its seconds.
_INCARNATIONS = "select *, extract(epoch from lease) as lease from {schema}.incarnations"

_adapter = cache(TypeAdapter[Any])


def _convert(row_type: type[Row], columns: dict[str, Any]) -> Row:
    """Take the type's fields by name, because a later release may add columns to the view."""
    values = _adapter(row_type).validate_python([columns[name] for name in row_type._fields])
    return row_type._make(v.astimezone(UTC) if isinstance(v, datetime) else v for v in values)


class Queries:
    def __init__(self, store: Store) -> None:
        self._store, self._database = store, store.database

    def _execute(self, query: Query) -> Rows:
        return self._database.run(rows_of(query))

    def _read(self, row_type: type[Row], select: str, *params: Any) -> list[Row]:
        as_json = f"select coalesce(json_agg(r), '[]') from ({select}) r"
        return [_convert(row_type, row) for row in self._execute(Query(as_json, params))[0][0]]

    def now(self) -> datetime:
        """Return the time on the database's clock."""
        now: datetime = self._execute(call("_read_clock"))[0][0]
        return now.astimezone(UTC)

    def queues(self) -> list[rows.QueueRow]:
        """List each queue with its counts of jobs, by name."""
        return self._read(rows.QueueRow, "select * from {schema}.queues order by name")

    def subscriptions(self) -> list[rows.SubscriptionRow]:
        """List the subscriptions that messages are routed to, by name."""
        select = "select * from {schema}.subscriptions order by name"
        return self._read(rows.SubscriptionRow, select)

    def totals(self) -> list[rows.TotalRow]:
        """Count the jobs that have settled, for each queue, task and state."""
        select = "select * from {schema}.totals order by queue, task, state"
        return self._read(rows.TotalRow, select)

    def history(self, minutes: int = 60, queue: str | None = None) -> list[rows.HistoryRow]:
        """Count the jobs that settled in each of the last `minutes`, oldest first.

        It goes back seven days at most. `pending` is None for a minute that no relay sampled.
        """
        select = """
            select minute, coalesce(done, 0) as done, coalesce(failed, 0) as failed,
                coalesce(cancelled, 0) as cancelled, pending
            from (select date_trunc('minute', (select {schema}._read_clock()))
                    - n * interval '1 min' as minute
                from generate_series(0, %s - 1) n) m
            left join (
                select minute, sum(done) as done, sum(failed) as failed,
                    sum(cancelled) as cancelled, sum(pending) as pending
                from {schema}.history
                where minute > (select {schema}._read_clock()) - make_interval(mins => %s)
                    and coalesce(queue = %s, true)
                group by minute) h using (minute)
            order by minute"""
        check_count("minutes", minutes, most=MAX_MINUTES)
        check_optional_text("a queue name", queue)
        return self._read(rows.HistoryRow, select, minutes, minutes, queue)

    def faults(
        self, limit: int = 200, skip: int = 0, kind: str | None = None
    ) -> list[rows.FaultRow]:
        """List what waits for an operator, with the remedies.

        The oldest fault of each kind comes first, so that many of one kind hide no other.
        """
        select = """select * from {schema}.faults where coalesce(kind = %s, true)
            order by row_number() over (partition by kind order by since, job_id, subject), since,
                kind
            offset %s limit %s"""
        page = check_count("skip", skip, least=0), check_count("limit", limit)
        return self._read(rows.FaultRow, select, check_optional_text("a kind", kind), *page)

    def fault_counts(self) -> dict[str, int]:
        """Count the faults of each kind."""
        query = Query("select kind, count(*) from {schema}.faults group by kind order by kind")
        return {row[0]: row[1] for row in self._execute(query)}

    def incarnations(self, limit: int = 100_000, cleared: int = 0) -> list[rows.IncarnationRow]:
        """List relays, servers and outside agents: first those in trouble, then the live ones.

        `cleared` adds that many of the latest that have ended with no run left.
        """
        select = f"""select i.* from (
            (select id from {{schema}}.incarnations where not cleared
                order by status = 'alive', kind = 'agent', kind, started_at desc limit %s)
            union all
            (select id from {{schema}}.incarnations where cleared order by ended_at desc limit %s)
        ) chosen, lateral ({_INCARNATIONS} where id = chosen.id offset 0) i"""
        limits = check_count("limit", limit), check_count("cleared", cleared, least=0)
        return self._read(rows.IncarnationRow, select, *limits)

    def incarnation(self, id: str) -> rows.IncarnationRow | None:
        """Return the incarnation with this ID, or None."""
        select = f"{_INCARNATIONS} where id = %s"
        return next(iter(self._read(rows.IncarnationRow, select, check_incarnation(id))), None)

    def incarnation_counts(self) -> dict[tuple[str, str], int]:
        """Count the incarnations that are not cleared, by (kind, status)."""
        query = Query("""select kind, status, count(*) from {schema}.incarnations
            where not cleared group by kind, status order by kind, status""")
        return {(kind, status): count for kind, status, count in self._execute(query)}

    def live_relays(
        self, *, host: str | None = None, queue: str | None = None, task: str | None = None
    ) -> int:
        """Count the live relays: all, or those on this host that serve this queue and task."""
        found = self.health(host=host, queue=queue, task=task)
        return len({row.incarnation for row in found if row.kind == "relay"})

    def health(
        self, *, host: str | None = None, queue: str | None = None, task: str | None = None
    ) -> list[rows.HealthRow]:
        """List the failing services of each live relay and server that matches.

        A healthy one has a single row, whose `service` is None.
        """
        names = map(check_optional_text, ("host", "queue", "task"), (host, queue, task))
        return self._read(rows.HealthRow, "select * from {schema}._read_health(%s, %s, %s)", *names)

    def keys(self, after: str | None = None, limit: int = 50) -> list[rows.KeyRow]:
        """List the keys that are in use, in order, starting after the key `after`."""
        select = "select * from {schema}.owners where key > %s order by key limit %s"
        after = check_optional_text("a key", after, 1024) or ""
        return self._read(rows.KeyRow, select, after, check_count("limit", limit))

    def batches(self, before: int | None = None, limit: int = 50) -> list[BatchSnapshot]:
        """List batches, newest first. For the next page, pass the last one's ID as `before`."""
        return self._read_newest(BatchSnapshot, "batches", before, limit)

    def audit(
        self,
        before: int | None = None,
        limit: int = 50,
        *,
        job_id: int | None = None,
        action: str | None = None,
        who: str | None = None,
    ) -> list[rows.AuditRow]:
        """List repairs, newest first. For the next page, pass the last one's ID as `before`.

        `who` matches the person or the database role.
        """
        of_job = "id = any(array(select audit_id from {schema}.repaired_jobs where job_id = %s))"
        tests = {
            of_job: None if job_id is None else check_id("a job ID", job_id),
            "action = lower(%s)": check_optional_text("an action", action),
            "%s in (who, role)": check_optional_text("who", who),
        }
        given = {test: value for test, value in tests.items() if value is not None}
        return self._read_newest(rows.AuditRow, "audit", before, limit, **given)

    def _read_newest(
        self, row_type: type[Row], view: str, before: int | None, limit: int, **tests: object
    ) -> list[Row]:
        tests["id < %s"] = MAX_ID if before is None else check_id("an ID", before)
        select = (
            f"select * from {{schema}}.{view} where {' and '.join(tests)} order by id desc limit %s"
        )
        return self._read(row_type, select, *tests.values(), check_count("limit", limit))
