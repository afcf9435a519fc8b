"""Arguments and results as JSON, following a function's annotations."""

import dataclasses
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple, NotRequired, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    PydanticUndefinedAnnotation,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import PydanticSerializationError, from_json, to_json
from typing_extensions import TypeAliasType, TypedDict

from jobledger.errors import InvalidRequest
from jobledger.frozen_time import real_date_types

# Infinities are written out, not turned into null, so that they can be refused.
_CONFIG = ConfigDict(ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64")
# Types whose JSON is always exact.
_PLAIN = (int, str, bool, int | None, str | None, bool | None, type(None), list[int], list[str])
# A longer integer can be written but not read.
_MAX_DIGITS = 4300
# What pydantic writes in place of a secret.
_MASK = '"**********"'
_UNKNOWN_FIELD = ("extra_forbidden", "unexpected_keyword_argument")
_SCALARS = frozenset({str, int, float, bool, type(None)})


class Limits(NamedTuple):
    size: int = 4 * 1024 * 1024
    depth: int = 64

    def check(self, what: str, encoded: bytes) -> str:
        if len(encoded) > self.size:
            raise InvalidRequest(
                f"{what} would take {len(encoded):,} bytes, over the limit of {self.size:,}; "
                "store the data elsewhere and pass a reference, or raise max_value_bytes"
            )
        text = encoded.decode()
        # One character is found several times as fast as six.
        if "\\" in text and "\\u0000" in text and "\\u0000" in text.replace("\\\\", ""):
            raise InvalidRequest(f"{what} holds a NUL character; use bytes for binary data")
        if len(text) > 2 * self.depth and text.count("[") + text.count("{") > self.depth:
            self._check_depth(what, text)
        return text

    def _check_depth(self, what: str, text: str) -> None:
        try:
            level = [from_json(text)]
        except ValueError:  # Too deep even to parse.
            level = [[]]
        else:
            for _ in range(self.depth):
                level = [
                    inner
                    for outer in level
                    if isinstance(outer, dict | list)
                    for inner in (outer.values() if isinstance(outer, dict) else outer)
                    if isinstance(inner, dict | list)
                ]
        if level:
            raise InvalidRequest(f"{what} is nested more than {self.depth} levels deep; flatten it")


def explain(error: Exception) -> str:
    """A validation error's causes, without the values, which may be secret."""
    if not isinstance(error, ValidationError):
        quoted = r"input_value=.*, (?=input_type=)| with value `.*`"
        return re.sub(quoted, "", str(error), flags=re.S)
    causes = error.errors(include_input=False, include_url=False)[:5]
    return "; ".join(f"{'.'.join(map(str, c['loc'])) or 'value'}: {c['msg']}" for c in causes)


class UnknownField(InvalidRequest):
    """The value would fit but for a field that this code lacks, and newer code may have."""


class Codec:
    """Converts values of one type. If `closed`, a dataclass or TypedDict takes no other field."""

    def __init__(
        self, what: str, annotation: Any, limits: Limits, plain: bool = False, closed: bool = False
    ) -> None:
        config = _CONFIG | ConfigDict(extra="forbid") if closed else _CONFIG
        self.what, self.limits = what, limits
        self._plain = plain or annotation in _PLAIN
        try:
            # Behind an alias, a dataclass or a TypedDict takes these settings too.
            alias = cast(Any, TypeAliasType)("Value", annotation)
            with real_date_types():
                adapter: TypeAdapter[Any] = TypeAdapter(alias, config=config)
                adapter.rebuild()
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise InvalidRequest(
                f"{what} cannot be stored as JSON: {error.message.splitlines()[0]}"
            ) from None
        self._validator, self._serializer = adapter.validator, adapter.serializer
        self.adapter, schema = adapter, repr(adapter.core_schema)
        self._has_sets = bool(re.search("'type': '(frozen)?set'", schema))
        self.has_defaults = "'type': 'default'" in schema

    def encode(self, value: Any, exact: bool = False, ordered: bool = False) -> str:
        """The value as JSON text.

        With `exact`, refuse a value of another type, or one that would not be decoded as equal.
        With `ordered`, also sort sets that the annotation does not mention.
        """
        try:
            if not (exact and self._plain) and type(value) not in _SCALARS:
                value = self._bound_iterators(value, self.limits.depth)
            value = self._validator.validate_python(value, strict=exact or None)
            if self._plain:
                text = self.limits.check(self.what, self._serializer.to_json(value))
                if len(text) > _MAX_DIGITS:
                    self.decode(text)
                return text
            encoded = self._serializer.to_json(
                value, by_alias=True, round_trip=True, warnings="error"
            )
            if (exact and self._has_sets) or (ordered and b"[" in encoded and _holds_set(value)):
                encoded = to_json(_sort_sets(from_json(encoded), value))
            text = self.limits.check(self.what, encoded)
            if "null" in text or "NaN" in text or "Infinity" in text:
                self._check_finite(value)
            if _MASK in text and _holds_secret(value):
                raise InvalidRequest(
                    f"{self.what} holds a secret, of which only the mask would be stored; "
                    "pass a name under which it can be looked up"
                )
            if exact:
                self._check_round_trip(value, text)
        except InvalidRequest:
            raise
        except (ValueError, PydanticSerializationError) as error:
            raise InvalidRequest(f"{self.what} cannot be stored: {explain(error)}") from None
        return text

    def decode(self, text: str) -> Any:
        try:
            return self._validator.validate_json(text)
        except ValidationError as error:
            newer = all(cause["type"] in _UNKNOWN_FIELD for cause in error.errors())
            kind = UnknownField if newer else InvalidRequest
            raise kind(f"{self.what} cannot be read: {explain(error)}") from None

    def _bound_iterators(self, value: Any, depth: int) -> Any:
        """Reads each iterator in the value, and raises at the size limit: one may be endless."""
        kind = type(value)
        if kind in (dict, list, tuple):
            items = value.values() if kind is dict else value
            if not depth or _SCALARS.issuperset(map(type, items)):
                return value
            if kind is dict:
                return {k: self._bound_iterators(v, depth - 1) for k, v in value.items()}
            return kind(self._bound_iterators(item, depth - 1) for item in value)
        is_lazy = kind not in _SCALARS and isinstance(value, Iterator)
        return self._up_to_limit(value, depth) if is_lazy else value

    def _up_to_limit(self, items: Iterable[Any], depth: int) -> Iterator[Any]:
        size, read = 0, []
        for item in items:
            if isinstance(item := self._bound_iterators(item, depth - 1), Iterator):
                item = list(item)
            read.append(item)
            size += len(item) if isinstance(item, str | bytes) else len(repr(item)) // 4
            if size + len(read) > self.limits.size:
                raise InvalidRequest(
                    f"{self.what} holds an iterator that passes the limit of "
                    f"{self.limits.size:,} bytes; use a batch, or pass a reference"
                )
        return iter(read)

    def _check_finite(self, value: Any) -> None:
        # A user's model has its own settings, which silently turn NaN into null.
        plain = self._serializer.to_python(value, warnings=False)
        encoded = to_json(plain, inf_nan_mode="constants", bytes_mode="hex", fallback=repr)
        try:
            from_json(encoded, allow_inf_nan=False)
        except ValueError:
            raise InvalidRequest(
                f"{self.what} holds NaN or an infinity, which JSON lacks; use None or a string"
            ) from None

    def _check_round_trip(self, value: Any, text: str) -> None:
        back = self.decode(text)
        if back == value:
            return
        value, back = _fields(value), _fields(back)
        if changed := [name for name in value if not _same(value[name], back.get(name))]:
            raise InvalidRequest(
                f"{self.what} would not come back from JSON as it went in: {changed[0]} changes. "
                "Annotate it with its full type, or pass only dict, list, str, numbers and None"
            )


def _same(sent: Any, back: Any) -> bool:
    """Like ==, but also true for the exact copies that Python calls unequal."""
    if sent == back:
        return True
    if isinstance(sent, datetime) and isinstance(back, datetime):
        # In the hour that repeats at the end of summer time, == is false across time zones.
        return sent.isoformat() == back.isoformat()
    if isinstance(sent, dict) and isinstance(back, dict):
        return sent.keys() == back.keys() and all(_same(sent[key], back[key]) for key in sent)
    if type(sent) is not type(back):
        return False
    if isinstance(sent, list | tuple):
        return len(sent) == len(back) and all(map(_same, sent, back))
    return _fields(sent) is not sent and _same(_fields(sent), _fields(back))


def _fields(value: Any) -> Any:
    """A model or a dataclass as a dict, and anything else as it is."""
    if isinstance(value, BaseModel):
        return value.__dict__ | (value.model_extra or {})
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


def _holds_secret(value: Any) -> bool:
    if isinstance(value := _fields(value), dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_holds_secret, value))
    return hasattr(value, "get_secret_value")


