"""The ledger: where an application declares its tasks and reaches its jobs."""

import copy
from collections.abc import (
    Hashable,
    Iterable,
    Mapping,
)
from typing import TYPE_CHECKING, Any, Self, TypeVar

from jobledger.admin import Admin, retention
from jobledger.checks import Duration, check_count, check_id, check_name
from jobledger.db.address import Source
from jobledger.db.database import Database
from jobledger.db.own_threads import in_own_thread
from jobledger.declaring import Declarations
from jobledger.engine.admit import admission
from jobledger.engine.groups import lines
from jobledger.engine.settle.lookups import RELEASE
from jobledger.engine.store import UNSET, Feature, Store
from jobledger.engine.submit import bounds
from jobledger.engine.submit.requests import Request, collect
from jobledger.engine.wait import review
from jobledger.errors import InvalidRequest
from jobledger.features.batches import counting as batches
from jobledger.features.batches.batch import Batch
from jobledger.features.messages import routing
from jobledger.features.messages.subscriptions import message_request
from jobledger.features.schedules import scheduler
from jobledger.job import Job, asubmit, submit
from jobledger.queue import Queue
from jobledger.registry import Registry
from jobledger.schedules import Schedules
from jobledger.values import Limits

if TYPE_CHECKING:
    from sqlalchemy import URL

    from jobledger.relay.relay import Relay

# The parts that give relays background work. A feature that only adds SQL needs no entry.
FEATURES: list[Feature] = [
    part.background_work
    for part in (routing, admission, bounds, review, lines, batches, scheduler, retention)
]

R = TypeVar("R")


