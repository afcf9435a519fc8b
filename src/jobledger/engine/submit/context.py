"""A job's context: small JSON beside its arguments, which its follow-up jobs inherit."""

from collections.abc import Mapping
from contextvars import Context, ContextVar, copy_context
from functools import cache
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from jobledger.checks import check_name
from jobledger.errors import InvalidRequest
from jobledger.registry import Registry
from jobledger.values import Codec, Limits

MAX_CONTEXT_BYTES = 8192

_NOT_SET = object()
# The carried variables of every ledger in the process.
_variables: set[ContextVar[Any]] = set()


class Carried(NamedTuple):
    variable: ContextVar[Any]
    # Encodes {variable's name: value}.
    codec: Codec


def carry(registry: Registry, variable: ContextVar[Any], annotation: Any) -> None:
    if not isinstance(variable, ContextVar):
        raise InvalidRequest(f"carry takes a ContextVar, not a {type(variable).__name__}")
    name = check_name("the name of a carried variable", variable.name)
    what = f"the carried variable {name!r} (whose type carry() takes as a second argument)"
    carried = Carried(variable, Codec(what, dict[str, annotation], registry.limits))
    if registry.of_type(Carried).setdefault(name, carried).variable is not variable:
        raise InvalidRequest(f"two carried variables are named {name!r}; rename one of them")
    _variables.add(variable)


@cache
def _context_codec() -> Codec:
    return Codec("the context", dict[str, Any], Limits())


def check_context(what: str, context: Any) -> dict[str, Any]:
    """Check a context, and return it as plain JSON values."""
    if not isinstance(context, Mapping):
        raise InvalidRequest(f"{what} must be a dict or None, not a {type(context).__name__}")
    encoded = _context_codec().encode(dict(context), ordered=True)
    check_context_size(encoded)
    plain: dict[str, Any] = from_json(encoded)
    return plain


def check_context_size(encoded: str) -> None:
    if (size := len(encoded.encode())) > MAX_CONTEXT_BYTES:
        raise InvalidRequest(
            f"the context would take {size:,} bytes, over the limit of {MAX_CONTEXT_BYTES:,}; "
            "pass large values as arguments"
        )


def read_variables(registry: Registry) -> dict[str, Any]:
    """The carried variables that are set here, as plain JSON values."""
    values: dict[str, Any] = {}
    for name, (variable, codec) in registry.of_type(Carried).items():
        if (value := variable.get(_NOT_SET)) is None:
            values[name] = None
        elif value is not _NOT_SET:
            values |= from_json(codec.encode({name: value}, exact=True))
    return values


def set_variables(registry: Registry, context: str) -> None:
    """Give each carried variable its value from a job's context, if that has one."""
    values = from_json(context)
    for name, (variable, codec) in registry.of_type(Carried).items():
        if (value := values.get(name)) is not None:
            variable.set(codec.decode(to_json({name: value}).decode())[name])


def copy_without_carried() -> Context:
    """This context without the carried variables, so a handler sees only its job's values."""
    copy = Context()
    for variable, value in copy_context().items():
        if variable not in _variables:
            copy.run(variable.set, value)
    return copy
