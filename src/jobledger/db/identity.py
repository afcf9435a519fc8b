"""Whether a caller's transaction is on the ledger's database.

Neither addresses nor the ledger's ID can tell: a pooler has an address of its own, and a copy of a
database has the same ID. So a database is known by its name and by when its server started.
"""

from typing import Any, NamedTuple

from jobledger.db.operation import Operation, Query, T
from jobledger.errors import InvalidRequest

# It needs no right and no schema, so it cannot abort a caller's transaction.
READ_IDENTITY = Query(
    "select current_database()::text, extract(epoch from pg_postmaster_start_time())::text, "
    "pg_is_in_recovery()"
)


class Identity(NamedTuple):
    name: str
    server_started: str
    is_standby: bool


class OtherIdentity(Exception):
    """`tx` seems to be on another database, so nothing was run. Or our server has restarted."""

    def __init__(self, found: Identity) -> None:
        self.found = found

    def refusal(self, own: Identity) -> InvalidRequest:
        if self.found.name != own.name:
            where = f"database {self.found.name!r}, and the ledger is on {own.name!r}"
        elif self.found.is_standby:
            return InvalidRequest("tx is on a standby; pass a transaction on the primary")
        else:
            where = f"another server than the ledger, though both databases are named {own.name!r}"
        return InvalidRequest(
            f"tx is on {where}. Pass a transaction on the ledger's database, or name the ledger of "
            "this one, as in task.using(ledger=ledger.on(engine), tx=...)"
        )


def after_identity_check(
    own: Identity, notes: dict[Any, Any], operation: Operation[T]
) -> Operation[T]:
    """Run the operation if the connection is on `own`. `notes` caches the answer for it."""
    if notes.get(Identity) != own:
        found = notes[Identity] = Identity(*(yield READ_IDENTITY)[0])
        if found != own:
            raise OtherIdentity(found)
    return (yield from operation)
