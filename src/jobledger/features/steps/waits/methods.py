"""The methods of `Run` that wait."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Literal, TypeAlias, TypeVar, overload

from jobledger.checks import Duration
from jobledger.engine.claim.claims import Claim
from jobledger.engine.submit.requests import Request
from jobledger.errors import JobCancelled, JobFailed
from jobledger.features.steps.checkpoints import Checkpoints
from jobledger.features.steps.waits.children import Gather
from jobledger.features.steps.waits.deadlines import Receive, Sleep
from jobledger.features.steps.waits.wait import Wait
from jobledger.relay.execution import Execution

T = TypeVar("T")
Deadline: TypeAlias = Duration | datetime
Requests: TypeAlias = Iterable[Request[T]]
Ends: TypeAlias = list[T | JobFailed | JobCancelled]


class Waits:
    """Each wait is a named step. While it has no outcome it raises `Suspended`, and the job holds
    no worker. The next run starts from the top, and what is recorded answers at once."""

    __slots__ = ("_execution", "_job", "_steps")
    _execution: Execution
    _job: Callable[[str], Claim]
    _steps: Checkpoints

    def _wait(self, kind: Callable[..., Wait], *args: Any) -> Wait:
        self._job("wait")
        return kind(self._execution, self._steps, *args)

    def sleep(self, name: str, until: Deadline, /) -> None:
        """Wait for this long from the first call, or until this time."""
        self._wait(Sleep, name, until).call()

    async def asleep(self, name: str, until: Deadline, /) -> None:
        await self._wait(Sleep, name, until).acall()

    @overload
    def receive(
        self,
        name: str,
        signal: str | None = ...,
        *,
        timeout: Deadline | None = ...,
        returns: type[T],
    ) -> T: ...
    @overload
    def receive(
        self,
        name: str,
        signal: str | None = ...,
        *,
        timeout: Deadline | None = ...,
        returns: Any = ...,
    ) -> Any: ...
    def receive(
        self,
        name: str,
        signal: str | None = None,
        *,
        timeout: Deadline | None = None,
        returns: Any = Any,
    ) -> Any:
        """Take the oldest unread value of the signal, by default `name`, as the type `returns`.

        Raises WaitTimeout if none was sent within `timeout` of the first call.
        """
        return self._wait(Receive, name, signal, timeout, returns).call()

    @overload
    async def areceive(
        self,
        name: str,
        signal: str | None = ...,
        *,
        timeout: Deadline | None = ...,
        returns: type[T],
    ) -> T: ...
    @overload
    async def areceive(
        self,
        name: str,
        signal: str | None = ...,
        *,
        timeout: Deadline | None = ...,
        returns: Any = ...,
    ) -> Any: ...
    async def areceive(
        self,
        name: str,
        signal: str | None = None,
        *,
        timeout: Deadline | None = None,
        returns: Any = Any,
    ) -> Any:
        return await self._wait(Receive, name, signal, timeout, returns).acall()

    def call(self, name: str, request: Request[T], /) -> T:
        """Submit a child, once, and wait for its result. Raises JobFailed or JobCancelled."""
        return self.gather(name, [request])[0]

    async def acall(self, name: str, request: Request[T], /) -> T:
        return (await self.agather(name, [request]))[0]

    @overload
    def gather(
        self, name: str, requests: Requests[T], /, *, return_exceptions: Literal[False] = ...
    ) -> list[T]: ...
    @overload
    def gather(
        self, name: str, requests: Requests[T], /, *, return_exceptions: bool
    ) -> Ends[T]: ...
    def gather(
        self, name: str, requests: Requests[Any], /, *, return_exceptions: bool = False
    ) -> list[Any]:
        """Submit children, once, and wait until all have settled. Returns their results in order.

        The first that did not succeed raises JobFailed or JobCancelled. With `return_exceptions`,
        each error takes the place of a result.
        """
        results: list[Any] = self._wait(Gather, name, requests, return_exceptions).call()
        return results

    @overload
    async def agather(
        self, name: str, requests: Requests[T], /, *, return_exceptions: Literal[False] = ...
    ) -> list[T]: ...
    @overload
    async def agather(
        self, name: str, requests: Requests[T], /, *, return_exceptions: bool
    ) -> Ends[T]: ...
    async def agather(
        self, name: str, requests: Requests[Any], /, *, return_exceptions: bool = False
    ) -> list[Any]:
        results: list[Any] = await self._wait(Gather, name, requests, return_exceptions).acall()
        return results
