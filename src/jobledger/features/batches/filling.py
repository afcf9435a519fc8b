"""One call that fills a batch, from Python or from a file. A repeat adds only what is missing.

While its requests are those in the batch's log, in order, it compares a whole chunk at once. From
the first that differs, it looks each one up.
"""

import secrets
from typing import Any

from pydantic_core import from_json

from jobledger.db.operation import Operation, Query, array, run_call
from jobledger.engine.store import Store
from jobledger.engine.submit.accept import refusal_error
from jobledger.engine.submit.requests import Request, digest_of, encode_requests, options_of
from jobledger.errors import (
    Busy,
    DatabaseUnavailable,
    EventConflict,
    InvalidRequest,
    LedgerError,
    QueueFull,
)
from jobledger.features.batches.identity import (
    Generated,
    find_generated,
    identify,
    without_defaults,
)

# The arguments in one commit.
MAX_CHUNK_BYTES = 4 * 1024 * 1024


class Chunk:
    """Requests that are ready to be written. Writing removes those that the batch then has."""

    def __init__(self, requests: list[Request[Any]]) -> None:
        self.requests, self.digests = requests, identify(requests)


class Filling:
    """An import may open the batch again that another sealed. With `in_order`, input that differs
    from what the batch has had is refused."""

    def __init__(
        self, store: Store, name: str, is_import: bool = False, in_order: bool = False
    ) -> None:
        self._store, self._name = store, name
        self._is_import, self._in_order = is_import, in_order
        self._call_id, self._batch_id = str(secrets.randbits(62) + 1), ""
        self._is_old = self._lacks_log = self._has_left_log = False
        self._may_read = True
        # For a batch of 0.1.0: how many requests its own digests have decided, or None once they
        # cannot; and the fields that this call leaves to a factory, as that one will have.
        self._old_place: int | None = None
        self._generated: Generated | None = None
        # How many of this call's requests the batch now has, and how many of those are new jobs.
        self.seen = self.added = 0

    def write(self, chunk: Chunk) -> Operation[None]:
        yield from self._open()
        if self._is_old:
            yield from self._write_old(chunk)
        while chunk.requests:
            if self._has_left_log:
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
                yield from self._leave_log()
            elif refusal is not None:
                raise self._error(refusal, subject)

    def seal(self, then: Request[Any] | None) -> Operation[None]:
        final: tuple[str | None, ...] = (None, None, None)
        if then is not None:
            digests = array([identify([check_final(then)])[0].hex(), digest_of(then)])
            final = digests, *encode_requests(self._store, [then])
        yield from self._open()
        if self._is_import:
            yield from self._log_old_members()
        rows = str(self.seen if self._in_order else -1) if self._is_import else None
        answer = yield from run_call("_seal_batch", self._batch_id, *final, rows)
        _, _, refusal, subject = from_json(answer)
        if refusal is not None:
            raise self._error(refusal, subject)

    def _open(self) -> Operation[None]:
        if self._batch_id:
            return
        answer = yield from run_call("_open_batch", self._name)
        batch_id, self._is_old, self._lacks_log, is_indexed, is_closed = from_json(answer)
        self._batch_id, self._has_left_log = str(batch_id), is_indexed and not self._in_order
        if self._lacks_log:
            ((may_read,),) = yield Query("select {schema}._shows_payloads()::text")
            self._may_read = may_read == "true"
        if self._is_old and not self._is_import and (is_closed or not self._may_read):
            self._old_place = 0

    def _leave_log(self) -> Operation[None]:
        counted, call = "0", (self._batch_id, self._call_id, str(self.seen))
        while counted is not None:
            counted = yield from run_call("_leave_log", *call, counted)
        self._has_left_log = True

    def _write_old(self, chunk: Chunk) -> Operation[None]:
        """Write it as 0.1.0 did, or else make it ready for the log."""
        if not chunk.requests:
            return
        if self._old_place is not None:
            call = self._batch_id, self._call_id, str(self._old_place)
            encoded = encode_requests(self._store, chunk.requests, batch_id=int(self._batch_id))
            digests = array(map(digest_of, chunk.requests))
            answer = yield from run_call("_add_by_old_digests", *call, digests, *encoded)
            taken, added, refusal, subject = from_json(answer)
            self._old_place += taken
            self.added += added
            del chunk.requests[:taken], chunk.digests[:taken]
            if refusal is None:
                return
            if refusal != "undecided":
                raise self._error(refusal, subject)
            self._old_place = None
        if self._generated is None:
            self._generated = find_generated(chunk.requests)
        yield from self._log_old_members()
        chunk.digests = self._identify_old(chunk.requests)

    def _log_old_members(self) -> Operation[None]:
        if not self._lacks_log:
            return
        if not self._may_read:
            raise InvalidRequest(
                f"batch {self._name!r} was begun on 0.1.0, and this call must read its members to "
                "tell what is new; make it once as a role that also has the access 'follow'"
            )
        batch_id = self._batch_id
        after, place = 0, 0
        while True:
            members = from_json((yield from run_call("_read_old_members", batch_id, str(after))))
            digests = self._identify_old([Request(options, args) for _, options, args in members])
            yield from run_call("_log_old_members", batch_id, str(place), b"".join(digests).hex())
            if not members:
                self._lacks_log = False
                return
            after, place = members[-1][0], place + len(members)

    def _identify_old(self, requests: list[Request[Any]]) -> list[bytes]:
        registry, generated = self._store.registry, self._generated or set()
        return identify(without_defaults(registry, each, generated) for each in requests)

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


def check_final(then: Request[Any]) -> Request[Any]:
    options = options_of(then)
    if "event_id" in options or options.get("on_busy") == "reject":
        raise InvalidRequest(
            "a final job is accepted exactly once and cannot be refused; leave out "
            "event_id and on_busy='reject'"
        )
    return then
