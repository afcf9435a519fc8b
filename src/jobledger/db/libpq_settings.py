"""A URL, or the arguments of a driver's `connect`, as the settings that libpq takes."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from jobledger.errors import InvalidRequest

if TYPE_CHECKING:
    from sqlalchemy import URL

# It never quotes the URL, which may hold a password.
_INVALID = (
    "the database URL is not valid; expected postgresql://user:password@host:port/database, with "
    "any @, / or % in the password written as %40, %2F or %25, or embedded:DIRECTORY"
)
# These shape a driver's own objects, and say nothing of where or how it connects.
_DRIVERS_OWN = {
    *("autocommit", "context", "cursor_factory", "prepare_threshold", "row_factory"),  # psycopg
    "connection_factory",  # psycopg2
    *("command_timeout", "connection_class", "loop", "record_class"),  # asyncpg
    *("max_cacheable_statement_size", "max_cached_statement_lifetime", "statement_cache_size"),
    *("async_fallback", "prepared_statement_cache_size", "prepared_statement_name_func"),
    "tcp_keepalive",  # pg8000
}


def cannot_carry(what: str, fix: str = "") -> InvalidRequest:
    return InvalidRequest(
        f"the ledger opens its own connections, and cannot copy the engine's {what}; "
        f"{fix}{', or ' if fix else ''}give Ledger(...) a postgresql:// URL in place of the engine"
    )


def from_text(url: str) -> dict[str, str]:
    url = re.sub(r"^postgres(ql)?\+\w+:", "postgresql:", url)
    url = re.sub(r"([?&])ssl=", r"\1sslmode=", url)  # asyncpg's name for it
    try:
        settings = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except (psycopg.ProgrammingError, UnicodeError):
        raise InvalidRequest(_INVALID) from None
    # With an unescaped @ or / in the password, its tail would be read as a host or a port, and then
    # appear in errors.
    if re.match(r"\w+://[^?@/]*[@/][^?@]*@", url) or not re.fullmatch(
        r"[\d,]*", settings.get("port", "") + settings.get("connect_timeout", "")
    ):
        raise InvalidRequest(_INVALID)
    return settings


def check_backend(url: "URL") -> None:
    if (backend := url.get_backend_name()) not in ("postgresql", "postgres"):
        raise InvalidRequest(f"the database is {backend}; jobledger needs PostgreSQL")


def from_url(url: "URL") -> dict[str, str]:
    from sqlalchemy.dialects.postgresql import psycopg2

    check_backend(url)
    dialect: Any = psycopg2.dialect
    _, given = dialect().create_connect_args(url)
    # Other drivers' own options mean nothing to libpq.
    given = {"sslmode" if name == "ssl" else name: value for name, value in given.items()}
    return {name: str(given[name]) for name in given.keys() & _known_to_libpq()}


def from_arguments(positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, str]:
    """For psycopg, psycopg2, asyncpg and pg8000. Refuses an argument that libpq has no form of."""
    settings: dict[str, Any] = {}
    given = {name: value for name, value in keywords.items() if value is not None}
    for text in filter(None, [*positional, given.pop("dsn", None), given.pop("conninfo", None)]):
        settings |= from_text(text)
    for name, value in given.items():
        if name not in _DRIVERS_OWN:
            settings |= _translate(name, value)
    if unknown := settings.keys() - _known_to_libpq():
        raise cannot_carry(f"connect argument {min(unknown)!r}", "leave that out")
    return {name: _as_text(value) for name, value in settings.items()}


def _translate(name: str, value: Any) -> Mapping[str, Any]:
    match name:
        case "database":
            return {"dbname": value}
        case "timeout" | "connect_timeout":
            return {"connect_timeout": math.ceil(float(value))}
        case "ssl" | "ssl_context":
            from jobledger.db.tls import tls_settings

            return tls_settings(name, value)
        case "direct_tls":
            return {"sslnegotiation": "direct"} if value else {}
        case "server_settings" | "startup_params":
            return _as_options(value)
        case "host" | "unix_sock" if found := re.fullmatch(r"(/.*)/\.s\.PGSQL\.(\d+)", str(value)):
            return {"host": found[1], "port": found[2]}
    return {name: value}


def with_setting(settings: Mapping[str, str], name: str, value: str) -> str:
    """The `options` of these settings, with one more server setting added."""
    given = settings.get("options", os.environ.get("PGOPTIONS", ""))
    return f"{given} {_as_options({name: value})['options']}".strip()


def _as_options(server_settings: Mapping[str, Any]) -> dict[str, str]:
    options = [
        "-c " + re.sub(r"([\s\\])", r"\\\1", f"{name}={_as_text(value)}")
        for name, value in server_settings.items()
        # The ledger sets these two itself, and an older pooler takes no options at all.
        if name not in ("application_name", "client_encoding")
    ]
    return {"options": " ".join(options)} if options else {}


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_as_text, value))
    if isinstance(value, bytes):
        return value.decode()
    return str(int(value) if isinstance(value, bool) else getattr(value, "value", value))


def _known_to_libpq() -> set[str]:
    return {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
