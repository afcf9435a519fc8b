"""A task's parameters as a file's columns see them. They are read from its JSON schema, which has
one form for every kind of model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic.json_schema import GenerateJsonSchema

from jobledger.features.batches.files.options import fold
from jobledger.signatures import BY_POSITION
from jobledger.values import Codec

_FORMATS = ("date", "date-time", "time", "decimal")
_KINDS = {"integer": "integer", "number": "number", "boolean": "boolean"}


class Field(NamedTuple):
    # Its name, after those of the models that it is in.
    path: tuple[str, ...]
    # "text", "choice", "json", or one of `_FORMATS` or `_KINDS`; or "amount" for int | float.
    kind: str = "text"
    is_required: bool = True
    takes_none: bool = False
    choices: tuple[Any, ...] = ()
    # It is read as text, but takes other values too: it has no annotation, or one like `int | str`.
    is_mixed: bool = False


class _Schemas(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Any:
        return {}

    def decimal_schema(self, schema: Any) -> Any:
        return {"type": "string", "format": "decimal"}


class Fields:
    def __init__(self, codec: Codec) -> None:
        self.validate = codec.adapter.validator.validate_json
        schema = codec.adapter.json_schema(schema_generator=_Schemas)
        self._definitions = schema.get("$defs", {})
        (top,) = self._alternatives(schema)
        self.takes_others = bool(top.get("additionalProperties"))
        self.by_path = {field.path: field for field in self._walk(top, ())}
        # A field within a model also goes by its own name, unless another has that.
        self.by_name: dict[str, Field] = {}
        for field in sorted(self.by_path.values(), key=lambda field: len(field.path)):
            self.by_name.setdefault(fold("".join(field.path)), field)
        last_names = [fold(path[-1]) for path in self.by_path]
        for name, field in zip(last_names, self.by_path.values(), strict=True):
            if last_names.count(name) == 1:
                self.by_name.setdefault(name, field)

    def find(self, name: str) -> Field | None:
        return self.by_path.get((name,)) or self.by_name.get(fold(name))

    def missing(self, given: set[tuple[str, ...]]) -> list[str]:
        """The required fields that no `given` path supplies. A path supplies its field, the fields
        inside that, and the models around it."""
        around = {path[:n] for path in given for n in range(len(path) + 1)} | {()}
        return [
            ".".join(path)
            for path, field in self.by_path.items()
            if field.is_required and path not in around and path[:-1] in around - given
        ]

    def _walk(self, schema: dict[str, Any], path: tuple[str, ...]) -> Iterator[Field]:
        for name, inner in schema.get("properties", {}).items():
            if name == BY_POSITION:
                continue
            every = self._alternatives(inner)
            some = [each for each in every if each.get("type") != "null"]
            choices = tuple(c for each in some for c in each.get("enum", [each.get("const")]))
            required = name in schema.get("required", ())
            kind, takes_none = _kind_of(some), len(some) < len(every)
            is_mixed = kind == "text" and any(each.get("type") != "string" for each in some)
            yield Field((*path, name), kind, required, takes_none, choices, is_mixed)
            # A model may contain itself, so the depth is limited.
            if len(some) == 1 and len(path) < 2:
                yield from self._walk(some[0], (*path, name))

    def _alternatives(self, schema: dict[str, Any]) -> list[dict[str, Any]]:
        if "$ref" in schema:
            return self._alternatives(self._definitions[schema["$ref"].rpartition("/")[2]])
        if members := schema.get("anyOf") or schema.get("oneOf"):
            return [each for member in members for each in self._alternatives(member)]
        return [schema]


def _kind_of(alternatives: list[dict[str, Any]]) -> str:
    kinds = set()
    for each in alternatives:
        if "enum" in each or "const" in each:
            kinds.add("choice")
        elif each.get("type") in ("object", "array"):
            kinds.add("json")
        elif each.get("format") in _FORMATS:
            kinds.add(each["format"])
        else:
            kinds.add(_KINDS.get(str(each.get("type")), "text"))
    if len(kinds) == 1:
        return kinds.pop()
    if kinds and kinds <= {"integer", "number", "decimal"}:
        return "decimal" if "decimal" in kinds else "amount"
    return "date-time" if kinds == {"date", "date-time"} else "text"
