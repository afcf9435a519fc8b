"""Entries in a Redis stream."""

import asyncio
import re
from collections import deque
from typing import Any, Unpack

from jobledger.checks import check_count, check_name
from jobledger.delivery.client import ClientDestination, require_client, split_broker_url
from jobledger.delivery.destination import DeliveryOptions, Message
from jobledger.errors import InvalidRequest
from jobledger.tracing import trace_headers

PIPELINE_CHARACTERS = 4 * 1024 * 1024


class _Pipeliner:
    """Sends the commands that wait together in one round trip; each caller gets its own reply."""

    def __init__(self, url: str, timeout: float) -> None:
        from redis.asyncio import Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff

        self.redis = Redis.from_url(
            url, retry=Retry(NoBackoff(), 0), socket_timeout=timeout, socket_connect_timeout=timeout
        )
        self._waiting: deque[tuple[list[str], asyncio.Future[Any]]] = deque()
        self._sender: asyncio.Task[None] | None = None

    async def execute(self, command: list[str]) -> None:
        future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._waiting.append((command, future))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_waiting())
        if isinstance(reply := await future, Exception):
            raise reply

    async def _send_waiting(self) -> None:
        from redis import ReadOnlyError

        while self._waiting:
            pipeline = self.redis.pipeline(transaction=False)
            futures, size = [], 0
            while self._waiting and size < PIPELINE_CHARACTERS:
                command, future = self._waiting.popleft()
                if not future.cancelled():
                    pipeline.execute_command(*command)
                    futures.append(future)
                    size += len(command[-1])
            replies: list[Any] = [ConnectionError("closed before Redis replied")] * len(futures)
            try:
                replies = await pipeline.execute(raise_on_error=False)
                if any(isinstance(reply, ReadOnlyError) for reply in replies):
                    # The server has become a replica. A new connection reaches the new primary.
                    await self.redis.connection_pool.disconnect()
            except Exception as error:
                replies = [error] * len(futures)
            finally:
                for future, reply in zip(futures, replies, strict=True):
                    if not future.cancelled():
                        future.set_result(reply)

    async def close(self) -> None:
        while self._waiting:
            self._waiting.pop()[1].cancel()
        if self._sender:
            self._sender.cancel()
            await asyncio.wait([self._sender])
        await self.redis.aclose()


class RedisStream(ClientDestination[_Pipeliner]):
    """Appends each message to the Redis stream named `stream`. Needs `jobledger[redis]`.

        ledger.subscribe("feed", "order.*", RedisStream("redis://cache.example/0", "orders"))

    An entry has the fields `id`, `topic`, `key` (if any), `timestamp` and `data`. With `maxlen`,
    Redis trims the stream to about that many entries, read or not. The other options are those of
    `Destination`.
    """

    def __init__(
        self,
        url: str,
        stream: str,
        *,
        maxlen: int | None = None,
        **options: Unpack[DeliveryOptions],
    ) -> None:
        require_client("redis", extra="redis")
        parts = split_broker_url(url, "redis", "rediss", "unix")
        # The client would quietly write to database 0.
        if parts.scheme != "unix" and not re.fullmatch(r"/?[0-9]*/?", parts.path):
            raise InvalidRequest("the path of a Redis URL must be a database number, such as /0")
        super().__init__(parts.address, parts.passwords, **options)
        self._url = url
        trim = [] if maxlen is None else ["MAXLEN", "~", str(check_count("maxlen", maxlen))]
        self._xadd = ["XADD", check_name("stream", stream), *trim, "*"]
        try:
            pool = self._new_client().redis.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # checks the options, connects nowhere
            return
        except Exception as error:
            cause = self._explain(error)
        raise InvalidRequest(f"the Redis URL has a bad option: {cause}")

    def _new_client(self) -> _Pipeliner:
        return _Pipeliner(self._url, self.timeout)

    async def _deliver(self, client: _Pipeliner, message: Message) -> None:
        command = [*self._xadd, "id", message.id, "topic", message.topic]
        if message.key is not None:
            command += "key", message.key
        for field in trace_headers().items():
            command += field
        command += "timestamp", message.timestamp.isoformat(), "data", message.json
        await client.execute(command)
