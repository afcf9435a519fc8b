"""Follow-ups: jobs that a run or a step submits while it has no transaction.

They get their IDs at once, and are stored by the statement that writes the run's or step's result.
"""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeAlias

from pydantic_core import from_json, to_json

from jobledger.engine.record.records import Record
from jobledger.engine.store import UNSET, Store, running
from jobledger.engine.submit.accept import Receipt
from jobledger.engine.submit.requests import Request, check_request, complete_options
from jobledger.relay.execution import Execution, Scope, inner_scope

# What one run or step may keep in memory. It takes a transaction for more.
MAX_JOBS, MAX_CHARACTERS = 1000, 1024 * 1024

Accepted: TypeAlias = tuple[list[int], Receipt]


class FollowUps:
    """One submit. `accept` returns None if the submit turns out to need a transaction."""

    def __init__(
        self, execution: Execution, scope: Scope, requests: Sequence[Request[Any]], queues: set[str]
    ) -> None:
        self._execution, self._scope = execution, scope
        options = complete_options(execution.context.store, requests)
        self._texts = [
            f',"args":{request.arguments},{own[1:]}'
            for request, own in zip(requests, options, strict=True)
        ]
        self._queues = queues
        # IDs give the order on a key, so a keyed job needs a new one.
        self._spare = None
        if len(requests) == 1 and '"key":' not in requests[0].options:
            self._spare = execution.context.spare_ids[next(iter(queues))]

    def accept(self) -> Accepted | None:
        with self._execution.write_lock:
            if self._spare and (spare_id := self._spare.take()):
                return self._keep([spare_id])
            with self._reserving() as (record, ids):
                ids += (self._execution.record(record) or "").split()
            return self._keep(ids)

    async def aaccept(self) -> Accepted | None:
        if self._spare and (spare_id := self._spare.take()):
            return self._keep([spare_id])
        # Concurrent submits reserve IDs one at a time, which keeps their order on a key.
        async with vars(self._scope).setdefault("submitting", asyncio.Lock()):
            with self._reserving() as (record, ids):
                ids += (await self._execution.arecord(record) or "").split()
            return self._keep(ids)

    @contextmanager
    def _reserving(self) -> Iterator[tuple[Record, list[str]]]:
        """Yields a record that reserves IDs, and a list for them. Extra ones become spares."""
        more, ids = self._spare.wanted() if self._spare else 0, list[str]()
        values = str(len(self._texts) + more), to_json(self._queues).decode()
        try:
            yield self._execution.new_record("_reserve_job_ids", values, is_repeatable=True), ids
        finally:
            if self._spare and more:
                self._spare.refill(ids[1:])
                del ids[1:]

    def _keep(self, ids: list[str]) -> Accepted | None:
        scope = self._scope
        if not ids or scope.opened or scope.is_ending:
            return None
        kept = vars(scope).setdefault("follow_ups", [])
        kept += [f'{{"id":{id}{text}' for id, text in zip(ids, self._texts, strict=True)]
        scope.follow_up_characters += sum(map(len, self._texts))
        # In another thread, the run may have ended or opened its transaction just now.
        if scope.opened or scope.is_ending:
            raise self._execution.over_error()
        receipt = Receipt(None, threading.get_ident(), None, lambda: scope.follow_ups is kept)
        return list(map(int, ids)), receipt


def follow_ups_for(
    store: Store, requests: Sequence[Request[Any]], is_async: bool
) -> FollowUps | None:
    """The submit as follow-ups, or None if it is outside a handler or needs a transaction."""
    execution = running.get()
    if (
        not isinstance(execution, Execution)
        or execution.context.store is not store
        or execution.spec.is_async != is_async
        or execution.context.is_forked
        # A bulk call's submits go in its transaction, which commits for all of its jobs or none.
        or execution.is_bulk
    ):
        return None
    scope = inner_scope.get() or execution
    count = len(requests) + len(scope.follow_ups or ())
    if scope.opened or scope.is_ending or not requests or count > MAX_JOBS:
        return None
    if store.host and store.host.transaction() is not UNSET:
        return None
    queues = {_queue_of(check_request(request).options) for request in requests}
    size = scope.follow_up_characters + sum([len(request.arguments) for request in requests])
    if None in queues or size > MAX_CHARACTERS:
        return None
    return FollowUps(execution, scope, requests, queues)  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _queue_of(encoded_options: str) -> str | None:
    """The request's queue, or "" if it names none.

    None if it must be stored at once: the database may refuse it, or its delay counts from now.
    """
    options = from_json(encoded_options)
    may_be_refused = {"event_id", "depends_on"} & options.keys()
    if may_be_refused or options.get("on_busy") == "reject" or options.get("delay"):
        return None
    return str(options.get("queue", ""))
