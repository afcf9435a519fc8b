"""Where the database is, and how to open a connection to it."""

import asyncio
import inspect
import math
import os
from collections.abc import Generator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import psycopg

from jobledger.db import embedded
from jobledger.db.libpq_settings import from_text, from_url
from jobledger.db.own_threads import connect_async
from jobledger.errors import DatabaseUnavailable, InvalidRequest, LedgerError

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine
    from sqlalchemy.ext.asyncio import AsyncEngine

Source: TypeAlias = "str | URL | Engine | AsyncEngine"

_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
_ENGINE_TIMEOUT = 30.0
# Advice for when the server refuses an engine's settings, by a phrase in the server's error.
_HINTS = {
    "client certificate": "a client certificate cannot be copied from an SSLContext, so name its "
    "files in PGSSLCERT and PGSSLKEY",
    "startup parameter: options": "the engine's server_settings are sent as options, so use "
    "PgBouncer 1.20 or later, or add options to its ignore_startup_parameters",
}


class Address:
    """Connection settings, from a URL, a SQLAlchemy engine or JOBLEDGER_URL."""

    def __init__(self, source: "Source | dict[str, Any] | None") -> None:
        source = source or os.environ.get("JOBLEDGER_URL")
        if not source:
            raise LedgerError(
                "no database is configured: pass a URL or a SQLAlchemy engine to Ledger(...) or to "
                "ledger.configure(...), or set JOBLEDGER_URL (on the command line, --url)"
            )
        self.embedded: Path | None = None
        if isinstance(source, str) and source.startswith("embedded:"):
            if not (directory := source.removeprefix("embedded:")):
                raise InvalidRequest("embedded: needs a directory, as in embedded:./data")
            self.embedded = Path(directory).expanduser().resolve()
            source = embedded.connect_url(self.embedded)
        self.settings: dict[str, Any] = _DEFAULTS
        self._adopt(_settings(source))
        self.engine: Any = source if hasattr(source, "pool") or callable(source) else None
        # Other places that have been found to lead to the same database.
        self.aliases: set[tuple[str, ...]] = set()
        # Whether a statement has gone unanswered, and so may have left its backend behind.
        self.has_timed_out = False
        # The shortest time that any statement has taken, in seconds.
        self.round_trip = math.inf

    @property
    def is_distant(self) -> bool:
        """Whether it is worth some processor time to save a round trip."""
        return 0.001 < self.round_trip < math.inf

    @property
    def place(self) -> tuple[str, ...]:
        """The server and database. Two different places may still lead to one database."""
        get = self.settings.get
        server = get("service", ""), get("host", ""), get("hostaddr", ""), get("port") or 5432
        return *map(str, server), get("dbname") or get("user", "")

    def require_writable(self) -> None:
        """From now on, skip any host or IP address that is a standby."""
        self.settings.setdefault("target_session_attrs", "read-write")

    def for_sqlalchemy(self) -> "URL":
        from sqlalchemy import URL

        query = {name: str(value) for name, value in self.settings.items()}
        # Apart from the rest, so that printing the URL hides it.
        user, password = query.pop("user", None), query.pop("password", None)
        return URL.create("postgresql+psycopg", user, password, query=query)

    def connect(self, driver: Any, tag: str, **more: Any) -> Generator[Any, Any, Any]:
        """Open a connection; run this with `drive` or `adrive`.

        `tag` goes into `application_name`, by which recovery finds a dead relay's backends.
        """
        options = {
            "application_name": f"jobledger {tag}".strip(),
            "prepare_threshold": None,
            **more,
        }
        used = self.settings | options
        is_async = inspect.iscoroutinefunction(driver.connect)
        connect = partial(connect_async, driver) if is_async else driver.connect
        try:
            try:
                return (yield connect(**used))
            except psycopg.OperationalError:
                if self.engine is None:
                    raise
                # The engine may know a newer password or host, as from a `do_connect` listener.
                answer = _ask(self.engine)
                if is_async:
                    ended = asyncio.gather(asyncio.wrap_future(answer), return_exceptions=True)
                    yield asyncio.wait([ended], timeout=_ENGINE_TIMEOUT)
                    self._adopt(_settings_in(answer, 0))
                else:
                    self._adopt(_settings_in(answer, _ENGINE_TIMEOUT))
                if self.settings | options == used:
                    raise
            return (yield connect(**self.settings | options))
        except psycopg.OperationalError as error:
            if self.embedded:
                embedded.revive(self.embedded)
            hints = [hint for sign, hint in _HINTS.items() if self.engine and sign in str(error)]
            cause = "; ".join([str(error), *hints])
            raise DatabaseUnavailable(f"cannot connect to the database: {cause}") from None

    def _adopt(self, settings: dict[str, Any]) -> None:
        self.settings = self.settings | settings | {"client_encoding": "utf8"}
        if "," in self.settings.get("host", "") + self.settings.get("hostaddr", ""):
            self.require_writable()


def _settings(source: Any) -> dict[str, Any]:
    if isinstance(source, dict):
        return source
    if callable(source):
        return dict(source())
    if isinstance(source, str):
        return from_text(source)
    if hasattr(source, "translate_connect_args"):
        return from_url(source)
    if not hasattr(source, "url") or not hasattr(source, "pool"):
        raise InvalidRequest(f"expected a URL or an engine, not a {type(source).__name__}")
    return _settings_in(_ask(source), _ENGINE_TIMEOUT)


def _ask(engine: Any) -> Future[dict[str, str]]:
    if callable(engine):  # Django's settings.
        answer = Future[dict[str, str]]()
        answer.set_result(engine())
        return answer
    from jobledger.db.engine_settings import ask_engine  # Imports SQLAlchemy.

    return ask_engine(engine)


def _settings_in(answer: Future[dict[str, str]], seconds: float) -> dict[str, str]:
    try:
        return answer.result(seconds)
    except TimeoutError:
        raise DatabaseUnavailable(
            "cannot connect to the database: the engine's creator, do_connect listener or password "
            f"function did not return in {_ENGINE_TIMEOUT:g} s"
        ) from None
