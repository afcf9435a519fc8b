"""Brings a schema up to this release: its tables, then its routines, then any backfill."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import TYPE_CHECKING

import psycopg
from sqlalchemy import Connection, Engine, NullPool, create_engine, text
from sqlalchemy.exc import DBAPIError

from jobledger.clock import monotonic
from jobledger.db.address import Address
from jobledger.db.citus import refuse_coordinator
from jobledger.db.connection import sqlstate_of
from jobledger.db.installer import install, refuse_clashes, run_script
from jobledger.db.operation import drive, same
from jobledger.db.release import PACKAGE, REVISION, Release
from jobledger.errors import SchemaError
from jobledger.tuning import tuning

if TYPE_CHECKING:
    from alembic.script import ScriptDirectory

log = logging.getLogger("jobledger.migrate")

VERSION_TABLE = "jobledger_version"
# While the migration waits for a lock, everyone else who wants it queues behind. So it gives up
# soon, lets them through, and tries again.
LOCK_TIMEOUT, RETRY_AFTER = "100ms", 0.5

# A lock timeout, and a deadlock.
_LOCK_ERRORS = ("55P03", "40P01")
_SET_ROLE = text("select set_config('role', :role, true)")

# Each other transaction that has a lock on one of the ledger's tables or views.
_FIND_HOLDERS = """
select virtualtransaction,
    coalesce('backend ' || pid || ' (' || application_name || ')', 'a prepared transaction')
from pg_stat_clear_snapshot(), pg_locks join pg_class c on c.oid = relation
    left join pg_stat_activity using (pid)
