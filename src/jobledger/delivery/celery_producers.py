"""The connections of a `Celery` destination. Its client blocks, so each send borrows a thread."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, LifoQueue
from typing import Any

from jobledger.clock import monotonic
from jobledger.db.own_threads import in_own_thread

log = logging.getLogger("jobledger.delivery")

# How often to check whether a RabbitMQ alarm has ended, in seconds.
POLL = 0.1
MAX_KEPT_PUBLISHES = 1000


class Link:
    """One connection, with its producer."""

    def __init__(self, connection: Any) -> None:
        # One try at each of the app's failover URLs.
        connection.ensure_connection(max_retries=max(len(connection.alt) - 1, 0), interval_start=0)
        self.producer = connection.Producer(auto_declare=False)
        self.amqp = connection.connection if connection.transport.driver_name == "py-amqp" else None
        self._known_queues: set[str] = set()

    def finds_queue(self, name: str) -> bool:
        """Whether RabbitMQ has it, with whatever type and arguments."""
        from amqp.exceptions import NotFound

        if self.amqp is not None and name not in self._known_queues:
            # A refusal closes its channel.
            with suppress(NotFound), self.amqp.channel() as channel:
                channel.queue_declare(name, passive=True)
                self._known_queues.add(name)
        return name in self._known_queues

    def drop(self) -> None:
        with suppress(Exception):
            self.producer.connection.collect()


class Producers:
    """A pool of connections, each used by one thread at a time.

    When RabbitMQ is short of memory or disk (an alarm), it stops reading from connections that
    publish, and accepts their messages once the alarm ends. To publish again would make copies. So
    a blocked connection is kept open, and nothing more is published until the alarm is over.
    """

    def __init__(self, new_connection: Callable[[], Any], size: int, timeout: float) -> None:
        self._new_connection, self._timeout = new_connection, timeout
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="jobledger-celery")
        self._idle: LifoQueue[Link] = LifoQueue()
        self._blocked: set[Link] = set()
        # By message ID, the publishes that outlasted their attempt in an alarm.
        self._kept: dict[str, Future[None]] = {}
        self._closing = threading.Event()

    async def run(self, message_id: str, publish: Callable[[Link], None]) -> None:
        while self._blocked:
            await asyncio.sleep(POLL)
        work = self._kept.pop(message_id, None)
        if work is None or (work.done() and work.exception()):
            work = self._threads.submit(self._run_in_thread, publish)
        try:
            await asyncio.wrap_future(work)
        except asyncio.CancelledError:
            if not work.cancel() and self._blocked:
                self._kept[message_id] = work
                if len(self._kept) > MAX_KEPT_PUBLISHES:  # Other relays took their next attempts.
                    del self._kept[next(iter(self._kept))]
            raise

    def _run_in_thread(self, publish: Callable[[Link], None]) -> None:
        try:
            link = self._idle.get_nowait()
        except Empty:
            link = self._connect()
        try:
            try:
                publish(link)
            except Exception as error:
                is_unconfirmed = isinstance(error.__cause__ or error, TimeoutError)
                if not self._outlast_alarm(link, is_unconfirmed):
                    raise
            else:
                if link in self._blocked:
                    self._outlast_alarm(link, is_unconfirmed=False)
        except Exception:
            # A late confirm on this connection would be taken for the next message's. The idle
            # ones go too: after a broker restart each would cost some message an attempt.
            link.drop()
            self._drop_idle()
            raise
        finally:
            self._blocked.discard(link)
        self._idle.put(link)

    def _connect(self) -> Link:
        link = Link(self._new_connection())

        def on_blocked(_: str) -> None:
            if not self._blocked:
                log.warning("RabbitMQ is short of memory or disk; Celery tasks wait for it")
            self._blocked.add(link)

        if link.amqp is not None:
            link.amqp.on_blocked = on_blocked
            link.amqp.on_unblocked = lambda: self._blocked.discard(link)
        return link

    def _outlast_alarm(self, link: Link, is_unconfirmed: bool) -> bool:
        """Waits for any alarm to end. Returns whether an unconfirmed message is now confirmed."""
        if link.amqp is None or not link.amqp.connected:
            return False
        confirms: list[object] = []
        listeners = link.producer.channel.events["basic_ack"]
        listeners.add(listener := lambda tag, _: confirms.append(tag))
        try:
            with suppress(OSError):  # A write that timed out has not read the broker's notice.
                link.amqp.drain_events(timeout=0)
            deadline = 0.0
            while not self._closing.is_set():
                if link in self._blocked:
                    deadline = monotonic() + self._timeout
                elif confirms or not is_unconfirmed or monotonic() > deadline:
                    break
                with suppress(TimeoutError):
                    link.amqp.drain_events(timeout=POLL)
        finally:
            listeners.discard(listener)
        return is_unconfirmed and bool(confirms)

    def _drop_idle(self) -> None:
        with suppress(Empty):
            while True:
                self._idle.get_nowait().drop()

    async def close(self) -> None:
        def finish() -> None:
            self._threads.shutdown(cancel_futures=True)
            self._drop_idle()

        self._closing.set()
        await in_own_thread(finish)
