"""The ASGI app: it checks the token, validates requests, calls `routes` and reports errors.

FastAPI's own request handling is not used. It reads the body before it checks the token, cannot
validate JSON strictly, and doubles the processor time of a heartbeat.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from functools import cache, partial
from importlib.metadata import version
from typing import Any, get_type_hints

from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from jobledger import errors
from jobledger.features.agents.operations import AgentEnded, AlreadyFinished
from jobledger.ledger import Ledger
from jobledger.values import explain
from jobledger.web.api import agent_routes, models, routes
from jobledger.web.api.access import accesses_of, check_access
from jobledger.web.api.routes import Server
from jobledger.web.tokens import Tokens, bearer_of

log = logging.getLogger("jobledger.api")

# A body may be this much larger than the largest value that the ledger takes.
BODY_MARGIN = 1024 * 1024

_NO_TOKEN = "the token is missing, wrong or revoked; send the header Authorization: Bearer TOKEN"
_CHALLENGE = {"www-authenticate": "Bearer"}
_ROUTES = [*routes.router.routes, *agent_routes.router.routes]
_SCHEMAS: list[type[models.Model]] = [models.Event, models.Observation, models.Verdict]


class _MalformedJson(errors.LedgerError): ...


class _BodyTooLarge(errors.LedgerError): ...


# The first match counts.
_STATUSES: dict[type[errors.LedgerError], tuple[int, str]] = {
    _MalformedJson: (400, "malformed_json"),
    errors.AccessDenied: (403, "forbidden"),
    _BodyTooLarge: (413, "too_large"),
    errors.InvalidRequest: (422, "invalid_request"),
    errors.JobNotFound: (404, "not_found"),
    errors.EventConflict: (409, "event_conflict"),
    errors.Busy: (409, "busy"),
    errors.QueueFull: (429, "queue_full"),
    AgentEnded: (409, "incarnation_ended"),
    AlreadyFinished: (409, "already_finished"),
    errors.RunReplaced: (409, "run_replaced"),
}


class Api:
    """The JSON API, as an ASGI app. `create_api` makes one."""

    def __init__(self, ledger: Ledger, tokens: Tokens) -> None:
        self._ledger, self._tokens = ledger, tokens
        self._max_body_bytes = ledger._registry.limits.size + BODY_MARGIN
        self._server: Server | None = None
        # Without a lifespan: the task that runs the server, and a future for its start.
        self._task: asyncio.Task[None] | None = None
        self._started: asyncio.Future[None]
        self._router = Router(redirect_slashes=False, lifespan=lambda _: self.running())
        for route in _ROUTES:
            if isinstance(route, APIRoute):
                self._router.add_route(route.path, self._handler(route), route.methods)
        self._router.add_route("/openapi.json", _send_openapi)
        for model in _SCHEMAS:
            path = f"/schemas/{model.__name__.lower()}.json"
            self._router.add_route(path, partial(_send_schema, model))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the API's background work. Enter it in your app's lifespan, for a clean shutdown.

        Without it, that work starts at the first request.
        """
        server = Server(self._ledger, self._tokens)
        async with server.running():
            self._server = server
            try:
                yield
            finally:
                self._server = None
                self._tokens.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Without this, the router answers an unknown path or method itself, in plain text.
        scope.setdefault("app", self)
        try:
            await self._router(scope, receive, send)
        except HTTPException as error:
            word = error.detail.lower().replace(" ", "_")
            message = "there is no such operation; openapi.json lists them"
            await _problem(error.status_code, word, message, error.headers)(scope, receive, send)

    def _handler(self, route: APIRoute) -> Callable[[Request], Awaitable[Response]]:
        types = get_type_hints(route.endpoint, include_extras=True)
        in_path = {name: TypeAdapter(types[name]) for name in route.param_convertors}
        accesses = accesses_of(route)
        is_for_agents = accesses == ["agent"]

        async def handle(request: Request) -> Response:
            try:
                running = self._server if is_for_agents else None
                with running.leases.admitting() if running else nullcontext():
                    if not (token := await self._tokens.find(bearer_of(request.headers))):
                        return _problem(401, "unauthorized", _NO_TOKEN, _CHALLENGE)
                    check_access(token, accesses)
                    server = await self._running_server()
                    if is_for_agents:
                        server.check_serves_agents()
                    arguments = {
                        name: _parse_path(request, name, it) for name, it in in_path.items()
                    }
                    as_caller = await server.guard.admit(token, accesses, arguments)
                if "body" in types:
                    arguments["body"] = _parse_body(types["body"], await self._read_body(request))
                if "request" in types:
                    arguments["request"] = request
                if "token" in types:
                    arguments["token"] = token
                with as_caller:
                    reply = await route.endpoint(server=server, **arguments)
            except ClientDisconnect:
                return _problem(400, "malformed_json", "the body was cut off")
            except errors.LedgerError as error:
                return _problem_for(error, route.name)
            return reply if isinstance(reply, Response) else _json(reply)

        return handle

    async def _read_body(self, request: Request) -> bytearray:
        body, limit = bytearray(), self._max_body_bytes
        if int(request.headers.get("content-length", 0)) <= limit:
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    break
            else:
                return body
        raise _BodyTooLarge(f"the body is over the limit of {limit:,} bytes; send a reference")

    async def _running_server(self) -> Server:
        """Starts one on this event loop if no lifespan has."""
        loop = asyncio.get_running_loop()
        while self._server is None or self._server.loop is not loop:
            if self._task is None or self._task.done() or self._task.get_loop() is not loop:
                self._started = loop.create_future()
                self._task = loop.create_task(self._run_until_cancelled(self._started))
            task = self._task
            await asyncio.wait([task, self._started], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
        return self._server

    async def _run_until_cancelled(self, started: asyncio.Future[None]) -> None:
        async with self.running():
            started.set_result(None)
            await asyncio.Event().wait()


def create_api(ledger: Ledger, token: str | None = None) -> Api:
    """Make the JSON API alone, as an ASGI app, for clients and outside agents.

    `token` has full access, and is JOBLEDGER_TOKEN by default. Raises InvalidRequest if there is
    none, or if it has under 16 characters.

        app.mount("/api", create_api(ledger))
    """
    return Api(ledger, Tokens(ledger, token))


def _parse_path(request: Request, name: str, adapter: TypeAdapter[Any]) -> Any:
    try:
        return adapter.validate_python(request.path_params[name])
    except ValidationError:
        raise errors.JobNotFound(f"the path has no valid {name}") from None


def _parse_body(model: type[models.Model], body: bytearray) -> models.Model:
    try:
        return model.model_validate_json(body or b"{}")
    except ValidationError as error:
        cause = explain(error).removeprefix("value: ").replace("Value error, ", "")
        if error.errors(include_input=False)[0]["type"] == "json_invalid":
            raise _MalformedJson(cause) from None
        fix = f"the body is an object that takes {', '.join(model.model_fields)}; see openapi.json"
        raise errors.InvalidRequest(f"{cause[:1500]}; {fix}") from None


@cache
def _openapi() -> dict[str, Any]:
    return get_openapi(title="jobledger", version=version("jobledger"), routes=_ROUTES)


async def _send_openapi(request: Request) -> Response:
    return _json(_openapi() | {"servers": [{"url": request.scope.get("root_path") or "/"}]})


async def _send_schema(model: type[models.Model], _: Request) -> Response:
    return _json({"$schema": GenerateJsonSchema.schema_dialect, **model.model_json_schema()})


def _json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def _problem(
    status: int, word: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    return _json({"error": word, "message": message[:2000]}, status, headers)


def _problem_for(error: errors.LedgerError, operation: str) -> Response:
    for kind, (status, word) in _STATUSES.items():
        if isinstance(error, kind):
            return _problem(status, word, str(error))
    # The database's own words may name its host or a role, so they stay in the log.
    if not isinstance(error, errors.DatabaseUnavailable):
        log.error("%s failed: %s", operation, error)
    message = "the database did not take the request; send it again"
    return _problem(503, "unavailable", message, {"retry-after": "1"})
