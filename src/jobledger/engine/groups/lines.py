"""The background work for groups: adding them to their lines, and deleting unused rows."""

from collections.abc import Iterator

from jobledger.db.operation import Operation, call, run_call
from jobledger.engine.settle.writing import WriteResult, lane_heads
from jobledger.engine.store import BackgroundWork, Store

# In one statement. Claims wait for the task's lock meanwhile, and give up after 20 ms.
MAX_NOTICES = 1000
# In one round, so that other background work is not kept waiting.
MAX_STATEMENTS = 5
MAX_FORGOTTEN_STARTS, MAX_FORGOTTEN_LINES = 10_000, 100
CLEAN_UP_EVERY = 10.0


def background_work(store: Store, is_relay: bool) -> Iterator[BackgroundWork]:
    yield BackgroundWork("group admission", admit_groups, {"group"}, at_start=True)
    yield BackgroundWork("group clean-up", clean_up_groups, every=CLEAN_UP_EVERY)


def admit_groups() -> Operation[WriteResult]:
    count = 0
    for _ in range(MAX_STATEMENTS):
        ((handled, lanes),) = yield call("_admit_groups", MAX_NOTICES)
        count += handled
        if handled < MAX_NOTICES:
            break
    return WriteResult(count, lanes=lane_heads(lanes))


def clean_up_groups() -> Operation[None]:
    while (yield from run_call("_forget_group_starts", MAX_FORGOTTEN_STARTS)):
        pass
    yield call("_forget_group_lines", MAX_FORGOTTEN_LINES)
