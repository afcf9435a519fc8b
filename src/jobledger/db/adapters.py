"""Runs an operation inside a caller's own transaction: SQLAlchemy's, psycopg's or Django's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from psycopg.rows import tuple_row

from jobledger.db.identity import Identity, after_identity_check
from jobledger.db.operation import Operation, Query, Rows, T, adrive, drive
from jobledger.db.release import Schema
from jobledger.errors import InvalidRequest

_KINDS = {
    "sqlalchemy.orm.session.Session": "session",
    "sqlalchemy.orm.scoping.scoped_session": "session",
    "sqlalchemy.engine.base.Connection": "connection",
    "sqlalchemy.ext.asyncio.session.AsyncSession": "async sqlalchemy",
    "sqlalchemy.ext.asyncio.engine.AsyncConnection": "async sqlalchemy",
    "sqlalchemy.ext.asyncio.scoping.async_scoped_session": "async scoped",
    "psycopg.Connection": "psycopg",
    "psycopg.AsyncConnection": "async psycopg",
    "django.utils.connection.ConnectionProxy": "django",
    "django.db.backends.base.base.BaseDatabaseWrapper": "django",
}
# For each psycopg connection, which database it was found to be on. SQLAlchemy's have `info`.
_notes: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def run(
    operation: Operation[T],
    tx: Any,
    schema: Schema,
    pooled: bool = False,
    own: Identity | None = None,
) -> T:
    """Run it in `tx`. With `own`, raises OtherIdentity unless `tx` is on that database."""
    execute: Callable[[Any, Schema, Query], Rows]
    match kind_of(type(tx)):  # type: ignore[arg-type]
        case "session":
            execute, tx = _on_sqlalchemy, connection_of(tx)
        case "connection":
            execute = _on_sqlalchemy
        case "psycopg":
            execute = _on_psycopg
        case "django":
            execute = _on_django
        case _:
            raise InvalidRequest(
                f"tx is an async {type(tx).__name__}; await the async twin, such as asubmit()"
            )
    if own is not None:
        operation = after_identity_check(own, _notes_of(tx, execute), operation)
    if pooled:
        with _unprepared(tx.connection.driver_connection if execute is _on_sqlalchemy else tx):
            return drive(operation, partial(execute, tx, schema))
    return drive(operation, partial(execute, tx, schema))


async def arun(
    operation: Operation[T],
    tx: Any,
    schema: Schema,
    pooled: bool = False,
    own: Identity | None = None,
) -> T:
    match kind_of(type(tx)):  # type: ignore[arg-type]
        case "async scoped":
            return await arun(operation, tx(), schema, pooled, own)
        case "async sqlalchemy":
            # Through SQLAlchemy: the driver's own connection would escape the transaction.
            result: T = await tx.run_sync(lambda sync: run(operation, sync, schema, pooled, own))
            return result
        case "async psycopg":
            if own is not None:
                operation = after_identity_check(own, _notes.setdefault(tx, {}), operation)
            with _unprepared(tx if pooled else None):
                return await adrive(operation, partial(_on_async_psycopg, tx, schema))
    raise InvalidRequest(
        f"tx is a blocking {type(tx).__name__}; call the blocking twin, such as submit()"
    )


def _notes_of(tx: Any, execute: object) -> dict[Any, Any]:
    if execute is _on_sqlalchemy:
        return tx.info  # type: ignore[no-any-return]
    if execute is _on_django:
        if tx.vendor != "postgresql":
            raise InvalidRequest(f"tx is on {tx.vendor}; it must be on the ledger's PostgreSQL")
        tx.ensure_connection()
        tx = tx.connection
    return _notes.setdefault(tx, {})


@contextmanager
def _unprepared(driver: Any) -> Iterator[None]:
    """Keep psycopg from preparing statements: behind a pooler, the next backend would lack them."""
    threshold = getattr(driver, "prepare_threshold", None)
    if threshold is not None:
        driver.prepare_threshold = None
    try:
        yield
    finally:
        if threshold is not None:
            driver.prepare_threshold = threshold


@cache
def kind_of(tx_type: type) -> str:
    # Compare names, so that this does not have to import SQLAlchemy or Django.
    for ancestor in tx_type.__mro__:
        if kind := _KINDS.get(f"{ancestor.__module__}.{ancestor.__name__}"):
            return kind
    raise InvalidRequest(
        f"tx cannot be a {tx_type.__module__}.{tx_type.__name__}; pass a SQLAlchemy session or "
        "connection, a psycopg connection, or Django's connection"
    )


def connection_of(session: Any) -> Any:
    try:
        return session.connection()
    except import_module("sqlalchemy.exc").UnboundExecutionError:
        raise InvalidRequest(
            "tx is a session with no single bind; pass its connection to the ledger's database, "
            "as in tx=session.connection(bind_arguments={'mapper': Order})"
        ) from None


def _refuse_autocommit(fix: str) -> InvalidRequest:
    return InvalidRequest(
        f"tx is in AUTOCOMMIT mode, so the job would not roll back with your writes; {fix}"
    )


def _on_sqlalchemy(connection: Any, schema: Schema, query: Query) -> Rows:
    dialect = connection.dialect
    if dialect.name != "postgresql":
        raise InvalidRequest(f"tx is on {dialect.name}; it must be on the ledger's PostgreSQL")
    if connection.connection.dbapi_connection.autocommit:
        raise _refuse_autocommit("use an engine without isolation_level='AUTOCOMMIT'")
    sql = schema.render(query.sql)
    if dialect.paramstyle == "numeric_dollar":
        sql %= tuple(f"${n + 1}" for n in range(len(query.params)))
    rows: Rows = connection.exec_driver_sql(sql, query.params).fetchall()
    return rows


def _check_psycopg(connection: psycopg.BaseConnection[Any]) -> None:
    if connection.autocommit and not connection.pgconn.transaction_status:
        raise _refuse_autocommit("submit inside `with connection.transaction():`")


def _on_psycopg(connection: psycopg.Connection[Any], schema: Schema, query: Query) -> Rows:
    _check_psycopg(connection)
    cursor = psycopg.Cursor(connection, row_factory=tuple_row)
    return cursor.execute(schema.render(query.sql), query.params).fetchall()


async def _on_async_psycopg(
    connection: psycopg.AsyncConnection[Any], schema: Schema, query: Query
) -> Rows:
    _check_psycopg(connection)
    cursor = psycopg.AsyncCursor(connection, row_factory=tuple_row)
    await cursor.execute(schema.render(query.sql), query.params)
    return await cursor.fetchall()


def _on_django(connection: Any, schema: Schema, query: Query) -> Rows:
    if connection.get_autocommit():
        raise _refuse_autocommit("submit inside `with transaction.atomic():`")
    with connection.cursor() as cursor:
        cursor.execute(schema.render(query.sql), query.params)
        rows: Rows = cursor.fetchall()
        return rows
