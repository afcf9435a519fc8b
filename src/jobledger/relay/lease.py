"""A relay's incarnation, kept alive from a thread and a connection that nothing else uses."""

import json
import logging
import threading
import uuid
from collections.abc import Callable, Iterable

from jobledger.clock import monotonic
from jobledger.db.operation import Operation, array, call
from jobledger.engine.leases.incarnations import Description, close_incarnation, open_incarnation
from jobledger.engine.store import Store
from jobledger.errors import LedgerError
from jobledger.relay.liveness_lock import LivenessLock
from jobledger.relay.recorders import Recorder
from jobledger.relay.run_context import RunContext
from jobledger.service import Service

log = logging.getLogger("jobledger.relay")

RENEW_EVERY = 0.25
# The share of a lease that may pass unrenewed before the relay stops trusting it.
TRUSTED_SHARE = 2 / 3


class Lease:
    """`on_dead` is called from the lease's thread while dead incarnations have runs to recover."""

    context: RunContext
    # The supervisor sets this before it calls `begin`.
    recorder: Recorder

    def __init__(
        self,
        store: Store,
        description: Description,
        db_connections: int,
        on_dead: Callable[[], object],
    ) -> None:
        self.store, self.database = store, store.database
        self.service, self.liveness_lock = Service("lease"), LivenessLock()
        # Ended incarnations that may have runs left.
        self.dead: list[str] = []
        # The services whose lasting failures each renewal reports.
        self.services: Iterable[Service] = ()
        self._description, self._db_connections, self._on_dead = (
            description,
            db_connections,
            on_dead,
        )
        self._connection = self.database.connection(
            timeout=max(2.0, min(description.lease / 3, 10.0))
        )
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._keep_renewing, name="jobledger-lease", daemon=True
        )
        self._valid_until = 0.0
        self.incarnation = str(uuid.uuid4())

    @property
    def is_valid(self) -> bool:
        return monotonic() < self._valid_until

    def begin(self) -> None:
        """Register the incarnation and start renewing. It blocks."""
        try:
            self._connection.run(self._open())
        except BaseException:
            self.liveness_lock.release()
            self._connection.close()
            raise
        self._thread.start()

    def stop_renewing(self) -> None:
        self._stopped.set()

    def end(self, has_runs: bool) -> None:
        """Stop renewing; it blocks. If runs may still be working, the lease is left to run out."""
        self.stop_renewing()
        if self._thread.is_alive():
            self._thread.join()
        try:
            if not has_runs:
                self._connection.run(close_incarnation(self.context.incarnation))
                self.liveness_lock.release()
        except LedgerError as error:
            log.warning("could not record that this relay has left: %s", error)
        finally:
            self._connection.close()

    def _open(self) -> Operation[None]:
        incarnation, began = self.incarnation, monotonic()
        self.liveness_lock.hold(incarnation)
        yield from open_incarnation(incarnation, self._description)
        self.context = RunContext(
            self.store, incarnation, self._db_connections, None, self.recorder
        )
        self._valid_until = began + self._description.lease * TRUSTED_SHARE

    def _keep_renewing(self) -> None:
        self.service.run_blocking(lambda: self._connection.run(self._renew()), self._stopped)
        self._connection.close()

    def _renew(self) -> Operation[float]:
        began, old = monotonic(), self.context.incarnation
        failures = [
            {"service": service.name, "error": lasting[0], "seconds": lasting[1]}
            for service in self.services
            if (lasting := service.lasting_failure)
        ]
        ((alive, others, dead),) = yield call(
            "_renew_lease", old, json.dumps(failures) if failures else None
        )
        if alive is False:
            self._valid_until, self.incarnation = 0.0, str(uuid.uuid4())
            yield from self._open()
            log.warning(
                "incarnation %s was replaced; going on as %s", old, self.context.incarnation
            )
            return 0
        if alive:
            self._valid_until = began + self._description.lease * TRUSTED_SHARE
        if proven := self.liveness_lock.find_dead(others):
            ended = yield call("_end_incarnations", array(proven), "proven_dead")
            dead += [str(incarnation) for (incarnation,) in ended]
        self.dead = dead
        if dead:
            self.liveness_lock.forget(dead)
            self._on_dead()
        return min(RENEW_EVERY, self._description.lease / 10)
