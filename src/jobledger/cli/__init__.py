"""The `jobledger` command. Each command imports what it needs when it runs."""

from jobledger.cli.main import main

__all__ = ["main"]
