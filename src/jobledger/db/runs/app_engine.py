"""Makes the engine of `run.db` behave as the application's own does."""

import copy
import re
from collections.abc import Callable
from contextlib import closing, suppress
from functools import lru_cache, partial
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.types.json import set_json_dumps, set_json_loads
from sqlalchemy import JSON, Engine, event
from sqlalchemy.engine.events import ConnectionEvents, DialectEvents

from jobledger.errors import InvalidRequest

_POOL_EVENTS = ("checkout", "checkin", "reset", "invalidate", "close")
# SQLAlchemy has already wrapped their listeners so that they return the statement.
_RETURNING = ("before_execute", "before_cursor_execute")
# The modules of listeners that SQLAlchemy adds for a driver or an option, or that run only once.
_BUILT_IN = ("sqlalchemy.engine.create", "sqlalchemy.engine.default", "sqlalchemy.util.langhelpers")
_LEVELS = (
    "DEFAULT", "AUTOCOMMIT", "READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"
)  # fmt: skip
# Reads the session's settings. pg_settings omits custom ones such as `app.tenant`, so those are
# read by name: every such name in the listeners' statements, or that a function in the database
# sets.
_READ_SETTINGS = r"""
select json_object_agg(name, current_setting(name))::text,
    current_setting('idle_in_transaction_session_timeout') <> '0'
from (
    select name from pg_settings where source = 'session' and name not like 'transaction\_%%'
    union
    select name from unnest(%(names)s::text[] || array(
        select found[1] from pg_proc, regexp_matches(
            coalesce(pg_get_function_sqlbody(oid), prosrc),
            '(?:set_config\s*\(\s*''|\mset\s+(?:session\s+)?)(\w+(?:\.\w+)+)', 'gi') found
        where %(has_statements)s and oid >= 16384)) name
    where current_setting(name, true) <> ''
    union
    select 'session_authorization' from pg_stat_get_activity(pg_backend_pid())
    where pg_get_userbyid(usesysid) <> session_user
    union
    select 'role' where current_setting('role') <> 'none') s"""


def engine_options(source: Engine | None) -> dict[str, Any]:
    """For `create_engine`."""
    if source is None:
        return {}
    options = dict(source.get_execution_options())
    level = options.pop("isolation_level", None) or _isolation_level(source)
    return {
        "execution_options": options,
        "echo": source.echo,
        # A run always has a transaction, and with None it is at the database's own level.
        "isolation_level": None if level in ("AUTOCOMMIT", "DEFAULT") else level,
    }


def _isolation_level(source: Engine) -> str:
    """The one that was given to `create_engine`, or else DEFAULT."""
    found: list[str] = []
    dialect: Any = copy.copy(source.dialect)
    dialect.get_isolation_level_values = lambda _: _LEVELS
    dialect.set_isolation_level = lambda _, level: found.append(level)
    for level in _LEVELS:
        # SQLAlchemy asserts that the level it resets to is the default, so try each as the default.
        dialect.default_isolation_level = level
        with suppress(AssertionError):
            dialect.reset_isolation_level(None)
            break
    return found[0]


# psycopg keeps a class for each function that it is given, so an engine's are made once.
@lru_cache(maxsize=16)
def json_adapters(source: Engine | None) -> AdaptersMap | None:
    """For psycopg, with the engine's `json_serializer` and `json_deserializer`."""
    if source is None:
        return None
    dialect: Any = copy.copy(source.dialect)
    dialect.supports_native_json_serialization = False
    dialect.supports_native_json_deserialization = False
    json: Any = JSON()
    dumps, loads = json.bind_processor(dialect), json.result_processor(dialect, None)
    adapters = AdaptersMap(psycopg.adapters)
    # As partials, since psycopg logs a warning for each closure.
    set_json_dumps(partial(dumps), adapters)
    set_json_loads(partial(_load_text, loads), adapters)
    return adapters


def _load_text(loads: Callable[[str], Any], data: str | bytes) -> Any:
    return loads(data if isinstance(data, str) else data.decode())


def copy_listeners(source: Engine | None, target: Engine) -> None:
    connect = []
    if source is not None:
        connect = _own_listeners(source.pool, target.pool, "connect")
        for ours, theirs, names in (
            (target.pool, source.pool, _POOL_EVENTS),
            (target, source, _names_of(ConnectionEvents)),
            (target.dialect, source.dialect, _names_of(DialectEvents) - {"do_connect"}),
        ):
            for name in names:
                for listener in _own_listeners(theirs, ours, name):
                    options: Any = {"retval": True} if name in _RETURNING else {}
                    event.listen(ours, name, listener, **options)
    event.listen(target.pool, "connect", partial(_set_up, connect))


def _names_of(events: type) -> set[str]:
    return {name for name in vars(events) if not name.startswith("_")} - {"dispatch"}


def _own_listeners(theirs: Any, ours: Any, name: str) -> list[Any]:
    """The application's own listeners. One that is set on a class already applies to our engine."""
    shared = list(getattr(ours.dispatch, name))
    return [
        listener
        for listener in getattr(theirs.dispatch, name)
        if listener not in shared and getattr(listener, "__module__", None) not in _BUILT_IN
    ]


def _set_up(listeners: list[Callable[..., object]], connection: Any, record: Any) -> None:
    """Run the `connect` listeners, and record the settings that each run starts from."""
    driver = record.driver_connection
    driver.setup = []
    for listener in listeners:
        try:
            listener(connection, record)
        except psycopg.OperationalError:
            raise
        except Exception as error:
            name = getattr(listener, "__qualname__", repr(listener))
            raise InvalidRequest(
                f"run.db is on psycopg 3, where the engine's connect listener {name} fails with "
                f"{error!r}; make it work there too, or give the ledger the engine's URL instead"
            ) from error
    statements, driver.setup = " ".join(driver.setup), None
    names = "{" + ",".join(re.findall(r"[a-zA-Z_]\w*(?:\.\w+)+", statements)) + "}"
    with closing(connection.cursor()) as cursor:
        cursor.execute(_READ_SETTINGS, {"names": names, "has_statements": bool(statements)})
        driver.settings, has_idle_limit = cursor.fetchone()
        # After a psycopg pipeline, the server does not apply its idle timeout, and a pooler does
        # not release the server connection. So use none with either.
        driver.may_pipeline = bool(driver.backend) and not has_idle_limit
    connection.commit()
