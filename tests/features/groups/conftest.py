import uuid

import pytest

from jobledger.core.decisions import Ended
from jobledger.core.outcomes import Outcome
from jobledger.engine.claim.claims import MAX_CLAIM_BYTES, claim_jobs, survey_outbox
from jobledger.engine.claim.lanes import Lanes
from jobledger.engine.groups.lines import admit_groups
from jobledger.engine.leases.incarnations import Description, open_incarnation
from jobledger.engine.settle.writing import Change, RunRef, change_runs


class Claimer:
    """Claims as a relay does, but only when told to. Its runs stay live until `end`."""

    def __init__(self, ledger):
        self.id, self._sequence, self._run = str(uuid.uuid4()), 1, ledger._database.run
        specs = ledger._registry.tasks
        self._run(ledger._store.declare(specs.values(), []))
        self._run(open_incarnation(self.id, Description("relay", "here", 1, 1e6, specs.values())))
        self._lanes = Lanes({name: spec.rules for name, spec in specs.items()}, None)

    def admit(self):
        while self._run(admit_groups()).count:
            pass

    def claim(self, room, max_bytes=MAX_CLAIM_BYTES):
        self.admit()
        lanes, claims = self._lanes, []
        lanes.reset(self._run(survey_outbox(self.id)))
        while (left := room - len(claims)) and (open_lanes := list(lanes.open.values())):
            if any(lane.needs_peek for lane in open_lanes):
                chosen = self._run(lanes.peek_and_share(open_lanes, left, left))
            else:
                chosen = lanes.share(open_lanes, left, left)
            asked = [lane.as_parameter(number) for number, lane in enumerate(chosen)]
            taken = self._run(claim_jobs(self.id, self._sequence, asked, max_bytes))
            self._sequence += len(taken)
            claims += taken
            if taken and taken[-1].bytes_so_far >= max_bytes:
                break
            lanes.advance(chosen, taken, False)
        return claims

    def groups(self, room):
        """The groups of a claim's jobs, with a dash for none."""
        return "".join(claim.group or "-" for claim in self.claim(room))

    def end(self, claims, outcome=Outcome.DONE):
        runs = [RunRef(claim.job_id, self.id, claim.sequence) for claim in claims]
        assert not self._run(change_runs(dict.fromkeys(runs, Change(Ended(outcome))))).missed


@pytest.fixture
def claimer(ledger):
    """Makes a `Claimer` for the tasks that have been declared."""
    return lambda: Claimer(ledger)


@pytest.fixture
def declare(ledger):
    def declare(name="sync", **options):
        return ledger.task(name=name, **options)(lambda text="": None)

    return declare


@pytest.fixture
def fill(ledger):
    """Submits a job for each of the groups, with a dash for none."""

    def fill(task, groups, **options):
        return ledger.submit_many(
            task.using(group=None if group == "-" else group, **options).request()
            for group in groups
        )

    return fill
