"""One job, with its runs, steps and other records."""

from jobledger.admin import job_rows, rows
from jobledger.admin.search import Search
from jobledger.checks import check_count, check_id
from jobledger.db.operation import Query
from jobledger.errors import JobNotFound

# The most rows of one kind in a job's detail.
DETAIL_ROWS = 1000
CHILDREN = 50

_RUNS = """
select r.*, i.kind, i.host, i.pid
from (select * from {schema}.runs where job_id = %s order by generation desc offset %s limit %s) r
    left join lateral (
        select kind, host, pid from {schema}.incarnations where id = r.incarnation offset 0) i
        on true
order by generation desc"""

# Each kind of record that a job can have many of, and the view that has a row for each.
_COUNTED = {
    "runs": "runs",
    "steps": "steps",
    "diagnostics": "diagnostics",
    "audit": "repaired_jobs",
}
_COUNTS = "select " + ", ".join(
    f"(select count(*) from {{schema}}.{view} where job_id = %s)" for view in _COUNTED.values()
)


class Details(Search):
    def job(self, id: int) -> job_rows.JobDetail:
        """Return one job with its latest runs, steps, repairs, faults and children.

        Raises JobNotFound if it was never committed, or was pruned.
        """
        select = "select * from {schema}.jobs where id = %s"
        if not (jobs := self._read(job_rows.JobRow, select, check_id("a job ID", id))):
            raise JobNotFound(f"there is no job {id}: it was never committed, or it was pruned")
        (counts,) = self._execute(Query(_COUNTS, (id,) * len(_COUNTED)))
        return job_rows.JobDetail(
            job=jobs[0],
            runs=self.runs(id, limit=DETAIL_ROWS)[::-1],
            sessions=self._read(job_rows.SessionRow, *_rows_in("sessions", "job_id", id)),
            effects=self._read(job_rows.EffectRow, *_rows_in("outbox", "due_at", id)),
            steps=self.steps(id, limit=DETAIL_ROWS)[::-1],
            progress=self._read(job_rows.ProgressRow, *_rows_in("progress", "job_id", id)),
            diagnostics=self.diagnostics(id, limit=DETAIL_ROWS)[::-1],
            audit=self.audit(limit=DETAIL_ROWS, job_id=id)[::-1],
            faults=self._read(rows.FaultRow, *_rows_in("faults", "since", id)),
            children=self.jobs(CHILDREN, parent_id=id),
            counts=dict(zip(_COUNTED, counts, strict=True)),
        )

    def runs(self, job_id: int, skip: int = 0, limit: int = 50) -> list[job_rows.RunRow]:
        """List a job's runs, newest first."""
        return self._read(job_rows.RunRow, _RUNS, *check_page(job_id, skip, limit))

    def steps(self, job_id: int, skip: int = 0, limit: int = 50) -> list[job_rows.StepRow]:
        """List a job's recorded steps, newest first."""
        order = "recorded_at desc, name desc"
        return self._read(job_rows.StepRow, *_rows_in("steps", order, job_id, skip, limit))

    def diagnostics(
        self, job_id: int, skip: int = 0, limit: int = 50
    ) -> list[job_rows.DiagnosticRow]:
        """List the ignored and rejected events from a job's outside agents, newest first."""
        order = "at desc, generation desc, seq desc"
        return self._read(
            job_rows.DiagnosticRow, *_rows_in("diagnostics", order, job_id, skip, limit)
        )


def check_page(job_id: int, skip: int, limit: int) -> tuple[int, int, int]:
    return check_id("a job ID", job_id), check_count("skip", skip, 0), check_count("limit", limit)


def _rows_in(
    view: str, order: str, job_id: int, skip: int = 0, limit: int = DETAIL_ROWS
) -> tuple[str, int, int, int]:
    select = (
        f"select * from {{schema}}.{view} where job_id = %s order by {order} offset %s limit %s"
    )
    return select, *check_page(job_id, skip, limit)
