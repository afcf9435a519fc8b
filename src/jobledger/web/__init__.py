"""The dashboard, metrics and JSON API, as one ASGI app. Needs the extra `web`."""

from collections.abc import Awaitable, Callable, Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import BaseRoute, Mount
from starlette.types import Lifespan

from jobledger import Ledger, LedgerError
from jobledger.web.api import Api
from jobledger.web.dashboard.routes import Dashboard
from jobledger.web.dashboard.signing_in import HostSignIn, TokenSignIn, User
from jobledger.web.monitoring import Monitoring
from jobledger.web.tokens import Tokens

__all__ = ["User", "create_app", "create_dashboard"]


def create_app(ledger: Ledger, token: str | None = None) -> Starlette:
    """Make the ASGI app of `jobledger serve`: the dashboard, `/metrics`, `/health` and `/api`.

    `token` has full access, and is JOBLEDGER_TOKEN by default. Raises InvalidRequest if there is
    none, or if it has under 16 characters.

        app.mount("/jobs", create_app(ledger))
    """
    tokens = Tokens(ledger, token)
    api, monitoring = Api(ledger, tokens), Monitoring(ledger.admin, tokens)
    dashboard = Dashboard(ledger, TokenSignIn(tokens))
    return _app_of(dashboard, [Mount("/api", api), *monitoring.routes()], lambda _: api.running())


def create_dashboard(
    ledger: Ledger,
    user: Callable[[Request], User | Awaitable[User | None] | None],
    *,
    secret: str,
    sign_in_url: str | None = None,
) -> Starlette:
    """Make the dashboard alone, behind your own sign-in. It takes no token and needs no lifespan.

    `user(request)`, plain or async, returns a `User`, or None for a stranger. A stranger is sent to
    `sign_in_url`, with the page in `next`, or else gets 403. `secret` signs forms and cookies: give
    every process the same one, of 16 characters or more.

        app.mount("/jobs", create_dashboard(ledger, find_user, secret=SECRET_KEY))
    """
    return _app_of(Dashboard(ledger, HostSignIn(user, secret, sign_in_url)))


def _app_of(
    dashboard: Dashboard,
    routes: Sequence[BaseRoute] = (),
    lifespan: Lifespan[Starlette] | None = None,
) -> Starlette:
    app = Starlette(
        routes=[*routes, *dashboard.routes()],
        exception_handlers={HTTPException: dashboard.error_page, LedgerError: dashboard.error_page},
        lifespan=lifespan,
    )
    # Starlette's redirect names a scheme and a host, and behind a proxy both may be wrong.
    app.router.redirect_slashes = False
    return app
