"""One call of `run.step`: it commits by itself, with a checkpoint of its result."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from jobledger.engine.record.records import Record
from jobledger.features.steps.checkpoints import Checkpoint, Checkpoints
from jobledger.relay.execution import Execution, Scope, inner_scope
from jobledger.values import result_codec


class Step(Scope):
    name: str

    def __init__(
        self, execution: Execution, name: str, function: Callable[..., Any], known: Checkpoints
    ) -> None:
        self._codec = result_codec(function, execution.context.store.registry.limits)
        parent = inner_scope.get() or execution
        # If this step raised earlier in the run, it may have committed and only lost the reply.
        self._must_read = known.begin(name, is_outermost=parent is execution)
        self._execution, self.name, self._function, self._known = execution, name, function, known
        self.outer = (*parent.outer, parent)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        execution, token = self._execution, inner_scope.set(self)
        try:
            if self._known.earlier is None:
                execution.context.run(self._known.load())
            if not (result := self._take_earlier()) and self._must_read:
                result = self._result_in(execution.context.run(self._known.read(self.name)))
            if not result:
                result = self._codec.encode(self._function(*args, **kwargs))
                if self.opened:
                    self.opened.commit(execution.fence(self._checkpoint(result)))
                else:
                    result = execution.record(self._checkpoint(result)) or result
            self._known.unrecorded.discard(self.name)
            return self._codec.decode(result)
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self.closed, self.follow_ups = True, None
            inner_scope.reset(token)
            if self.opened:
                self.opened.close()

    async def acall(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._execution.spec.is_async and (host := self._execution.store.host):
            # A host may run an async task inside a def handler, as django.tasks does.
            self._function = host.make_blocking(self._function)
            return await host.call(lambda: self.call(args, kwargs))
        execution, token = self._execution, inner_scope.set(self)
        try:
            if self._known.earlier is None:
                async with self._known.load_lock:
                    if self._known.earlier is None:
                        await execution.context.arun(self._known.load())
            if not (result := self._take_earlier()) and self._must_read:
                result = self._result_in(await execution.context.arun(self._known.read(self.name)))
            if not result:
                value = self._function(*args, **kwargs)
                if (host := execution.context.store.host) and inspect.isawaitable(value):
                    value = host.enclose(value)
                result = self._codec.encode(await value if inspect.isawaitable(value) else value)
                with execution.shielded():
                    if self.opened:
                        async with self.opened.turn:
                            await self.opened.acommit(execution.fence(self._checkpoint(result)))
                    else:
                        result = await execution.arecord(self._checkpoint(result)) or result
            self._known.unrecorded.discard(self.name)
            return self._codec.decode(result)
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self.closed, self.follow_ups = True, None
            inner_scope.reset(token)
            if self.opened:
                with execution.shielded():
                    await self.opened.aclose()

    def _take_earlier(self) -> str:
        if not (earlier := self._known.earlier) or self.name not in earlier:
            return ""
        self._must_read = True
        return self._result_in(earlier.pop(self.name))

    def _result_in(self, recorded: Checkpoint | None) -> str:
        if recorded and recorded.kind != "step":
            raise self._known.changed_kind(self.name, recorded)
        return recorded.result if recorded else ""

    def _checkpoint(self, result: str) -> Record:
        follow_ups = ""
        if not self.opened:
            self.closed = True  # First, so that no other thread adds a follow-up unseen.
            follow_ups = ",".join(self.follow_ups or ())
        values = to_json(self.name).decode(), result, follow_ups
        return self._execution.new_record("_record_checkpoints", values, is_repeatable=True)

    def _fail(self, error: BaseException) -> None:
        self._known.has_raised[self.name] = True
        if isinstance(error, Exception) and self.opened and (loss := self.opened.loss()):
            raise loss from error
