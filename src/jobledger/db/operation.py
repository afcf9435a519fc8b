"""How the ledger talks to Postgres without doing I/O itself.

An operation is a generator that yields queries and is sent their rows. It is written once; a sync
or an async connection drives it.
"""

from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

T = TypeVar("T")
Rows: TypeAlias = Sequence[Sequence[Any]]


class Query(NamedTuple):
    """`sql` names the ledger's schema as `{schema}`, and has a `%s` for each parameter."""

    sql: str
    params: tuple[Any, ...] = ()


Operation: TypeAlias = Generator[Query, Rows, T]


def call(function: str, *params: Any) -> Query:
    """A call of one of the ledger's SQL functions."""
    return Query(_call_sql(function, len(params)), params)


def run_call(function: str, *params: Any) -> Operation[Any]:
    """The first value that the function returns, or None if it returns no row."""
    rows = yield call(function, *params)
    return rows[0][0] if rows else None


@cache
def _call_sql(function: str, count: int) -> str:
    return f"select * from {{schema}}.{function}({', '.join(['%s'] * count)})"


def union_of(calls: Sequence[Query]) -> Query:
    """One statement for several calls of one row type. Each row starts with its call's index."""
    parts = [each.sql.replace("select ", f"select {n}, ", 1) for n, each in enumerate(calls)]
    return Query(" union all ".join(parts), tuple(p for each in calls for p in each.params))


def rows_of(query: Query) -> Operation[Rows]:
    return (yield query)


# Separates several texts in one parameter. JSON cannot contain it, and errors have it escaped.
SEPARATOR = "\x1e"


def array(values: Iterable[object]) -> str:
    """An array of numbers or UUIDs as a literal, which is far quicker than adapting a list."""
    return "{" + ",".join(map(str, values)) + "}"


def drive(operation: Operation[T], execute: Callable[[Any], Any]) -> T:
    """Run the operation to its end. An error of `execute` is raised inside the operation."""
    resume, answer = cast(Any, operation.send), None
    while True:
        try:
            query = resume(answer)
        except StopIteration as finished:
            return cast(T, finished.value)
        try:
            resume, answer = operation.send, execute(query)
        except BaseException as error:
            resume, answer = operation.throw, error


def same(value: T) -> T:
    """The `execute` for a generator that yields a driver's own results, or its awaitables."""
    return value


async def adrive(operation: Operation[T], execute: Callable[[Any], Awaitable[Any]]) -> T:
    resume, answer = cast(Any, operation.send), None
    while True:
        try:
            query = resume(answer)
        except StopIteration as finished:
            return cast(T, finished.value)
        try:
            resume, answer = operation.send, await execute(query)
        except BaseException as error:
            resume, answer = operation.throw, error
