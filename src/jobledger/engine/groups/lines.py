"""The background work for groups: letting them into their lines, and forgetting old starts."""

from collections.abc import Iterator

from jobledger.db.operation import Operation, call, run_call
from jobledger.engine.settle.writing import WriteResult, lane_heads
from jobledger.engine.store import BackgroundWork, Store

# Claims wait for the task's lock meanwhile, and only for a moment.
MAX_NOTICES = 1000
# Before other background work gets its turn.
MAX_STATEMENTS = 5
MAX_FORGOTTEN = 10_000
FORGET_EVERY = 10.0


def background_work(store: Store, is_relay: bool) -> Iterator[BackgroundWork]:
    yield BackgroundWork("group admission", admit_groups, {"group"}, at_start=True)
    yield BackgroundWork("group clean-up", forget_starts, every=FORGET_EVERY)


def admit_groups() -> Operation[WriteResult]:
    count = 0
    for _ in range(MAX_STATEMENTS):
        ((handled, lanes),) = yield call("_admit_groups", MAX_NOTICES)
        count += handled
        if handled < MAX_NOTICES:
            break
    return WriteResult(count, lanes=lane_heads(lanes))


def forget_starts() -> Operation[None]:
    while (yield from run_call("_forget_group_starts", MAX_FORGOTTEN)):
        pass
