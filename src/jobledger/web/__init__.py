"""The dashboard, metrics and JSON API, as one ASGI app. Needs the extra `web`."""

from jobledger.web.app import create_app

__all__ = ["create_app"]
