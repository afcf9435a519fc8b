"""Housekeeping that relays share."""

from jobledger.store.query import Operation, call

TIDY_EVERY = 5.0


def tidy() -> Operation[None]:
    yield call("drop_old_patterns")
