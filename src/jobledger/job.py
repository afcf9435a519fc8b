"""A handle on one job."""

import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from jobledger.checks import Duration, check_why
from jobledger.core.lifecycle import TaskState
from jobledger.db.operation import Operation, Query
from jobledger.engine.results.results import AwaitedJob, End, not_found
from jobledger.engine.store import UNSET, Store
from jobledger.engine.submit.accept import NO_RECEIPT, Receipt, accept_jobs
from jobledger.engine.submit.requests import Request
from jobledger.errors import JobCancelled, JobFailed, JobNotFound
from jobledger.features.steps.waits.signals import Signal
from jobledger.features.streams.reading import Chunk, chunks_of, next_page
from jobledger.features.streams.streams import Progress
from jobledger.relay.follow_ups import follow_ups_for
from jobledger.tracing import in_span, send_span

R = TypeVar("R", covariant=True)


class Snapshot(NamedTuple):
    """One committed revision of a job. `args` and `result` are plain JSON values."""

    id: int
    task: str
    queue: str
    key: str | None
    event_id: str | None
    state: TaskState
    waiting_on: str | None
    revision: int
    generation: int
    failures: int
    crashes: int
    args: Any
    result: Any
    error: str | None
    accepted_at: datetime
    settled_at: datetime | None
    progress: Progress | None
    context: dict[str, Any] | None
    parent_id: int | None
    group_name: str | None


_READ_SNAPSHOT = f"""
select {", ".join(Snapshot._fields[:-4])}, (
    select array[p.done, p.total, p.generation] from {{schema}}.progress p
    where p.job_id = jobs.id and p.done is not null), context, parent_id, group_name
from {{schema}}.jobs
where id = %s and date_part('epoch', accepted_at) <= coalesce(%s::float8, 'infinity')"""


