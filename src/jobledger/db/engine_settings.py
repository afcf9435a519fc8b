"""Asks an application's SQLAlchemy engine how it would connect just now.

An engine shows its `connect_args` only to a `do_connect` listener. So we start a connect, and a
listener of ours takes the arguments and ends it before any I/O.
"""

import asyncio
import contextvars
import inspect
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from sqlalchemy import Engine, event

from jobledger.db.libpq_settings import cannot_carry, check_backend, from_arguments, from_text
from jobledger.db.own_threads import start_thread
from jobledger.errors import DatabaseUnavailable, LedgerError

# The dialect that this thread is asking, until our listener is reached.
_asking: contextvars.ContextVar[Any] = contextvars.ContextVar("jobledger_asking", default=None)
_ON_LIBPQ = ("psycopg", "psycopg2")


class _Captured(Exception):
    def __init__(self, positional: list[Any], keywords: dict[str, Any]) -> None:
        # Not in `args`: the pool logs this exception, and they hold the password.
        super().__init__("jobledger has read the engine's settings")
        self.positional, self.keywords = positional, keywords


def ask_engine(engine: Any) -> Future[dict[str, str]]:
    """Start reading the settings, in a thread: the application's listeners may block."""
    engine = getattr(engine, "sync_engine", engine)
    check_backend(engine.url)
    # The listener is never removed: that would break a connect under way in another thread.
    if not event.contains(engine.dialect, "do_connect", _capture):
        event.listen(engine.dialect, "do_connect", _capture, insert=True)

    def ask() -> dict[str, str]:
        if not engine.dialect.is_async:
            return _read(engine)
        from jobledger.db.greenlets import in_greenlet

        return asyncio.run(in_greenlet(_read, engine))

    return start_thread(ask, "jobledger-engine")


def _capture(dialect: Any, record: Any, positional: list[Any], keywords: dict[str, Any]) -> Any:
    if _asking.get() is not dialect:
        return None
    _asking.set(None)
    # Copy them, since SQLAlchemy 2.0 passes the same objects to every connect.
    positional, keywords = list(positional), dict(keywords)
    listeners = list(dialect.dispatch.do_connect)
    for listener in listeners[listeners.index(_capture) + 1 :]:
        if (connection := listener(dialect, record, positional, keywords)) is not None:
            return connection
    if "async_creator_fn" in keywords:
        return dialect.connect(*positional, **keywords)
    raise _Captured(positional, keywords)


def _read(engine: Engine) -> dict[str, str]:
    try:
        try:
            return _from_own_connection(engine)
        except _Captured as captured:
            positional, keywords = captured.positional, captured.keywords
        if callable(password := keywords.get("password")):
            keywords["password"] = _resolve(password())
        return from_arguments(positional, keywords)
    except LedgerError:
        raise
    except Exception as error:
        if _asking.get() is not None and engine.driver not in _ON_LIBPQ:
            raise _refuse_creator(engine) from error
        if isinstance(error, engine.dialect.loaded_dbapi.OperationalError):
            raise DatabaseUnavailable(f"cannot connect to the database: {error}") from None
        # Its text may hold a secret.
        raise DatabaseUnavailable(
            "cannot connect to the database: the engine's creator, do_connect listener or "
            f"connect arguments raised {type(error).__name__}"
        ) from error


def _resolve(password: Any) -> Any:
    if not inspect.isawaitable(password):
        return password
    from jobledger.db.greenlets import wait_on_loop

    return wait_on_loop(password)


def _from_own_connection(engine: Engine) -> dict[str, str]:
    """Raises _Captured, unless the application's own code makes the connection."""
    # From a pool of its own: the caller may hold the engine's last connection.
    pool = engine.pool.recreate()
    _asking.set(engine.dialect)
    try:
        with closing(pool.connect()) as connection:
            if engine.driver not in _ON_LIBPQ:
                raise _refuse_creator(engine)
            driver: Any = connection.driver_connection
            found = from_text(driver.info.dsn if engine.driver == "psycopg" else driver.dsn)
            # Drop the IP address that the driver reached, since a failover may change it.
            if found.get("host") and engine.driver == "psycopg":
                found.pop("hostaddr", None)
            return found | {"password": driver.info.password or ""}
    finally:
        pool.dispose()


def _refuse_creator(engine: Engine) -> LedgerError:
    creator = "async_creator" if engine.dialect.is_async else "creator"
    return cannot_carry(
        f"{creator}, or a do_connect listener that connects, as {engine.driver} does not tell "
        "a connection's settings",
        "pass them as connect_args or set them in a do_connect listener",
    )
