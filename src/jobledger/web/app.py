"""Puts the server together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.routing import Mount

from jobledger.ledger import Ledger
from jobledger.web.api import create_api
from jobledger.web.tokens import check_token


def create_app(ledger: Ledger, token: str | None = None) -> Starlette:
    """The ASGI app of `jobledger serve`. Without `token`, it reads JOBLEDGER_TOKEN."""
    token = check_token(token)
    api = create_api(ledger, token)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with api.running():
            yield

    return Starlette(routes=[Mount("/api", api)], lifespan=lifespan)
