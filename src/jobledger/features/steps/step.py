"""One call of `run.step`: it commits by itself, with a checkpoint of its result."""

import asyncio
import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

from pydantic_core import to_json

from jobledger.checks import check_text
from jobledger.db.operation import Operation, call
from jobledger.engine.record.records import Record
from jobledger.errors import Fail
from jobledger.relay.execution import Execution, Scope, inner_scope
from jobledger.values import result_codec

# Of the results that a rerun loads at once. It reads the others as it comes to them.
MAX_LOADED_BYTES = 32 * 1024 * 1024


class Checkpoints:
    """What one run knows of its job's steps."""

    def __init__(self, execution: Execution) -> None:
        self._job_id = execution.claims[0].job_id
        # Each step that the run has begun, and whether it has ended in an error.
        self.has_raised: dict[str, bool] = {}
        # The results of earlier runs' steps, until they are used. None until they are loaded.
        self.earlier: dict[str, str | None] | None = (
            None if execution.claims[0].generation > 1 else {}
        )

    @cached_property
    def turn(self) -> asyncio.Lock:
        """So that steps which are gathered load only once."""
        return asyncio.Lock()

    def load(self) -> Operation[None]:
        rows = yield call("_read_checkpoints", self._job_id, None, MAX_LOADED_BYTES)
        self.earlier = {row[0]: row[1] for row in rows}

    def read(self, name: str) -> Operation[str | None]:
        rows = yield call("_read_checkpoints", self._job_id, name, None)
        return rows[0][1] if rows else None


class Step(Scope):
    def __init__(
        self, execution: Execution, name: str, function: Callable[..., Any], known: Checkpoints
    ) -> None:
        # A step that raised may have lost only the reply to its commit.
        self._must_read = known.has_raised.get(check_text("a step's name", name))
        if self._must_read is False:
            raise Fail(f"step {name!r} comes twice in this run; give each call its own name")
        self._codec = result_codec(function, execution.context.store.registry.limits)
        known.has_raised[name] = False
        self._execution, self._name, self._function, self._known = execution, name, function, known
        parent = inner_scope.get() or execution
        self.outer = (*parent.outer, parent)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        execution, token = self._execution, inner_scope.set(self)
        try:
            if self._known.earlier is None:
                execution.context.run(self._known.load())
            if (result := self._take_earlier()) is None and self._must_read:
                result = execution.context.run(self._known.read(self._name))
            if result is None:
                result = self._codec.encode(self._function(*args, **kwargs))
                if self.opened:
                    self.opened.commit(execution.fence(self._checkpoint(result)))
                else:
                    result = execution.record(self._checkpoint(result)) or result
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
        execution, token = self._execution, inner_scope.set(self)
        try:
            if self._known.earlier is None:
                async with self._known.turn:
                    if self._known.earlier is None:
                        await execution.context.arun(self._known.load())
            if (result := self._take_earlier()) is None and self._must_read:
                result = await execution.context.arun(self._known.read(self._name))
            if result is None:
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

    def _take_earlier(self) -> str | None:
        if not (earlier := self._known.earlier) or self._name not in earlier:
            return None
        self._must_read = True
        return earlier.pop(self._name)

    def _checkpoint(self, result: str) -> Record:
        follow_ups = ""
        if not self.opened:
            self.closed = True  # First, so that no other thread adds a follow-up unseen.
            follow_ups = ",".join(self.follow_ups or ())
        values = to_json(self._name).decode(), result, follow_ups
        return self._execution.new_record("_record_checkpoints", values, is_repeatable=True)

    def _fail(self, error: BaseException) -> None:
        self._known.has_raised[self._name] = True
        if isinstance(error, Exception) and self.opened and (loss := self.opened.loss()):
            raise loss from error