class Job(Generic[R]):
    """`duplicate` is true if the submit replayed an event ID, and so gave the first job."""

    __slots__ = ("_kept_receipt", "_store", "duplicate", "id")

    def __init__(self, store: Store, signed_id: int, receipt: Receipt = NO_RECEIPT) -> None:
        self.id = abs(signed_id)
        self.duplicate = signed_id < 0
        self._store, self._kept_receipt = store, receipt

    @property
    def _receipt(self) -> Receipt:
        database, accepted_in = self._store.database, self._kept_receipt.ledger_id
        if accepted_in and accepted_in != database.ledger_id:
            database.check()
            if accepted_in != database.ledger_id:
                raise JobNotFound(
                    f"job {self.id} is in the database that the ledger had before configure(); to "
                    "use two at once, make the second with ledger.on(url)"
                )
        return self._kept_receipt

    def __repr__(self) -> str:
        return f"Job({self.id})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and (self.id, self._store) == (other.id, other._store)

    def __hash__(self) -> int:
        return self.id

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for the job to settle. Raises JobFailed, JobCancelled or ResultTimeout."""
        return self._result_of(
            self._store.database.watch.wait(self._awaited(timeout).end(), timeout)
        )

    async def aresult(self, timeout: Duration | None = None) -> R:
        return self._result_of(await self._await_end(timeout))

    def snapshot(self) -> Snapshot:
        return self._store.database.run(self._read_snapshot())

    async def asnapshot(self) -> Snapshot:
        return await self._store.database.arun(self._read_snapshot())

    def stream(self, after: int | None = None, timeout: Duration | None = None) -> Iterator[Chunk]:
        """The chunks after this cursor, as they come, until the job has settled and all are read.

        Raises ResultTimeout if nothing comes for `timeout`.
        """
        database = self._store.database
        while page := database.watch.wait(next_page(self._awaited(timeout), after), timeout):
            yield from (chunks := chunks_of(page))
            after = chunks[-1].cursor

    async def astream(
        self, after: int | None = None, timeout: Duration | None = None
    ) -> AsyncIterator[Chunk]:
        database = self._store.database
        while page := await database.watch.await_(
            next_page(self._awaited(timeout), after), timeout
        ):
            for chunk in chunks_of(page):
                yield chunk
            after = chunk.cursor

    def send(
        self, signal: str, value: Any = None, *, event_id: str | None = None, tx: Any = UNSET
    ) -> str:
        """Give the job a value, which `run.receive` takes now or later.

        Answers "sent", also for a repeat of `event_id`, or "already_settled".
        """
        return self._store.write(self._signal(signal, value, event_id).send, tx)

    async def asend(
        self, signal: str, value: Any = None, *, event_id: str | None = None, tx: Any = UNSET
    ) -> str:
        return await self._store.awrite(self._signal(signal, value, event_id).send, tx)

    def _signal(self, name: str, value: Any, event_id: str | None) -> Signal:
        return Signal(self._store, self.id, self._receipt.accepted_by, name, value, event_id)

    def cancel(self, why: str | None = None) -> str:
        """Answers "cancelled", "stopping" (its run or children go on) or "already_settled"."""
        return self._store.database.run(self._repair("cancel", why))

    async def acancel(self, why: str | None = None) -> str:
        return await self._store.database.arun(self._repair("cancel", why))

    def retry(self, why: str | None = None) -> str:
        """Answers "retried", "already_pending" or, for a job that is done, "already_settled"."""
        return self._store.database.run(self._repair("retry", why))

    async def aretry(self, why: str | None = None) -> str:
        return await self._store.database.arun(self._repair("retry", why))

    def _repair(self, function: str, why: str | None) -> Operation[str]:
        sql = f"select {{schema}}.{function}(%s, %s) where {{schema}}._job_exists(%s, %s)"
        for (answer,) in (
            yield Query(sql, (self.id, check_why(why), self.id, self._receipt.accepted_by))
        ):
            self._store.database.notifier.notify()
            return str(answer)
        raise not_found(self.id)

    def _awaited(self, timeout: Duration | None) -> AwaitedJob:
        return AwaitedJob(self.id, self._receipt, timeout)

    async def _await_end(self, timeout: Duration | None) -> End:
        return await self._store.database.watch.await_(self._awaited(timeout).end(), timeout)

    def _result_of(self, end: End) -> R:
        if end.state == TaskState.FAILED:
            raise JobFailed(self.id, end.error or "")
        if end.state == TaskState.CANCELLED:
            raise JobCancelled(f"job {self.id} was cancelled")
        value: R = self._store.registry.decode_result(end.task, end.result)
        return value

    def _read_snapshot(self) -> Operation[Snapshot]:
        for row in (yield Query(_READ_SNAPSHOT, (self.id, self._receipt.accepted_by))):
            snapshot, progress = Snapshot(*row), row[-4] and Progress(*row[-4])
            return snapshot._replace(state=TaskState(snapshot.state), progress=progress)
        raise not_found(self.id)


def submit(store: Store, requests: Sequence[Request[R]], tx: Any) -> list[Job[R]]:
    if "opentelemetry.trace" in sys.modules and requests and in_span():
        with _sending(requests) as jobs:
            jobs += _submit(store, requests, tx)
        return jobs
    return _submit(store, requests, tx)


async def asubmit(store: Store, requests: Sequence[Request[R]], tx: Any) -> list[Job[R]]:
    if "opentelemetry.trace" in sys.modules and requests and in_span():
        with _sending(requests) as jobs:
            jobs += await _asubmit(store, requests, tx)
        return jobs
    return await _asubmit(store, requests, tx)


def _submit(store: Store, requests: Sequence[Request[R]], tx: Any) -> list[Job[R]]:
    later = follow_ups_for(store, requests, is_async=False) if tx is UNSET else None
    accepted = later and later.accept()
    return _handles(store, *accepted or store.write(partial(accept_jobs, store, requests), tx))


async def _asubmit(store: Store, requests: Sequence[Request[R]], tx: Any) -> list[Job[R]]:
    later = follow_ups_for(store, requests, is_async=True) if tx is UNSET else None
    accepted = later and await later.aaccept()
    return _handles(
        store, *accepted or await store.awrite(partial(accept_jobs, store, requests), tx)
    )


@contextmanager
def _sending(requests: Sequence[Request[R]]) -> Iterator[list[Job[R]]]:
    jobs: list[Job[R]] = []
    with send_span((request.options for request in requests), len(requests)) as name_job:
        yield jobs
        if len(jobs) == 1:
            name_job(jobs[0].id)


def _handles(store: Store, ids: list[int], receipt: Receipt) -> list[Job[Any]]:
    return [Job(store, signed_id, receipt) for signed_id in ids]
