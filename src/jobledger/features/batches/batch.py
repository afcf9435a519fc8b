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
from jobledger.engine.submit.requests import Request, check_request
from jobledger.errors import JobNotFound
from jobledger.features.batches import exporting
from jobledger.features.batches.exporting import File, Format, OnProgress
from jobledger.features.batches.files.options import FileOptions
from jobledger.features.batches.filling import MAX_CHUNK_BYTES, Chunk, Filling
from jobledger.features.batches.identity import check_repeatable
from jobledger.features.batches.importing import Import, Imported, TaskWithOptions
from jobledger.tuning import tuning


class BatchSnapshot(NamedTuple):
    """`state` is "open", "sealed", "finished" or "cancelled"."""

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
    """`args` is plain JSON; `result` is what `job.result()` gives, or None unless it is done."""

    job_id: int
    task: str
    state: TaskState
    args: dict[str, Any]
    result: Any
    error: str | None


class _Adding(Filling):
    """One call of `add`, and the chunk that it is gathering."""

    def __init__(self, store: Store, name: str) -> None:
        super().__init__(store, name)
        self._gathered: list[Request[Any]] = []
        self._size = 0

    def fills_chunk(self, request: Request[Any]) -> bool:
        self._gathered.append(check_request(request))
        self._size += len(request.arguments)
        return len(self._gathered) >= tuning.batch_chunk or self._size >= MAX_CHUNK_BYTES

    def write_gathered(self) -> Operation[None]:
        check_repeatable(self._gathered)
        chunk, self._gathered, self._size = Chunk(self._gathered), [], 0
        return self.write(chunk)


class Batch:
    """The batch of this name. It is stored by its first `add` or `seal`."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._database = store, store.database
        self.name = check_name("a batch name", name)

    def __repr__(self) -> str:
        return f"Batch({self.name!r})"

    def add(self, requests: Iterable[Request[Any]], *, tx: Any = UNSET) -> int:
        """Add the requests that the batch lacks, a chunk at a time, and return how many.

        Equal requests in one call all count; those of an earlier call are not added again.
        """
        adding = _Adding(self._store, self.name)
        for request in requests:
            if adding.fills_chunk(request):
                self._write(adding.write_gathered(), tx)
        self._write(adding.write_gathered(), tx)
        return adding.added

    async def aadd(
        self, requests: Iterable[Request[Any]] | AsyncIterable[Request[Any]], *, tx: Any = UNSET
    ) -> int:
        adding = _Adding(self._store, self.name)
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
        """Add a job for each row of a file that the batch lacks, and seal it. It commits at once.

        If this ledger declares the task, each row is converted and checked before any is stored.
        """
        importing = Import(self._store, self.name, task, options, on_progress, on_note)
        final = importing.final_request(then)
        importing.check_tasks(final, new_task)
        return importing.run(source, final, add_missing, dry_run, wait_for_room)

    async def aadd_file(
        self, task: TaskWithOptions | str, source: File, **options: Any
    ) -> Imported:
        return await in_own_thread(partial(self.add_file, task, source, **options))

    def seal(self, then: Request[Any] | None = None, *, tx: Any = UNSET) -> None:
        """Take no new work, and submit `then`, which waits until every member has settled."""
        self._write(Filling(self._store, self.name).seal(then), tx)

    async def aseal(self, then: Request[Any] | None = None, *, tx: Any = UNSET) -> None:
        await self._awrite(Filling(self._store, self.name).seal(then), tx)

    def cancel(self, why: str | None = None) -> int:
        """Take no new work, and cancel the pending members. Returns how many there were."""
        return self._database.run(self._cancel(why))

    async def acancel(self, why: str | None = None) -> int:
        return await self._database.arun(self._cancel(why))

    def snapshot(self) -> BatchSnapshot:
        return self._database.run(self._read_snapshot())

    async def asnapshot(self) -> BatchSnapshot:
        return await self._database.arun(self._read_snapshot())

    def wait(self, timeout: Duration | None = None) -> BatchSnapshot:
        """Until it takes no new work, no member is pending, and any final job is released."""
        return self._database.watch.wait(Wait(_BATCHES, self.name, self._judge_end), timeout)

    async def await_(self, timeout: Duration | None = None) -> BatchSnapshot:
        return await self._database.watch.await_(
            Wait(_BATCHES, self.name, self._judge_end), timeout
        )

    def outcomes(self) -> Iterator[Member]:
        """Each member as it stands, in the order of adding, read a page at a time."""
        after = 0
        while page := self._database.run(self._read_members(after)):
            yield from page
            after = page[-1].job_id

    async def aoutcomes(self) -> AsyncIterator[Member]:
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
        """Write the members, or those in this state, in the order of adding. Returns how many.

        The format is JSON Lines, unless the file's name ends in .csv or .tsv.
        """
        wanted = None if state is None else check_word("state", state, *TaskState)
        pages = exporting.read_members(self._database, self.name, wanted)
        return exporting.export(pages, to, format, on_progress)

    async def aexport(self, to: File, format: Format | None = None, **options: Any) -> int:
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
