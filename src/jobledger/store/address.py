"""Where the database is, and how to open a connection to it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import psycopg
from psycopg.conninfo import conninfo_to_dict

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
_EXPECTED = "postgresql://user:password@host/database or embedded:DIRECTORY"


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
            source = self.revive()
        self.settings = _DEFAULTS | _settings(source) | {"client_encoding": "utf8"}

    def revive(self) -> str:
        """Start or join the embedded server."""
        from jobledger.store.embedded import connect_url

        return connect_url(self.embedded) if self.embedded else ""

    def options(self, tag: str, **more: Any) -> dict[str, Any]:
        """Keywords for psycopg's `connect`. Recovery finds a dead relay's backends by the tag."""
        name = f"jobledger {tag}".strip()
        return {**self.settings, "application_name": name, "prepare_threshold": None, **more}

    @contextmanager
    def connecting(self) -> Iterator[None]:
        try:
            yield
        except psycopg.OperationalError as error:
            if self.embedded:
                self.revive()
            raise DatabaseUnavailable(f"cannot connect to the database: {error}") from None


def _settings(source: Any) -> dict[str, Any]:
    if isinstance(source, dict):
        return source
    if isinstance(source, str):
        return _parse(source)
    if hasattr(source, "render_as_string"):
        return _parse(source.render_as_string(hide_password=False))
    if not hasattr(source, "dialect"):
        raise InvalidRequest(f"expected a URL or an engine, not a {type(source).__name__}")
    if source.dialect.name != "postgresql":
        raise InvalidRequest(f"the engine is for {source.dialect.name}; jobledger needs PostgreSQL")
    if not source.dialect.is_async and source.dialect.driver in ("psycopg", "psycopg2"):
        # A live connection also knows what came from connect_args or a creator.
        with source.connect() as connection:
            driver = connection.connection.driver_connection
            found = _parse(driver.info.dsn if source.driver == "psycopg" else driver.dsn)
            return found | {"password": driver.info.password}
    return _settings(source.url)


def _parse(url: str) -> dict[str, Any]:
    url = re.sub(r"^postgres(ql)?\+\w+:", "postgresql:", url)
    url = re.sub(r"([?&])ssl=", r"\1sslmode=", url)  # asyncpg's name for it
    try:
        return dict(conninfo_to_dict(url))
    except psycopg.ProgrammingError:
        # The parser's own message would quote the URL, password and all.
        raise InvalidRequest(f"the database URL is not valid; expected {_EXPECTED}") from None
