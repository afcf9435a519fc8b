"""Drops the `on_commit` callbacks of work that is rolled back through `run.db`.

Django does that for its own savepoints, but it does not see those of SQLAlchemy.
"""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, event


class Callback:
    """An `on_commit` function that can be cancelled."""

    def __init__(self, function: Callable[[], object]) -> None:
        self.function: Callable[[], object] | None = function
        # Django logs this name when a robust callback fails.
        self.__qualname__ = getattr(function, "__qualname__", repr(function))

    def __call__(self) -> None:
        if self.function is not None:
            self.function()


class RollbackWatch:
    """It is made at the first callback, so an older savepoint comes before all of them."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._callbacks: list[Callback] = []
        # For each open savepoint, how many callbacks came before it.
        self._marks: list[int] = []
        self._listeners: dict[str, Any] = {
            "savepoint": lambda *_: self._marks.append(len(self._callbacks)),
            "release_savepoint": lambda *_: self._pop_mark(),
            "rollback_savepoint": lambda *_: self._cancel_from(self._pop_mark()),
            "rollback": self._cancel_all,
        }
        for name, listener in self._listeners.items():
            event.listen(connection, name, listener)

    def add(self, function: Callable[[], object]) -> Callback:
        self._callbacks.append(callback := Callback(function))
        return callback

    def stop(self) -> None:
        while self._listeners:
            event.remove(self._connection, *self._listeners.popitem())

    def _pop_mark(self) -> int:
        return self._marks.pop() if self._marks else 0

    def _cancel_all(self, *_: object) -> None:
        self._marks.clear()
        self._cancel_from(0)

    def _cancel_from(self, start: int) -> None:
        while len(self._callbacks) > start:
            self._callbacks.pop().function = None
