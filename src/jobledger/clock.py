"""The clock of the ledger's own timeouts."""

import time
from collections.abc import Callable
from functools import partial

# Not `time.monotonic`, which freezegun freezes. No timeout would then expire, and a time read in a
# frozen test would be decades ahead in the next test.
monotonic: Callable[[], float] = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
