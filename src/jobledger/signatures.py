"""How a task's function is called, through whatever decorates it.

`functools.wraps` shows the inner function's parameters, but the wrapper may supply any of them.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from inspect import Parameter
from typing import Any

from pydantic_core import from_json

from jobledger.errors import InvalidRequest
from jobledger.values import Codec, Limits, arguments_codec, hints_of

# The key of positional arguments that cannot be named, since a decorator may shift them.
BY_POSITION = "*"
# A wrapper that names one of these runs an async function to its end, and so blocks.
_RUNS_A_LOOP = {"run", "run_until_complete", "run_coroutine_threadsafe", "async_to_sync"}


def signature_of(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """From Python 3.14 an unquoted annotation may name what is defined later, or only for mypy."""
    options: dict[str, Any] = {"follow_wrapped": follow_wrapped}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    return inspect.signature(function, **options)


class Signature:
    """A function's parameters and result. Annotations are resolved at first use."""

    def __init__(self, name: str, function: Callable[..., Any], limits: Limits) -> None:
        self._name, self.function, self._limits = name, function, limits
        self._declared, self._may_be_supplied = parameters_of(function)
        for each in self._declared.values():
            if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL):
                raise InvalidRequest(f"{name} must take {each.name} by name: jobs store names")

    @cached_property
    def hints(self) -> dict[str, Any]:
        return hints_of(self.function)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """The parameters that a job can give. A decorator must supply any that cannot be JSON."""
        return {
            name: parameter
            for name, parameter in self._declared.items()
            if name not in self._may_be_supplied or self._can_store(self.hints.get(name, Any))
        }

    @cached_property
    def arguments(self) -> Codec:
        named = [p for p in self.parameters.values() if p.kind is not p.VAR_KEYWORD]
        types = {p.name: self.hints.get(p.name, Any) for p in named}
        required = {p.name for p in named if p.default is p.empty} - self._may_be_supplied
        if self._may_be_supplied:
            types[BY_POSITION] = list[Any]
        closed = len(named) == len(self.parameters)
        what = f"the arguments of {self._name}"
        return arguments_codec(what, types, required, closed, self._limits)

    @cached_property
    def result(self) -> Codec:
        return Codec(f"the result of {self._name}", self.hints.get("return", Any), self._limits)

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """A call's arguments, checked, as a job stores them."""
        if not args:
            return self.arguments.encode(kwargs, True)
        if self._may_be_supplied:
            return self._encode_decorated(args, kwargs)
        return self.arguments.encode(self._bind(self._positional, args, kwargs), True)

    def as_given(self, args: tuple[Any, ...], kwargs: dict[str, Any], encoded: str) -> Any:
        """The arguments as the caller gave them, under the names that `encode` chose for them."""
        names = self._positional
        if args and self._may_be_supplied:
            names = [name for name in from_json(encoded) if name not in kwargs]
        if names == [BY_POSITION]:
            return {BY_POSITION: args, **kwargs}
        return self._bind(names, args, kwargs)

    def handler(self) -> tuple[Callable[..., Any], bool]:
        """What a relay calls with a job's arguments, and whether it must await that."""
        function = self.function
        if inspect.iscoroutinefunction(function) and not self._may_be_supplied:
            return function, True

        def call(**arguments: Any) -> Any:
            return function(*arguments.pop(BY_POSITION, ()), **arguments)

        async def acall(**arguments: Any) -> Any:
            # A wrapper may answer by itself, as a cache does.
            value = call(**arguments)
            return await value if inspect.isawaitable(value) else value

        if gives_coroutine(function):
            return acall, True
        return call if self._may_be_supplied else function, False

    @cached_property
    def _positional(self) -> list[str]:
        return [p.name for p in self.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]

    def _bind(
        self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        # `strict=False` would make each request a tenth slower.
        named = dict(zip(names, args), **kwargs)  # noqa: B905
        if len(named) != len(args) + len(kwargs):
            raise InvalidRequest(f"{self._name} was given too many arguments, or one of them twice")
        return named

    def _encode_decorated(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Tries each place for positional arguments: the decorator's may come before or after."""
        names, fits, errors = self._positional, [], []
        for skipped in range(len(names) + 1):
            try:
                named = self._bind(names[skipped:], args, kwargs)
                fits.append(self.arguments.encode(named, True))
            except InvalidRequest as error:
                errors.append(error)
            else:
                if not skipped and self._may_be_supplied & self.parameters.keys() <= named.keys():
                    break
            if skipped < len(names) and names[skipped] not in self._may_be_supplied - kwargs.keys():
                break
        if not fits:
            raise errors[0]
        if len(fits) == 1:
            return fits[0]
        with suppress(InvalidRequest):
            return self.arguments.encode({BY_POSITION: list(args), **kwargs}, True)
        raise InvalidRequest(
            f"pass the arguments of {self._name} by name: its decorator may supply any of them"
        )

    def _can_store(self, annotation: Any) -> bool:
        try:
            Codec("", annotation, self._limits)
        except InvalidRequest:
            return False
        return True


def parameters_of(function: Any) -> tuple[dict[str, Parameter], set[str]]:
    """The function's parameters, and the names of the required ones that a decorator may supply."""
    is_exact = inspect.ismethod(function) or getattr(function, "__signature__", None) is not None
    if is_exact or not hasattr(function, "__wrapped__"):
        return dict(signature_of(function).parameters), set()
    inner, may_be_supplied = parameters_of(function.__wrapped__)
    try:
        own = signature_of(function, follow_wrapped=False).parameters
    except ValueError:  # It is written in C, as `lru_cache` is.
        return inner, may_be_supplied
    kinds = {each.kind for each in own.values()}
    if Parameter.VAR_KEYWORD not in kinds:
        return (inner, may_be_supplied) if Parameter.VAR_POSITIONAL in kinds else (dict(own), set())
    named = {n: p for n, p in own.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    rest = {n: p for n, p in inner.items() if n not in named and p.kind is not p.POSITIONAL_ONLY}
    required = {n for n, p in rest.items() if p.default is p.empty and p.kind is not p.VAR_KEYWORD}
    return named | rest, required


def gives_coroutine(function: Any) -> bool:
    """Also true for a plain wrapper that passes on the coroutine of an `async def`."""
    while isinstance(function, partial):
        function = function.func
    if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        return True
    code, inner = getattr(function, "__code__", None), getattr(function, "__wrapped__", None)
    blocks = code is not None and not _RUNS_A_LOOP.isdisjoint(code.co_names)
    return inner is not None and not blocks and gives_coroutine(inner)
