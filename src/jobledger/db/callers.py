"""On whose behalf a statement runs, where one connection's role serves several people.

db/access.sql reads these settings. They last for one statement, so a pooler keeps none.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from psycopg import sql

_SET = sql.SQL(
    "; set local jobledger.who = {}; set local jobledger.hide_payloads = {}"
    "; set local jobledger.only_tasks = {}"
)

# Those three settings. An empty one is not set.
caller: ContextVar[tuple[str, str, str] | None] = ContextVar("jobledger.caller", default=None)


def set_caller(settings: tuple[str, str, str]) -> bytes:
    """SQL to send along with BEGIN."""
    return _SET.format(*settings).as_bytes()


@contextmanager
def acting_as(
    who: str | None, payloads: bool = True, tasks: Collection[str] | None = None
) -> Iterator[None]:
    """An inner block can narrow an outer one, but not widen it."""
    outer_who, hidden, only_tasks = caller.get() or ("", "", "")
    if tasks is not None and not only_tasks:
        only_tasks = json.dumps(sorted(tasks))
    token = caller.set((who or outer_who, hidden if payloads else "on", only_tasks))
    try:
        yield
    finally:
        caller.reset(token)
