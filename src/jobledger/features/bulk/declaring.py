"""A bulk task's handler takes a list of rows, and each job's arguments are the fields of one."""

import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Sequence
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, NotRequired, Required, Union, cast, get_args, get_origin

from pydantic import BaseModel, RootModel
from typing_extensions import TypedDict, is_typeddict

from jobledger.checks import Duration, check_count, check_seconds
from jobledger.delivery import Message
from jobledger.errors import InvalidRequest
from jobledger.features.bulk.call import BulkCall
from jobledger.options import Rules, TaskOptions, rules_from
from jobledger.registry import Bulk, TaskSpec, importing_module
from jobledger.signatures import Signature, gives_coroutine, parameters_of
from jobledger.values import Codec, Limits, hints_of

MAX_SIZE, MAX_LINGER = 10_000, 3600
# How many calls of a task one relay runs at once. More would take jobs that other relays could run.
MAX_CALLS = 8


def bulk_rules(options: TaskOptions) -> Rules:
    if options.get("on_crash") == "hold":
        raise InvalidRequest(
            "a bulk task runs its jobs again when a call fails, so it cannot have "
            'on_crash="hold"; leave that out, or use @ledger.task'
        )
    return rules_from({"on_crash": "rerun", **options})


def check_bulk(size: int, linger: Duration) -> tuple[int, float]:
    if (seconds := check_seconds("linger", linger)) > MAX_LINGER:
        raise InvalidRequest(f"linger must be at most {MAX_LINGER} s; for more, use a schedule")
    return check_count("size", size, most=MAX_SIZE), seconds


def bulk_spec(
    name: str, rules: Rules, function: Callable[..., Any], limits: Limits, size: int, linger: float
) -> TaskSpec:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidRequest(f"{name} is a generator; return a list with a result for each row")
    signature = RowSignature(name, function, limits)
    handler, is_async = signature.handler()
    return TaskSpec(
        *(name, rules, handler, signature, signature.arguments.decode, is_async),
        module=importing_module(),
        has_own_pool=True,
        slots=MAX_CALLS,
        bulk=Bulk(size, linger, signature.row, BulkCall),
    )


class RowSignature(Signature):
    """The signature of one job. Its parameters are the row's fields, and its result is one item of
    the returned list."""

    def __init__(self, name: str, function: Callable[..., Any], limits: Limits) -> None:
        self._name, self.function = name, function
        hints = hints_of(function if inspect.isroutine(function) else _callee(function))
        self._keyword, self.row = _find_rows(name, function, hints)
        self.hints, self.parameters = {}, _fields_of(self.row)
        # A dataclass stores the fields that it computes too, but does not take them back.
        closed = all(each.init for each in getattr(self.row, "__dataclass_fields__", {}).values())
        self.arguments = Codec(
            f"the arguments of {name}", _for_pydantic(self.row), limits, closed=closed
        )
        self.result = Codec(f"a result of {name}", _result_type(name, hints), limits)

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        if self.row is Message:
            raise InvalidRequest(f"{self._name} takes messages; subscribe it, and publish one")
        kind = dict if is_typeddict(self.row) else get_origin(self.row) or self.row
        if kwargs or len(args) != 1 or not isinstance(args[0], kind):
            raise InvalidRequest(
                f"a job of {self._name} is one row: pass a {self.row.__name__}(...) by position. "
                f"For many, use ledger.submit_many(map({self._name}.request, rows))"
            )
        return self.arguments.encode(args[0], True)

    def as_given(self, args: tuple[Any, ...], kwargs: dict[str, Any], encoded: str) -> Any:
        return args[0]

    def handler(self) -> tuple[Callable[..., Any], bool]:
        function, keyword = self.function, self._keyword

        def call(rows: list[Any]) -> Any:
            if not rows:
                return None
            return function(**{keyword: rows}) if keyword else function(rows)

        async def acall(rows: list[Any]) -> Any:
            value = call(rows)
            return await value if inspect.isawaitable(value) else value

        return (acall, True) if gives_coroutine(function) else (call, False)


