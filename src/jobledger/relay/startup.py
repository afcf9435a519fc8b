"""Makes a starting relay wait, instead of failing, while a table of the ledger is locked."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from jobledger.clock import monotonic
from jobledger.db.connection import is_timeout
from jobledger.errors import DatabaseUnavailable, LedgerError
from jobledger.service import LOG_EVERY

log = logging.getLogger("jobledger.relay")

RETRY_AFTER = 0.1


async def wait_out_locks(step: Callable[[], Awaitable[None]], stopping: asyncio.Event) -> None:
    """Repeats the step while the server times it out. Any other error ends the start."""
    log_at = 0.0
    while True:
        try:
            return await step()
        except DatabaseUnavailable as error:
            if not is_timeout(error):
                raise
            if monotonic() >= log_at:
                log_at = monotonic() + LOG_EVERY
                log.warning("waiting to start; `jobledger doctor` names locked tables: %s", error)
            await asyncio.sleep(RETRY_AFTER)
            if stopping.is_set():
                raise LedgerError(f"the relay was stopped before it could start: {error}") from None
