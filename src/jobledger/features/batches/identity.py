"""What makes two requests the same member of a batch: the task, the key, the event ID and the
arguments that the caller gave. Digests are stored, so their form never changes."""

import dataclasses
from collections.abc import Iterable
from functools import cache
from hashlib import blake2b
from typing import Any, Literal, TypeAlias, get_args, get_origin

from pydantic import BaseModel, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import from_json

from jobledger.engine.submit.requests import Request
from jobledger.errors import InvalidRequest
from jobledger.registry import Registry

# Where some JSON has defaults. A key or an index maps to None if its value is a default, and
# otherwise to the defaults inside that value.
Defaults: TypeAlias = "dict[str | int, Defaults | None]"

# Fields whose default is new each time, such as the time or a random ID, by class and name.
Generated: TypeAlias = set[tuple[type, str]]

_SCALARS = frozenset({str, int, float, bool, type(None)})


class DefaultedRequest(Request[Any]):
    """A request whose arguments contain a model or a dataclass with fields left to their
    defaults."""

    __slots__ = ("defaults", "generated")
    defaults: Defaults
    # The fields that a factory filled or, in a dataclass, may have filled.
    generated: Generated


def mark_defaults(request: Request[Any], given: Any) -> Request[Any]:
    """Record where the request's arguments have defaults. This is done as the request is made,
    since `given`, the value that they were encoded from, may change later."""
    generated: Generated = set()
    if not ((defaults := _find_defaults(given, generated)) or generated):
        return request
    marked = DefaultedRequest(request.options, request.arguments)
    marked.defaults, marked.generated = defaults, generated
    return marked


def find_generated(requests: Iterable[Request[Any]]) -> Generated:
    return {field for r in requests if type(r) is DefaultedRequest for field in r.generated}


def has_defaults(registry: Registry, requests: list[Request[Any]]) -> bool:
    """Whether any of them takes a model or a dataclass with a default, used or not."""
    if any(type(request) is DefaultedRequest for request in requests):
        return True
    tasks = {from_json(options)["task"] for options in {request.options for request in requests}}
    specs = filter(None, map(registry.tasks.get, tasks))
    return any(spec.signature.arguments.has_defaults for spec in specs)


def check_repeatable(requests: Iterable[Request[Any]]) -> None:
    """Refuse a dataclass field that may have come from its factory. Comparing a generated value
    would run a row twice, and ignoring a given one would lose a row."""
    for kind, name in find_generated(requests):
        declared = getattr(kind, "__dataclass_fields__", {}).get(name)
        if declared and declared.compare:
            raise InvalidRequest(
                f"a repeat of this add could not recognise its requests: {kind.__name__}.{name} "
                "has a default_factory, and a dataclass does not record whether that was used. "
                "Remove the default; or, if the field does not tell requests apart, declare it "
                "with compare=False"
            )


def identify(requests: Iterable[Request[Any]]) -> list[bytes]:
    """The digest of each request."""
    digests, options, head = [], None, ""
    for request in requests:
        if request.options is not options:
            named = from_json(options := request.options)
            head = ascii((named["task"], named.get("key"), named.get("event_id")))
        arguments = from_json(request.arguments, cache_strings="keys")
        if type(request) is DefaultedRequest:
            _remove(arguments, request.defaults)
        text = ascii(sorted(arguments.items()))
        if "{" in text or ".0" in text:
            text = ascii(list(_in_order(arguments)))
        digests.append(blake2b((head + text).encode(), digest_size=16).digest())
    return digests


def without_defaults(
    registry: Registry, request: Request[Any], generated: Generated
) -> Request[Any]:
    """For a batch of 0.1.0, which did not record what was given: every default is left out, and so
    are the `generated` fields."""
    plain: Request[Any] = Request(request.options, request.arguments)
    if (spec := registry.tasks.get(from_json(request.options)["task"])) is None:
        return plain
    codec = spec.signature.arguments
    try:
        value = codec.decode(request.arguments)
        marked = DefaultedRequest(request.options, codec.encode(value, ordered=True))
    except InvalidRequest:  # It does not fit the task, and so has none of its defaults.
        return plain
    marked.defaults = _find_defaults(value, generated, even_if_given=True)
    return marked


def _in_order(data: Any) -> Any:
    """A form in which the order of keys does not matter, and 1.0 equals 1."""
    if type(data) is dict:
        return tuple(sorted([(key, _in_order(value)) for key, value in data.items()]))
    if type(data) is list:
        return [_in_order(item) for item in data]
    return int(data) if type(data) is float and data.is_integer() and abs(data) < 1e16 else data


