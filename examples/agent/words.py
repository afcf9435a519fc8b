"""Declares the task that agent.mjs runs.

jobledger migrate
jobledger serve words:ledger --port 8000
"""

import os

from jobledger import Ledger

ledger = Ledger(schema=os.environ.get("JOBLEDGER_SCHEMA", "jobledger"))

count_words = ledger.external_task("count_words", lease=5, max_attempts=3)
