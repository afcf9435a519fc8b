"""Pointing an application's own Ledger at a test's schema, or at its transaction."""

import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from jobledger.db.address import Source
from jobledger.db.greenlets import in_greenlet, wait_on_loop
from jobledger.db.migrate import drop_schema
from jobledger.db.runs.sessions import Sessions
from jobledger.errors import InvalidRequest
from jobledger.ledger import Ledger
from jobledger.testing.transaction import TestTransaction, is_async


@contextmanager
def temporary_ledger(ledger: Ledger, url: Source) -> Iterator[Ledger]:
    """For the block, point the ledger at a new, migrated schema in the database at `url`.

        with temporary_ledger(ledger, url):
            charge.submit(42)

    Afterwards the schema is dropped, and the ledger has its own database again.
    """
    database = ledger._database
    source, schema = database.source, database.schema
    database.schema = fresh = f"jobledger_test_{uuid.uuid4().hex[:12]}"
    with ExitStack() as undo:
        undo.callback(setattr, database, "schema", schema)
        undo.callback(ledger._store.configure, source)
        ledger.configure(url)
        ledger.migrate()
        undo.callback(drop_schema, database.address, fresh)
        yield ledger


@contextmanager
def inside(ledger: Ledger, tx: Any) -> Iterator[None]:
    """For the block, make calls that take no `tx`, such as `job.result()`, work in this one.

    with inside(ledger, tx):
        assert job.snapshot().state == "done"
    """
    with use_transaction(ledger, tx, can_await=False):
        yield


@asynccontextmanager
async def ainside(ledger: Ledger, tx: Any) -> AsyncIterator[None]:
    """Make calls that take no `tx` work in this one. The async twin of `inside`."""
    undo = ExitStack()
    await in_greenlet(undo.enter_context, use_transaction(ledger, tx, can_await=True))
    try:
        yield
    finally:
        await in_greenlet(undo.close)


@contextmanager
def use_transaction(ledger: Ledger, tx: Any, can_await: bool) -> Iterator[TestTransaction | None]:
    """For the block, the ledger works in `tx`, or in the transaction of an enclosing `inside`."""
    database = ledger._database
    override, host = database.override, ledger._store.host
    transaction = override if isinstance(override, TestTransaction) else None
    with ExitStack() as undo:
        if transaction is not None:
            if tx is not None and tx is not transaction.tx:
                raise InvalidRequest(
                    "the ledger is inside another transaction; leave that block first"
                )
            tx = transaction.tx
        elif host is not None:
            join = partial(host.join_test, undo)
            hosts_own = wait_on_loop(host.call(join)) if can_await else join()
            tx = hosts_own if tx is None else tx
        if tx is None:
            yield None
            return
        if is_async(tx) and not can_await:
            raise InvalidRequest(
                f"tx is an async {type(tx).__name__}; use the async twin, such as adrain()"
            )
        if transaction is None:
            # Commit these first: the ledger would not declare them again after a rollback.
            database.run(ledger._store.declare_bounds())
            sessions = Sessions(database.sessionmaker)
            database.override = transaction = TestTransaction(
                tx, database.sql_schema, sessions, undo
            )
            undo.callback(setattr, database, "override", override)
        with transaction.synchronize_session():
            yield transaction