def _remove(data: Any, defaults: Defaults) -> None:
    for place, within in defaults.items():
        if type(data) is dict and place in data:
            if within is None:
                del data[place]
            else:
                _remove(data[place], within)
        elif type(data) is list and type(place) is int and place < len(data) and within:
            _remove(data[place], within)


def _find_defaults(value: Any, generated: Generated, even_if_given: bool = False) -> Defaults:
    """Find the defaults in `value`, and add the fields that a factory filled to `generated`.

    With `even_if_given`, a given value that equals its default is one too, and `generated` is only
    read: its fields count as defaults.
    """
    if isinstance(value, RootModel):
        return _find_defaults(value.root, generated, even_if_given)
    found: Defaults = {}
    parts: list[tuple[str | int, Any]] = []
    if isinstance(value, dict):
        if not _SCALARS.issuperset(map(type, value.values())):
            parts = [(str(getattr(key, "value", key)), item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        if not _SCALARS.issuperset(map(type, value)):
            parts = list(enumerate(value))
    else:
        for name, key, field, has_factory in _fields_of(type(value)):  # type: ignore[arg-type]
            item = getattr(value, name, None)
            is_default = field is not None and _is_default(value, name, item, field, even_if_given)
            if has_factory and item is not None and not _has_parts(item):
                if even_if_given:
                    is_default |= (type(value), name) in generated
                elif is_default or not isinstance(value, BaseModel):
                    generated.add((type(value), name))
                is_default |= not getattr(field, "compare", True)
            if is_default:
                found[key] = None
            else:
                parts.append((key, item))
    for place, item in parts:
        if type(item) not in _SCALARS and (
            within := _find_defaults(item, generated, even_if_given)
        ):
            found[place] = within
    return found


@cache
def _fields_of(kind: type) -> list[tuple[str, str, Any, bool]]:
    """Each field's name, its key in JSON, its declaration if it has a default, and whether a
    function makes that."""
    fields: list[tuple[str, str, Any]] = []
    if issubclass(kind, BaseModel):
        fields = [
            (name, f.serialization_alias or name, None if f.is_required() or _is_tag(f) else f)
            for name, f in kind.model_fields.items()
        ]
    elif dataclasses.is_dataclass(kind):
        fields = [(f.name, f.name, None if _is_tag(f) else f) for f in dataclasses.fields(kind)]
    return [(*each, each[2] is not None and _has_factory(each[2])) for each in fields]


def _has_factory(field: Any) -> bool:
    """Whether a caller can give the field, and its factory may make a different value each time."""
    make = (field.default if isinstance(field.default, FieldInfo) else field).default_factory
    return callable(make) and not _is_constant(make) and field.init is not False


def _is_constant(make: Any) -> bool:
    return isinstance(make, type) and make.__module__ in ("builtins", "collections", "decimal")


def _has_parts(item: Any) -> bool:
    return isinstance(item, list | dict | set | tuple) or bool(_fields_of(type(item)))  # type: ignore[arg-type]


def _is_tag(field: Any) -> bool:
    """A field with one possible value tells the types of a union apart, so it always counts."""
    annotation = field.type if isinstance(field, dataclasses.Field) else field.annotation
    if isinstance(annotation, str):
        return "Literal[" in annotation and "," not in annotation and "|" not in annotation
    return get_origin(annotation) is Literal and len(get_args(annotation)) == 1


def _is_default(record: Any, name: str, item: Any, field: Any, even_if_given: bool) -> bool:
    # A dataclass does not say what it was given.
    is_model = isinstance(record, BaseModel)
    is_left_out = is_model and name not in record.model_fields_set
    if is_model and not is_left_out and not even_if_given:
        return False
    if isinstance(field.default, FieldInfo):  # In one of pydantic's dataclasses.
        field = field.default
    if not _has_parts(item):
        if is_left_out or field.init is False:
            return True
        if not _is_constant(field.default_factory):
            return bool(item == field.default)
    # A container may have been filled since.
    if isinstance(field, FieldInfo):
        others = getattr(record, "__dict__", {})
        return bool(item == field.get_default(call_default_factory=True, validated_data=others))
    make = field.default_factory
    return bool(item == (field.default if make is dataclasses.MISSING else make()))
