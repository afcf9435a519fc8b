"""Storing a relay's subscriptions, and routing messages to them."""

import json
from collections.abc import Iterable, Iterator
from functools import partial

from jobledger.db.operation import Operation, array, call, run_call
from jobledger.engine.admit.admission import admission_by_item, admit_jobs
from jobledger.engine.settle.writing import WriteResult
from jobledger.engine.store import BackgroundWork, ItemWork, Store
from jobledger.features.messages.subscriptions import DELIVER
from jobledger.registry import TaskSpec

MAX_MESSAGES, MAX_BYTES = 1000, 8 * 1024 * 1024


def background_work(store: Store, is_relay: bool) -> Iterator[BackgroundWork]:
    specs = store.registry.tasks.values() if is_relay else ()
    yield BackgroundWork("subscribing", lambda: add_subscriptions(specs), at_start=True)
    by_item = [ItemWork(partial(call, "_list_due_messages"), _route_chosen), *admission_by_item()]
    yield BackgroundWork("router", route_messages, when_due={"message", "reroute"}, by_item=by_item)
    yield BackgroundWork("pattern clean-up", drop_old_patterns, every=2)


def route_messages() -> Operation[WriteResult]:
    routed = yield from run_call("_route_messages", MAX_MESSAGES, MAX_BYTES)
    written = yield from admit_jobs()
    written.count += routed
    return written


def _route_chosen(job_ids: list[int]) -> Operation[WriteResult]:
    routed = yield from run_call("_route_messages", MAX_MESSAGES, MAX_BYTES, array(job_ids))
    return WriteResult(routed)


def drop_old_patterns() -> Operation[None]:
    yield call("_drop_old_patterns")


def add_subscriptions(specs: Iterable[TaskSpec]) -> Operation[None]:
    """Store those of the specs that are subscriptions, and route what was waiting for them."""
    declared = [
        {
            "name": spec.name.removeprefix(DELIVER),
            "pattern": pattern,
            "regex": _regex(pattern),
            "queue": spec.rules.queue,
            "only_task": spec.extra_options["only_task"],
        }
        for spec in specs
        if (pattern := spec.extra_options.get("pattern"))
    ]
    if declared:
        yield call("_add_subscriptions", json.dumps(declared))


def _regex(pattern: str) -> str:
    wildcards = {"*": "[^.]+", "#": ".+"}
    return "^" + r"\.".join(wildcards.get(word, word) for word in pattern.split(".")) + "$"
