"""Signed HTTP requests in the Standard Webhooks format."""

from __future__ import annotations

import asyncio
import base64
import hmac
import io
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC
from typing import TYPE_CHECKING, Unpack
from urllib.parse import quote

from jobledger.core.retry import Backoff
from jobledger.delivery.client import ClientDestination, require_client, split_broker_url, split_url
from jobledger.delivery.destination import DeliveryOptions, Message
from jobledger.errors import DeliveryError, InvalidRequest
from jobledger.tracing import trace_headers

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession
    from yarl import URL

MAX_SINGLE_WRITE = 1024 * 1024
MAX_RESPONSE_BYTES = 64 * 1024
MAX_RESPONSE_SECONDS = 1.0
MAX_RETRY_AFTER = 24 * 3600.0
MIN_SECRET_BYTES = 24


class Webhook(ClientDestination["ClientSession"]):
    """POSTs each message to `url`, signed as a Standard Webhook. Needs `jobledger[webhook]`.

        ledger.subscribe("partner", "order.*", Webhook(url, secret=secret))

    - `secret`: make one with `echo whsec_$(openssl rand -base64 32)`. To replace it, pass `[new,
      old]` until the receiver has switched.
    - `proxy`: the URL of an HTTP proxy.

    A message is delivered on any 2xx status. A 429 slows the whole subscription down, and a 410
    pauses it. The other options are those of `Destination`, but the default is 16 attempts over
    about three days.
    """

    max_attempts = 16
    backoff = Backoff(first=5, factor=3, longest=10 * 3600, jitter=0.1)

    def __init__(
        self,
        url: str,
        *,
        secret: str | Sequence[str],
        proxy: str | None = None,
        **options: Unpack[DeliveryOptions],
    ) -> None:
        require_client("aiohttp", extra="webhook")
        super().__init__(split_url(url, "https", "http").address, **options)
        self._url = _request_url(url)
        self._proxy = None if proxy is None else _proxy_url(proxy)
        secrets = secret if isinstance(secret, list | tuple) and secret else [secret]
        self._signing_keys = [_signing_key(each) for each in secrets]

    def _new_client(self) -> ClientSession:
        import aiohttp

        return aiohttp.ClientSession(
            # The relay bounds concurrency. Many servers drop an idle connection after five seconds,
            # and a request that races with that would cost an attempt.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(total=self.timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def _deliver(self, client: ClientSession, message: Message) -> None:
        body = (
            f'{{"type":"{message.topic}","timestamp":"{message.timestamp.isoformat()}",'
            f'"data":{message.json}}}'
        ).encode()
        data = body if len(body) <= MAX_SINGLE_WRITE else io.BytesIO(body)
        async with client.post(
            self._url,
            data=data,
            headers=self._headers(message, body),
            allow_redirects=False,
            proxy=self._proxy,
        ) as response:
            await _discard_body(response)
        if not 200 <= response.status < 300:
            # Only the status is reported: the rest of an answer often repeats the URL.
            hint = " (redirects are not followed)" if 300 <= response.status < 400 else ""
            wait = _retry_after(response.headers.get("Retry-After", ""))
            raise DeliveryError(
                f"answered {response.status}{hint}",
                retry_after=wait,
                # These are about the receiver, and not about this message.
                slow_down=response.status == 429 or (response.status == 503 and wait is not None),
                pause=response.status == 410,
            )

    def _headers(self, message: Message, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))
        signed = f"{message.id}.{now}.".encode() + body
        digests = (hmac.digest(key, signed, "sha256") for key in self._signing_keys)
        headers = {
            "content-type": "application/json",
            "user-agent": "jobledger",
            "webhook-id": message.id,
            "webhook-timestamp": now,
            "webhook-signature": " ".join(f"v1,{base64.b64encode(d).decode()}" for d in digests),
            **trace_headers(),
        }
        if message.key is not None:
            headers["jobledger-key"] = quote(message.key, safe=":/")
        return headers

    def _explain(self, error: BaseException) -> str:
        import aiohttp

        if isinstance(error, TimeoutError):
            return f"no answer within {self.timeout:g} s"
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return f"the proxy answered {error.status}"
        # A failure to connect names only the host. Other errors quote the URL or the answer.
        if isinstance(error, aiohttp.ClientConnectorError):
            return super()._explain(error)
        return f"no valid HTTP answer ({type(error).__name__})"


def _request_url(url: str) -> URL:
    from yarl import URL

    with suppress(ValueError):
        normalised = URL(url)
        # Sent as written where it can be: normalising would break a signed query string.
        return URL(url, encoded=True) if url.isascii() else normalised
    raise InvalidRequest("the URL's host is not a valid name or address")


def _proxy_url(url: str) -> URL:
    try:
        split_broker_url(url, "http", "https")
        return _request_url(url)
    except InvalidRequest as error:
        cause = str(error)
    raise InvalidRequest(f"proxy: {cause}")


def _signing_key(secret: object) -> bytes:
    if isinstance(secret, str):
        with suppress(ValueError):
            text = secret.removeprefix("whsec_")
            key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
            if len(key) >= MIN_SECRET_BYTES:
                return key
    raise InvalidRequest(
        f"the webhook secret must be whsec_ and the base64 of at least {MIN_SECRET_BYTES} bytes; "
        "make one with: echo whsec_$(openssl rand -base64 32)"
    )


async def _discard_body(response: ClientResponse) -> None:
    """Read a short body so that the connection can be used again. The status alone decides."""
    if not response.content.is_eof():
        with suppress(Exception):
            async with asyncio.timeout(MAX_RESPONSE_SECONDS):
                await response.content.readexactly(MAX_RESPONSE_BYTES)


def _retry_after(header: str) -> float | None:
    """The wait that a Retry-After header asks for, as seconds or as a date."""
    from email.utils import parsedate_to_datetime

    try:
        if header.strip().isdigit():
            wait = float(header)
        else:
            moment = parsedate_to_datetime(header)
            wait = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
    return min(max(wait, 0), MAX_RETRY_AFTER)
