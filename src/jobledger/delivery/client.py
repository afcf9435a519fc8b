"""What the built-in destinations share: a client per event loop, and errors without secrets."""

import asyncio
import importlib
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Generic, Protocol, TypeVar, Unpack
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from jobledger.delivery.destination import DeliveryOptions, Destination, Message
from jobledger.delivery.own_loop import OwnLoop
from jobledger.errors import DeliveryError, InvalidRequest


class Closable(Protocol):
    async def close(self) -> None: ...


Client = TypeVar("Client", bound=Closable)


class ClientDestination(Destination, Generic[Client]):
    """A destination on a client library, whose own exceptions never leave `send`."""

    def __init__(
        self, address: str, secrets: Iterable[str | None] = (), **options: Unpack[DeliveryOptions]
    ) -> None:
        super().__init__(**options)
        self._address = address
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        # Both are keyed by the event loop that calls `send`.
        self._clients: dict[asyncio.AbstractEventLoop, Client] = {}
        self._own_loops: dict[asyncio.AbstractEventLoop, OwnLoop] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._address})"

    @abstractmethod
    def _new_client(self) -> Client:
        """A client for the running loop, not yet connected."""

    @abstractmethod
    async def _deliver(self, client: Client, message: Message) -> None: ...

    def _explain(self, error: BaseException) -> str:
        return self._without_secrets(f"{type(error).__name__}: {error}")

    def _without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _uses_executor(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Whether its client would need that loop's executor, which handlers can fill."""
        import uvloop

        # asyncio resolves host names in its executor. A relay's own loop is a uvloop, which does
        # not.
        return not isinstance(loop, uvloop.Loop)

    async def send(self, message: Message) -> None:
        loop = asyncio.get_running_loop()
        if loop not in self._clients and loop not in self._own_loops and self._uses_executor(loop):
            self._own_loops[loop] = OwnLoop()
        own, sending = self._own_loops.get(loop), self._send(loop, message)
        await (own.run(sending) if own else sending)

    async def _send(self, loop: asyncio.AbstractEventLoop, message: Message) -> None:
        try:
            if loop not in self._clients:
                self._clients[loop] = self._new_client()
            return await self._deliver(self._clients[loop], message)
        except DeliveryError as error:
            failure = DeliveryError(
                f"{self!r}: {error}",
                error.retry_after,
                slow_down=error.slow_down,
                pause=error.pause,
            )
        except Exception as error:
            failure = DeliveryError(f"{self!r}: {self._explain(error)}")
        except asyncio.CancelledError:
            # A closing client cancels what waits on it. Only the caller's own cancel is passed on.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            failure = DeliveryError(f"{self!r}: the connection closed before an acknowledgement")
        # Raised out here so that the client's exception, which may quote the URL, is not chained.
        raise failure

    async def close(self) -> None:
        loop = asyncio.get_running_loop()
        if (own := self._own_loops.pop(loop, None)) is None:
            return await self._close(loop)
        try:
            await own.run(self._close(loop))
        finally:
            own.stop()

    async def _close(self, loop: asyncio.AbstractEventLoop) -> None:
        if client := self._clients.pop(loop, None):
            # No acknowledged message depends on a clean close, so do not wait long for a dead peer.
            with suppress(Exception):
                await asyncio.wait_for(client.close(), min(self.timeout, 5))


def require_client(module: str, extra: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise InvalidRequest(
            f"this destination needs {module}: pip install 'jobledger[{extra}]'"
        ) from error


class Url(SplitResult):
    @property
    def address(self) -> str:
        """The part that is safe to show."""
        return f"{self.scheme}://{self.netloc.rpartition('@')[2]}"

    @property
    def passwords(self) -> list[str]:
        password = self.password or ""
        in_query = [value for name, value in parse_qsl(self.query) if "password" in name]
        return [password, unquote(password), *in_query]


def split_url(url: str, *schemes: str) -> Url:
    """Check a URL. No error quotes it, since any part of a malformed one may be a password."""
    if not isinstance(url, str):
        raise InvalidRequest(f"the URL must be a string, not {type(url).__name__}")
    if not url.lower().startswith(tuple(f"{scheme}://" for scheme in schemes)):
        raise InvalidRequest("the URL must start with " + " or ".join(f"{s}://" for s in schemes))
    if " " in url or not url.isprintable():
        raise InvalidRequest("the URL holds a space or a control character: remove or encode it")
    with suppress(ValueError):
        parts = Url(*urlsplit(url))
        if parts.port != 0 and (parts.path if parts.scheme == "unix" else parts.hostname):
            return parts
    raise InvalidRequest(
        "the URL has no valid host and port; in a password, percent-encode / ? # [ ] and @"
    )


def split_broker_url(url: str, *schemes: str) -> Url:
    parts = split_url(url, *schemes)
    if "@" in parts.path + parts.query + parts.fragment:
        # The start of such a password would be taken for the host and port, and shown in errors.
        raise InvalidRequest("the URL has an @ after its host: percent-encode the password")
    return parts
