"""How far a batch has come, and exporting the jobs that match a search."""

import marshal
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple, Unpack

from jobledger.admin.filters import CheckedFilters, JobFilters, check_filters
from jobledger.admin.job_rows import JobSummary
from jobledger.admin.search import Search
from jobledger.checks import MAX_ID, check_count, check_id, check_name
from jobledger.db.operation import Query, call
from jobledger.errors import AccessDenied, JobNotFound
from jobledger.features.batches import exporting
from jobledger.features.batches.batch import BatchSnapshot
from jobledger.features.batches.exporting import File, Format, OnProgress

# The most failures that are looked at for a batch's causes.
MAX_CHECKED = 100_000

_CAUSES = """
select c.*, e.task, e.summary from {schema}._count_batch_errors(%s, %s) c
    join {schema}.errors e using (fingerprint)
order by c.failed + c.retrying desc, fingerprint limit %s"""


class BatchCause(NamedTuple):
    """One cause of failures in a batch, with its counts there.

    If `is_partial`, only the first 100,000 failures were counted.
    """

    fingerprint: str
    task: str
    summary: str
    retrying: int
    failed: int
    sample_job_id: int
    is_partial: bool


class BatchProgress(NamedTuple):
    """How far a batch has come.

    `outcome` is "pending" until its members and its final job have settled. It is then "done" if
    all of them are done, and otherwise "failed" or "cancelled".
    """

    batch: BatchSnapshot
    outcome: str
    # How many members have settled each second, of late.
    rate: float | None
    time_left: timedelta | None
    final_job: JobSummary | None


class Batches(Search):
    def batch_progress(self, batch: str | int) -> BatchProgress:
        """Return the counts, rate and outcome of the batch with this name or ID.

        Raises JobNotFound if there is none.
        """
        is_name = isinstance(batch, str)
        where = f"from {{schema}}.batches where {'name' if is_name else 'id'} = %s"
        wanted = check_name("a batch name", batch) if is_name else check_id("a batch ID", batch)
        if not (found := self._read(BatchSnapshot, f"select * {where}", wanted)):
            raise JobNotFound(
                f"there is no batch {batch!r}: nothing has been committed to it, or it was pruned"
            )
        seen = found[0]
        rates = self._execute(Query(f"select rate {where}", (wanted,))) if seen.pending else ()
        rate = rates[0][0] if rates else None
        left = timedelta(seconds=min(round(seen.pending / rate), 10**10)) if rate else None
        finals = self._summaries([seen.final_job_id]) if seen.final_job_id else []
        final = finals[0] if finals else None
        return BatchProgress(seen, _find_outcome(seen, final), rate, left, final)

    def batch_causes(self, batch_id: int, limit: int = 20) -> list[BatchCause]:
        """List why a batch's members are failing or have failed, the most frequent cause first."""
        params = check_id("a batch ID", batch_id), MAX_CHECKED, check_count("limit", limit)
        return self._read(BatchCause, _CAUSES, *params)

    def export(
        self,
        to: File,
        format: Format | None = None,
        *,
        on_progress: OnProgress | None = None,
        **filters: Unpack[JobFilters],
    ) -> int:
        """Write the jobs that match to a path or a binary file, oldest first. Returns how many.

        `format` is "jsonl", "csv" or "tsv"; by default the file's name decides. Raises AccessDenied
        for a role that may not read arguments.

            admin.export("failed.csv", task="charge", state="failed")
        """
        wanted = check_filters(filters)
        if not self._execute(call("_shows_payloads"))[0][0]:
            raise AccessDenied("an export has arguments and results, so it takes the access repair")
        batches = wanted.given.get("batch_id", ())
        if len(batches) == len(wanted.given) == 1 and wanted.below == MAX_ID:
            # Reading by the batch also detects members that have been pruned.
            name = self.batch_progress(batches[0]).batch.name
            pages = exporting.read_members(self._database, name, None)
        else:
            pages = exporting.read_jobs(self._database, self._oldest_first(wanted))
        return exporting.export(pages, to, format, on_progress)

    def _oldest_first(self, wanted: CheckedFilters) -> Iterator[list[int]]:
        """A search finds the newest first, so reverse its pages through a temporary file."""
        with tempfile.TemporaryFile() as spool:
            starts = []
            for part in self._search(wanted, MAX_ID):
                starts.append(spool.tell())
                marshal.dump(part.ids[::-1], spool)
            for start in reversed(starts):
                spool.seek(start)
                yield marshal.load(spool)


def _find_outcome(batch: BatchSnapshot, final: JobSummary | None) -> str:
    # If the final job has an ID but no row, it was pruned. Count that as done.
    without_row = "pending" if batch.final_task and not batch.final_job_id else "done"
    final_state = final.state if final else without_row
    if batch.state == "open" or batch.pending or final_state == "pending":
        return "pending"
    if batch.state != "cancelled" and (batch.failed or final_state == "failed"):
        return "failed"
    is_cancelled = batch.cancelled or "cancelled" in (batch.state, final_state)
    return "cancelled" if is_cancelled else "done"
