"""Serving behind a proxy: under a prefix, and over its TLS."""

import re

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from jobledger.errors import InvalidRequest

_PREFIX = re.compile(r"(/(?!\.\.?(/|$))[\w.~-]+)*", re.ASCII)


def is_https(request: Request) -> bool:
    """Whether the browser uses TLS.

    The headers are trusted from any sender, since a false one only makes that sender's cookie
    stricter.
    """
    headers = request.headers
    return (
        request.scope.get("scheme") == "https"
        or headers.get("origin", "").startswith("https://")
        or headers.get("x-forwarded-proto", "").lower().startswith("https")
        or bool(re.match(r'[^,]*\bproto="?https', headers.get("forwarded", ""), re.I))
    )


def check_prefix(prefix: str) -> str:
    path = f"/{prefix.strip('/')}".rstrip("/")
    if not _PREFIX.fullmatch(path):
        raise InvalidRequest(f"a prefix is a path such as /ops/ledger, not {prefix!r}")
    return path


def under_prefix(app: ASGIApp, prefix: str) -> ASGIApp:
    """Serves the app under `prefix`, and links to it through any X-Forwarded-Prefix, which is the
    part of the path that a proxy has removed."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        path, answer = scope["path"], app
        try:
            removed = check_prefix(Headers(scope=scope).get("x-forwarded-prefix", ""))
        except InvalidRequest as error:
            return await PlainTextResponse(f"X-Forwarded-Prefix: {error}", 400)(
                scope, receive, send
            )
        root = removed + prefix
        if not path.startswith(f"{prefix}/"):
            answer = _outside(root) if path not in ("/", prefix) else RedirectResponse(f"{root}/")
        await answer({**scope, "root_path": root, "path": removed + path}, receive, send)

    return serve


def _outside(root: str) -> Response:
    return PlainTextResponse(
        f"This server's paths start with {root}/. If a proxy removes that, leave out --prefix and "
        "have the proxy send it as X-Forwarded-Prefix.",
        404,
    )
