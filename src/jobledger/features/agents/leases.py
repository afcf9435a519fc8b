"""Agents' leases. One statement renews many. A lease expires only if this server could have
received heartbeats for its whole length."""

import asyncio
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from jobledger.core.decisions import Command
from jobledger.db.operation import call, rows_of
from jobledger.engine.leases.incarnations import reconcile
from jobledger.engine.settle.writing import Change, RunRef, change_runs
from jobledger.engine.store import Store
from jobledger.errors import DatabaseUnavailable
from jobledger.features.agents.operations import AgentStatus, renew_agents
from jobledger.tuning import tuning

DEFAULT_LEASE = 15.0
# Seconds between two renewals, so that a busy server renews many agents in each statement.
RENEWAL_PAUSE = 0.01
# How long a heartbeat waits for its agent's row to be unlocked.
LOCK_TIMEOUT = 1.0

_LOST = Change(
    Command.DISOWN,
    error="its agent never named it, so the claim's reply seems lost; "
    "list `runs` in heartbeats, or give each claim a `claim_id`",
)


@dataclass
class _Round:
    """The agents that one statement renews."""

    # The runs that each has listed since the last round; None if it listed none.
    beating: dict[str, set[int] | None] = field(default_factory=dict)
    polling: set[str] = field(default_factory=set)
    done: asyncio.Event = field(default_factory=asyncio.Event)
    statuses: dict[str, AgentStatus] = field(default_factory=dict)


class Leases:
    """It has its own connections, so that no other request can delay a renewal."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._renewing = store.database.async_connection(timeout=tuning.statement_timeout)
        self._expiring = store.database.async_connection(timeout=tuning.statement_timeout)
        self._round, self._wanted = _Round(), asyncio.Event()
        # What `_expire_agents` last returned.
        self._listened: tuple[object, ...] = (None, None)
        self._renewing_since: float | None = None
        # When each request whose token is being checked arrived, the oldest first.
        self._admitting: OrderedDict[object, float] = OrderedDict()

    def close(self) -> None:
        self._renewing.close()
        self._expiring.close()

    @property
    def declared(self) -> list[float]:
        """The leases of the external tasks, in seconds."""
        return [spec.lease for spec in self._store.registry.external.values()] or [DEFAULT_LEASE]

    @contextmanager
    def admitting(self) -> Iterator[None]:
        """Enclose the check of an agent's token. A slow or failed check may keep heartbeats out, so
        no lease expires because of that time."""
        self._admitting[request := object()] = asyncio.get_running_loop().time()
        try:
            yield
        except DatabaseUnavailable:
            self._listened = (None, None)
            raise
        finally:
            del self._admitting[request]

    async def beat(self, incarnation: str, held: Collection[int] | None) -> tuple[list[int], float]:
        """Renew the agent's lease, and compare the runs that it lists in `held` with the ledger's.
        Returns the runs that it must stop, and its lease."""
        joined = self._round
        # Heartbeats that queued up behind a stall count as one, which lists the runs of them all.
        listed = joined.beating.setdefault(incarnation, None)
        if held is not None:
            joined.beating[incarnation] = {*held, *(listed or ())}
        status = await self._await_round(incarnation)
        lease = status.check_alive(incarnation)
        if not status.renewed:
            await self._renew_locked(incarnation)
        is_first = incarnation in joined.beating
        listed = joined.beating.pop(incarnation, None)
        if listed is not None:
            changes = reconcile(incarnation, status.runs, listed)
        else:
            # Of the heartbeats in one round, only the first counts a mismatch.
            lost = (run for run in status.runs if is_first and run.sequence in status.unconfirmed)
            changes = {RunRef(run.job_id, incarnation, run.sequence): _LOST for run in lost}
        if changes:
            await self._store.database.arun(change_runs(changes))
        stopping = {run.sequence for run in status.runs if run.stopping}
        return sorted(
            stopping | set(held or ()).difference(run.sequence for run in status.runs)
        ), lease

    async def keep_if_idle(self, incarnation: str) -> None:
        """Renew the lease of an agent that waits in a claim, if it has no run."""
        self._round.polling.add(incarnation)
        status = await self._await_round(incarnation)
        status.check_alive(incarnation)
        if not status.renewed and not status.runs:
            await self._renew_locked(incarnation)

    async def _renew_locked(self, incarnation: str) -> None:
        """Try again for an agent that a round skipped. Its row was locked, as it is during its
        claims."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + LOCK_TIMEOUT
        while clock() < deadline:
            self._round.beating.setdefault(incarnation, None)
            status = await self._await_round(incarnation)
            status.check_alive(incarnation)
            if status.renewed:
                return
        raise DatabaseUnavailable("the agent's row is locked; try again")

    async def _await_round(self, incarnation: str) -> AgentStatus:
        joined = self._round
        self._wanted.set()
        await joined.done.wait()
        if incarnation not in joined.statuses:
            raise DatabaseUnavailable("the lease could not be renewed; try again")
        return joined.statuses[incarnation]

    async def renew(self) -> float:
        """Renew the agents that have asked since the last round. Returns the seconds to pause."""
        await self._wanted.wait()
        self._wanted.clear()
        this, self._round = self._round, _Round()
        self._renewing_since = asyncio.get_running_loop().time()
        try:
            silent = [agent for agent, listed in this.beating.items() if listed is None]
            found = await self._renewing.run(
                renew_agents(this.beating, this.polling, silent, min(self.declared))
            )
            this.statuses = dict.fromkeys([*this.beating, *this.polling], AgentStatus()) | found
        except BaseException:
            self._listened = (None, None)
            raise
        finally:
            self._renewing_since = None
            this.done.set()
        return RENEWAL_PAUSE

    async def expire(self) -> float:
        """End the agents whose leases have run out. Returns the seconds until the next call.

        This runs on the loop that takes requests. So a stall or an outage that keeps heartbeats out
        also delays this call, and after such a gap every agent gets a whole lease again.
        """
        shortest = min(DEFAULT_LEASE, *self.declared)
        tick, slack = min(shortest / 6, 0.5), min(shortest / 3, 2.0)
        now = asyncio.get_running_loop().time()
        listened, self._listened = self._listened, ()
        stuck_since = min(self._renewing_since or now, next(iter(self._admitting.values()), now))
        if not listened or now - stuck_since > slack:
            listened = (None, None)
        query = call("_expire_agents", list(self._store.registry.external), tick + slack, *listened)
        (answer,) = await self._expiring.run(rows_of(query))
        # A renewal that failed meanwhile has reset it.
        self._listened = self._listened or tuple(answer)
        return tick
