"""Making due jobs ready, cancelling expired ones, and deciding conflicts on keys."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from jobledger.core.decisions import DISPLACES, Command, Input
from jobledger.core.owner import OnBusy
from jobledger.db.operation import SEPARATOR, Operation, array, call, run_call
from jobledger.engine.settle.situations import LoadedJob, Situation, load_situations
from jobledger.engine.settle.writing import (
    Change,
    WriteResult,
    change_jobs,
    encode_decision,
    lane_heads,
)
from jobledger.engine.store import BackgroundWork, ItemWork, Store

MAX_ROWS = 1000
# Of several conflicts over one job, the one that comes last here decides.
_PRECEDENCE = (Command.MERGE, Command.SUPERSEDE, Command.REPLACE)
_EXPIRE = Change(Command.CANCEL, error="expired: it did not start in time")


def background_work(store: Store, is_relay: bool) -> Iterator[BackgroundWork]:
    conflicts = ItemWork(partial(call, "_list_key_notices", ["join", "wake"]), decide_conflicts)
    expiry = ItemWork(partial(call, "_list_expired"), cancel_expired)
    merges = ItemWork(partial(call, "_list_unfinished_merges"), finish_merges)
    yield BackgroundWork("merges", finish_merges, {"merge"}, by_item=[merges])
    yield BackgroundWork("conflicts", decide_conflicts, {"join", "wake"}, by_item=[conflicts])
    yield BackgroundWork("admission", admit_jobs, {"admit", "timer"}, by_item=admission_by_item())
    yield BackgroundWork("expiry", cancel_expired, {"expiry"}, by_item=[expiry])


def admission_by_item() -> list[ItemWork]:
    return [
        ItemWork(partial(call, "_list_due_timers"), _fire_timers),
        ItemWork(partial(call, "_list_key_notices", ["admit"]), _admit_keys),
    ]


def admit_jobs() -> Operation[WriteResult]:
    ((handled, lanes),) = yield call("_admit_jobs", MAX_ROWS)
    return WriteResult(handled, lanes=lane_heads(lanes))


def _fire_timers(job_ids: list[int]) -> Operation[WriteResult]:
    return WriteResult((yield from run_call("_fire_timers", MAX_ROWS, array(job_ids))))


def _admit_keys(notice_ids: list[int]) -> Operation[WriteResult]:
    lanes = lane_heads((yield from run_call("_admit_keys", array(notice_ids))))
    return WriteResult(len(lanes), lanes=lanes)


def cancel_expired(chosen: list[int] | None = None) -> Operation[WriteResult]:
    rows = yield call("_find_expired", MAX_ROWS, None if chosen is None else array(chosen))
    revisions = {row[0]: row[1] for row in rows}

    def choose(job: LoadedJob) -> Change | None:
        return _EXPIRE if job.situation.revision == revisions[job.job_id] else None

    return (yield from change_jobs(revisions, choose))


def finish_merges(chosen: list[int] | None = None) -> Operation[WriteResult]:
    """Settle merged jobs that did not settle with their target: they were locked, or too many."""
    only = None if chosen is None else array(chosen)
    return WriteResult((yield from run_call("_finish_merges", MAX_ROWS, only)))


def decide_conflicts(chosen: list[int] | None = None) -> Operation[WriteResult]:
    """Apply `replace` and `coalesce`, and cancel timers whose tag was set again."""
    only = None if chosen is None else array(chosen)
    ((notice_ids, conflicts),) = yield call("_find_conflicts", MAX_ROWS, only)
    if not notice_ids:
        return WriteResult()
    changes: dict[int, Change] = {}
    keys: dict[int, str] = {}
    unfinished = [conflict for conflict in conflicts or () if conflict["has_more"]]
    # `replace` wins over other conflicts, so those wait until it has been applied to all its
    # rivals.
    replacing = {each["key"]: each for each in unfinished if each["on_busy"] == OnBusy.REPLACE}
    found = [
        (*_displaced(conflict), conflict)
        for conflict in conflicts or ()
        if replacing.get(conflict["key"], conflict) is conflict
    ]
    # For each job that is displaced by a job of another task, the ID of that job. These are
    # audited.
    recorded: dict[int, int | None] = {}
    found.sort(key=lambda each: _PRECEDENCE.index(each[2].given))
    for by, job_ids, change, conflict in found:
        changes |= dict.fromkeys(job_ids, change)
        keys |= dict.fromkeys(job_ids, conflict["key"])
        task = _task_of(conflict, by)
        recorded |= {id_: by if _task_of(conflict, id_) != task else None for id_ in job_ids}
    written = yield from _displace_with_record(
        {job_id: (by, changes.pop(job_id)) for job_id, by in recorded.items() if by}
    )
    job_ids = list(changes)
    for start in range(0, len(job_ids), 5 * MAX_ROWS):
        part = job_ids[start : start + 5 * MAX_ROWS]
        written.add((yield from change_jobs(part, lambda job: changes[job.job_id])))
    undecided = list({keys[job_id] for job_id in written.missed} | {c["key"] for c in unfinished})
    ((lanes,),) = yield call("_close_conflicts", array(notice_ids), undecided)
    written.lanes += lane_heads(lanes)
    written.count += not undecided
    return written


def _displaced(conflict: dict[str, Any]) -> tuple[int, list[int], Change]:
    """The job that wins the conflict, the jobs that lose it, and the change for the losers."""
    newcomer, rivals = conflict["job_id"], conflict["rivals"]
    if conflict["kind"] == "wake":
        newest = max([newcomer, *rivals])
        kept = newest, conflict["spared"]
        change = Change(Command.SUPERSEDE, error=f"superseded by job {newest}")
        return newest, [rival for rival in rivals if rival not in kept], change
    command = DISPLACES[OnBusy(conflict["on_busy"])]
    if command is Command.MERGE:
        return newcomer, rivals, Change(command, merge_into=newcomer)
    return newcomer, rivals, Change(command, error=f"replaced by job {newcomer}")


def _task_of(conflict: dict[str, Any], job_id: int) -> str:
    return str((conflict["other_tasks"] or {}).get(str(job_id), conflict["task"]))


def _displace_with_record(displaced: dict[int, tuple[int, Change]]) -> Operation[WriteResult]:
    """Write the changes with audit rows. `displaced` gives each job's winner and change."""
    written = WriteResult()
    if not displaced:
        return written
    alike: defaultdict[tuple[Situation, Input], list[LoadedJob]] = defaultdict(list)
    for job in (yield from load_situations(displaced)):
        alike[job.situation, displaced[job.job_id][1].given].append(job)
    for (before, command), group in alike.items():
        if (decision := encode_decision(before, before.decide(command))) is None:
            continue
        for start in range(0, len(group), 5 * MAX_ROWS):
            jobs = group[start : start + 5 * MAX_ROWS]
            newcomers, changes = zip(*(displaced[job.job_id] for job in jobs), strict=True)
            ((missed, lanes),) = yield call(
                "_write_displacement",
                decision,
                array(job.job_id for job in jobs),
                array(job.sequence for job in jobs) if before.source == "live_run" else None,
                SEPARATOR.join(change.error for change in changes),
                *(str(command), array(newcomers)),
            )
            written.add(WriteResult(len(jobs) - len(missed), missed, lane_heads(lanes)))
    return written
