"""On whose behalf a statement runs, where one connection's role serves several people.

db/access.sql reads these settings. They last for one statement, so a pooler keeps none.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from psycopg import sql


class Caller(NamedTuple):
    """Each field is the Postgres setting `jobledger.NAME`. An empty one sets no restriction."""

    who: str = ""
    hide_payloads: str = ""
    # These two are JSON arrays.
    only_tasks: str = ""
    only_access: str = ""

    def as_sql(self) -> bytes:
        """To send along with BEGIN."""
        return _SET.format(*self).as_bytes()


_SET = sql.SQL("".join(f"; set local jobledger.{name} = {{}}" for name in Caller._fields))

caller: ContextVar[Caller | None] = ContextVar("jobledger.caller", default=None)


@contextmanager
def acting_as(
    who: str | None,
    payloads: bool = True,
    tasks: Collection[str] | None = None,
    access: Collection[str] | None = None,
) -> Iterator[None]:
    """Run the block's statements for this person. A nested block can only reduce the rights."""
    outer = caller.get() or Caller()
    inner = Caller(
        who or outer.who,
        outer.hide_payloads if payloads else "on",
        _narrow(outer.only_tasks, tasks),
        _narrow(outer.only_access, access),
    )
    token = caller.set(inner)
    try:
        yield
    finally:
        caller.reset(token)


def _narrow(outer: str, inner: Collection[str] | None) -> str:
    if inner is None:
        return outer
    return json.dumps(sorted(set(inner).intersection(json.loads(outer)) if outer else inner))
