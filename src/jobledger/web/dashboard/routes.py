"""The dashboard's routes, each with the access that it takes.

`Admin` blocks, so each endpoint is a plain function, which `_route` runs in a thread.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from jobledger import AccessDenied, InvalidRequest, JobNotFound, Ledger, LedgerError
from jobledger.web.dashboard import pages
from jobledger.web.dashboard.cookies import SignedCookie
from jobledger.web.dashboard.forms import read_form, redirect
from jobledger.web.dashboard.rendering import prefix_of, render
from jobledger.web.dashboard.signing_in import Login, SignIn
from jobledger.web.tokens import with_included

NOTICE_SECONDS = 60
_STATUSES: dict[type, int] = {InvalidRequest: 400, AccessDenied: 403, JobNotFound: 404}


class Dashboard:
    def __init__(self, ledger: Ledger, sign_in: SignIn) -> None:
        self._ledger, self._sign_in = ledger, sign_in
        # Carries a repair's answer to the page that follows it.
        self._notice = SignedCookie("jobledger_notice", sign_in.secret, NOTICE_SECONDS)

    def routes(self) -> list[Route]:
        files = (Path(__file__).parent / "static").iterdir()
        return [
            *(
                self._route("GET", path, partial(self._show, page), _access_to(path))
                for path, page in pages.PAGES.items()
            ),
            self._route("GET", "/find", self._find, "read"),
            self._route("POST", "/repairs/{action}", self._repair, "repair"),
            *self._sign_in.routes(),
            *(Route(f"/static/{file.name}", partial(_send_file, file)) for file in files),
        ]

    def _route(
        self, method: str, path: str, endpoint: Callable[[Request], Response], *needed: str
    ) -> Route:
        """The endpoint finds `login`, and a POST's `form`, in `request.state`. Its repairs go
        into the audit under that login, and its queries hide what that login may not see."""

        def call(request: Request, login: Login) -> Response:
            admin = self._ledger.admin
            granted = with_included(admin.access())
            request.state.login = login._replace(access=login.access & granted)
            _check(needed, granted, "this server's database role")
            payloads = "repair" in login.access
            with admin.acting_as(login.audit_name, payloads=payloads, access=login.access):
                return endpoint(request)

        async def guard(request: Request) -> Response:
            request.state.login = login = await self._sign_in.find_login(request)
            if login is None:
                raise HTTPException(401)
            _check(needed, login.access, f"the token {login.token}" if login.token else login.who)
            if method == "POST":
                request.state.form = await read_form(request)
                login.check_form(request.state.form)
            return await run_in_threadpool(call, request, login)

        return Route(path, guard, methods=[method])

    async def error_page(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        else:
            status, message = _STATUSES.get(type(error), 503), str(error)
        if status == 401:
            return self._sign_in.challenge(request)
        path = quote(request.scope["path"]).removeprefix(prefix_of(request))
        if status == 404 and path.endswith("/") and path != "/":
            return redirect(request, f"{path.rstrip('/')}?{request.query_params}".rstrip("?"))
        if not hasattr(request.state, "login"):
            request.state.login = None
            with suppress(LedgerError):  # Then the page goes without its header.
                request.state.login = await self._sign_in.find_login(request)
        if status == 503 and request.state.login is None:
            # The database's own words may name its host or a role.
            message = "the sign-in could not be checked; try again"
        return self._render(request, "error", status, code=status, message=message)

    def _render(self, request: Request, template: str, status: int, **context: Any) -> Response:
        login, schema = request.state.login, self._ledger.schema
        return render(request, template, status, login=login, schema=schema, **context)

    def _show(self, page: pages.Page, request: Request) -> Response:
        params = {name: value for name, value in request.query_params.items() if value}
        context = page(self._ledger.admin, params | request.path_params)
        now, notice = self._ledger.admin.now(), self._notice.read(request)
        response = self._render(request, page.__name__, 200, **context, now=now, notice=notice)
        if notice:
            self._notice.write(request, response, None)
        return response

    def _find(self, request: Request) -> Response:
        text = request.query_params.get("q", "").strip()
        return redirect(request, pages.find(self._ledger.admin, text))

    def _repair(self, request: Request) -> Response:
        # The subject is in the URL because a browser rewrites the line breaks in a field.
        form = request.state.form
        params = {**form, **request.query_params, **request.path_params}
        action, subject = pages.parse_repair(params)
        shown_at = pages.parse_shown_at(params)
        answer = self._ledger.admin.repair(action, subject, why=form.get("why"), shown_at=shown_at)
        response = redirect(request, params.get("back", "/faults"))
        notice = f"{pages.SUBJECTS[action]} {subject}: {answer.replace('_', ' ')}."
        self._notice.write(request, response, notice)
        return response


def _access_to(page_path: str) -> str:
    return "repair" if page_path.startswith("/repairs/") else "read"


def _check(needed: tuple[str, ...], held: frozenset[str], holder: str) -> None:
    if missing := [access for access in needed if access not in held]:
        raise AccessDenied(f"this takes the access {' and '.join(missing)}, which {holder} lacks")


async def _send_file(file: Path, request: Request) -> Response:
    return FileResponse(file, headers={"Cache-Control": "max-age=300"})