where database = (select oid from pg_database where datname = current_database())
    and relnamespace = to_regnamespace(quote_ident(:schema))
    and pid is distinct from pg_backend_pid()"""


@cache
def load_revisions() -> "ScriptDirectory":
    # Late: Alembic is slow to import, and only an upgrade needs it.
    from alembic.script import ScriptDirectory

    # A wheel carries the migrations; a checkout has them at its top.
    packaged = PACKAGE / "migrations"
    return ScriptDirectory(packaged if packaged.is_dir() else PACKAGE.parents[1] / "migrations")


def engine_for(address: Address) -> Engine:
    return create_engine(
        "postgresql+psycopg://",
        creator=lambda: drive(address.connect(psycopg, "migrate"), same),
        poolclass=NullPool,
        isolation_level="READ COMMITTED",
    )


def migrate(address: Address, schema: str, release: Release, role: str | None = None) -> None:
    """Migrate in short transactions of its own. `role` becomes the owner of a new ledger."""
    with engine_for(address).connect() as connection:

        @contextmanager
        def begin() -> Iterator[None]:
            with connection.begin():
                if role:
                    # For each transaction, since a pooler refuses a role as a connection option.
                    connection.execute(_SET_ROLE, {"role": role})
                yield

        _run_stages(connection, schema, release, begin)


def upgrade(connection: Connection, schema: str, release: Release) -> None:
    """Inside the connection's transaction, such as that of a host's own Alembic migration."""
    if connection.connection.dbapi_connection.autocommit:  # type: ignore[union-attr]
        raise SchemaError("the ledger migrates in a transaction; do not use AUTOCOMMIT for it")
    _run_stages(connection, schema, release, connection.begin_nested)


def _run_stages(
    connection: Connection,
    schema: str,
    release: Release,
    begin: Callable[[], AbstractContextManager[object]],
) -> None:
    def commit(stage: Callable[[], bool | None]) -> bool | None:
        deadline, logged = monotonic() + tuning.migrate_timeout, ""
        holders: set[Sequence[str]] = set()
        while True:
            try:
                with begin(), migrating(connection, schema):
                    return stage()
            except DBAPIError as error:
                if sqlstate_of(error.orig) not in _LOCK_ERRORS:
                    # The context would quote the whole script.
                    cause = " ".join(str(error.orig).partition("\nCONTEXT")[0].split("\n")[:2])
                    raise SchemaError(f"cannot migrate schema {schema!r}: {cause}") from None
            with begin():
                earlier = holders
                holders = set(connection.execute(text(_FIND_HOLDERS), {"schema": schema}))
            # Name only the transactions that were also there at the last try.
            blockers = ", ".join(sorted(name for _, name in holders & earlier))
            waiting = f"schema {schema!r} is in use by {blockers or 'other transactions'}"
            if monotonic() > deadline:
                raise SchemaError(f"cannot migrate: {waiting}; end that work, and migrate again")
            if blockers != logged:
                log.warning("%s; trying again", waiting)
            logged = blockers
            time.sleep(RETRY_AFTER)

    commit(lambda: _change_schema(connection, schema, release))
    while commit(lambda: _backfill(connection)):
        pass


def _change_schema(connection: Connection, schema: str, release: Release) -> None:
    drive(refuse_coordinator(), lambda query: connection.execute(text(query.sql)).all())
    if not connection.scalar(text(f"select to_regclass('{VERSION_TABLE}')")):
        refuse_clashes(connection, schema, release)
        run_script(connection, (statement.sql for statement in release.tables))
        connection.execute(text(f"insert into {VERSION_TABLE} values ('{REVISION}')"))
    current = connection.execute(text(f"table {VERSION_TABLE}")).scalar_one()
    if current < REVISION:
        from alembic.operations import Operations
        from alembic.runtime.migration import MigrationContext

        # Each revision is handed its operations: the global `alembic.op` may be the host's.
        for revision in reversed(list(load_revisions().iterate_revisions(REVISION, current))):
            revision.module.upgrade(Operations(MigrationContext.configure(connection)))
        connection.execute(text(f"update {VERSION_TABLE} set version_num = '{REVISION}'"))
    elif current > REVISION:
        is_kept = text("select true from _release where hash = :hash and not retired")
        if not connection.scalar(is_kept, {"hash": release.hash}):
            raise SchemaError(f"schema {schema!r} is at the newer {current}; upgrade jobledger")
    install(connection, schema, release)


def _backfill(connection: Connection) -> bool:
    """One chunk of the oldest unfinished backfill. Returns whether there was one."""
    find = text("select revision, after from _backfill where revision <= :newest order by revision")
    if (pending := connection.execute(find, {"newest": REVISION}).first()) is None:
        return False
    module = load_revisions().get_revision(pending.revision).module
    values = {"revision": pending.revision, "after": module.backfill(connection, pending.after)}
    connection.execute(
        text("update _backfill set after = :after where revision = :revision"), values
    )
    connection.execute(text("delete from _backfill where after is null"))
    return True


@contextmanager
def migrating(connection: Connection, schema: str) -> Iterator[None]:
    """Keep other migrators out, and act as the ledger's owner, in its schema alone."""
    named = {"schema": schema, "marker": f'"{schema}".{VERSION_TABLE}'}
    lock = "select pg_advisory_xact_lock(hashtextextended('jobledger migrate ' || :schema, 0))"
    connection.execute(text(lock), named)
    # CREATE SCHEMA IF NOT EXISTS would need a right that the schema's owner may lack.
    if not connection.scalar(text("select true from pg_namespace where nspname = :schema"), named):
        connection.exec_driver_sql(f'create schema "{schema}"')
    settings = {"search_path": f'"{schema}"', "lock_timeout": LOCK_TIMEOUT}
    find_owner = "select pg_get_userbyid(relowner) from pg_class where oid = to_regclass(:marker)"
    if owner := connection.scalar(text(find_owner), named):
        settings["role"] = owner
    swap = text("select current_setting(:name), set_config(:name, :value, true)")
    before = {n: connection.scalar(swap, {"name": n, "value": v}) for n, v in settings.items()}
    yield
    for name, value in before.items():
        connection.execute(swap, {"name": name, "value": value})


def drop_schema(address: Address, schema: str) -> None:
    with engine_for(address).begin() as connection:
        connection.exec_driver_sql("set local lock_timeout = '10s'")
        try:
            connection.exec_driver_sql(f'drop schema if exists "{schema}" cascade')
        except DBAPIError as error:
            raise SchemaError(
                f"cannot drop schema {schema!r} ({error.orig}); end every transaction that used it"
            ) from None
