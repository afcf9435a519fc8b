"""A browser's signed-in visit, kept in a cookie that the token signs, and the forms it posts."""

import hmac
import secrets
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple
from urllib.parse import parse_qsl, quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from jobledger.web.tokens import is_same

VISIT_SECONDS = 12 * 3600
MAX_FORM_BYTES = 64 * 1024


class Visit(NamedTuple):
    # The name given at sign-in, for the audit. The token is shared, so nothing proves it.
    who: str
    # Every form repeats it, and no other site can read it.
    csrf: str


def prefix_of(request: Request) -> str:
    """The path at which the app is mounted."""
    return quote(request.scope.get("root_path", "").rstrip("/"))


def local_path(path: str) -> str:
    """The path, in a form that no browser takes for another site."""
    return "/" + quote(path.lstrip("/"), safe="/?&=%+")


class SignedCookie:
    """Text that the browser keeps for a while and cannot change. A new token voids it."""

    def __init__(self, name: str, token: str, seconds: int) -> None:
        self._name, self._token, self._seconds = name, token, seconds

    def read(self, request: Request) -> str | None:
        content, _, signature = request.cookies.get(self._name_for(request), "").rpartition(".")
        if not is_same(signature, self._sign(content)):
            return None
        expiry, _, text = content.partition(".")
        return urlsafe_b64decode(text + "==").decode() if int(expiry) > time.time() else None

    def write(self, request: Request, response: Response, text: str) -> None:
        encoded = urlsafe_b64encode(text.encode()).decode().rstrip("=")
        content = f"{int(time.time()) + self._seconds}.{encoded}"
        self._set(request, response, f"{content}.{self._sign(content)}", self._seconds)

    def clear(self, request: Request, response: Response) -> None:
        self._set(request, response, "", 0)

    def _set(self, request: Request, response: Response, value: str, seconds: int) -> None:
        response.set_cookie(
            self._name_for(request),
            value,
            max_age=seconds,
            path=prefix_of(request) or "/",
            secure=request.scope["scheme"] == "https",
            httponly=True,
            samesite="lax",
        )

    def _name_for(self, request: Request) -> str:
        # Browsers share cookies between ports, and two servers must not sign each other out.
        port = request.headers.get("host", "").rpartition(":")[2]
        return f"{self._name}_{port}" if port.isascii() and port.isdigit() else self._name

    def _sign(self, content: str) -> str:
        message = f"{self._name}={content}".encode()
        return hmac.new(self._token.encode(), message, "sha256").hexdigest()


class Visits:
    def __init__(self, token: str) -> None:
        self._cookie = SignedCookie("jobledger_visit", token, VISIT_SECONDS)

    def find(self, request: Request) -> Visit | None:
        text = self._cookie.read(request)
        if text is None:
            return None
        csrf, _, who = text.partition(" ")
        return Visit(who, csrf)

    def begin(self, request: Request, response: Response, who: str) -> None:
        self._cookie.write(request, response, f"{secrets.token_urlsafe(24)} {who}")

    def end(self, request: Request, response: Response) -> None:
        self._cookie.clear(request, response)


async def read_form(request: Request) -> dict[str, str]:
    """The fields of a form that one of our own pages posted."""
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        raise HTTPException(403, "This form was sent from another site. Nothing was changed.")
    body = b""
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_FORM_BYTES:
            raise HTTPException(413, f"A form may hold {MAX_FORM_BYTES:,} bytes at most.")
    return dict(parse_qsl(body.decode(errors="replace")))


def check_csrf(visit: Visit, form: dict[str, str]) -> None:
    if not is_same(form.get("csrf", ""), visit.csrf):
        raise HTTPException(
            403, "This form is from another visit. Nothing was changed; reload the page."
        )
