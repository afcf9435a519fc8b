"""The dashboard's routes, each with the access that it takes.

`Admin` blocks, so each endpoint is a plain function, which `_route` runs in a thread.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast
from urllib.parse import quote

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import ImmutableMultiDict
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from jobledger import (
    AccessDenied,
    EventConflict,
    InvalidRequest,
    JobNotFound,
    Ledger,
    LedgerError,
    QueueFull,
)
from jobledger.admin import Admin
from jobledger.web.dashboard import bulk_repairs, repairs
from jobledger.web.dashboard.cookies import SignedCookie
from jobledger.web.dashboard.forms import MAX_FORM_BYTES, MAX_LARGE_FORM_BYTES, read_form, redirect
from jobledger.web.dashboard.pages import PAGES
from jobledger.web.dashboard.params import Context, Page, Params
from jobledger.web.dashboard.progress import ProgressResponse, Work
from jobledger.web.dashboard.rendering import local_path, prefix_of, render, render_pieces
from jobledger.web.dashboard.repairs import Answer
from jobledger.web.dashboard.signing_in import Login, SignIn
from jobledger.web.tokens import with_included

ANSWER_SECONDS = 60
# Work that takes longer than these shows its progress.
PAGE_WAIT_SECONDS, REPAIR_WAIT_SECONDS = 0.12, 2.0
_STATUSES: dict[type, int] = {InvalidRequest: 400, AccessDenied: 403, JobNotFound: 404}


class Repair(NamedTuple):
    """A GET shows its `page`, and a POST calls `apply`."""

    page: Page
    apply: Callable[[Admin, Params], Answer | Work]
    # If so, a refusal shows the page again, with what was typed.
    has_fields: bool = False
    access: tuple[str, ...] = ("repair",)
    max_bytes: int = MAX_LARGE_FORM_BYTES


REPAIRS = {
    "/repairs/{action}": Repair(repairs.confirm, repairs.apply_repair, max_bytes=MAX_FORM_BYTES),
    "/repairs/many/{action}": Repair(bulk_repairs.preview, bulk_repairs.apply_preview),
    "/repairs/mend/{id}": Repair(repairs.mend, repairs.apply_mend, True),
    "/groups/limits": Repair(repairs.limits, repairs.apply_limits, True),
    "/submit": Repair(repairs.submit, repairs.apply_submit, True, ("submit", "repair")),
}


class Dashboard:
    def __init__(self, ledger: Ledger, sign_in: SignIn) -> None:
        self._ledger, self._sign_in = ledger, sign_in
        # Carries a repair's answer to the page that follows it.
        self._answer = SignedCookie("jobledger_answer", sign_in.secret, ANSWER_SECONDS)

    def routes(self) -> list[Route]:
        routes = [
            self._route("GET", path, partial(self._show, page), "read")
            for path, page in PAGES.items()
        ]
        for path, it in REPAIRS.items():
            routes += [
                self._route("GET", path, partial(self._show, it.page), *it.access),
                self._route(
                    "POST", path, partial(self._repair, it), *it.access, max_bytes=it.max_bytes
                ),
            ]
        files = (Path(__file__).parent / "static").iterdir()
        return [
            *routes,
            *self._sign_in.routes(),
            *(Route(f"/static/{file.name}", partial(_send_file, file)) for file in files),
        ]

    def _route(
        self,
        method: str,
        path: str,
        endpoint: Callable[[Request], Response],
        *needed: str,
        max_bytes: int = MAX_FORM_BYTES,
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
                request.state.form = await read_form(request, max_bytes)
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

    def _render_progress(self, request: Request, template: str, context: Context) -> Response:
        login, schema = request.state.login, self._ledger.schema
        pieces = render_pieces(request, template, login=login, schema=schema, **context)
        return ProgressResponse(context["work"], pieces)

    def _show(self, page: Page, request: Request, **extra: Any) -> Response:
        """A page may give a `redirect`, a `status`, or `work` that it waits for."""
        params, admin = _params_of(request), self._ledger.admin
        context = page(admin, params) | extra
        if "redirect" in context:
            return redirect(request, context["redirect"])
        # A tab that refreshes itself must not take the answer that is meant for another.
        answer = None if "x-refresh" in request.headers else self._answer.read(request)
        context |= {"now": admin.now(), "params": params, "answer": answer and Answer(*answer)}
        if work := context.get("work"):
            if not work.ends_within(PAGE_WAIT_SECONDS):
                return self._render_progress(request, page.__name__, context)
            work.result()  # So that an error gets its status.
        response = self._render(request, page.__name__, context.pop("status", 200), **context)
        if answer:
            self._answer.write(request, response, None)
        return response

    def _repair(self, repair: Repair, request: Request) -> Response:
        params = _params_of(request)
        try:
            answer = repair.apply(self._ledger.admin, params)
        except (InvalidRequest, EventConflict, QueueFull) as error:
            if not repair.has_fields:
                raise
            return self._show(repair.page, request, error=str(error), status=400)
        back = local_path(params.get("back", "/faults"))
        if isinstance(answer, Work):
            if not answer.ends_within(REPAIR_WAIT_SECONDS):
                return self._render_progress(request, "repairing", {"work": answer, "back": back})
            answer = cast(Answer, answer.result())
        response = redirect(request, answer.path or back)
        self._answer.write(request, response, [answer.text, answer.tone])
        return response


def _params_of(request: Request) -> Params:
    form = getattr(request.state, "form", {})
    # The last of a name wins.
    items = [*form.items(), *request.query_params.multi_items(), *request.path_params.items()]
    return ImmutableMultiDict([(name, value) for name, value in items if value != ""])


def _check(needed: tuple[str, ...], granted: frozenset[str], holder: str) -> None:
    if missing := [access for access in needed if access not in granted]:
        raise AccessDenied(f"this takes the access {' and '.join(missing)}, which {holder} lacks")


async def _send_file(file: Path, request: Request) -> Response:
    return FileResponse(file, headers={"Cache-Control": "max-age=300"})
