"""For machines: Prometheus metrics, and the health of the relays."""

from anyio import from_thread
from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from jobledger.admin import Admin
from jobledger.errors import InvalidRequest, LedgerError
from jobledger.web.metrics import Metrics
from jobledger.web.tokens import Tokens, bearer_of

FILTERS = ("host", "queue", "task")


class Monitoring:
    def __init__(self, admin: Admin, tokens: Tokens) -> None:
        self._admin, self._tokens = admin, tokens

    def routes(self) -> list[Route]:
        return [Route("/metrics", self._metrics), Route("/health", self._health)]

    def _refusal(self, request: Request) -> Response | None:
        """None if the request's token has the access `metrics`."""
        try:
            token = from_thread.run(self._tokens.find, bearer_of(request.headers))
        except LedgerError:
            return JSONResponse({"status": "no_database"}, 503)
        if token is None:
            return _unauthorized()
        if "metrics" not in token.access:
            return JSONResponse({"error": f"the token {token.name} lacks the access metrics"}, 403)
        return None

    def _metrics(self, request: Request) -> Response:
        if refusal := self._refusal(request):
            return refusal
        try:
            with self._admin.acting_as(None, payloads=False):
                text = generate_latest(Metrics(self._admin))
        except LedgerError as error:
            return JSONResponse({"error": str(error)}, 503)
        return Response(text, media_type="text/plain; version=0.0.4")

    def _health(self, request: Request) -> Response:
        """Anyone may ask whether a relay works. Only a token gets hosts and errors."""
        params, refusal = request.query_params, self._refusal(request)
        if params and refusal:
            return refusal
        is_trusted = refusal is None
        try:
            if set(params) - set(FILTERS):
                raise InvalidRequest(f"the filters are {', '.join(FILTERS)}")
            rows = self._admin.health(**{name: params[name] or None for name in params})
        except InvalidRequest as error:
            return JSONResponse({"error": str(error)}, 400)
        except LedgerError as error:
            cause = {"error": str(error)} if is_trusted else {}
            return JSONResponse({"status": "no_database"} | cause, 503)
        relays = [row for row in rows if row.kind == "relay"]
        shown = ("service", "error", "host", "pid") if is_trusted else ("service",)
        failures = [{name: getattr(row, name) for name in shown} for row in relays if row.service]
        if not failures:
            return JSONResponse({"status": "ok" if relays else "no_relay"}, 200 if relays else 503)
        some_are_healthy = len(failures) < len(relays)
        return JSONResponse(
            {"status": "failing", "failures": failures}, 200 if some_are_healthy else 503
        )


def _unauthorized() -> Response:
    error = {"error": "send a token as `Authorization: Bearer TOKEN`"}
    return JSONResponse(error, 401, {"WWW-Authenticate": "Bearer"})
