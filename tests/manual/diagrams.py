"""Draws the diagrams of docs/explanations/architecture.md by running the cores."""

import itertools
import re
from collections import defaultdict

from jobledger.core import decisions as core
from jobledger.core import lifecycle, owner
from jobledger.core.decisions import Command, Ended, JobFacts, Stage, decide
from jobledger.core.lifecycle import AgentPhase, EventKind, Observation, TaskState
from jobledger.core.outcomes import Outcome
from jobledger.core.retry import FAIL_AFTER_DEATHS, FailureCounts, Hold, Policy
from tests.manual.pages import DOCS

PAGE = DOCS / "explanations/architecture.md"

# The core derives the other two from a stop; no worker reports them.
ENDS = [outcome for outcome in Outcome if outcome not in (Outcome.ABANDONED, Outcome.TIMED_OUT)]
_PLACES = {Hold: "held", core.Merge: "merged", core.Suspend: "suspended"}


def _place(decision):
    if decision.job.state is not TaskState.PENDING:
        return decision.job.state.value
    if decision.owner != core.IDLE:
        return f"stopping_for_{decision.job.stop}" if decision.job.stop else "running"
    return _PLACES.get(type(decision.action), "waiting")


def job_moves():
    """Follows a fresh job and one on its last chance, under each `on_crash`, to every place."""
    commands = [Command.CANCEL, Command.REPLACE, Command.TIME_OUT, Command.RETRY]
    inputs = {command.value: command for command in commands} | {e.value: Ended(e) for e in ENDS}
    only_in = {
        "waiting": {"claim": Command.CLAIM, "merge": Command.MERGE, "supersede": Command.SUPERSEDE},
        "held": {"fail": Command.FAIL},
    }
    last_chance = FailureCounts(Policy().max_attempts - 1, deaths=FAIL_AFTER_DEATHS - 1)
    for holds, past in itertools.product((False, True), (FailureCounts(), last_chance)):
        fresh = JobFacts(Policy(hold_on_crash=holds), counts=past)
        # SQL gives a waiting job its stage. `retry` acts on one in backoff: a timer that has run.
        timer, ended = fresh._replace(stage=Stage.TIMER), Observation(agent=AgentPhase.GONE)
        reached = [core.Decision(fresh, core.IDLE, None), core.Decision(timer, core.IDLE, ended)]
        for now in reached:
            here = _place(now)
            if here == "merged":
                continue  # It ends as the job that it merged into does.
            for name, given in (inputs | only_in.get(here, {})).items():
                then = decide(now.job, now.owner, now.session, given)
                if then[:3] != now[:3] or then.action:
                    yield here, name, _place(then)
                    if _place(then) not in map(_place, reached):
                        reached.append(then)


def owner_moves():
    job, run = core.THIS_JOB, core.THIS_RUN
    events = [owner.RequestRun(job, run), owner.RequestCancel(job), owner.WorkEnded(run, "done")]
    for now, event in itertools.product((core.IDLE, core.RUNNING, core.STOPPING), events):
        then, effects = owner.transition(now, event)
        for effect in effects:
            yield now.phase, f"{type(event).__name__} / {type(effect).__name__}", then.phase


def agent_moves():
    for agent, kind in itertools.product(AgentPhase, EventKind):
        now = Observation(agent=agent, resource=lifecycle.ResourcePhase.ATTACHED)
        now = now._replace(mismatches=now.terminate_after - 1)
        version = lifecycle.Version(2 if kind is EventKind.ADOPT_NEW_GENERATION else 1, 1)
        then = lifecycle.apply(now, lifecycle.LifecycleEvent(kind, version)).observation
        if then.agent is not agent:
            yield agent, kind.value, then.agent


def draw(moves):
    arrows = defaultdict(dict)
    for source, label, target in moves:
        arrows[source, target][label] = None
    lines = ["stateDiagram-v2", f"    [*] --> {next(iter(arrows))[0]}"]
    for (source, target), labels in arrows.items():
        label = "any outcome" if labels.keys() >= set(ENDS) else ", ".join(labels)
        lines.append(f"    {source} --> {target}: {label}")
    return "\n".join(lines)


def redrawn(text):
    for name, moves in {"job": job_moves, "owner": owner_moves, "agent": agent_moves}.items():
        opening = f"```mermaid\n%% {name}\n"
        text, found = re.subn(f"{opening}[^`]*", f"{opening}{draw(moves())}\n", text)
        if found != 1:
            raise LookupError(f"expected one diagram that starts with %% {name}")
    return text


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
