"""The cores' answers as SQL functions, for repairs and views that work without Python."""

import json
from collections.abc import Iterator
from itertools import product
from typing import Any

from jobledger.core import decisions as core
from jobledger.core import lifecycle
from jobledger.core.decisions import Command, Decision, JobFacts, Stage
from jobledger.core.lifecycle import Observation, TaskState
from jobledger.core.outcomes import StopCause
from jobledger.core.retry import Policy
from jobledger.db.release import Release
from jobledger.engine.settle.situations import Situation, earlier_session
from jobledger.engine.settle.writing import encode_decision


def _generate() -> Iterator[str]:
    decisions = {}
    commands = (Command.CANCEL, Command.RETRY, Command.FAIL, Command.COMPLETE)
    either = (False, True)
    for command, has_run, holds, has_children in product(commands, either, either, either):
        job = JobFacts(Policy(hold_on_failure=holds), has_children=has_children)
        for place, before in _situations(job, has_run):
            decision = before.decide(command)
            fields = json.loads(encode_decision(before, decision) or "{}")
            # As `_situation` spells it.
            key = f"{command} {place} {'ft'[has_run]} {'ft'[holds]} {'ft'[has_children]}"
            decisions[key] = fields | {"answer": _answer(before, decision)}
    yield _lookup("_core_decision", "->", "jsonb", decisions)

    lifecycles = {
        f"{agent} {delivery} {recovery} {state}": lifecycle.project(
            Observation(agent=agent, delivery=delivery, recovery=recovery), state
        )
        for agent, delivery, recovery, state in product(
            lifecycle.AgentPhase, lifecycle.DeliveryPhase, lifecycle.RecoveryPhase, TaskState
        )
    }
    yield _lookup("_core_lifecycle", "->>", "text", lifecycles)


def _situations(job: JobFacts, has_run: bool) -> Iterator[tuple[str, Situation]]:
    session = earlier_session(has_run)
    for stage in Stage:
        yield stage, Situation("outbox", job._replace(stage=stage), core.IDLE, session)
    for state in (TaskState.DONE, TaskState.FAILED, TaskState.CANCELLED):
        yield state, Situation("outcome", job._replace(state=state), core.IDLE, session)
    if has_run:
        live = Observation(agent=lifecycle.AgentPhase.RUNNING)
        yield TaskState.PENDING, Situation("live_run", job, core.RUNNING, live)
        for stop in (StopCause.CANCEL, StopCause.TIMEOUT):
            yield stop, Situation("live_run", job._replace(stop=stop), core.STOPPING, live)


def _answer(before: Situation, decision: Decision) -> str:
    if isinstance(decision.action, core.Requeue):
        return "retried"
    if isinstance(decision.action, core.Settle):
        return decision.job.state
    if before.job.state is not TaskState.PENDING:
        return "already_settled"
    is_stopping = decision.job.stop is StopCause.CANCEL or decision.job.stage is Stage.STOPPING
    return "stopping" if is_stopping else "already_pending"


def _lookup(name: str, operator: str, returns: str, table: dict[str, Any]) -> str:
    return f"""create function {name}(text) returns {returns}
        language plpgsql immutable parallel safe as $$
        begin return $table${json.dumps(table)}$table$::jsonb {operator} $1; end $$;"""


RELEASE = Release(_generate)
