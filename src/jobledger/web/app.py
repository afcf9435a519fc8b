"""Puts the server together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Mount

from jobledger.errors import LedgerError
from jobledger.ledger import Ledger
from jobledger.web.api import create_api
from jobledger.web.dashboard import Dashboard
from jobledger.web.monitoring import Monitoring
from jobledger.web.tokens import check_token


def create_app(ledger: Ledger, token: str | None = None) -> Starlette:
    """The ASGI app of `jobledger serve`. Without `token`, it reads JOBLEDGER_TOKEN."""
    token = check_token(token)
    api = create_api(ledger, token)
    dashboard = Dashboard(ledger._database, token)
    monitoring = Monitoring(ledger._database, token)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with api.running():
            yield

    return Starlette(
        routes=[Mount("/api", api), *monitoring.routes(), *dashboard.routes()],
        exception_handlers={HTTPException: dashboard.explain, LedgerError: dashboard.explain},
        lifespan=lifespan,
    )
