"""What the relay hands to a destination, and what it expects back."""

import json
import math
from abc import ABC, abstractmethod
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypedDict

from jobledger.core.retry import Backoff
from jobledger.errors import InvalidRequest


class Message(NamedTuple):
    """A published message. `id` is the same on every redelivery; `json` is the payload's text."""

    id: str
    topic: str
    key: str | None
    timestamp: datetime
    json: str

    @property
    def payload(self) -> Any:
        return json.loads(self.json)


class DeliveryOptions(TypedDict, total=False):
    """The keywords that every destination takes."""

    max_attempts: int
    backoff: Backoff
    timeout: float | timedelta


class Destination(ABC):
    """Somewhere that messages are delivered. Subclass it and write `send`."""

    # A try every few minutes for about a day: an exhausted delivery needs an operator.
    max_attempts: int = 300
    backoff: Backoff = Backoff(first=1, factor=2, longest=300)
    timeout: float = 30.0

    def __init__(
        self,
        *,
        max_attempts: int | None = None,
        backoff: Backoff | None = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        if max_attempts is not None:
            self.max_attempts = check_count("max_attempts", max_attempts)
        if backoff is not None:
            if not isinstance(backoff, Backoff):
                raise InvalidRequest(f"backoff must be a Backoff, not {backoff!r}")
            self.backoff = backoff
        if timeout is not None:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
                raise InvalidRequest(f"timeout must be a positive duration, not {timeout!r}")
            self.timeout = seconds

    @abstractmethod
    async def send(self, message: Message) -> None:
        """Return once the other side has acknowledged the message; raise otherwise.

        Called concurrently, but never twice at once for one key, and cancelled at `timeout`.
        """

    async def close(self) -> None:  # noqa: B027
        """Release connections. A later `send` may come on another event loop."""


def check_count(name: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise InvalidRequest(f"{name} must be a whole number of at least 1, not {value!r}")
    return value
