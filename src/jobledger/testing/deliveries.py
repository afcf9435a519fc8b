"""Looking at what subscriptions have been given."""

from typing import Any

from jobledger.db.greenlets import in_greenlet
from jobledger.db.operation import Query, rows_of
from jobledger.delivery import Message
from jobledger.errors import InvalidRequest
from jobledger.features.messages.subscriptions import DELIVER, read_message
from jobledger.ledger import Ledger
from jobledger.testing.ledgers import use_transaction

_LIST_DELIVERED = (
    "select args::text from {schema}.jobs where task = %s and state = 'done' order by id"
)


def delivered(ledger: Ledger, subscription: str, *, tx: Any = None) -> list[Message]:
    """Return the messages delivered to a subscription, oldest first.

    That includes those that `drain` only recorded. Pass `tx` if the drain ran in a transaction.
    Raises InvalidRequest for an unknown subscription.
    """
    return _list(ledger, subscription, tx, can_await=False)


async def adelivered(ledger: Ledger, subscription: str, *, tx: Any = None) -> list[Message]:
    """Return the messages delivered to a subscription. The async twin of `delivered`."""
    return await in_greenlet(_list, ledger, subscription, tx, can_await=True)


def _list(ledger: Ledger, subscription: str, tx: Any, can_await: bool) -> list[Message]:
    known = [n.removeprefix(DELIVER) for n in ledger._registry.tasks if n.startswith(DELIVER)]
    if subscription not in known:
        raise InvalidRequest(f"there is no subscription {subscription!r}; there are {known}")
    with use_transaction(ledger, tx, can_await):
        rows = ledger._database.run(rows_of(Query(_LIST_DELIVERED, (DELIVER + subscription,))))
    return [read_message(envelope) for (envelope,) in rows]
