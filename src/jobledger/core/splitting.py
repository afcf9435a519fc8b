"""Which jobs share a call of a handler, and how a call that failed is split to find the cause."""

import math
from collections.abc import Sequence
from typing import TypeVar

from jobledger.core.outcomes import Outcome
from jobledger.core.retry import FailureCounts

T = TypeVar("T")

# After this many splits every job is alone. So however many fail, each is in at most four calls.
MAX_SPLITS = 3
# Far below `FREE_INTERRUPTIONS`, so a job that breaks its connection costs other jobs no attempt.
ALONE_AFTER_INTERRUPTIONS = 3

# One job may have caused any of these. A lost connection is not among them: the call may have
# committed, so its jobs go back through the database.
SPLIT_OUTCOMES = (Outcome.FAILED, Outcome.FATAL, Outcome.TIMED_OUT, Outcome.SNOOZED, Outcome.DIED)


def runs_alone(past: FailureCounts) -> bool:
    return past.deaths > 0 or past.interruptions >= ALONE_AFTER_INTERRUPTIONS


def split(jobs: Sequence[T], earlier_splits: int) -> list[Sequence[T]]:
    """Parts of nearly equal size, in order: 500 jobs go to 63, then to 8, then to 1."""
    total, splits_left = len(jobs), max(1, MAX_SPLITS - earlier_splits)
    count = min(total, math.ceil(total ** (1 / splits_left)))
    return [jobs[total * n // count : total * (n + 1) // count] for n in range(count)]
