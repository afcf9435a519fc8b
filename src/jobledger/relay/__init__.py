"""The process that drains the outbox: claiming, running, settling, its lease, and recovery."""
