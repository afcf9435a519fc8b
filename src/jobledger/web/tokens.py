"""Which token a request carries, and what that token may do."""

import asyncio
import hmac
import os
import re
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from jobledger.admin.access import TOKEN_ACCESSES, TOKEN_PATTERN, digest_of
from jobledger.checks import check_word
from jobledger.clock import monotonic
from jobledger.db.connection import LedgerConnection
from jobledger.db.operation import call, rows_of
from jobledger.errors import DatabaseUnavailable, InvalidRequest
from jobledger.ledger import Ledger
from jobledger.tuning import tuning

MIN_SECRET_CHARACTERS = 16
LOOK_UP_TIMEOUT = 5.0

_INCLUDES = {"repair": ("read", "metrics"), "read": ("metrics",)}


def with_included(access: Iterable[str]) -> frozenset[str]:
    """The accesses, and those that they include."""
    return frozenset(each for word in access for each in (word, *_INCLUDES.get(word, ())))


def check_access(access: str | Iterable[str]) -> frozenset[str]:
    words = [access] if isinstance(access, str) else access
    return with_included(check_word("access", word, *TOKEN_ACCESSES) for word in words)


class Token(NamedTuple):
    """The server's own token has an empty `name` and `digest`. `tasks` is None for every task."""

    name: str
    access: frozenset[str]
    tasks: frozenset[str] | None = None
    digest: bytes = b""

    def reaches(self, tasks: Iterable[str] | None) -> bool:
        """None stands for every task."""
        return self.tasks is None or (tasks is not None and self.tasks.issuperset(tasks))


FULL_ACCESS = Token("", frozenset(TOKEN_ACCESSES))


def check_token(token: str | None) -> str:
    """The token that was given, or else JOBLEDGER_TOKEN."""
    if token is None:
        token = os.environ.get("JOBLEDGER_TOKEN")
    if not isinstance(token, str) or not re.fullmatch(
        rf"[!-~]{{{MIN_SECRET_CHARACTERS},1024}}", token
    ):
        raise InvalidRequest(
            f"the server needs a token of {MIN_SECRET_CHARACTERS} to 1,024 visible ASCII "
            "characters; pass token= or set JOBLEDGER_TOKEN, for example to the output of "
            "`openssl rand -hex 24`"
        )
    if TOKEN_PATTERN.fullmatch(token):
        raise InvalidRequest(
            "the server's own token has full access, so it cannot be one from `jobledger token "
            "create`; set JOBLEDGER_TOKEN to another, such as the output of `openssl rand -hex 24`"
        )
    return token


def matches_secret(given: str, secret: str) -> bool:
    """Compares in constant time, whatever characters were given."""
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def bearer_of(headers: Mapping[str, str]) -> str:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else ""


class Tokens:
    """Looks tokens up, and caches each for a moment.

    It has its own connection and thread, so that requests which fill the pool cannot delay an
    agent's heartbeat.
    """

    def __init__(self, ledger: Ledger, own_token: str | None) -> None:
        self.own_secret, self._database = check_token(own_token), ledger._database
        self._known: dict[bytes, tuple[Token, float]] = {}
        self._thread = ThreadPoolExecutor(1, "jobledger-tokens")
        self._connection: LedgerConnection | None = None
        # After a failed lookup, the queued ones fail at once, and do not each wait for a timeout.
        self._failure, self._failing_until = "", 0.0

    def close(self) -> None:
        self._thread.submit(self._disconnect)

    async def find(self, secret: str) -> Token | None:
        if matches_secret(secret, self.own_secret):
            return FULL_ACCESS
        is_stored = TOKEN_PATTERN.fullmatch(secret)
        return await self.find_by_digest(digest_of(secret)) if is_stored else None

    async def find_by_digest(self, digest: bytes) -> Token | None:
        if not digest:
            return FULL_ACCESS
        return self._recall(digest) or await asyncio.wrap_future(
            self._thread.submit(self._look_up, digest)
        )

    async def wait_until_revoked(self, token: Token) -> None:
        """For requests that stay open. It also returns if the token cannot be checked."""
        try:
            while await self.find_by_digest(token.digest):
                await asyncio.sleep(tuning.token_memory if token.digest else 86400)
        except DatabaseUnavailable:
            return  # The client comes back, and that request reports it.

    def _recall(self, digest: bytes) -> Token | None:
        token, until = self._known.get(digest, (None, 0.0))
        return token if monotonic() < until else None

    def _look_up(self, digest: bytes) -> Token | None:
        if token := self._recall(digest):
            return token
        if (now := monotonic()) < self._failing_until:
            raise DatabaseUnavailable(self._failure)
        self._known.pop(digest, None)
        try:
            rows = self._connect().run(rows_of(call("_find_token", digest)))
        except DatabaseUnavailable as error:
            self._failure, self._failing_until = str(error), monotonic() + tuning.token_memory
            raise
        for name, access, tasks in rows:
            token = Token(name, with_included(access), tasks and frozenset(tasks), digest)
            self._known[digest] = token, now + tuning.token_memory
        return token

    def _connect(self) -> LedgerConnection:
        if self._connection is None or self._connection.address is not self._database.address:
            self._disconnect()
            self._connection = self._database.connection(timeout=LOOK_UP_TIMEOUT)
            weakref.finalize(self, self._connection.close)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
