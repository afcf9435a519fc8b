"""Filling a batch from a file."""

import io
import logging
import marshal
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from contextvars import copy_context
from difflib import get_close_matches
from inspect import Parameter
from threading import Event
from typing import IO, Any, NamedTuple, Protocol, TypeAlias

from jobledger.db.operation import SEPARATOR, call, rows_of
from jobledger.engine.store import Store
from jobledger.engine.submit.requests import Request, encode_options, options_of
from jobledger.errors import InvalidRequest, QueueFull
from jobledger.features.batches.exporting import File, OnProgress
from jobledger.features.batches.files.options import FileOptions, check_options
from jobledger.features.batches.files.reader import Reader
from jobledger.features.batches.filling import MAX_CHUNK_BYTES, Chunk, Filling, check_final
from jobledger.registry import RESERVED_PREFIXES, check_task_name

CHUNK_ROWS = 2000

# The arguments of some rows and, for each job option that the file supplies, a value per row.
Block: TypeAlias = tuple[list[str], dict[str, list[Any]]]

log = logging.getLogger("jobledger")


class TaskWithOptions(Protocol):
    """A task, or what its `using` gives."""

    _options: dict[str, Any]


class Imported(NamedTuple):
    """What `Batch.add_file` did. `lines` counts the file's rows, and `added` the new jobs."""

    lines: int
    added: int


