"""The dashboard, as a Django view behind Django's own sign-in. Needs the extra `web`."""

import asyncio
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from asgiref.sync import async_to_sync
from django.apps import apps
from django.core.exceptions import PermissionDenied
from django.core.handlers.asgi import ASGIRequest
from django.db import transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import include, re_path
from django.utils.crypto import salted_hmac
from django.views.decorators.csrf import csrf_exempt

from jobledger.django.project import ledger


def _default_access(user: Any) -> str:
    return "repair" if user.is_superuser else "read"


def dashboard(access: Callable[[Any], str | Collection[str] | None] = _default_access) -> Any:
    """Return the dashboard's URLs, for active staff users. Needs the extra `web`.

    `access(user)` returns what that user may do: one or several of a token's accesses, or None to
    refuse. By default superusers may repair jobs and see their arguments, and other staff may
    only read.

        urlpatterns = [path("jobs/", dashboard())]
    """

    @csrf_exempt  # The dashboard guards its own forms.
    @transaction.non_atomic_requests
    def view(request: Any, page: str = "") -> Any:
        user = request.user
        if not user.is_authenticated:
            from django.contrib.auth.views import redirect_to_login

            sign_in = "admin:login" if apps.is_installed("django.contrib.admin") else None
            return redirect_to_login(request.get_full_path(), sign_in)
        if not (user.is_active and user.is_staff and (granted := access(user))):
            raise PermissionDenied
        scope = _scope_of(request, page) | {"user": (str(user.get_username()), granted)}
        return async_to_sync(_respond)(scope, request.body, isinstance(request, ASGIRequest))

    return include(([re_path(r"^(?P<page>.*)$", view, name="dashboard")], "jobledger"))


@cache
def _app() -> Any:
    # Imported here, since every process of the project imports its URLs and few serve this view.
    from jobledger.web import User, create_dashboard

    secret = salted_hmac("jobledger.django", "dashboard", algorithm="sha256").hexdigest()
    return create_dashboard(ledger, lambda request: User(*request.scope["user"]), secret=secret)


def _scope_of(request: Any, page: str) -> dict[str, Any]:
    root = request.path.removesuffix(page).rstrip("/")
    headers = [
        (name.lower().encode(), text.encode("latin-1")) for name, text in request.headers.items()
    ]
    return {
        "type": "http",
        "method": request.method,
        "scheme": request.scheme,
        "root_path": root,
        "path": f"{root}/{page}",
        "query_string": request.GET.urlencode().encode(),
        "headers": headers,
    }


async def _respond(scope: dict[str, Any], body: bytes, is_asgi: bool) -> Any:
    from jobledger.web.dashboard.progress import UNSENT, ProgressResponse

    response = HttpResponse()
    unsent: list[ProgressResponse] = []
    received: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": body})

    async def send(message: dict[str, Any]) -> None:
        if message["type"] != "http.response.start":
            return response.write(message.get("body", b""))  # type: ignore[no-any-return]
        response.status_code = message["status"]
        for name, value in message["headers"]:
            if name == b"set-cookie":
                response.cookies.load(value.decode("latin-1"))
            else:
                response[name] = value

    await _app()(scope | {UNSENT: unsent}, received.get, send)
    for page in unsent:
        # Django streams only an async iterator under ASGI, and only a plain one under WSGI.
        pieces = page.apieces() if is_asgi else page.pieces()
        return StreamingHttpResponse(pieces, headers=dict(page.headers))
    response.url = response.get("Location")  # As Django's own redirects have.
    return response
