"""What an outside agent does to the ledger: claim, renew, report and finish."""

import hashlib
import json
import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, cast

from jobledger.checks import MAX_ID
from jobledger.core.decisions import IDLE, Command, Decision, Ended, Observe, decide
from jobledger.core.lifecycle import (
    IgnoredReason,
    LifecycleEvent,
    RejectReason,
    VerdictKind,
    judge_late,
)
from jobledger.core.outcomes import Outcome
from jobledger.db.operation import Operation, array, call, run_call
from jobledger.engine.claim.claims import Claim, first_session
from jobledger.engine.leases.incarnations import (
    Description,
    StoredRun,
    list_live_runs,
    open_incarnation,
)
from jobledger.engine.settle.situations import Situation, load_situations
from jobledger.engine.settle.writing import Change, RunRef, change_runs, encode_decision
from jobledger.errors import DatabaseUnavailable, JobNotFound, RunReplaced

MAX_DIAGNOSTICS = 100
# A write is tried again when another request has changed the same run first.
MAX_TRIES = 200
HAND_BACK_TRIES = 5

_STOPPED = Change(Ended(Outcome.STOPPED))

Ruling = tuple[VerdictKind, IgnoredReason | RejectReason | None]


class AgentEnded(RunReplaced):
    """The agent's incarnation has ended, and its runs are no longer its own."""


class AlreadyFinished(RunReplaced):
    """The run was finished by a different request."""


class AgentStatus(NamedTuple):
    """An agent as the ledger has it. `lease` is None if there is no such agent."""

    lease: float | None = None
    ended_by: str | None = None
    renewed: bool = False
    runs: Sequence[StoredRun] = ()
    # If its heartbeat lists nothing, the sequences of the runs that it seems never to have got.
    unconfirmed: Sequence[int] = ()

    def check_alive(self, incarnation: str) -> float:
        """Returns its lease."""
        if self.lease is None:
            raise no_agent(incarnation)
        if self.ended_by:
            raise AgentEnded(
                f"incarnation {incarnation} has ended ({self.ended_by}); stop its runs, and open "
                "another"
            )
        return self.lease


class Claimant(NamedTuple):
    """Who is claiming. Every statement of one claim request is given these."""

    incarnation: str
    queues: list[str] | None
    claim_id: str | None
    request_id: str


class Finished(NamedTuple):
    job_id: int
    outcome: str
    state: str


class _AgentRun(NamedTuple):
    job_id: int
    generation: int
    revision: int
    fingerprint: bytes | None
    outcome: str
    state: str
    seen: list[str]


def open_agent(
    host: str | None, pid: int | None, lease: float, only_tasks: list[str] | None
) -> Operation[str]:
    """Returns the new incarnation's ID. `only_tasks` are the tasks that its token is limited to."""
    incarnation = str(uuid.uuid4())
    yield from open_incarnation(incarnation, Description("agent", host, pid, lease))
    if only_tasks is not None:
        yield call("_confine_agent", incarnation, only_tasks)
    return incarnation


def read_agent_tasks(incarnation: str) -> Operation[list[str] | None]:
    for (tasks,) in (yield call("_read_agent_tasks", incarnation)):
        return cast(list[str] | None, tasks)
    raise no_agent(incarnation)


def end_agent(incarnation: str) -> Operation[None]:
    """Hands its runs back, as a relay does when it shuts down."""
    for _ in range(HAND_BACK_TRIES):
        runs = yield from list_live_runs(incarnation, MAX_ID)
        if stopped := {RunRef(run.job_id, incarnation, run.sequence): _STOPPED for run in runs}:
            yield from change_runs(stopped)
        # A claim of its own that is still waiting may have taken another run meanwhile.
        ((has_ended,),) = yield call("_end_agent", incarnation, True)
        if has_ended:
            return
    # Whatever stayed locked is recovered as after a crash.
    yield call("_end_agent", incarnation, False)


def claim_for_agent(
    claimant: Claimant,
    task_options: str,
    lanes: list[dict[str, Any]],
    max_bytes: int,
    is_first: bool,
) -> Operation[tuple[float, list[Claim] | None]]:
    """Returns the agent's lease and its claims. The claims are None if an earlier request with its
    `claim_id` took runs."""
    asked = json.dumps(lanes), first_session(Command.CLAIM_OUTSIDE), max_bytes, is_first
    ((lease, ended_by, claims, earlier),) = yield call(
        "_claim_for_agent", claimant.incarnation, task_options, *asked, *claimant[1:]
    )
    lease = AgentStatus(lease, ended_by).check_alive(claimant.incarnation)
    if earlier == "overtaken":
        raise DatabaseUnavailable("a later request has this claim_id; send it again")
    return lease, None if earlier else [Claim(**each) for each in claims or ()]


def read_claimed_runs(claimant: Claimant) -> Operation[list[tuple[str, Claim]]]:
    """Each with its task. The fields that only a relay reads are None."""
    rows = yield call("_read_claimed_runs", claimant.incarnation, claimant.claim_id)
    return [(run["task"], Claim._make(map(run.get, Claim._fields))) for (run,) in rows]


