"""Housekeeping that relays share."""

from jobledger.store.query import Operation, call

TIDY_EVERY = 5.0
FOLD_CHUNK = 20_000


def tidy() -> Operation[None]:
    yield call("drop_old_patterns")
    while (yield call("fold_tally", FOLD_CHUNK))[0][0]:
        pass
