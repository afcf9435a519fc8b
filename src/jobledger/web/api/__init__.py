"""The JSON API, for clients and outside agents in any language."""

from jobledger.web.api.app import Api, create_api

__all__ = ["Api", "create_api"]