def renew_agents(
    beating: Collection[str],
    polling: Collection[str],
    silent: Collection[str],
    shortest_lease: float,
) -> Operation[dict[str, AgentStatus]]:
    """`silent` are those of `beating` that list no runs."""
    rows = yield call("_renew_agents", *map(array, (beating, polling, silent)), shortest_lease)
    return {
        incarnation: AgentStatus(
            lease, ended_by, renewed, [StoredRun(*run) for run in runs or ()], unconfirmed or ()
        )
        for incarnation, lease, ended_by, renewed, runs, unconfirmed in rows
    }


def time_out_runs() -> Operation[None]:
    if overdue := (yield call("_find_overdue_runs", 2000)):
        yield from change_runs({RunRef(*run): Change(Command.TIME_OUT) for run in overdue})


def report_events(
    incarnation: str, sequence: int, events: Sequence[LifecycleEvent]
) -> Operation[tuple[list[Ruling], bool]]:
    """Judge the events in memory, and store the result in one statement. Returns each event's
    verdict and reason, and whether a job became ready."""
    ids = [event.id for event in events if event.id is not None]
    for _ in _tries():
        run, before, is_live = yield from _load(incarnation, sequence, ids)
        if run.revision != before.revision:
            continue
        now = Decision(before.job, before.owner, before.session)
        seen, rulings = set(run.seen), list[Ruling]()
        for event in events:
            if is_live and now.outcome is None:
                session, known = now.session, frozenset([event.id] if event.id in seen else [])
                now = decide(now.job, now.owner, session, Observe(event, known))
                rulings.append(
                    now.verdict[:2] if now.verdict else _late_ruling(event, run, before, seen)
                )
                if now.session != session and event.id is not None:
                    seen.add(event.id)
            else:
                rulings.append(_late_ruling(event, run, before, seen))
        refusals = [
            (event, ruling) for event, ruling in zip(events, rulings, strict=True) if ruling[1]
        ]
        ((written, lanes),) = yield call(
            "_record_events",
            *(incarnation, sequence, run.job_id, run.generation),
            encode_decision(before, now._replace(verdict=None), True),
            "its agent reported that it is gone",
            json.dumps(list(seen.difference(run.seen))),
            json.dumps([_diagnostic(*refusal) for refusal in refusals[-MAX_DIAGNOSTICS:]]),
            MAX_DIAGNOSTICS,
        )
        if written:
            break
    return rulings, bool(lanes)


def finish_run(incarnation: str, sequence: int, change: Change) -> Operation[Finished]:
    ended, result, error, min_wait = change[:4]
    fingerprint = hashlib.sha256(
        f"{cast(Ended, ended).outcome} {result or error}".encode()
    ).digest()
    for _ in _tries():
        run, before, is_live = yield from _load(incarnation, sequence, [])
        if run.fingerprint == fingerprint:
            return Finished(run.job_id, run.outcome, run.state)
        if run.fingerprint is not None:
            raise AlreadyFinished(f"run {sequence} has finished already, with another answer")
        if run.revision != before.revision:
            continue
        if not is_live:
            raise replaced(sequence)
        decision = before.decide(ended)
        report = encode_decision(before, decision, True), result, error, min_wait, fingerprint
        if (yield from run_call("_finish_agent_run", incarnation, sequence, run.job_id, *report)):
            break
    return Finished(run.job_id, str(decision.outcome), decision.job.state)


def _tries() -> Iterator[int]:
    yield from range(MAX_TRIES)
    raise DatabaseUnavailable("too many requests are changing this run at once; try again")


def _load(
    incarnation: str, sequence: int, event_ids: list[str]
) -> Operation[tuple[_AgentRun, Situation, bool]]:
    """The run, its job's situation, and whether the run is live. The two are read one after the
    other, and belong together only if their revisions are equal."""
    rows = yield call("_read_agent_run", incarnation, sequence, json.dumps(event_ids))
    loaded = (yield from load_situations([rows[0][0]])) if rows else []
    if not loaded:
        raise no_run(incarnation, sequence)
    now = loaded[0].situation
    is_live = (now.incarnation, loaded[0].sequence, now.ended_by) == (incarnation, sequence, None)
    return _AgentRun(*rows[0]), now, is_live


def _late_ruling(event: LifecycleEvent, run: _AgentRun, now: Situation, seen: set[str]) -> Ruling:
    latest = now.session.version.generation if now.session else run.generation
    reason = judge_late(event, seen, run.generation, latest, latest_is_live=now.owner != IDLE)
    verdict = VerdictKind.IGNORED if isinstance(reason, IgnoredReason) else VerdictKind.REJECTED
    return verdict, reason


def _diagnostic(event: LifecycleEvent, ruling: Ruling) -> dict[str, Any]:
    verdict, reason = ruling
    return event.version._asdict() | {
        "id": event.id,
        "kind": event.kind,
        "verdict": verdict,
        "reason": reason,
    }


def no_agent(incarnation: str) -> JobNotFound:
    return JobNotFound(f"there is no agent {incarnation}; POST /incarnations opens one")


def no_run(incarnation: str, sequence: int) -> JobNotFound:
    return JobNotFound(f"agent {incarnation} has claimed no run {sequence}, or it was pruned")


def replaced(sequence: int) -> RunReplaced:
    return RunReplaced(f"run {sequence} has ended or was replaced; stop it and drop its work")
