"""One call of a wait. It gives the recorded outcome or, while there is none, suspends the run."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, ClassVar, TypeAlias, TypeVar

from pydantic_core import to_json

from jobledger.core.waits import RunFacts, refusal_of
from jobledger.db.operation import adrive, drive, same
from jobledger.errors import Fail, InvalidRequest, LedgerError, Suspended
from jobledger.features.steps.checkpoints import Checkpoint, Checkpoints
from jobledger.relay.execution import Execution, inner_scope
from jobledger.values import Codec, UnknownField

T = TypeVar("T")
E = TypeVar("E", bound=LedgerError)
# Yields what a blocking call returned or, in an async handler, what is to be awaited.
Calls: TypeAlias = Generator[Any, Any, T]


class Wait(ABC):
    # The kinds of checkpoint that it can end with. The first is also the kind of the stored wait.
    kinds: ClassVar[tuple[str, ...]]

    def __init__(self, execution: Execution, known: Checkpoints, name: str) -> None:
        self._execution, self._known, self._name = execution, known, name
        context, is_async = execution.context, execution.spec.is_async
        self._run: Any = context.arun if is_async else context.run

    @abstractmethod
    def _ask(self) -> tuple[dict[str, Any], str]:
        """The fields of `_asked_wait`, and its children. Not called once there is an outcome."""

    @abstractmethod
    def _answer(self, outcome: Checkpoint) -> Calls[Any]:
        """What the wait returns or raises."""

    def call(self) -> Any:
        if self._execution.spec.is_async:
            raise Fail(
                "an async def handler must not block; await asleep(), areceive(), acall() or "
                "agather()"
            )
        return drive(self._wait(), same)

    async def acall(self) -> Any:
        if not self._execution.spec.is_async:
            # A host may run an async task inside a def handler, as django.tasks does.
            if host := self._execution.store.host:
                return await host.call(self.call)
            raise Fail("a def handler uses sleep(), receive(), call() and gather(), with no await")
        return await adrive(self._wait(), same)

    def _wait(self) -> Calls[Any]:
        known, name, scope = self._known, self._name, inner_scope.get()
        if scope is not None or known.unrecorded:
            self._refuse(known.facts(inside=scope.name if scope else None))
        known.begin(name, is_outermost=True)
        known.waiting = name
        try:
            if known.earlier is None:
                yield self._run(known.load())
            outcome = known.earlier.pop(name, None) if known.earlier else None
            outcome = outcome or (yield from self._record())
            if outcome.kind not in self.kinds:
                raise known.changed_kind(name, outcome)
            if not outcome.result:
                outcome = yield self._run(known.read(name))
            known.unrecorded.discard(name)
            return (yield from self._answer(outcome))
        except BaseException:
            # The run may try this wait again only if it got no outcome.
            known.has_raised[name] = name in known.unrecorded
            raise
        finally:
            known.waiting = None

    def _record(self) -> Calls[Checkpoint]:
        execution, is_async = self._execution, self._execution.spec.is_async
        try:
            # First, since a generator of requests may write as it is read.
            fields, children = self._ask()
            has_written = bool(execution.follow_ups)
            if (opened := execution.opened) is not None:
                has_written = yield opened.ahas_written() if is_async else opened.has_written()
            self._refuse(RunFacts(has_written=has_written))
            details = to_json({"name": self._name, "kind": self.kinds[0], "awaited": 0, **fields})
            values = details.decode(), children
            record = execution.new_record("_record_waits", values, is_repeatable=True)
            reply = yield execution.arecord(record) if is_async else execution.record(record)
        except InvalidRequest as error:
            raise Fail(f"the wait {self._name!r} is refused: {error}") from None
        if reply is None:
            execution.is_suspended, execution.open_wait = True, record
            raise Suspended(f"the job waits at {self._name!r}")
        kind, _, result = reply.partition(" ")
        return Checkpoint(kind, result)

    def _refuse(self, facts: RunFacts) -> None:
        self._execution.check_not_suspended()
        if refusal := refusal_of(self._name, facts):
            raise Fail(refusal)

    def _as_outcome(self, error: E) -> E:
        """Mark the error as this wait's outcome. Uncaught, it fails the job at once, since every
        later run would get it too."""
        error._wait = self._name
        return error

    def _decode(self, codec: Codec, text: str) -> Any:
        try:
            return codec.decode(text)
        except UnknownField:
            raise  # In a rolling deploy, a newer relay can take the next attempt.
        except InvalidRequest as error:
            raise self._as_outcome(error) from None
