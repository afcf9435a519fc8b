"""Finds the job that makes the database refuse a claim, so that other jobs can still be claimed."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from jobledger.clock import monotonic
from jobledger.db.operation import Operation
from jobledger.engine.claim.claims import peek_lanes
from jobledger.engine.claim.lanes import Lane
from jobledger.errors import LedgerError
from jobledger.relay.workers.pool import Pool
from jobledger.service import LOG_EVERY, Service, Stalled
from jobledger.tuning import tuning

log = logging.getLogger("jobledger.relay")

# When more jobs of one lane are refused, the whole lane is set aside.
MAX_JOBS = 20


@dataclass
class _Refusal:
    """What is set aside in one lane."""

    jobs: list[int] = field(default_factory=list)
    is_whole_lane: bool = False
    message: str = ""
    retry_at: float = 0.0


class RefusedClaims:
    """After a refusal, each lane is claimed alone, with half the quota at each further refusal.

    Nothing is stored: the refused job stays ready, and is left out of this relay's next claims.
    """

    def __init__(self) -> None:
        self.service = Service("claiming of refused jobs")
        # The lanes that were in a refused claim, each with the most that it may ask for next.
        self._suspects: dict[tuple[str, str, int], int] = {}
        self._refusals: dict[tuple[str, str, int], _Refusal] = {}
        self._logged_at = -LOG_EVERY

    def usable(self, lanes: Iterable[Lane]) -> Iterable[Lane]:
        """The lanes that are not set aside. Each is told which of its jobs are."""
        if not self._refusals:
            return lanes
        usable = []
        for lane in lanes:
            refusal = self._current(lane)
            lane.set_aside = refusal.jobs
            if not refusal.is_whole_lane:
                usable.append(lane)
        return usable

    def narrow(self, plan: list[tuple[Lane, Pool]]) -> list[tuple[Lane, Pool]]:
        """If the plan has a suspect lane, only that one. It stays suspect only if refused again."""
        for lane, pool in plan if self._suspects else ():
            if most := self._suspects.pop(lane.name, None):
                lane.quota = min(lane.quota, most)
                return [(lane, pool)]
        return plan

    def add(self, lanes: list[Lane], error: LedgerError) -> Operation[None]:
        """Note that a claim from these lanes was refused."""
        if monotonic() > self._logged_at + LOG_EVERY:
            self._logged_at = monotonic()
            log.warning("a claim failed, and will be tried in smaller parts: %s", error)
        self._suspects |= {lane.name: max(1, lane.quota // 2) for lane in lanes}
        if len(lanes) > 1 or (lane := lanes[0]).quota > 1:
            return
        ((_, job_id),) = yield from peek_lanes([lane.as_parameter(0)], 1)
        refusal = self._refusals[lane.name] = self._current(lane)
        # A claim from groups chooses its own jobs, so the refused one is not known.
        refusal.is_whole_lane = lane.has_groups or not job_id or len(refusal.jobs) >= MAX_JOBS
        if refusal.is_whole_lane:
            what = f"jobs of {lane.task} in queue {lane.queue}"
        else:
            refusal.jobs.append(job_id)
            what = ", ".join(f"job {each}" for each in refusal.jobs)
        refusal.message = f"it has set aside {what}: {error}"
        refusal.retry_at = monotonic() + tuning.retry_refused_claim_after
        self.service.trigger()

    async def report(self) -> None:
        """The turn of `service`, which fails until the refused jobs have had time for a retry."""
        oldest = monotonic() - tuning.retry_refused_claim_after
        self._refusals = {
            name: refusal for name, refusal in self._refusals.items() if refusal.retry_at > oldest
        }
        if self._refusals:
            raise Stalled("; ".join(sorted(each.message for each in self._refusals.values())[:5]))

    def _current(self, lane: Lane) -> _Refusal:
        refusal = self._refusals.get(lane.name)
        return refusal if refusal and monotonic() < refusal.retry_at else _Refusal()
