"""What the ledger does differently under Django's test runner, or pytest-django."""

import asyncio
from contextlib import ExitStack, suppress

from asgiref.sync import sync_to_async
from django.core import mail
from django.db import connection, transaction

from jobledger.db.operation import Operation, T
from jobledger.engine.store import Store, running


def is_testing() -> bool:
    """Whether Django's test environment is set up, which is what creates `mail.outbox`."""
    return hasattr(mail, "outbox")


def _is_in_test_case() -> bool:
    """Whether the outermost `atomic` is a TestCase's. Only that allows a durable one inside."""
    if not (blocks := connection.atomic_blocks):
        return False
    connection.atomic_blocks = blocks[:1]
    try:
        with transaction.atomic(durable=True, savepoint=False):
            return True
    except RuntimeError:
        return False
    finally:
        connection.atomic_blocks = blocks


class InsideTestCase:
    """Stands in for the ledger's pool while a TestCase has its transaction open, so that calls
    such as `job.result()` see the test's jobs. It is false at all other times."""

    def __init__(self, store: Store) -> None:
        self._store, self._database = store, store.database

    def __bool__(self) -> bool:
        if not is_testing() or running.get():
            return False
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return True  # Only the test's own thread can tell, so `run` decides there.
        return _is_in_test_case()

    def run(self, operation: Operation[T]) -> T:
        from jobledger.db.runs.sessions import Sessions
        from jobledger.testing.transaction import TestTransaction

        if not _is_in_test_case():
            return self._database.run_on_pool(operation)
        # Commit these first: the ledger would not declare them again after a rollback.
        self._database.run_on_pool(self._store.declare_bounds())
        with ExitStack() as undo:
            driver, schema = connection.connection, self._database.sql_schema
            return TestTransaction(driver, schema, Sessions(None), undo).run(operation)

    async def arun(self, operation: Operation[T]) -> T:
        return await sync_to_async(self.run)(operation)
