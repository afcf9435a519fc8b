"""Writes the records of all of a relay's runs, with one statement for those that are waiting.

No record waits for others to come. A group is whatever arrived while the writers were busy.
"""

import asyncio
from collections import deque
from contextlib import suppress
from copy import copy
from weakref import WeakKeyDictionary

from jobledger.clock import monotonic
from jobledger.engine.record.records import NotWritten, write_records
from jobledger.errors import DatabaseUnavailable, LedgerError
from jobledger.relay.connections import RelayConnections
from jobledger.relay.recorders import Entry, QueuedRecorder, Waiter, give_answers
from jobledger.relay.refusals import raise_if_general, took_too_long
from jobledger.service import Service
from jobledger.tuning import tuning

MAX_RECORDS, MAX_CHARACTERS = 1000, 8 * 1024 * 1024
# Two, so that Python works on one group while Postgres works on the other.
WRITERS = 2
# A group of more than this many is shared with a writer that is idle.
WORTH_SHARING = 64
# The time between tries for runs whose rows someone has locked.
RETRY_AFTER = 0.02


class GroupCommit(QueuedRecorder):
    def __init__(self, connections: RelayConnections) -> None:
        self._connections, self._loop = connections, asyncio.get_running_loop()
        self.writers = [Service(f"recorder {number + 1}") for number in range(WRITERS)]
        self._arrived: deque[Entry] = deque()
        # By function and incarnation. The one that has waited longest comes first.
        self._groups: dict[tuple[str, str], list[Entry]] = {}
        self._locked: list[Entry] = []
        self._locked_since: WeakKeyDictionary[Waiter, float] = WeakKeyDictionary()
        self._is_waking = self._closed = False
        self._busy = 0

    def add(self, entry: Entry) -> None:
        self._arrived.append(entry)
        if self._closed:
            self._refuse_arrivals()
        elif not self._is_waking:
            self._is_waking = True
            with suppress(RuntimeError):  # The relay has gone, and has refused the record.
                self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        for writer in self.writers:
            writer.trigger()

    def close(self) -> None:
        self._closed = True
        for entries in (self._locked, *self._groups.values()):
            self._arrived += entries
        self._locked, self._groups = [], {}
        self._refuse_arrivals()

    def _refuse_arrivals(self) -> None:
        with suppress(IndexError):
            while True:
                give_answers([(self._arrived.popleft()[2], NotWritten.REPLACED)])

    async def turn(self) -> float | None:
        """A writer's turn: it writes one group."""
        if not (entries := self._take_group()):
            return None
        parts = [entries]
        self._busy += 1
        try:
            while parts:
                await self._write(parts)
        except BaseException as error:
            self._fail([entry for part in parts for entry in part], error)
            raise
        finally:
            self._busy -= 1
        return 0

    def _take_group(self) -> list[Entry]:
        self._is_waking, groups = False, self._groups
        for _ in range(len(self._arrived)):
            entry = self._arrived.popleft()
            groups.setdefault((entry[0].function, entry[0].incarnation), []).append(entry)
        if not groups:
            return []
        entries = groups.pop(kind := next(iter(groups)))
        size = len(entries)
        if size > WORTH_SHARING and not self._busy and not groups:
            size = (size + 1) // 2
        size = min(size, MAX_RECORDS)
        while size > 1 and _count_characters(entries[:size]) > MAX_CHARACTERS:
            size //= 2
        if size < len(entries):
            groups[kind] = entries[size:]
        if groups:
            self._wake()
        return entries[:size]

    async def _write(self, parts: list[list[Entry]]) -> None:
        """Write the last part. If the database refuses it, its halves take its place."""
        entries = parts[-1]
        try:
            records = [entry[0] for entry in entries]
            answers = await self._connections.run(write_records(records, wait_for_locks=False))
        except LedgerError as error:
            raise_if_general(error)
            if half := len(entries) // 2:
                parts[-1:] = entries[half:], entries[:half]
                return
            if took_too_long(error):
                raise
            answers = [error]
        parts.pop()
        answered = []
        for entry, answer in zip(entries, answers, strict=True):
            if answer is not NotWritten.LOCKED:
                answered.append((entry[2], answer))
            else:
                self._wait_for_lock(entry)
        give_answers(answered)

    def _wait_for_lock(self, entry: Entry) -> None:
        (record, _, waiter), now = entry, monotonic()
        if now - self._locked_since.setdefault(waiter, now) > tuning.locked_run_timeout:
            error = DatabaseUnavailable(
                f"an open transaction has locked job {record.job_id} for "
                f"{tuning.locked_run_timeout:g} s, so its run can record nothing; end that "
                "transaction, and do not repair a job on its own run.db"
            )
            give_answers([(waiter, error)])
            return
        if not self._locked:
            self._loop.call_later(RETRY_AFTER, self._retry_locked)
        self._locked.append(entry)

    def _retry_locked(self) -> None:
        locked, self._locked = self._locked, []
        for entry in locked:
            self.add(entry)

    def _fail(self, entries: list[Entry], error: BaseException) -> None:
        """In an outage, a record that can be repeated is tried again. The others get the error."""
        is_outage = isinstance(error, DatabaseUnavailable)
        if not isinstance(error, LedgerError):
            error = DatabaseUnavailable(f"the relay could not write the record: {error!r}")
        for entry in entries:
            record, gave_up, waiter = entry
            if is_outage and record.is_repeatable and not gave_up():
                self.add(entry)
            else:
                give_answers([(waiter, copy(error))])


def _count_characters(entries: list[Entry]) -> int:
    return sum([len(value) for entry in entries for value in entry[0].values])
