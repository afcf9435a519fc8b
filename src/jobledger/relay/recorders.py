"""How a run's records get written. The handler waits until its record is durable."""

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Protocol, TypeAlias

from jobledger.db.database import Database
from jobledger.engine.record.records import Record, write_records
from jobledger.tuning import tuning

# Gets the record's answer, a `NotWritten`, or an error.
Waiter: TypeAlias = asyncio.Future[Any] | Callable[[Any], object]
# The function says whether the run has given up waiting for a database that is away.
Entry: TypeAlias = tuple[Record, Callable[[], bool], Waiter]


class Recorder(Protocol):
    def write(self, record: Record, gave_up: Callable[[], bool]) -> Any: ...
    def awrite(self, record: Record, gave_up: Callable[[], bool]) -> Any:
        """Returns an awaitable."""


class DirectRecorder:
    """Writes each record with its own statement. For a test's drain, and for forks."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, record: Record, gave_up: object) -> Any:
        writing = write_records([record], wait_for_locks=True)
        return self._database.run(writing, timeout=tuning.statement_timeout)[0]

    async def awrite(self, record: Record, gave_up: object) -> Any:
        writing = write_records([record], wait_for_locks=True)
        return (await self._database.arun(writing, timeout=tuning.statement_timeout))[0]


class QueuedRecorder(ABC):
    """Hands each record to another thread, which answers it later."""

    @abstractmethod
    def add(self, entry: Entry) -> None:
        """From any thread."""

    def write(self, record: Record, gave_up: Callable[[], bool]) -> Any:
        answers: SimpleQueue[Any] = SimpleQueue()
        self.add((record, gave_up, answers.put))
        return answers.get()

    def awrite(self, record: Record, gave_up: Callable[[], bool]) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        self.add((record, gave_up, future))
        return future


def give_answers(answers: Iterable[tuple[Waiter, Any]]) -> None:
    """From any thread. Each event loop is woken once."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[Any]] = defaultdict(list)
    for waiter, answer in answers:
        if callable(waiter):
            waiter(answer)
        else:
            by_loop[waiter.get_loop()].append((waiter, answer))
    for loop, its_answers in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_set_results, its_answers)


def _set_results(answers: list[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, answer in answers:
        if not future.done():
            future.set_result(answer)
