"""What one run knows of its job's steps and waits. No two of those may have the same name."""

import asyncio
from functools import cached_property
from typing import NamedTuple

from jobledger.checks import check_text
from jobledger.core.waits import RunFacts, refusal_of
from jobledger.db.operation import Operation, call
from jobledger.errors import Fail
from jobledger.relay.execution import Execution

MAX_STEPS = 1_000_000
# The most bytes of results that a rerun loads at once. It reads each of the others when needed.
MAX_LOADED_BYTES = 32 * 1024 * 1024


class Checkpoint(NamedTuple):
    # step, or how a wait ended: sleep, signal, timeout or children.
    kind: str
    # As JSON. Empty if it has yet to be read.
    result: str


class Checkpoints:
    # The wait that is under way.
    waiting: str | None = None

    def __init__(self, execution: Execution) -> None:
        self._execution, claim = execution, execution.claims[0]
        # Each step that the run has begun, and whether it has ended in an error.
        self.has_raised: dict[str, bool] = {}
        # The outermost steps that have begun and are not recorded yet.
        self.unrecorded: set[str] = set()
        # What earlier runs recorded, until it is used. None until it is loaded.
        self.earlier: dict[str, Checkpoint] | None = None if claim.generation > 1 else {}

    @cached_property
    def load_lock(self) -> asyncio.Lock:
        """Lets only one of several concurrent steps load the checkpoints."""
        return asyncio.Lock()

    def begin(self, name: str, is_outermost: bool) -> bool:
        """Check and note the start of a step. Returns whether one of this name raised earlier in
        the run."""
        self._execution.check_not_suspended()
        has_raised = self.has_raised.get(check_text("a step's name", name))
        if has_raised is False:
            raise Fail(f"step {name!r} comes twice in this run; give each call its own name")
        if self.waiting is not None:
            raise Fail(refusal_of(name, RunFacts(beside=self.waiting)))
        if len(self.has_raised) >= MAX_STEPS:
            raise Fail(
                f"a job has at most {MAX_STEPS:,} steps and waits; submit a new job to go on with "
                "the work"
            )
        self.has_raised[name], self._execution.latest_step = False, name
        if is_outermost:
            self.unrecorded.add(name)
        return bool(has_raised)

    def facts(self, inside: str | None) -> RunFacts:
        unrecorded = sorted(self.unrecorded)
        beside = next((name for name in unrecorded if not self.has_raised[name]), None)
        return RunFacts(inside, beside, next(iter(unrecorded), None))

    def changed_kind(self, name: str, recorded: Checkpoint) -> Fail:
        was = "a step" if recorded.kind == "step" else f"a wait, which ended as {recorded.kind}"
        return Fail(f"{name!r} is recorded as {was}; give the new step or wait another name")

    def load(self) -> Operation[None]:
        job_id = self._execution.claims[0].job_id
        rows = yield call("_read_checkpoints", job_id, None, MAX_LOADED_BYTES)
        self.earlier = {name: Checkpoint(kind, result) for name, kind, result in rows}

    def read(self, name: str) -> Operation[Checkpoint | None]:
        rows = yield call("_read_checkpoints", self._execution.claims[0].job_id, name, None)
        return Checkpoint(*rows[0][1:]) if rows else None