class Import:
    """One call of `Batch.add_file`."""

    def __init__(
        self,
        store: Store,
        batch: str,
        task: TaskWithOptions | str,
        options: FileOptions,
        on_progress: OnProgress | None,
        on_note: Callable[[str], None] | None,
    ) -> None:
        check_options(options)
        self._store, self._batch, self._file_options = store, batch, options
        self._on_progress = on_progress or (lambda done, total: None)
        self._on_note = on_note or (lambda note: log.warning("%s", note))
        if isinstance(task, str):
            self._options = self._options_of(task)
        elif hasattr(task, "_options"):
            self._options = task._options
        else:
            raise InvalidRequest(f"expected a task or its name, not {type(task).__name__}")
        self._task: str = self._options["task"]
        self._spec = store.registry.tasks.get(self._task)
        self._is_begun = False
        self._stopped = Event()

    def final_request(self, then: Request[Any] | str | None) -> Request[Any] | None:
        """The request for the final job. A task that is only named gets the batch's name as its
        argument `batch`. If it is declared here without one, its first required argument gets it,
        if it has any."""
        if then is None:
            return None
        registry = self._store.registry
        if isinstance(then, str):
            names = ["batch"]
            if spec := registry.tasks.get(then):
                takes = spec.signature.parameters
                needs = [n for n, p in takes.items() if p.default is p.empty]
                needs = [name for name in needs if takes[name].kind is not Parameter.VAR_KEYWORD]
                names = names if "batch" in takes else needs[:1]
            arguments = encode_options(dict.fromkeys(names, self._batch))
            then = Request(encode_options(self._options_of(then)), arguments)
        registry.check_arguments(options_of(check_final(then))["task"], then.arguments)
        return then

    def check_tasks(self, then: Request[Any] | None, is_new: bool) -> None:
        """Refuse a name that neither this process nor any relay knows, unless it `is_new`."""
        database, registry = self._store.database, self._store.registry
        ((self._is_begun, served),) = database.run(rows_of(call("_describe_import", self._batch)))
        names = [] if self._is_begun else [self._task]
        names += [options_of(then)["task"]] if then else []
        known = {*served, *registry.tasks, *registry.external}
        known -= {name for name in known if name.startswith(RESERVED_PREFIXES)}
        for name in [] if is_new else [name for name in names if name not in known]:
            for nearest in get_close_matches(name, known, 1, 0):
                raise InvalidRequest(
                    f"there is no task {name!r}; did you mean {nearest!r}? If it is right, and no "
                    "relay has declared it yet, pass --new-task"
                )
            self._on_note(f"No relay has run here yet, so the name {name!r} is not checked.")
        if registry.tasks and not self._spec:
            self._on_note(f"The application has no function for {self._task!r} to check rows by.")

    def _options_of(self, task: str) -> dict[str, Any]:
        known = self._store.registry.find(check_task_name(task))
        return {"task": task, **(known.rules.submit_options if known else {})}

    def run(
        self,
        source: File,
        then: Request[Any] | None,
        add_missing: bool,
        dry_run: bool,
        wait_for_room: bool,
    ) -> Imported:
        with ExitStack() as stack:
            file = _open(source, stack)
            codec = self._spec.signature.arguments if self._spec else None
            limits, name = self._store.registry.limits, str(getattr(file, "name", ""))
            options = self._file_options.copy()
            # A file often lacks its last line break. In a pipe, that may mean that the writer died.
            options["allow_unended"] = options.get("allow_unended") or file.seekable()
            reader = Reader(self._task, codec, limits, options, name)
            total = None
            blocks: Iterable[Block] = ((rows.arguments, rows.options) for rows in reader.read(file))
            # Check all rows before storing any, unless it is a pipe with no annotations to check
            # by.
            if codec or dry_run or file.seekable():
                spool = stack.enter_context(tempfile.TemporaryFile())
                total = self._check(reader, _rereadable(file, stack), None if dry_run else spool)
                blocks = _read_spool(spool)
                self._report(reader)
            if dry_run:
                return Imported(total or 0, 0)
            filling = Filling(self._store, self._batch, is_import=True, in_order=not add_missing)
            self._write(filling, self._cut_chunks(blocks), total, wait_for_room)
            self._report(reader)
        # Empty input, such as a failed export leaves, must not seal a new batch.
        if filling.seen or (self._is_begun and not add_missing):
            self._store.write(lambda _: filling.seal(then), None)
            self._store.database.notifier.notify()
        return Imported(filling.seen, filling.added)

    def _report(self, reader: Reader) -> None:
        while reader.notes:
            self._on_note(reader.notes.pop(0))

    def _check(self, reader: Reader, file: IO[bytes], spool: IO[bytes] | None) -> int:
        """Read to the end, so that a bad row stores nothing. Returns how many rows there are."""
        start = file.tell()
        while True:
            total = 0
            for rows in reader.read(file):
                total += len(rows.arguments)
                self._on_progress(total, None)
                if spool:
                    marshal.dump((SEPARATOR.join(rows.arguments), rows.options), spool)
            if not reader.must_repeat:
                return total
            file.seek(start)
            if spool:
                spool.seek(0)
                spool.truncate()

    def _cut_chunks(self, blocks: Iterable[Block]) -> Iterator[Chunk]:
        shared = encode_options(self._options)
        requests: list[Request[Any]] = []
        size = 0
        for arguments, supplied in blocks:
            options = [shared] * len(arguments)
            if any(map(any, supplied.values())):
                rows = (
                    zip(supplied, row, strict=True) for row in zip(*supplied.values(), strict=True)
                )
                options = [encode_options(self._options | {n: v for n, v in r if v}) for r in rows]
            requests += map(Request, options, arguments)
            size += sum(map(len, arguments))
            while len(requests) >= CHUNK_ROWS or size >= MAX_CHUNK_BYTES:
                yield Chunk(requests[:CHUNK_ROWS])
                requests = requests[CHUNK_ROWS:]
                size = sum(len(request.arguments) for request in requests)
        if requests:
            yield Chunk(requests)

    def _write(
        self, filling: Filling, chunks: Iterator[Chunk], total: int | None, wait_for_room: bool
    ) -> None:
        has_waited = False

        def write(chunk: Chunk) -> None:
            nonlocal has_waited
            while chunk.requests and not self._stopped.is_set():
                try:
                    self._store.write(lambda _: filling.write(chunk), None)
                except QueueFull:
                    if not wait_for_room:
                        raise
                    if not has_waited:
                        self._on_note("The queue is full, so the rest is added as it makes room.")
                    has_waited = True
                    self._stopped.wait(0.2)
                finally:
                    self._store.database.notifier.notify()

        # The next chunk is prepared while the database writes this one.
        with ThreadPoolExecutor(1) as writer:
            writing: Future[None] | None = None
            try:
                for chunk in chunks:
                    if writing:
                        writing.result()
                    self._on_progress(filling.seen, total)
                    writing = writer.submit(copy_context().run, write, chunk)
                    # Give the writer time to send it, or it would wait for the interpreter lock.
                    wait([writing], timeout=0.003)
                if writing:
                    writing.result()
            except InvalidRequest:
                if writing:
                    writing.result()
                raise
            finally:
                self._stopped.set()


def _open(source: File, stack: ExitStack) -> IO[bytes]:
    if isinstance(source, str | os.PathLike):
        return stack.enter_context(open(source, "rb"))
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise InvalidRequest("expected a path, or a file that was opened with 'rb'")
    return source


def _rereadable(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    if file.seekable():
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def _read_spool(spool: IO[bytes]) -> Iterator[Block]:
    end = spool.tell()
    spool.seek(0)
    while spool.tell() < end:
        arguments, options = marshal.load(spool)
        yield arguments.split(SEPARATOR), options
