"""Connections for a process that gevent or eventlet has patched."""

import select
import selectors
import sys
from collections.abc import Generator
from typing import Any

import psycopg


def patching_library() -> str | None:
    """The name of the library that has patched this process's threads or sockets, if any."""
    if (monkey := sys.modules.get("gevent.monkey")) and any(
        map(monkey.is_module_patched, ("threading", "socket", "select"))
    ):
        return "gevent"
    if (patcher := sys.modules.get("eventlet.patcher")) and any(
        map(patcher.is_monkey_patched, ("thread", "socket", "select"))
    ):
        return "eventlet"
    return None


class GreenConnection(psycopg.Connection[Any]):
    """Lets other green threads run while it waits: one of them may hold the lock that it wants.

    psycopg does so itself only for gevent, and only if that was patched in before its import.
    """

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(_after_select(gen, self.pgconn.socket), *args, **kwargs)


def _after_select(steps: Generator[Any, Any, Any], socket: int) -> Generator[Any, Any, Any]:
    """Wait in the patched `select` first, so that psycopg's own wait returns at once."""
    try:
        wanted = next(steps)
        while True:
            reading = [socket] if wanted & selectors.EVENT_READ else []
            writing = [socket] if wanted & selectors.EVENT_WRITE else []
            select.select(reading, writing, [])
            wanted = steps.send((yield wanted))
    except StopIteration as end:
        return end.value