def _callee(function: Any) -> Any:
    """The object that has the annotations, for a partial or a callable object."""
    return (
        function
        if hasattr(function, "func") or hasattr(function, "__wrapped__")
        else function.__call__
    )


def _find_rows(name: str, function: Any, hints: dict[str, Any]) -> tuple[str | None, Any]:
    """The name of the parameter that takes the rows, or None if it is the first; and their type."""
    parameters, may_be_supplied = parameters_of(function)
    required = [
        each.name
        for each in parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    lists = [each for each in required if _is_row(_item_of(hints.get(each)))]
    if len(lists) != 1 or set(required) - may_be_supplied - set(lists):
        raise InvalidRequest(
            f"a bulk task takes only a list of rows: write `def {name}(rows: list[Row])`, "
            "where Row is a dataclass, a pydantic model or a TypedDict with a job's arguments"
        )
    found = parameters[lists[0]]
    is_first = found.name == next(iter(parameters)) and found.kind is not found.KEYWORD_ONLY
    return None if is_first else found.name, _item_of(hints[found.name])


def _plain(annotation: Any) -> Any:
    """The type inside `Annotated`, or behind the alias of a `type` statement."""
    if get_origin(annotation) is Annotated:
        return _plain(get_args(annotation)[0])
    is_alias = type(annotation).__name__ == "TypeAliasType"
    return _plain(annotation.__value__) if is_alias else annotation


def _item_of(annotation: Any) -> Any:
    annotation = _plain(annotation)
    is_list = get_origin(annotation) in (list, Sequence) and get_args(annotation)
    return _plain(get_args(annotation)[0]) if is_list else None


def _is_row(annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if not isinstance(kind, type) or issubclass(kind, RootModel):
        return False
    if kind is Message:  # For a subscription.
        return True
    return dataclasses.is_dataclass(kind) or is_typeddict(kind) or issubclass(kind, BaseModel)


def _for_pydantic(row: Any) -> Any:
    """Before Python 3.12, pydantic takes only the TypedDict of typing_extensions."""
    if sys.version_info >= (3, 12) or not typing.is_typeddict(row):
        return row
    fields = hints_of(row)
    for name in row.__optional_keys__:
        if get_origin(fields[name]) not in (Required, NotRequired):
            fields[name] = NotRequired[fields[name]]
    return cast(Any, TypedDict)(row.__name__, fields)


def _fields_of(row: Any) -> dict[str, Parameter]:
    """The row's fields as parameters, by the names that they have in JSON."""
    kind = get_origin(row) or row
    others = {}
    if issubclass(kind, BaseModel):
        names = [field.alias or name for name, field in kind.model_fields.items()]
        # The model itself decides what to do with the fields that it lacks.
        if kind.model_config.get("extra") != "forbid":
            others = {"**": Parameter("others", Parameter.VAR_KEYWORD)}
    elif is_typeddict(kind):
        names = [*kind.__required_keys__, *kind.__optional_keys__]
    elif kind is Message:
        names = []
    else:
        names = [field.name for field in dataclasses.fields(kind)]
    return dict.fromkeys(names, Parameter("field", Parameter.KEYWORD_ONLY)) | others


def _members(annotation: Any) -> tuple[Any, ...]:
    is_union = get_origin(_plain(annotation)) in (Union, UnionType)
    return get_args(_plain(annotation)) if is_union else (annotation,)


def _result_type(name: str, hints: dict[str, Any]) -> Any:
    """The type of the returned list's items, without the exceptions."""
    kinds: list[Any] = []
    for returned in map(_plain, _members(hints.get("return", Any))):
        if returned in (Any, list, Sequence):
            return Any
        if returned is NoneType:
            kinds.append(NoneType)
        elif get_origin(returned) in (list, Sequence):
            kinds += _members((*get_args(returned), Any)[0])
        else:
            raise InvalidRequest(
                f"{name} must return None, or a list with a result for each row: annotate it "
                "`-> None` or `-> list[Result]`"
            )
    results = [k for k in kinds if not (isinstance(k, type) and issubclass(k, BaseException))]
    return Union[tuple(results or [NoneType])]  # noqa: UP007
