"""What the relay hands to a destination, and what it expects back."""

import json
from abc import ABC, abstractmethod
from datetime import datetime
from typing import Any, NamedTuple, TypedDict

from jobledger.checks import Duration, check_count, check_seconds
from jobledger.core.retry import Backoff
from jobledger.options import check_backoff


class Message(NamedTuple):
    """A published message, as a destination or a subscribed task receives it."""

    id: str
    """Unique to the message, and the same on every redelivery. Use it to drop repeats."""
    topic: str
    key: str | None
    timestamp: datetime
    """When it was published, in UTC."""
    json: str
    """The payload as JSON text."""

    @property
    def payload(self) -> Any:
        """The payload, decoded to plain JSON values."""
        return json.loads(self.json)


class DeliveryOptions(TypedDict, total=False):
    """The keywords that every destination takes."""

    max_attempts: int
    backoff: Backoff | Duration
    timeout: Duration


class Destination(ABC):
    """Somewhere that a subscription delivers messages. Subclass it and write `send`.

        class SearchIndex(Destination):
            async def send(self, message: Message) -> None:
                await index.put(message.id, message.payload)

    Every destination takes three keywords, which a subclass can also set as class attributes:
    `max_attempts` (300), `backoff` (from 1 s, doubling up to 5 min) and the `timeout` of one
    attempt (30 s).
    """

    # About a day of tries, since a delivery that runs out of attempts needs an operator.
    max_attempts: int = 300
    backoff: Backoff = Backoff(first=1, factor=2, longest=300)
    timeout: float = 30.0

    def __init__(
        self,
        *,
        max_attempts: int | None = None,
        backoff: Backoff | Duration | None = None,
        timeout: Duration | None = None,
    ) -> None:
        if max_attempts is not None:
            self.max_attempts = check_count("max_attempts", max_attempts)
        if backoff is not None:
            self.backoff = check_backoff(backoff)
        if timeout is not None:
            self.timeout = check_seconds("timeout", timeout, positive=True)

    @abstractmethod
    async def send(self, message: Message) -> None:
        """Deliver the message, and return once the other side has acknowledged it.

        Any exception is a failed attempt; raise DeliveryError to say when to try again. Calls run
        concurrently on the relay's event loop, but one at a time for each key. A call is cancelled
        after `timeout`.
        """

    async def close(self) -> None:  # noqa: B027
        """Release connections when the relay stops. A later `send` may be on another event loop."""
