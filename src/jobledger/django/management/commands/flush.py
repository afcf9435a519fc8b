"""TransactionTestCase empties the database with `flush`, which knows only models' tables."""

from typing import Any

from django.core.management.commands import flush
from django.db import DEFAULT_DB_ALIAS

from jobledger.db.migrate import drop_schema
from jobledger.django.project import ledger, migrate
from jobledger.django.testing import is_testing


class Command(flush.Command):
    def handle(self, **options: Any) -> None:
        if options["database"] == DEFAULT_DB_ALIAS and is_testing() and not options["interactive"]:
            database = ledger._database
            drop_schema(database.address, ledger.schema)
            migrate()
            ledger._store.configure(database.source)
        super().handle(**options)
