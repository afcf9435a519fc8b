"""Blocking code that waits on an event loop, in the greenlets of SQLAlchemy's async layer."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from sqlalchemy import util
from sqlalchemy.ext.asyncio import AsyncSession

T = TypeVar("T")

# The documented `run_async` needs a connection, which our callers do not have yet. So use the
# function that it calls: `await_only` in SQLAlchemy 2.0, and `await_` since.
_await = getattr(util, "await_", None) or util.await_only


def wait_on_loop(awaitable: Awaitable[T]) -> T:
    """`await`, for blocking code under `in_greenlet` or an async session's `run_sync`."""
    return _await(awaitable)


async def in_greenlet(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call blocking code that may use an async engine, or `wait_on_loop`."""
    return await AsyncSession().run_sync(lambda _: function(*args, **kwargs))
