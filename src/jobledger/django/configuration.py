"""What the ledger takes from Django's settings."""

from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from psycopg import IsolationLevel

from jobledger.db.libpq_settings import from_arguments
from jobledger.errors import InvalidRequest

_NAMES = ("schema", "require_tx", "max_value_bytes", "max_value_depth", "modules")


def read_setting() -> dict[str, Any]:
    given = getattr(settings, "JOBLEDGER", {})
    if not isinstance(given, dict):
        raise ImproperlyConfigured("JOBLEDGER must be a dict, such as {'schema': 'jobs'}")
    if unknown := given.keys() - set(_NAMES):
        raise ImproperlyConfigured(
            f"JOBLEDGER has no option {min(unknown)!r}; there are {', '.join(_NAMES)}"
        )
    if isinstance(given.get("modules"), str):
        raise ImproperlyConfigured("JOBLEDGER['modules'] must be a list of modules' names")
    return given


def connection_settings() -> dict[str, str]:
    """The libpq settings. They are read again after a failed connect, so a password may rotate."""
    wrapper = connections.create_connection(DEFAULT_DB_ALIAS)
    if wrapper.vendor != "postgresql":
        raise InvalidRequest(
            f"the default database is {wrapper.vendor}; jobledger needs PostgreSQL"
        )
    return from_arguments([], wrapper.get_connection_params())


def owner_role() -> str | None:
    """`assume_role`, which owns the ledger as it does Django's tables."""
    return _options().get("assume_role")


def isolation_level() -> str:
    level = _options().get("isolation_level", IsolationLevel.READ_COMMITTED)
    is_postgres = level in list(IsolationLevel)
    return IsolationLevel(level).name.replace("_", " ") if is_postgres else "READ COMMITTED"


def _options() -> dict[str, Any]:
    return dict(connections.settings[DEFAULT_DB_ALIAS]["OPTIONS"])
