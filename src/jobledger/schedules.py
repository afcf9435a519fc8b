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
    """Creates and changes schedules while the application runs. This is `ledger.schedules`.

    A change commits as a submit does: with `tx`, or with the running handler's result, or else at
    once. `why` and `who` are recorded in the audit trail. A slot is one of a schedule's times.
    """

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
        """Create a schedule, or replace its request and timing. Any relay then fires it.

            ledger.schedules.put("acme:digest", digest.request("acme"), cron="@weekly")

        Give either `cron`, which is read in the time zone `tz`, or `every`, in whole seconds.
        Returns "created", "changed" or "unchanged". A paused schedule stays paused. Raises
        InvalidRequest for a bad timing, or for a name that `ledger.schedule` has declared.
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
        """Create or replace a schedule. The async twin of `put`."""
        new = operations.define_put(self._store, name, request, check_timing(cron, every, tz))
        return await self._store.awrite(lambda _: operations.put(new, why, who), tx)

    def get(self, name: str, *, tx: Any = None) -> Schedule | None:
        """Return the schedule of this name, whether it was put or declared, or else None."""
        return self._store.database.run(operations.get(self._store, name), tx)

    async def aget(self, name: str, *, tx: Any = None) -> Schedule | None:
        """Return the schedule of this name, or None. The async twin of `get`."""
        return await self._store.database.arun(operations.get(self._store, name), tx)

    def list(
        self,
        prefix: str = "",
        *,
        after: str | None = None,
        limit: int | None = None,
        tx: Any = None,
    ) -> builtins.list[Schedule]:
        """Return the schedules whose names start with `prefix`, in order of name.

        To read them in pages, pass a `limit`, and the last page's last name as `after`.
        """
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
        """Return the schedules whose names start with `prefix`. The async twin of `list`."""
        listing = operations.list_schedules(self._store, prefix, after, limit)
        return await self._store.database.arun(listing, tx)

    def delete(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> str:
        """Delete a schedule that was put. The jobs that it has submitted stay.

        Returns "deleted" or "not_found". A declared schedule cannot be deleted.
        """
        return self._store.write(lambda _: operations.delete(self._store, name, why, who), tx)

    async def adelete(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> str:
        """Delete a schedule that was put. The async twin of `delete`."""
        store = self._store
        return await store.awrite(lambda _: operations.delete(store, name, why, who), tx)

    def pause(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> str:
        """Stop a schedule from firing until it is resumed, even if it is put or deployed again.

        Returns "paused" or "already_paused". Raises JobNotFound for an unknown name.
        """
        return self._store.write(lambda _: operations.pause(self._store, name, why, who), tx)

    async def apause(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> str:
        """Stop a schedule from firing. The async twin of `pause`."""
        store = self._store
        return await store.awrite(lambda _: operations.pause(store, name, why, who), tx)

    def resume(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> str:
        """Let a paused schedule fire from its next slot on. The missed slots are skipped.

        Returns "resumed" or "not_paused". Raises JobNotFound for an unknown name.
        """
        return self._store.write(lambda _: operations.resume(self._store, name, why, who), tx)

    async def aresume(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> str:
        """Let a paused schedule fire again. The async twin of `resume`."""
        store = self._store
        return await store.awrite(lambda _: operations.resume(store, name, why, who), tx)

    def trigger(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> Job[Any]:
        """Submit a schedule's request now, even if it is paused, and return the job.

        Its slots do not change. Raises JobNotFound for an unknown name, and Busy or QueueFull as a
        submit does.
        """
        triggering = partial(operations.trigger, self._store, name, why, who)
        (job_id,), receipt = self._store.write(triggering, tx)
        return Job(self._store, job_id, receipt)

    async def atrigger(
        self, name: str, *, tx: Any = UNSET, why: str | None = None, who: str | None = None
    ) -> Job[Any]:
        """Submit a schedule's request now. The async twin of `trigger`."""
        triggering = partial(operations.trigger, self._store, name, why, who)
        (job_id,), receipt = await self._store.awrite(triggering, tx)
        return Job(self._store, job_id, receipt)
