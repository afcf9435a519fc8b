"""The API's description, generated from its endpoints and shapes."""

import inspect
from functools import cache
from importlib.metadata import version
from typing import Annotated, Any
from uuid import UUID

from pydantic import Field, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from jobledger.web.api import shapes
from jobledger.web.api.routes import ENDPOINTS, Endpoint

_SERIAL: TypeAdapter[Any] = TypeAdapter(Annotated[int, Field(ge=1, le=2**63 - 1)])
PATH_PARAMETERS = {"job_id": _SERIAL, "sequence": _SERIAL, "incarnation": TypeAdapter(UUID)}

PUBLISHED: dict[str, type[shapes.Shape]] = {
    "event": shapes.Event,
    "observation": shapes.Observation,
    "verdict": shapes.Verdict,
}

_PROBLEMS = {
    400: "The body is not JSON.",
    401: "The bearer token is missing or wrong.",
    404: "There is no such job, incarnation or run.",
    409: "The run was replaced, the incarnation has ended, the key is busy or the event ID taken.",
    413: "The body is too large.",
    422: "The request is not valid.",
    429: "The queue is full.",
    503: "The database did not answer. Send the same request again.",
}


def json_schema(name: str) -> dict[str, Any]:
    return {"$schema": GenerateJsonSchema.schema_dialect, **PUBLISHED[name].model_json_schema()}


def is_required(body: type[shapes.Shape]) -> bool:
    return body is shapes.Finish or any(f.is_required() for f in body.model_fields.values())


@cache
def openapi() -> dict[str, Any]:
    used = {shape for e in ENDPOINTS for shape in (e.takes, e.gives, shapes.Problem) if shape}
    _, definitions = models_json_schema(
        [(shape, "validation") for shape in used], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in ENDPOINTS:
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = _operation(endpoint)
    return {
        "openapi": "3.1.0",
        "info": {"title": "jobledger", "version": version("jobledger")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(endpoint: Endpoint) -> dict[str, Any]:
    parameters = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": PATH_PARAMETERS[name].json_schema(),
        }
        for name in endpoint.names
    ]
    if endpoint.gives:
        reply = _content(endpoint.gives)
    else:
        reply = {"text/event-stream": {}}
        parameters.append({"name": "Last-Event-ID", "in": "header", "schema": {"type": "string"}})
    problems = {
        str(status): {"description": meaning, "content": _content(shapes.Problem)}
        for status, meaning in _PROBLEMS.items()
    }
    operation: dict[str, Any] = {
        "operationId": endpoint.handle.__name__,
        "summary": inspect.getdoc(endpoint.handle),
        "parameters": parameters,
        "responses": {"200": {"description": "Done.", "content": reply}, **problems},
    }
    if body := endpoint.takes:
        operation["requestBody"] = {"required": is_required(body), "content": _content(body)}
    return operation


def _content(shape: type[shapes.Shape]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{shape.__name__}"}}}
