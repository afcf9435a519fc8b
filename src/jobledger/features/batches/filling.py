"""One call that fills a batch, from Python or from a file. A repeat adds only what is missing.

The batch logs a digest of each request, in order. While a call repeats that log, a whole chunk is
compared at once. At the first difference the call *leaves the log*, and looks up each later request
in an index.
"""

import secrets
from typing import Any

from pydantic_core import from_json

from jobledger.db.operation import Operation, Query, array, run_call
from jobledger.engine.store import Store
from jobledger.engine.submit.accept import refusal_error
from jobledger.engine.submit.requests import (
    Request,
    check_request,
    digest_of,
    encode_requests,
    options_of,
)
from jobledger.errors import (
    Busy,
    DatabaseUnavailable,
    EventConflict,
    InvalidRequest,
    LedgerError,
    QueueFull,
)
from jobledger.features.batches.identity import check_repeatable, identify
from jobledger.features.batches.old_batches import OldBatch
from jobledger.tuning import tuning

# The most bytes of arguments in one commit.
MAX_CHUNK_BYTES = 4 * 1024 * 1024


class Chunk:
    """Requests that are written in one commit. `Filling.write` removes those that are stored or
    were there already."""

    def __init__(self, requests: list[Request[Any]]) -> None:
        self.requests, self.digests = requests, identify(requests)


class Filling:
    """With `is_import`, it may add to a batch that an earlier import sealed. With `in_order`, it
    refuses input that does not start with the batch's requests, in their order."""

    def __init__(
        self, store: Store, name: str, is_import: bool = False, in_order: bool = False
    ) -> None:
        self._store, self._name = store, name
        self._is_import, self._in_order = is_import, in_order
        self._call_id, self._batch_id = str(secrets.randbits(62) + 1), ""
        self._has_left_log = False
        # For a batch that was begun on 0.1.0. `_old_place` counts the requests that were judged by
        # the digests of that release, and is None when those are not used.
        self._old: OldBatch | None = None
        self._old_place: int | None = None
        # How many of this call's requests the batch now has, and how many of those are new jobs.
        self.seen = self.added = 0

    def write(self, chunk: Chunk) -> Operation[None]:
        yield from self._open()
        yield from self._write_by_old_digests(chunk)
        if self._old and chunk.requests:
            chunk.digests = yield from self._old.prepare(chunk.requests, self._is_import)
        while chunk.requests:
            if self._has_left_log:
                self._check_any_order(chunk)
                function, place = "_add_in_any_order", self._call_id
            else:
                function, place = "_add_in_order", str(self.seen)
            encoded = encode_requests(self._store, chunk.requests, batch_id=int(self._batch_id))
            digests, is_import = b"".join(chunk.digests).hex(), str(self._is_import)
            taken, added, refusal, subject = from_json(
                (yield from run_call(function, self._batch_id, place, digests, *encoded, is_import))
            )
            self.seen += taken
            self.added += added
            del chunk.requests[:taken], chunk.digests[:taken]
            if refusal == "differs" and not self._in_order:
                self._check_any_order(chunk)
                yield from self._leave_log()
            elif refusal is not None:
                raise self._error(refusal, subject)

    def seal(self, then: Request[Any] | None) -> Operation[None]:
        final: tuple[str | None, ...] = (None, None, None)
        if then is not None:
            digests = array([identify([check_final(then)])[0].hex(), digest_of(then)])
            final = digests, *encode_requests(self._store, [then])
        yield from self._open()
        if self._old and self._is_import:
            yield from self._old.log_members()
        rows = str(self.seen if self._in_order else -1) if self._is_import else None
        answer = yield from run_call("_seal_batch", self._batch_id, *final, rows)
        _, _, refusal, subject = from_json(answer)
        if refusal is not None:
            raise self._error(refusal, subject)

    def _open(self) -> Operation[None]:
        if self._batch_id:
            return
        answer = yield from run_call("_open_batch", self._name)
        batch_id, is_old, lacks_log, is_indexed, is_closed = from_json(answer)
        self._batch_id = str(batch_id)
        self._has_left_log = is_indexed and not self._in_order
        if not is_old:
            return
        ((shows_payloads,),) = yield Query("select {schema}._shows_payloads()::text")
        may_read = shows_payloads == "true" or not lacks_log
        self._old = OldBatch(
            self._store.registry,
            self._name,
            self._batch_id,
            lacks_log=lacks_log,
            is_closed=is_closed,
            may_read=may_read,
        )
        if not self._is_import and (is_closed or not may_read):
            self._old_place = 0

    def _check_any_order(self, chunk: Chunk) -> None:
        if self._old:
            self._old.check_any_order(chunk.requests, self._is_import)

    def _leave_log(self) -> Operation[None]:
        counted, call = "0", (self._batch_id, self._call_id, str(self.seen))
        while counted is not None:
            counted = yield from run_call("_leave_log", *call, counted)
        self._has_left_log = True

    def _write_by_old_digests(self, chunk: Chunk) -> Operation[None]:
        """Write it as 0.1.0 did. If that release's digests cannot decide, leave it to the log."""
        if self._old_place is None or not chunk.requests:
            return
        call = self._batch_id, self._call_id, str(self._old_place)
        encoded = encode_requests(self._store, chunk.requests, batch_id=int(self._batch_id))
        digests = array(map(digest_of, chunk.requests))
        answer = yield from run_call("_add_by_old_digests", *call, digests, *encoded)
        taken, added, refusal, subject = from_json(answer)
        self._old_place += taken
        self.added += added
        del chunk.requests[:taken], chunk.digests[:taken]
        if refusal == "undecided":
            self._old_place = None
        elif refusal is not None:
            raise self._error(refusal, subject)

    def _error(self, refusal: str, subject: str) -> LedgerError:
        batch = f"batch {self._name!r}"
        match refusal:
            case "sealed" | "cancelled":
                return InvalidRequest(
                    f"{batch} is {refusal} and takes no new work; put only the work that it lacks "
                    "in a batch with another name, since that knows nothing of this one's jobs"
                )
            case "finishing":
                return Busy(
                    f"{batch} is shorter than this input, but its final job, {subject}, is under "
                    "way; repeat this once that has ended, or cancel that job first"
                )
            case "resealed":
                return EventConflict(
                    f"{batch} is sealed already, and not with this final job; submit the job "
                    "yourself"
                )
            case "differs" | "shorter":
                cause = (
                    f"row {self.seen + 1:,} of this input is not the one that it had there"
                    if refusal == "differs"
                    else f"this input ends after {self.seen:,} rows"
                )
                return EventConflict(
                    f"{batch} holds {int(subject):,} jobs, and {cause}. Nothing was added.\n"
                    "To resume, give it the same task, rows and columns as before. If rows were "
                    "moved or changed, --add-missing adds only those that it lacks.\n"
                    "A batch with another name runs every row, even those that this one has."
                )
            case "full":
                return QueueFull(
                    f"queue {subject!r} holds its max_pending jobs; repeat this later to add the "
                    f"rest to {batch}"
                )
            case "lost":
                return DatabaseUnavailable(
                    f"{batch} has lost what this call added, to a rollback or a failover; repeat "
                    "the call"
                )
        return refusal_error(refusal, subject)


class Adding(Filling):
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


def check_final(then: Request[Any]) -> Request[Any]:
    options = options_of(then)
    if "event_id" in options or options.get("on_busy") == "reject":
        raise InvalidRequest(
            "a final job is accepted exactly once and cannot be refused; leave out "
            "event_id and on_busy='reject'"
        )
    return then