class Ledger(Declarations):
    """Declares an application's tasks, and submits and finds their jobs in one PostgreSQL database.

        ledger = Ledger("postgresql://localhost/shop")
        ledger.migrate()

    - `url`: a URL, a SQLAlchemy engine, or "embedded:./data" for a private server in that folder.
      Left out, it is the sessionmaker's engine, or else JOBLEDGER_URL. The ledger connects at first
      use.
    - `schema`: the Postgres schema of the ledger's tables.
    - `require_tx`: refuse a submit outside a handler unless it passes `tx`.
    - `sessionmaker`: your SQLAlchemy sessionmaker. `run.db` is then a session of the same kind.
    - `max_value_bytes`, `max_value_depth`: limits on the JSON of a job's arguments or result.

    Any call that reaches the database can raise DatabaseUnavailable, AccessDenied or SchemaError.
    """

    def __init__(
        self,
        url: "Source | None" = None,
        schema: str = "jobledger",
        require_tx: bool = False,
        *,
        sessionmaker: Any = None,
        max_value_bytes: int = Limits().size,
        max_value_depth: int = Limits().depth,
    ) -> None:
        limits = Limits(
            check_count("max_value_bytes", max_value_bytes, most=64 * 1024 * 1024),
            check_count("max_value_depth", max_value_depth, most=190),
        )
        factory = getattr(sessionmaker, "session_factory", sessionmaker)
        url = url or getattr(factory, "kw", {}).get("bind")
        database = Database(url, schema, RELEASE, sessionmaker)
        self._registry = Registry(limits)
        self._own_store = Store(self._registry, database, require_tx, FEATURES)

    @property
    def _store(self) -> Store:
        return self._own_store.here()

    @property
    def _database(self) -> Database:
        return self._store.database

    @property
    def schema(self) -> str:
        """The name of the Postgres schema that contains the ledger's tables."""
        return self._database.schema

    @property
    def url(self) -> "URL":
        """The database's URL, for SQLAlchemy's `create_engine`. This starts an embedded server."""
        return self._database.address.for_sqlalchemy()

    @property
    def admin(self) -> Admin:
        """Queries and repairs for operators, such as `ledger.admin.faults()`. Provisional."""
        return Admin(self._store)

    def configure(self, url: Source) -> None:
        """Set or change the database, from a URL or a SQLAlchemy engine.

        Use it when tasks are declared at import, before the application has read its settings. To
        use two databases at once, see `on`.
        """
        self._own_store.configure(url)

    def on(self, url: Source, *, sessionmaker: Any = None) -> Self:
        """Return a ledger with the same tasks on another database, given by its URL or engine.

            eu = ledger.on("postgresql://eu.example/shop")
            charge.using(ledger=eu).submit(42)

        Each database needs its own `migrate()` and its own relays. Inside a handler, the original
        ledger and its tasks use the database of the running job.
        """
        if not url or not isinstance(url, Hashable):
            raise InvalidRequest("on takes the URL of a database, or its SQLAlchemy engine")
        other = copy.copy(self)
        other._own_store = self._own_store.on(url, sessionmaker)
        return other

    def migrate(self) -> None:
        """Create the ledger's schema, or upgrade it to this release.

        It is safe to repeat, and to call from several processes at once.
        """
        self._database.migrate()

    async def amigrate(self) -> None:
        """Create or upgrade the ledger's schema. The async twin of `migrate`."""
        await in_own_thread(self.migrate)

    def close(self) -> None:
        """Close idle connections, also of the ledgers made by `on`. Later calls open new ones."""
        for store in (self._own_store, *self._own_store.others.values()):
            store.database.close()

    def submit_many(self, requests: Iterable[Request[R]], *, tx: Any = UNSET) -> list[Job[R]]:
        """Submit all of the requests or none of them, and return their jobs in the same order.

            jobs = ledger.submit_many(charge.request(n) for n in order_ids)

        `tx` and the errors are as for `TaskRef.submit`. One call takes up to a million requests and
        256 MiB; for more, use a `batch`.
        """
        return submit(self._store, collect(requests), tx)

    async def asubmit_many(
        self, requests: Iterable[Request[R]], *, tx: Any = UNSET
    ) -> list[Job[R]]:
        """Submit all of the requests or none of them. The async twin of `submit_many`."""
        return await asubmit(self._store, collect(requests), tx)

    def job(self, id: int) -> Job[Any]:
        """Return a handle on the job with this ID. This does not check that the job exists."""
        return Job(self._store, check_id("a job ID", id))

    def queue(self, name: str, *, max_pending: int | None = None) -> Queue:
        """Return a handle on a queue, to pause or resume it. A queue needs no declaration.

        With `max_pending`, a submit that would give the queue more pending jobs than that raises
        QueueFull. The bound is stored at this ledger's next submit or relay start, and then applies
        to every submitter.
        """
        check_name("a queue name", name)
        if max_pending is not None:
            self._registry.bounds[name] = check_count("max_pending", max_pending)
        return Queue(self._database, name)

    def batch(self, name: str) -> Batch:
        """Return a handle on the batch of this name: many jobs that are followed as one.

            batch = ledger.batch("invoices")
            batch.add(invoice.request(n) for n in customer_ids)
            batch.seal()

        The name means the same batch in every process.
        """
        return Batch(self._store, name)

    @property
    def schedules(self) -> Schedules:
        """Creates, lists, pauses and triggers schedules while the application runs."""
        return Schedules(self._store)

    def publish(
        self,
        topic: str,
        payload: Any,
        *,
        key: str | None = None,
        event_id: str | None = None,
        context: Mapping[str, Any] | None = UNSET,
        group: str | None = UNSET,
        tx: Any = UNSET,
    ) -> Job[None]:
        """Publish a message, which reaches each matching subscription at least once.

            ledger.publish("order.paid", {"order_id": 42}, key="order:42", tx=db)

        - `topic`: words joined by dots.
        - `payload`: any value that a task could take as an argument.
        - `key`: each subscription gets a key's messages one at a time, in order.
        - `event_id`: a repeat on the same topic returns the first message. With another payload or
          key it raises EventConflict.
        - `context`, `group`, `tx`: as in `TaskRef.using`.

        Returns the message's own job, which is done once the message is routed. The deliveries come
        later, as jobs of their own.
        """
        request = message_request(self._registry, topic, payload, key, event_id, context, group)
        return submit(self._store, [request], tx)[0]

    async def apublish(
        self,
        topic: str,
        payload: Any,
        *,
        key: str | None = None,
        event_id: str | None = None,
        context: Mapping[str, Any] | None = UNSET,
        group: str | None = UNSET,
        tx: Any = UNSET,
    ) -> Job[None]:
        """Publish a message. The async twin of `publish`."""
        request = message_request(self._registry, topic, payload, key, event_id, context, group)
        return (await asubmit(self._store, [request], tx))[0]

    def relay(
        self,
        *,
        queues: Iterable[str] | None = None,
        concurrency: int | None = None,
        lease: Duration = 15,
        grace: Duration = 20,
        db_connections: int = 10,
        max_jobs_per_child: int | None = None,
        max_memory_per_child: int | str | None = None,
    ) -> "Relay":
        """Return a `Relay`, which runs this ledger's jobs once you start it.

            ledger.relay().run()  # until SIGTERM or Ctrl-C

            with ledger.relay():  # in the background
                print(job.result())

        - `queues`: serve only these. By default, all.
        - `concurrency`: the most runs at once for each kind of worker. By default 32 threads, 256
          coroutines, and a child process for each core.
        - `lease`: other relays take over its jobs once it has been silent for this long.
        - `grace`: how long its runs get to finish when it stops.
        - `db_connections`: the most connections for `run.db`.
        - `max_jobs_per_child`, `max_memory_per_child`: replace a child process after this many
          jobs, or above a size such as "500MB".
        """
        from jobledger.relay.relay import Relay, settings_from

        limits = max_jobs_per_child, max_memory_per_child
        settings = settings_from(queues, concurrency, lease, grace, db_connections, *limits)
        return Relay(self._own_store, settings)
