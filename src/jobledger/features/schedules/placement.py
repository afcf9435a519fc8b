"""Finding out whether a schedule that was declared with `ledger.on(url)` is for this database.

The relay may reach the same database under another address, such as a pooler's. Only the named
database can tell, and it may be down, so it is asked on a thread.
"""

import logging
import threading

from jobledger.clock import monotonic
from jobledger.engine.store import Store
from jobledger.errors import LedgerError
from jobledger.features.schedules.schedule import Placed
from jobledger.tuning import tuning

log = logging.getLogger("jobledger.relay")

# In seconds. A relay that runs until idle needs the answer before it starts.
WAIT_AT_START = 3.0


class Placement:
    def __init__(self, store: Store) -> None:
        self._store, self._wait, self._ask_at = store, WAIT_AT_START, 0.0
        self._thread: threading.Thread | None = None
        self._elsewhere: set[Store] = set()
        self._warned_of: set[Store] = set()

    def find_out(self) -> None:
        """Ask the databases that have not answered yet. If one proves to be this database,
        `declared_in` then includes its schedules."""
        wait, self._wait = self._wait, 0
        if monotonic() < self._ask_at or (self._thread and self._thread.is_alive()):
            return
        if unknown := self._unknown():
            self._ask_at = monotonic() + tuning.ask_named_database_every
            self._thread = threading.Thread(
                target=self._ask, args=[unknown], name="jobledger-placement", daemon=True
            )
            self._thread.start()
            self._thread.join(wait)
            if wait and self._thread.is_alive():
                log.warning("a schedule names a database that has not yet said whether it is this")

    def _unknown(self) -> dict[Store, str]:
        """The databases that may be this one, each with the name of one of its schedules."""
        store, own = self._store, self._store.database
        # A ledger from `on` knows its own schedules, and a test's transaction reaches no other
        # database.
        if store is not store.origin or own.override:
            return {}
        placed = list(store.registry.of_type(Placed).values())
        named = {each.store: each.definition.name for each in placed}
        if any(each.database.has_address_of(own) for each in named):
            return {}
        return {
            each: name
            for each, name in named.items()
            if each.database.schema == own.schema and each not in self._elsewhere
        }

    def _ask(self, unknown: dict[Store, str]) -> None:
        for named, name in unknown.items():
            try:
                if self._store.database.learn_if_same(named.database):
                    return
            except LedgerError as error:
                if named not in self._warned_of:
                    self._warned_of.add(named)
                    log.warning(
                        "schedule %r does not fire here until the database that it names can say "
                        "whether it is this one; if it is, serve its ledger from `on`: %s",
                        *(name, error),
                    )
            else:
                self._elsewhere.add(named)
                log.info("schedule %r names another database, and does not fire here", name)
