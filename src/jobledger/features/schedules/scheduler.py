"""A relay's work for schedules. Any relay fires those that were put. A relay fires a declared one
only while its own definition is the stored one, which is said to be *in force*."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping

from jobledger.clock import monotonic
from jobledger.db.operation import Operation, Rows, call
from jobledger.engine.settle.writing import WriteResult
from jobledger.engine.store import BackgroundWork, Store
from jobledger.features.schedules.firing import Firer
from jobledger.features.schedules.placement import Placement
from jobledger.features.schedules.schedule import Definition, declared_in
from jobledger.tuning import tuning

log = logging.getLogger("jobledger.relay")

IN_FORCE, PUT = "in force", "put"


def background_work(store: Store, is_relay: bool) -> Iterator[BackgroundWork]:
    if is_relay:
        scheduler = Scheduler(store)
        # At the start too, so that a relay that runs until idle catches up.
        yield BackgroundWork("scheduler", scheduler.fire_declared, every=0.1, at_start=True)
        yield BackgroundWork("put schedules", scheduler.fire_put, {"schedule"}, by_the_clock=True)
        yield BackgroundWork("scheduler (refused items)", scheduler.firer.report, every=1)


class Scheduler:
    def __init__(self, store: Store) -> None:
        self._store, self._placement, self.firer = store, Placement(store), Firer()
        self._due, self._declared = 0.0, 0
        # What the database last said of each declaration.
        self._standings: dict[str, str] = {}

    def fire_put(self) -> Operation[WriteResult]:
        return WriteResult(len((yield from self.firer.fire_due())))

    def fire_declared(self) -> Operation[WriteResult]:
        self._placement.find_out()
        written, asked = WriteResult(), monotonic()
        definitions = dict(declared_in(self._store))
        if not definitions or (asked < self._due and len(definitions) == self._declared):
            return written
        rows = yield from declare_schedules(definitions, self._standings)
        # One that was locked is asked for again soon.
        wait = min(tuning.declare_schedules_every, 0.25 if len(rows) < len(definitions) else 60)
        due = set()
        for name, standing, due_in in rows:
            if standing == PUT and self._standings.get(name) != PUT:
                log.error(
                    "schedule %r is declared here, but one of that name was put, and fires "
                    "instead; rename the declaration, or delete the one that was put",
                    name,
                )
            self._standings[name] = standing
            if standing == IN_FORCE and due_in is not None:
                wait = min(wait, due_in)
                if due_in <= 0:
                    due.add(name)
        while due and (taken := (yield from self.firer.fire_due(due))):
            due.difference_update(taken)
            written.count += len(taken)
        self._due, self._declared = asked + wait, len(definitions)
        return written


def declare_schedules(
    definitions: Mapping[str, Definition], known: Collection[str] = ()
) -> Operation[Rows]:
    """`known` names those that this relay has declared before."""
    declared = [
        each._asdict() | {"is_new": name not in known} for name, each in definitions.items()
    ]
    return (yield call("_declare_schedules", json.dumps(declared)))
