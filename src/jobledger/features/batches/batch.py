"""A named set of jobs that can be filled again after a crash, and followed by one final job."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, Unpack

from pydantic_core import from_json, to_json

from jobledger.checks import Duration, check_name, check_why, check_word
from jobledger.core.lifecycle import TaskState
from jobledger.db.operation import Operation, Query, T, call
from jobledger.db.own_threads import in_own_thread
from jobledger.db.watch.waits import Kind, NotYet, Wait
from jobledger.engine.store import UNSET, Store
from jobledger.engine.submit.requests import Request
from jobledger.errors import JobNotFound
from jobledger.features.batches import exporting
from jobledger.features.batches.exporting import File, Format, OnProgress
from jobledger.features.batches.files.options import FileOptions
from jobledger.features.batches.filling import Adding, Filling
from jobledger.features.batches.importing import Import, Imported, TaskWithOptions


class BatchSnapshot(NamedTuple):
    """A batch's state and the counts of its members, at one moment.

    `state` is "open" (it takes new jobs), "sealed" (it takes none, and members are pending),
    "finished" (it is sealed, and every member has settled) or "cancelled". `total` is the sum of
    `pending`, `done`, `failed` and `cancelled`. `final_task` and `final_job_id` are None unless it
    was sealed with a final job.
    """

    id: int
    name: str
    state: str
    total: int
    pending: int
    done: int
    failed: int
    cancelled: int
    final_task: str | None
    final_job_id: int | None
    created_at: datetime
    sealed_at: datetime | None


_READ_SNAPSHOT = (
    f"select {', '.join(BatchSnapshot._fields)} from {{schema}}.batches where name = %s"
)
_BATCHES = Kind("_read_batches", lambda names: call("_watch_batches", to_json(names).decode()))


class Member(NamedTuple):
    """One job of a batch, as `Batch.outcomes` gives it.

    `state` is "pending", "done", "failed" or "cancelled". `args` is plain JSON. `result` is what
    `job.result()` would return, or None unless the job is done. `error` says why it failed or was
    cancelled.
    """

    job_id: int
    task: str
    state: TaskState
    args: dict[str, Any]
    result: Any
    error: str | None


class Batch:
    """A named set of jobs, from `ledger.batch(name)`. Filling it can be repeated after a crash.

        batch = ledger.batch("squares")
        batch.add(square.request(n) for n in range(100))
        batch.seal(then=total.request("squares"))

    The batch is stored by its first `add`, `add_file` or `seal`. Until then, the other methods
    raise JobNotFound.
    """

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._database = store, store.database
        self.name = check_name("a batch name", name)

    def __repr__(self) -> str:
        return f"Batch({self.name!r})"

    def add(self, requests: Iterable[Request[Any]], *, tx: Any = UNSET) -> int:
        """Submit the requests that the batch does not have yet, and return how many were new.

        `requests` is any iterable of `task.request(...)`. They commit 1,000 at a time, unless you
        pass your transaction as `tx`. In a handler, they commit with the job's result.

        A request that an earlier call added is skipped, so it is safe to repeat a call. Equal
        requests in one call are separate jobs. Requests are equal if they have the same task, key,
        event ID and given arguments.

        Raises InvalidRequest for a new request if the batch is sealed or cancelled, and QueueFull
        once a queue is full. Like a submit, it can raise EventConflict or Busy.
        """
        adding = Adding(self._store, self.name)
        for request in requests:
            if adding.fills_chunk(request):
                self._write(adding.write_gathered(), tx)
        self._write(adding.write_gathered(), tx)
        return adding.added

    async def aadd(
        self, requests: Iterable[Request[Any]] | AsyncIterable[Request[Any]], *, tx: Any = UNSET
    ) -> int:
        """Submit the requests that the batch does not have yet. The async twin of `add`.

        It also takes an async iterable.
        """
        adding = Adding(self._store, self.name)
        async for request in requests if isinstance(requests, AsyncIterable) else _each(requests):
            if adding.fills_chunk(request):
                await self._awrite(adding.write_gathered(), tx)
        await self._awrite(adding.write_gathered(), tx)
        return adding.added

    def add_file(
        self,
        task: TaskWithOptions | str,
        source: File,
        *,
        then: Request[Any] | str | None = None,
        dry_run: bool = False,
        add_missing: bool = False,
        new_task: bool = False,
        wait_for_room: bool = False,
        on_progress: OnProgress | None = None,
        on_note: Callable[[str], None] | None = None,
        **options: Unpack[FileOptions],
    ) -> Imported:
        """Submit a job for each row of a CSV, TSV or JSON file, and seal the batch.

            ledger.batch("bills").add_file(bill, "customers.csv", key_column="account")

        `task` is a task, its `using(...)` or its name. `source` is a path or a binary file. If this
        ledger declares the task, every row is converted and checked by its annotations before any
        is stored. The jobs commit at once, even in a handler. A repeat adds only the missing rows.
        Returns how many rows there were, and how many were new.

            then: The final job: a request, or the name of a task that takes the batch's name.
            dry_run: Check the rows, and store nothing.
            add_missing: Accept rows that were moved or changed since an earlier call.
            new_task: Accept a task name that no relay has declared.
            wait_for_room: Wait while the queue is full, instead of raising QueueFull.
            on_progress: Called with the rows so far and their total, or None if that is unknown.
            on_note: Called with a sentence about whatever was skipped. By default it is logged.
            options: How to read the file. `FileOptions` lists them.

        Raises InvalidRequest with a list of the bad rows, and EventConflict if the file does not
        start with the rows that the batch already has.
        """
        importing = Import(self._store, self.name, task, options, on_progress, on_note)
        final = importing.final_request(then)
        importing.check_tasks(final, new_task)
        return importing.run(source, final, add_missing, dry_run, wait_for_room)

    async def aadd_file(
        self, task: TaskWithOptions | str, source: File, **options: Any
    ) -> Imported:
        """Submit a job for each row of a file. The async twin of `add_file`.

        It runs on a thread, and so do `on_progress` and `on_note`.
        """
        return await in_own_thread(partial(self.add_file, task, source, **options))

    def seal(self, then: Request[Any] | None = None, *, tx: Any = UNSET) -> None:
        """Say that the batch has all of its jobs, and submit the final job `then`, if there is one.

        The final job starts when every member has settled, even if some failed or were cancelled.
        `tx` is as for `add`. Sealing again is harmless, but with a different final job it raises
        EventConflict. Raises InvalidRequest if `then` has an `event_id` or `on_busy="reject"`.
        """
        self._write(Filling(self._store, self.name).seal(then), tx)

    async def aseal(self, then: Request[Any] | None = None, *, tx: Any = UNSET) -> None:
        """Say that the batch has all of its jobs. The async twin of `seal`."""
        await self._awrite(Filling(self._store, self.name).seal(then), tx)

    def cancel(self, why: str | None = None) -> int:
        """Cancel the pending members, and return how many there were. `why` goes into the audit.

        The batch then takes no new jobs, but its final job still runs. This commits a page of
        members at a time, so repeat it if it is interrupted.
        """
        return self._database.run(self._cancel(why))

    async def acancel(self, why: str | None = None) -> int:
        """Cancel the pending members. The async twin of `cancel`."""
        return await self._database.arun(self._cancel(why))

    def snapshot(self) -> BatchSnapshot:
        """Return the batch's present state and counts. Raises JobNotFound if it is not stored."""
        return self._database.run(self._read_snapshot())

    async def asnapshot(self) -> BatchSnapshot:
        """Return the batch's present state and counts. The async twin of `snapshot`."""
        return await self._database.arun(self._read_snapshot())

    def wait(self, timeout: Duration | None = None) -> BatchSnapshot:
        """Wait until the batch is sealed or cancelled and no member is pending. Returns its
        snapshot.

        Failed members raise nothing, so check the snapshot's `failed`. A final job is free to start
        by then; wait for it with `ledger.job(snapshot.final_job_id).result()`.

        Raises ResultTimeout after `timeout`, which is in seconds or a timedelta.
        """
        return self._database.watch.wait(Wait(_BATCHES, self.name, self._judge_end), timeout)

    async def await_(self, timeout: Duration | None = None) -> BatchSnapshot:
        """Wait for the batch to end. The async twin of `wait`."""
        return await self._database.watch.await_(
            Wait(_BATCHES, self.name, self._judge_end), timeout
        )

    def outcomes(self) -> Iterator[Member]:
        """Yield each member, pending ones too, in the order of adding. It reads a page at a time.

            total = sum(member.result for member in batch.outcomes() if member.state == "done")

        If some members have been pruned, it raises JobNotFound after it has yielded the rest.
        """
        after = 0
        while page := self._database.run(self._read_members(after)):
            yield from page
            after = page[-1].job_id

    async def aoutcomes(self) -> AsyncIterator[Member]:
        """Yield each member, in the order of adding. The async twin of `outcomes`."""
        after = 0
        while page := await self._database.arun(self._read_members(after)):
            for member in page:
                yield member
            after = page[-1].job_id

    def export(
        self,
        to: File,
        format: Format | None = None,
        *,
        state: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> int:
        """Write each member's arguments, state, result and error to a file. Returns how many
        members.

            batch.export("failed.csv", state="failed")

        `to` is a path or a binary file. A path is replaced only once the export is complete, and is
        gzipped if it ends in .gz. `format` is "jsonl", "csv" or "tsv"; by default the file's name
        decides, or else it is "jsonl". `state` selects the members in that state. `on_progress` is
        called with the count so far, and None.

        Raises JobNotFound if some members have been pruned.
        """
        wanted = None if state is None else check_word("state", state, *TaskState)
        pages = exporting.read_members(self._database, self.name, wanted)
        return exporting.export(pages, to, format, on_progress)

    async def aexport(self, to: File, format: Format | None = None, **options: Any) -> int:
        """Write the members to a file, on a thread. The async twin of `export`."""
        return await in_own_thread(partial(self.export, to, format, **options))

    def _write(self, operation: Operation[object], tx: Any) -> None:
        self._store.write(lambda _: operation, tx)
        self._database.notifier.notify()

    async def _awrite(self, operation: Operation[object], tx: Any) -> None:
        await self._store.awrite(lambda _: operation, tx)
        self._database.notifier.notify()

    def _cancel(self, why: str | None) -> Operation[int]:
        after, total = 0, 0
        while after is not None:
            ((after, stopped),) = yield call(
                "_cancel_members", self.name, after, None, check_why(why)
            )
            total += stopped
        return total

    def _read_snapshot(self) -> Operation[BatchSnapshot]:
        for row in (yield Query(_READ_SNAPSHOT, (self.name,))):
            return BatchSnapshot(*row)
        raise self._not_found()

    def _not_found(self) -> JobNotFound:
        return JobNotFound(
            f"there is no batch {self.name!r}: nothing has been committed to it, or it was pruned"
        )

    def _judge_end(self, has_ended: bool, snapshot: str | None) -> BatchSnapshot:
        if snapshot is None:
            raise self._not_found()
        row = from_json(snapshot)
        for name in ("created_at", "sealed_at"):
            row[name] = row[name] and datetime.fromisoformat(row[name])
        seen = BatchSnapshot(*(row[name] for name in BatchSnapshot._fields))
        if not has_ended:
            raise NotYet(
                f"batch {seen.name!r} is still {seen.state}, with {seen.pending:,} members pending"
            )
        return seen

    def _read_members(self, after: int) -> Operation[list[Member]]:
        decode = self._store.registry.decode_result
        return [
            Member(job_id, task, TaskState(state), from_json(args), decode(task, result), error)
            for job_id, task, state, args, result, error in (
                yield call("_read_members", self.name, after)
            )
        ]


async def _each(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item
