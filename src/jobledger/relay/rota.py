"""What a relay declares as it starts, and the chores that it then shares with the others."""

import json

from jobledger.relay.catalog import Catalog
from jobledger.relay.chores import Chore
from jobledger.spec import DELIVER, ExternalSpec, TaskSpec
from jobledger.store import admitting, tidying
from jobledger.store.query import Operation, call


def declare(catalog: Catalog, kind: str) -> Operation[None]:
    """`kind` is "relay", or "server" for one that runs no handlers."""
    yield from catalog.declare_bounds()
    local = catalog.tasks if kind == "relay" else {}
    specs: dict[str, TaskSpec | ExternalSpec] = {**local, **catalog.external}
    yield call("declare_tasks", json.dumps({name: spec.stored for name, spec in specs.items()}))
    for name, spec in local.items():
        if spec.pattern:
            subscription = name.removeprefix(DELIVER)
            yield from admitting.add_subscription(subscription, spec.pattern, spec.rules.queue)


def outbox_chores() -> dict[str, Chore]:
    """By the kind of signal that calls for each."""
    return {
        "message": admitting.route_messages,
        "wake": admitting.decide_contests,
        "join": admitting.decide_contests,
        "admit": admitting.admit_jobs,
    }


def upkeep_chores(catalog: Catalog, kind: str) -> tuple[dict[str, Chore], dict[str, float]]:
    """The chores that go by the clock, and the seconds between turns of each."""
    return {"tidy": tidying.tidy}, {"tidy": tidying.TIDY_EVERY}
