"""A ledger's schedules, at run time."""

import builtins
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from jobledger.checks import Duration
from jobledger.engine.store import UNSET, Store
from jobledger.engine.submit.requests import Request
from jobledger.features.schedules import operations
from jobledger.features.schedules.reading import Schedule
from jobledger.features.schedules.schedule import check_timing
from jobledger.job import Job


class Schedules:
    """A change joins `tx` or the running handler's transaction, as a submit does. `why` and `who`
    go to the audit."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def put(
        self,
        name: str,
        request: Request[Any],
        *,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str | ZoneInfo = "UTC",
        tx: Any = UNSET,
        why: str | None = None,
        who: str | None = None,
    ) -> str:
        """Have any relay submit the request for each slot of `cron`, or `every` so many seconds.

        Answers "created", "changed" or "unchanged".
        """
        new = operations.define_put(self._store, name, request, check_timing(cron, every, tz))
        return self._store.write(lambda _: operations.put(new, why, who), tx)

    async def aput(
        self,
        name: str,
        request: Request[Any],
        *,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str | ZoneInfo = "UTC",
        tx: Any = UNSET,
        why: str | None = None,
        who: str | None = None,
    ) -> str:
        new = operations.define_put(self._store, name, request, check_timing(cron, every, tz))
        return await self._store.awrite(lambda _: operations.put(new, why, who), tx)

    def get(self, name: str, *, tx: Any = None) -> Schedule | None:
        """The schedule of this name, whether it was put or is declared."""
        return self._store.database.run(operations.get(self._store, name), tx)

    async def aget(self, name: str, *, tx: Any = None) -> Schedule | None:
        return await self._store.database.arun(operations.get(self._store, name), tx)

    def list(
        self,
        prefix: str = "",
        *,
        after: str | None = None,
        limit: int | None = None,
        tx: Any = None,
    ) -> builtins.list[Schedule]:
        """Those whose names start with `prefix`, in order of name. `after` is a name."""
        listing = operations.list_schedules(self._store, prefix, after, limit)
        return self._store.database.run(listing, tx)

    async def alist(
        self,
        prefix: str = "",
        *,
        after: str | None = None,
        limit: int | None = None,
        tx: Any = None,
    ) -> builtins.list[Schedule]:
        listing = operations.list_schedules(self._store, prefix, after, limit)
        return await self._store.database.arun(listing, tx)

    def delete(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> str:
        """Answers "deleted" or "not_found". The jobs that it has submitted stay."""
        return self._store.write(lambda _: operations.delete(self._store, name, why, who), tx)

    async def adelete(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> str:
        store = self._store
        return await store.awrite(lambda _: operations.delete(store, name, why, who), tx)

    def pause(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> str:
        """Fire none of its slots until it is resumed. Answers "paused" or "already_paused"."""
        return self._store.write(lambda _: operations.pause(self._store, name, why, who), tx)

    async def apause(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> str:
        store = self._store
        return await store.awrite(lambda _: operations.pause(store, name, why, who), tx)

    def resume(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> str:
        """Fire its slots from now on, and skip the missed. Answers "resumed" or "not_paused"."""
        return self._store.write(lambda _: operations.resume(self._store, name, why, who), tx)

    async def aresume(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> str:
        store = self._store
        return await store.awrite(lambda _: operations.resume(store, name, why, who), tx)

    def trigger(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> Job[Any]:
        """Submit its request now, even if it is paused. Its slots stay as they are."""
        triggering = partial(operations.trigger, self._store, name, why, who)
        (job_id,), receipt = self._store.write(triggering, tx)
        return Job(self._store, job_id, receipt)

    async def atrigger(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> Job[Any]:
        triggering = partial(operations.trigger, self._store, name, why, who)
        (job_id,), receipt = await self._store.awrite(triggering, tx)
        return Job(self._store, job_id, receipt)
