"""Finds and recovers orphans: the jobs that dead incarnations were running."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from jobledger import sentry
from jobledger.core.decisions import Command, Decision, Requeue, Settle, decide
from jobledger.core.retry import Hold
from jobledger.db.operation import SEPARATOR, Operation, Query, array, call
from jobledger.engine.leases.recovery import CRASHES
from jobledger.engine.settle.situations import LoadedJob, Situation, load_situations
from jobledger.engine.settle.writing import encode_decision
from jobledger.errors import LedgerError

_READ_FAILED = """
select id, task, error from {schema}.jobs where id = any(%s::bigint[]) and state = 'failed'"""


class RecoveryOptions(NamedTuple):
    """The checked arguments of `Admin.recovery`."""

    incarnations: list[str] | None
    tasks: list[str] | None
    since: datetime | None
    until: datetime | None
    fail: bool
    held: bool
    why: str | None
    who: str | None
    # Makes all pages of one recovery share an entry in the audit.
    bulk: str | None = None


class OrphanGroup(NamedTuple):
    """Jobs of one dead incarnation and task, which a recovery treats alike.

    `action` is "rerun", "isolate" (rerun in a child process), "hold", "fail", "cancel" or "keep"
    (it stays held).
    """

    incarnation: str | None
    host: str | None
    pid: int | None
    ended_by: str | None
    task: str
    held: bool
    action: str
    job_ids: list[int]


def find_orphans(
    suspected: Mapping[str, str], options: RecoveryOptions, tries: int = 5
) -> Operation[list[OrphanGroup]]:
    """`suspected` maps each incarnation that seems dead, but has not ended, to the cause."""
    filters = options.incarnations, options.tasks, options.since, options.until
    rows = yield call("_group_orphans", array(suspected), *filters)
    samples = yield from load_situations(row[-1][0] for row in rows)
    situations = {job.job_id: job.situation for job in samples}
    found = []
    for incarnation, host, pid, ended_by, task, held, job_ids in rows:
        cause = ended_by or suspected.get(incarnation)
        situation = situations.get(job_ids[0])
        if held:
            action = "keep" if not options.held else "fail" if options.fail else "rerun"
        elif situation and situation.incarnation == incarnation and cause:
            action = _action(_decide(situation, cause, options))
        elif tries > 1:
            # The group's sample job has changed since the query. The others may not have.
            return (yield from find_orphans(suspected, options, tries - 1))
        else:
            continue  # A relay is recovering them.
        found.append(OrphanGroup(incarnation, host, pid, cause, task, held, action, job_ids))
    return found


def recover_page(
    group: OrphanGroup, job_ids: Sequence[int], options: RecoveryOptions
) -> Operation[Counter[str]]:
    """Recover the jobs, and count them by action or as "locked". Skips those already recovered."""
    if group.held:
        command = Command.FAIL if options.fail else Command.RETRY
        audit = options.who, options.why, options.bulk
        ((count,),) = yield call("_repair_held", command, array(job_ids), *audit)
        if options.fail and count:
            yield from _report_failed(job_ids)
        return Counter({group.action: count})
    alike: defaultdict[Situation, list[LoadedJob]] = defaultdict(list)
    for job in (yield from load_situations(job_ids)):
        alike[job.situation].append(job)
    done: Counter[str] = Counter()
    for situation, jobs in alike.items():
        if situation.ended_by and situation.incarnation == group.incarnation:
            decision = _decide(situation, situation.ended_by, options)
            action = _action(decision)
            ((missed,),) = yield call(
                "_write_recovery",
                encode_decision(situation, decision),
                array(job.job_id for job in jobs),
                array(job.sequence for job in jobs),
                SEPARATOR.join([CRASHES[situation.ended_by].error] * len(jobs)),
                *(f"recover_{action}", options.who, options.why, options.bulk),
            )
            done += Counter({action: len(jobs) - len(missed), "locked": len(missed)})
            if action == "fail":
                yield from _report_failed({job.job_id for job in jobs}.difference(missed))
    return done


def _report_failed(job_ids: Iterable[int]) -> Operation[None]:
    """No relay sees these jobs fail, so none would tell Sentry."""
    if sentry.active_sdk():
        for job_id, task, error in (yield Query(_READ_FAILED, (array(job_ids),))):
            sentry.capture(LedgerError(error or "failed by an operator"), task, job_id)


def _decide(situation: Situation, cause: str, options: RecoveryOptions) -> Decision:
    """Decide the crash and the repair as one write, so that no relay starts the job between."""
    crashed = situation.decide(CRASHES[cause].given)
    held = isinstance(crashed.action, Hold)
    if isinstance(crashed.action, Settle) or not (options.held if held else options.fail):
        return crashed
    command = Command.FAIL if options.fail else Command.RETRY
    repaired = decide(crashed.job, crashed.owner, crashed.session, command)
    if isinstance(repaired.action, Settle):
        repaired = repaired._replace(action=Settle(repaired.action.hold_key, options.why))
    return repaired._replace(outcome=crashed.outcome, run_error=crashed.run_error)


def _action(decision: Decision) -> str:
    match decision.action:
        case Requeue(isolated=isolated):
            return "isolate" if isolated else "rerun"
        case Hold():
            return "hold"
    return "cancel" if decision.job.state == "cancelled" else "fail"
