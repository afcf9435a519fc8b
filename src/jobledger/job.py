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
    """A job as it was at one moment. `job.snapshot()` returns it."""

    id: int
    task: str
    queue: str
    key: str | None
    event_id: str | None
    state: TaskState
    """One of "pending", "done", "failed" and "cancelled". A running job is pending."""
    waiting_on: str | None
    """What a pending job is doing or waiting for, such as "running". None once it has settled."""
    revision: int
    """Rises with every change to the job."""
    generation: int
    """The number of its latest run; 0 before the first."""
    failures: int
    """The failed runs that count toward `max_attempts`."""
    crashes: int
    """The runs that ended because their relay died."""
    args: Any
    """Its arguments by name, as plain JSON values."""
    result: Any
    """As plain JSON values; None unless it is done. `job.result()` gives the annotated type."""
    error: str | None
    """The text of its latest error, if it has failed or is being retried."""
    accepted_at: datetime
    settled_at: datetime | None
    progress: Progress | None
    """What its handler last passed to `run.progress`."""
    context: dict[str, Any] | None
    parent_id: int | None
    """The job whose handler submitted it, if any."""
    group_name: str | None


_READ_SNAPSHOT = f"""
select {", ".join(Snapshot._fields[:-4])}, (
    select array[p.done, p.total, p.generation] from {{schema}}.progress p
    where p.job_id = jobs.id and p.done is not null), context, parent_id, group_name
from {{schema}}.jobs
where id = %s and date_part('epoch', accepted_at) <= coalesce(%s::float8, 'infinity')"""


class Job(Generic[R]):
    """A handle on one job, as returned by `task.submit(...)` or `ledger.job(id)`.

    `id` is the job's integer ID. `duplicate` is true if the submit repeated an event ID, and so
    returned the earlier job. Calls raise JobNotFound if the job was rolled back or pruned.
    """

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
        """Wait for the job to settle, and return its result.

        The result has the task's annotated type if this ledger declares the task, and is plain JSON
        values otherwise. Raises JobFailed or JobCancelled if there is no result. After `timeout`
        seconds it raises ResultTimeout, and the job goes on.

        In a handler, prefer `run.call`, which frees the worker while it waits.
        """
        return self._result_of(
            self._store.database.watch.wait(self._awaited(timeout).end(), timeout)
        )

    async def aresult(self, timeout: Duration | None = None) -> R:
        """Wait for the job to settle, and return its result. The async twin of `result`."""
        return self._result_of(await self._await_end(timeout))

    def snapshot(self) -> Snapshot:
        """Return the job's present state, arguments, result and error, without waiting."""
        return self._store.database.run(self._read_snapshot())

    async def asnapshot(self) -> Snapshot:
        """Return the job's present state. The async twin of `snapshot`."""
        return await self._store.database.arun(self._read_snapshot())

    def stream(self, after: int | None = None, timeout: Duration | None = None) -> Iterator[Chunk]:
        """Yield each `Chunk` that the handler emits, as it comes, until the job has settled.

            for chunk in job.stream():
                print(chunk.value)

        It starts with the first chunk. To resume, pass the last chunk's `cursor` as `after`. Raises
        ResultTimeout if nothing comes for `timeout` seconds. A job that fails only ends the stream:
        call `result()` to learn how it ended.
        """
        database = self._store.database
        while page := database.watch.wait(next_page(self._awaited(timeout), after), timeout):
            yield from (chunks := chunks_of(page))
            after = chunks[-1].cursor

    async def astream(
        self, after: int | None = None, timeout: Duration | None = None
    ) -> AsyncIterator[Chunk]:
        """Yield each `Chunk` that the handler emits. The async twin of `stream`."""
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
        """Send the job a signal with a value, which its `run.receive(signal)` takes now or later.

        `tx` is as for a submit, and `event_id` makes a repeat harmless. Returns "sent", also for a
        repeat, or "already_settled". Raises QueueFull if the job has too many unread signals.
        """
        return self._store.write(self._signal(signal, value, event_id).send, tx)

    async def asend(
        self, signal: str, value: Any = None, *, event_id: str | None = None, tx: Any = UNSET
    ) -> str:
        """Send the job a signal with a value. The async twin of `send`."""
        return await self._store.awrite(self._signal(signal, value, event_id).send, tx)

    def _signal(self, name: str, value: Any, event_id: str | None) -> Signal:
        return Signal(self._store, self.id, self._receipt.accepted_by, name, value, event_id)

    def cancel(self, why: str | None = None) -> str:
        """Cancel the job. `why` is recorded in the audit trail.

        Returns "cancelled", "already_settled", or "stopping" if its run or its children have yet to
        end. It then settles as cancelled when they do.
        """
        return self._store.database.run(self._repair("cancel", why))

    async def acancel(self, why: str | None = None) -> str:
        """Cancel the job. The async twin of `cancel`."""
        return await self._store.database.arun(self._repair("cancel", why))

    def retry(self, why: str | None = None) -> str:
        """Run a failed, cancelled or held job again, with fresh attempts. One in backoff runs now.

        Returns "retried", "already_pending" or, for a job that is done, "already_settled". `why` is
        recorded in the audit trail.
        """
        return self._store.database.run(self._repair("retry", why))

    async def aretry(self, why: str | None = None) -> str:
        """Run a failed, cancelled or held job again. The async twin of `retry`."""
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
