"""The dashboard's two kinds of sign-in: a token, or the host application's own."""

import hmac
import inspect
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple, Protocol
from urllib.parse import quote, urlencode

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from jobledger import InvalidRequest
from jobledger.web.dashboard.cookies import SignedCookie
from jobledger.web.dashboard.forms import read_form, redirect
from jobledger.web.dashboard.rendering import render
from jobledger.web.tokens import (
    MIN_SECRET_CHARACTERS,
    Token,
    Tokens,
    bearer_of,
    check_access,
    matches_secret,
)

LOGIN_SECONDS = 12 * 3600
FORM_PERIOD_SECONDS = LOGIN_SECONDS // 2
# The longest name that is typed at sign-in, and the longest name of a host's user.
MAX_NAME_CHARACTERS, MAX_USER_CHARACTERS = 64, 120


class User(NamedTuple):
    """A person whom your application has signed in, for `create_dashboard`.

    `name` goes into the audit. `access` is one or several of a token's accesses.

        User("ann", ["repair", "submit"])
    """

    name: str
    access: str | Collection[str] = "repair"


class Login(NamedTuple):
    who: str
    access: frozenset[str]
    # Every form repeats it, and no other site can read it.
    csrf: str
    # The name of the token, if it has one.
    token: str = ""
    can_sign_out: bool = False
    # A form that was shown before `csrf` last changed has this one.
    earlier_csrf: str | None = None

    @property
    def audit_name(self) -> str:
        """The token's name comes last, where no typed name can imitate it."""
        how = f"dashboard, token {self.token}" if self.token else "dashboard"
        return f"{self.who} ({how})" if self.who else how

    def check_form(self, form: dict[str, str]) -> None:
        accepted = self.csrf, self.earlier_csrf or self.csrf
        if not any(matches_secret(form.get("csrf", ""), each) for each in accepted):
            cause = "This form is too old, or from another sign-in."
            raise HTTPException(403, f"{cause} Nothing was changed; reload the page.")


class SignIn(Protocol):
    # Signs the dashboard's cookies.
    secret: str

    def routes(self) -> list[Route]: ...

    async def find_login(self, request: Request) -> Login | None: ...

    def challenge(self, request: Request) -> Response:
        """The answer to someone who is not signed in."""


class TokenSignIn:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens, self.secret = tokens, tokens.own_secret
        self._cookie = SignedCookie("jobledger_session", self.secret, LOGIN_SECONDS)

    def routes(self) -> list[Route]:
        return [
            Route("/sign-in", self._sign_in, methods=["GET", "POST"]),
            Route("/sign-out", self._sign_out, methods=["POST"]),
        ]

    async def find_login(self, request: Request) -> Login | None:
        if token := await self._tokens.find(bearer_of(request.headers)):
            # No browser sends this header unasked, so the request needs no CSRF secret.
            return Login("", token.access, "", token.name)
        if fields := self._cookie.read(request):
            who, csrf, digest = fields
            if token := await self._tokens.find_by_digest(bytes.fromhex(digest)):
                return Login(who, token.access, csrf, token.name, can_sign_out=True)
        return None

    def challenge(self, request: Request) -> Response:
        response = render(request, "sign_in", 401, login=None, wrong=None)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    async def _sign_in(self, request: Request) -> Response:
        if request.method != "POST":
            return redirect(request, "/")
        form = await read_form(request)
        secret, back = form.get("token", "").strip(), form.get("back", "/")
        token = await self._tokens.find(secret)
        if token is None or "read" not in token.access:
            status = 403 if token else 401
            return render(request, "sign_in", status, login=None, wrong=_refusal(token), back=back)
        # A password manager may fill both fields with the token, and names are stored.
        name = form.get("name", "").strip()
        name = "" if secret in name else _printable(name, MAX_NAME_CHARACTERS)
        response = redirect(request, back)
        self._cookie.write(request, response, [name, secrets.token_urlsafe(24), token.digest.hex()])
        return response

    async def _sign_out(self, request: Request) -> Response:
        if not (login := await self.find_login(request)):
            raise HTTPException(401)
        login.check_form(await read_form(request))
        response = redirect(request, "/")
        self._cookie.write(request, response, None)
        return response


class HostSignIn:
    def __init__(
        self,
        user: Callable[[Request], User | Awaitable[User | None] | None],
        secret: str,
        sign_in_url: str | None,
    ) -> None:
        if not isinstance(secret, str) or len(secret) < MIN_SECRET_CHARACTERS:
            raise InvalidRequest(
                f"secret must be a str of {MIN_SECRET_CHARACTERS} characters or more, and the same "
                "in every process, such as your application's secret key"
            )
        self._user, self.secret, self._sign_in_url = user, secret, sign_in_url

    def routes(self) -> list[Route]:
        return []

    async def find_login(self, request: Request) -> Login | None:
        # Calling an async function only makes its coroutine, so a thread suits both kinds.
        found = await run_in_threadpool(self._user, request)
        user = await found if inspect.isawaitable(found) else found
        if user is None:
            return None
        if not isinstance(user, User) or not isinstance(user.name, str) or not user.name:
            raise TypeError("the dashboard's `user` must return a User with a name, or None")
        # The host keeps the session, so the secret expires by the clock: after one or two periods.
        period = int(time.time() // FORM_PERIOD_SECONDS)
        csrf, earlier = (self._form_secret(user.name, each) for each in (period, period - 1))
        name = _printable(user.name, MAX_USER_CHARACTERS)
        return Login(name, check_access(user.access), csrf, earlier_csrf=earlier)

    def _form_secret(self, name: str, period: int) -> str:
        message = f"jobledger form {period} of {name}".encode(errors="backslashreplace")
        return hmac.new(self.secret.encode(), message, "sha256").hexdigest()

    def challenge(self, request: Request) -> Response:
        if self._sign_in_url is None:
            return render(request, "error", 403, login=None, code=403, message="sign in first")
        page = f"{quote(request.scope['path'])}?{request.query_params}".rstrip("?")
        joint = "&" if "?" in self._sign_in_url else "?"
        return RedirectResponse(self._sign_in_url + joint + urlencode({"next": page}), 303)


def _refusal(token: Token | None) -> str:
    if token is None:
        return "That is not this server's token."
    return f"The token {token.name} cannot open the dashboard, which takes read or repair."


def _printable(name: str, most: int) -> str:
    return "".join(filter(str.isprintable, name))[:most]