def _holds_set(value: Any) -> bool:
    if isinstance(value := _fields(value), dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return not _SCALARS.issuperset(map(type, value)) and any(map(_holds_set, value))
    return isinstance(value, set | frozenset)


def _sort_sets(data: Any, shape: Any) -> Any:
    """Sorts the arrays of `data` that are sets in `shape`.

    A set's order differs between processes, and a repeated submit must give the same JSON.
    """
    shape = _fields(shape)
    if isinstance(data, list) and isinstance(shape, set | frozenset):
        return sorted(
            map(_sort_sets, data, shape) if len(data) == len(shape) else data, key=to_json
        )
    if isinstance(data, list) and isinstance(shape, list | tuple) and len(data) == len(shape):
        return list(map(_sort_sets, data, shape))
    if isinstance(data, dict) and isinstance(shape, dict) and len(data) == len(shape):
        return dict(zip(data, map(_sort_sets, data.values(), shape.values()), strict=True))
    return data


def arguments_codec(
    what: str, types: dict[str, Any], required: set[str], closed: bool, limits: Limits
) -> Codec:
    """A codec for an object with these fields. Unless `closed`, it accepts other fields too."""
    fields = {name: kind if name in required else NotRequired[kind] for name, kind in types.items()}
    shape = cast(Any, TypedDict)("Arguments", fields)
    shape.__pydantic_config__ = _CONFIG | ConfigDict(extra="forbid" if closed else "allow")
    return Codec(what, shape, limits, closed and all(kind in _PLAIN for kind in types.values()))


def result_codec(function: Callable[..., Any], limits: Limits) -> Codec:
    """The codec for what a step's function returns."""
    try:
        # Resolving annotations takes longer than the rest of a step.
        written = function.__module__, function.__annotations__.get("return", Any), limits
        return _step_codecs[written]
    except KeyError:
        codec = _step_codecs[written] = _step_codec(function, limits)
        if len(_step_codecs) > 1024:
            _step_codecs.clear()
        return codec
    except (AttributeError, NameError, TypeError):
        return _step_codec(function, limits)


# By the function's module and its annotation as it is written.
_step_codecs: dict[object, Codec] = {}


def _step_codec(function: Callable[..., Any], limits: Limits) -> Codec:
    return cached_codec("the result of a step", hints_of(function).get("return", Any), limits)


@lru_cache(maxsize=256)
def cached_codec(what: str, annotation: Any, limits: Limits) -> Codec:
    return Codec(what, annotation, limits)


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    while isinstance(function, partial):
        function = function.func
    try:
        return typing.get_type_hints(function, include_extras=True)
    except NameError as error:
        raise InvalidRequest(
            f"an annotation of {function.__name__} cannot be resolved ({error}); import the type "
            "at module level, outside TYPE_CHECKING"
        ) from None
    except TypeError:  # A callable that has no annotations.
        return {}
