"""Recovery: ending the runs of dead incarnations, in bulk, with the outcome `crashed`."""

from collections.abc import Callable
from typing import NamedTuple

from jobledger.core.decisions import Ended
from jobledger.core.lifecycle import TaskState
from jobledger.core.outcomes import Outcome
from jobledger.db.operation import Operation, Query, array, call, run_call
from jobledger.engine.settle.situations import LoadedJob
from jobledger.engine.settle.writing import Change, WriteResult, change_jobs

PAGE = 5000

_FIND_OPEN_TRANSACTIONS = """
select distinct right(application_name, 36) from pg_stat_activity
where datname = current_database() and xact_start < now() - interval '1 s'
    and application_name ~ '^jobledger [0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$'"""

_DESCRIBE_FAILED = """
select id, task, context::text, error from {schema}.jobs
where id = any(%s::bigint[]) and state = 'failed' order by id"""

# The change for a run, by the cause of its incarnation's end.
CRASHES = {
    cause: Change(Ended(Outcome.CRASHED, attested=cause == "declared_dead"), error=error)
    for cause, error in {
        "proven_dead": "its relay died",
        "lease_expired": "the lease of its incarnation ran out",
        "declared_dead": "an operator declared its incarnation dead",
        "left": "its incarnation left without it",
    }.items()
}


class FailedJob(NamedTuple):
    job_id: int
    task: str
    attempt: int
    context: str | None
    error: str


def end_stray_backends() -> Operation[None]:
    """End the open transactions of dead relays. A frozen relay may wake after its recovery, open a
    transaction, and freeze again."""
    tags = [tag for (tag,) in (yield Query(_FIND_OPEN_TRANSACTIONS))]
    if tags and (ended := (yield from run_call("_keep_ended", array(tags)))):
        yield call("_end_backends", ended, None)


def recover_orphans(
    dead: list[str],
    half: int,
    on_failed: Callable[[FailedJob], None],
    chosen: list[int] | None = None,
) -> Operation[WriteResult]:
    """Recover the `chosen` jobs, or else one `half` of all. Several relays may do so at once."""
    yield call("_end_backends", dead, None)
    written, after = WriteResult(), 0
    if chosen:
        written = yield from _recover_page(chosen, on_failed)
    while chosen is None and (orphans := (yield from run_call("_find_orphans", half, after, PAGE))):
        written.add((yield from _recover_page(orphans, on_failed)))
        after = orphans[-1]
    yield call("_clear_incarnations")
    return written


def _recover_page(
    orphans: list[int], on_failed: Callable[[FailedJob], None]
) -> Operation[WriteResult]:
    # The attempt of each job that this crash fails.
    failing: dict[int, int] = {}

    def choose(job: LoadedJob) -> Change | None:
        change, facts = CRASHES.get(job.situation.ended_by or ""), job.situation.job
        # A first crash fails only a job that was being stopped, so most need no decision here.
        may_fail = facts.counts.crashes or facts.stop
        if change and may_fail and job.situation.decide(change.given).job.state is TaskState.FAILED:
            failing[job.job_id] = facts.counts.failures + 1
        return change

    written = yield from change_jobs(orphans, choose)
    if failed := failing.keys() - written.missed:
        for job_id, task, context, error in (yield Query(_DESCRIBE_FAILED, (array(failed),))):
            on_failed(FailedJob(job_id, task, failing[job_id], context, error))
    return written
