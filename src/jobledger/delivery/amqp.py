"""Messages to an AMQP 0-9-1 exchange, such as RabbitMQ's."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Unpack, cast
from weakref import WeakValueDictionary

from jobledger.checks import check_name
from jobledger.delivery.client import ClientDestination, require_client, split_broker_url
from jobledger.delivery.destination import DeliveryOptions, Message
from jobledger.errors import DeliveryError, InvalidRequest
from jobledger.tracing import trace_headers

if TYPE_CHECKING:
    from aiormq import Channel, Connection

HEARTBEAT_SECONDS = 10


class _LazyChannel:
    """One confirming channel, opened again by the first send that finds it closed."""

    def __init__(self, url: str, timeout: float) -> None:
        from yarl import URL

        self._url = URL(url).with_query({"heartbeat": HEARTBEAT_SECONDS, **URL(url).query})
        self._timeout = timeout
        self._connection: Connection | None = None
        self._channel: Channel | None = None
        self._opening: asyncio.Task[Channel] | None = None
        self.message_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def channel(self) -> Channel:
        if self._connection and self._channel and not self._channel.is_closed:
            # While the broker is short of memory or disk, wait here rather than fill a buffer.
            channel = self._channel
            await self._connection.ready()
            return channel
        if self._opening is None or self._opening.done():
            # All waiting sends share one attempt, which may outlive them.
            self._opening = asyncio.create_task(self._open())
            self._opening.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._opening)

    async def _open(self) -> Channel:
        from aiormq import Connection

        async with asyncio.timeout(self._timeout):
            await self._disconnect()
            self._connection = Connection(self._url)
            await self._connection.connect()
            channel = await self._connection.channel(publisher_confirms=True, on_return_raises=True)
        self._channel = cast("Channel", channel)
        return self._channel

    async def _disconnect(self) -> None:
        connection, self._connection, self._channel = self._connection, None, None
        if connection:
            await connection.close()

    async def close(self) -> None:
        if self._opening:
            self._opening.cancel()
            await asyncio.wait([self._opening])
        await self._disconnect()


class Amqp(ClientDestination[_LazyChannel]):
    """Publishes each message to an AMQP exchange, such as RabbitMQ's. Needs `jobledger[amqp]`.

        ledger.subscribe("bus", "order.*", Amqp("amqps://broker.example", "events"))

    The routing key is the message's topic, unless you give `routing_key`. You declare the exchange
    and its queues. A message is delivered once the broker confirms it; one that reaches no queue is
    a failed attempt. The other options are those of `Destination`.
    """

    def __init__(
        self,
        url: str,
        exchange: str = "amq.topic",
        *,
        routing_key: str | None = None,
        **options: Unpack[DeliveryOptions],
    ) -> None:
        require_client("aiormq", extra="amqp")
        from aiormq import spec

        parts = split_broker_url(url, "amqp", "amqps")
        super().__init__(parts.address, parts.passwords, **options)
        self._url = url
        self._exchange = exchange and check_name("exchange", exchange)
        self._routing_key = routing_key and check_name("routing_key", routing_key)
        try:
            spec.Basic.Publish(exchange=exchange)
        except ValueError as error:
            raise InvalidRequest(f"{exchange!r} is not an AMQP exchange name: {error}") from error
        with suppress(ValueError):
            self._new_client()
            return
        raise InvalidRequest("the URL's host is not a valid name or address")

    def _uses_executor(self, loop: asyncio.AbstractEventLoop) -> bool:
        # The client loads its certificates there.
        return self._url.lower().startswith("amqps") or super()._uses_executor(loop)

    def _new_client(self) -> _LazyChannel:
        return _LazyChannel(self._url, self.timeout)

    async def _deliver(self, client: _LazyChannel, message: Message) -> None:
        import aiormq

        headers: dict[str, Any] = {} if message.key is None else {"jobledger-key": message.key}
        properties = aiormq.spec.Basic.Properties(
            content_type="application/json",
            delivery_mode=2,  # persistent
            message_id=message.id,
            message_type=message.topic,
            timestamp=message.timestamp,
            headers=headers | trace_headers(),
        )
        routing_key = message.topic if self._routing_key is None else self._routing_key
        # The client matches a returned message to its publish by ID. If two subscriptions had one
        # ID in flight at once, one of them would take an unroutable message for delivered.
        async with client.message_locks.setdefault(message.id, asyncio.Lock()):
            channel = await client.channel()
            publishing = channel.basic_publish(
                message.json.encode(),
                exchange=self._exchange,
                routing_key=routing_key,
                properties=properties,
                mandatory=True,
                wait=False,  # for the socket to drain; the confirm is still awaited
            )
            try:
                # Run it as a task of the channel, so that it fails when the channel closes. In
                # aiormq 6, a publish that is queued to write would otherwise wait for ever.
                await channel.create_task(publishing)
            except aiormq.exceptions.PublishError:
                raise DeliveryError(
                    f"unroutable: bind a queue to exchange {self._exchange!r} for {routing_key!r}"
                ) from None
