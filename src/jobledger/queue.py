"""A handle on one queue."""

from jobledger.checks import check_why
from jobledger.db.database import Database
from jobledger.db.operation import Operation, run_call


class Queue:
    """A handle on the queue called `name`, as returned by `ledger.queue(name)`."""

    def __init__(self, database: Database, name: str) -> None:
        self._database = database
        self.name = name

    def pause(self, why: str | None = None) -> str:
        """Have no relay claim the queue's jobs. It still accepts new ones, and claimed ones finish.

        Returns "paused" or "already_paused". `why` is recorded in the audit trail.
        """
        return self._database.run(self._change("pause", why))

    async def apause(self, why: str | None = None) -> str:
        """Have no relay claim the queue's jobs. The async twin of `pause`."""
        return await self._database.arun(self._change("pause", why))

    def resume(self, why: str | None = None) -> str:
        """Let relays claim the queue's jobs again.

        Returns "resumed" or "not_paused". `why` is recorded in the audit trail.
        """
        return self._database.run(self._change("resume", why))

    async def aresume(self, why: str | None = None) -> str:
        """Let relays claim the queue's jobs again. The async twin of `resume`."""
        return await self._database.arun(self._change("resume", why))

    def _change(self, function: str, why: str | None) -> Operation[str]:
        return run_call(function, self.name, check_why(why))
