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
    """The methods of `Run` that wait. Each wait is a step, with a name that is unique in its job.

    A wait that has no outcome yet raises `Suspended`, which ends the run and frees its worker. The
    next run starts from the top, and recorded steps and waits return at once.
    """

    __slots__ = ("_execution", "_job", "_steps")
    _execution: Execution
    _job: Callable[[str], Claim]
    _steps: Checkpoints

    def _wait(self, kind: Callable[..., Wait], *args: Any) -> Wait:
        self._job("wait")
        return kind(self._execution, self._steps, *args)

    def sleep(self, name: str, until: Deadline, /) -> None:
        """Suspend the job for a duration, or until a time. It uses no worker meanwhile.

            run.sleep("cool off", timedelta(hours=1))

        `name` must be unique among the job's steps and waits. `until` is seconds, a timedelta or a
        datetime with a time zone. A duration counts from the first call. The handler then runs
        again from the top, so put earlier writes and side effects in steps.
        """
        self._wait(Sleep, name, until).call()

    async def asleep(self, name: str, until: Deadline, /) -> None:
        """Suspend the job for a duration, or until a time. The async twin of `sleep`."""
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
        """Suspend the job until `job.send` gives it a value, and return that value.

            approval = run.receive("approval", timeout=timedelta(days=3), returns=Approval)

        `name` must be unique among the job's steps and waits. It takes the oldest unread value of
        `signal`, by default `name`, even one that was sent before this call. The value is converted
        to the type `returns`. As after `sleep`, the handler runs again from the top.

        Raises WaitTimeout if none is sent within `timeout`, which is a duration from the first
        call, or a datetime. Raises InvalidRequest if the value does not fit `returns`.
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
        """Suspend the job until it is sent a value. The async twin of `receive`."""
        return await self._wait(Receive, name, signal, timeout, returns).acall()

    def call(self, name: str, request: Request[T], /) -> T:
        """Submit a child job, suspend this job until the child has settled, and return its result.

            receipt = run.call("charge", charge.request(order_id))

        `name` must be unique among the job's steps and waits. As after `sleep`, the handler runs
        again from the top, but the child is submitted only once. It cannot have an `event_id`,
        `wake` or `on_busy`. Raises JobFailed or JobCancelled if the child did not succeed.
        """
        return self.gather(name, [request])[0]

    async def acall(self, name: str, request: Request[T], /) -> T:
        """Submit a child job and wait for its result. The async twin of `call`."""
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
        """Like `call` for up to 200,000 children, which run side by side. Returns their results in
        order.

            labels = run.gather("labels", [label.request(parcel) for parcel in parcels])

        It waits until all have settled. The first that did not succeed then raises JobFailed or
        JobCancelled. With `return_exceptions`, each such error takes its child's place in the list.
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
        """Submit child jobs and wait for their results. The async twin of `gather`."""
        results: list[Any] = await self._wait(Gather, name, requests, return_exceptions).acall()
        return results
