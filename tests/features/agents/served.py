"""The ledger that the tests' servers and relays import."""

import os

from jobledger import Ledger

SHORT_LEASE = 2

ledger = Ledger(schema=os.environ.get("JOBLEDGER_SCHEMA", "jobledger"))

ledger.external_task("work", lease=600, backoff=0, max_attempts=2)
ledger.external_task("brief", lease=SHORT_LEASE, backoff=0)
ledger.external_task("slow", lease=600, timeout=300)
ledger.external_task("timed", lease=600, timeout=0.1, max_attempts=1)
ledger.external_task("limited", lease=600, global_concurrency=2)
ledger.external_task("held", lease=600, on_crash="hold")
ledger.external_task("routed", lease=600, queue="outside")


@ledger.task
def double(n: int) -> int:
    return 2 * n
