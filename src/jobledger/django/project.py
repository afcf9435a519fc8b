"""The project's ledger, and how it follows Django's default database."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, cast

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from jobledger.django import configuration
from jobledger.django.host import DjangoHost, close_connections, refuse_stray_write
from jobledger.django.testing import InsideTestCase
from jobledger.ledger import Ledger
from jobledger.run import Run

_options = {
    name: value for name, value in configuration.read_setting().items() if name != "modules"
}
_source = cast(Any, configuration.connection_settings)

ledger = Ledger(_source, **_options)
ledger._store.host = _host = DjangoHost(ledger._store)
ledger._database.override = InsideTestCase(ledger._store)
ledger._database.isolation_level = configuration.isolation_level()
ledger._database.time_zone = connections.create_connection(DEFAULT_DB_ALIAS).timezone_name


@ledger.middleware
def django_connections(run: Run) -> Iterator[None]:
    is_async = _host.enter_run()
    try:
        yield
    finally:
        if not is_async:
            close_connections()


def _place() -> list[Any]:
    settings = connections.settings[DEFAULT_DB_ALIAS]
    return [settings[name] for name in ("NAME", "HOST", "PORT")]


_followed = _place()


@receiver(connection_created)
def _on_connection(connection: Any, **_: Any) -> None:
    if connection.alias == NO_DB_ALIAS:
        # The test runner is about to copy or to drop a database, which no session may have open.
        ledger.close()
    elif connection.alias == DEFAULT_DB_ALIAS and not connection.in_atomic_block:
        if _followed != _place():
            # The test runner has switched to its own database. Django has no signal for that.
            _followed[:] = _place()
            ledger.configure(_source)
        if refuse_stray_write not in connection.execute_wrappers:
            connection.execute_wrappers.insert(0, refuse_stray_write)


def migrate(using: str = DEFAULT_DB_ALIAS, **_: Any) -> None:
    """Migrate the ledger before Django's own migrations, since one of those may submit jobs."""
    if using == DEFAULT_DB_ALIAS:
        with closing(Ledger(cast(Any, configuration.connection_settings()), ledger.schema)) as own:
            own._database.migrate(configuration.owner_role())
