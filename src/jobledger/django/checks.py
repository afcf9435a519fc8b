"""System checks."""

from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.checks import Error, Warning
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, router

from jobledger.django.configuration import connection_settings
from jobledger.errors import InvalidRequest


def has_ledger_backend() -> bool:
    backends = getattr(settings, "TASKS", {}).values()
    return any(each.get("BACKEND", "").startswith("jobledger.") for each in backends)


def check_database(**_: Any) -> list[Any]:
    try:
        connection_settings()
    except (InvalidRequest, ImproperlyConfigured) as error:
        hint = "The ledger is kept in DATABASES['default'], and connects with its settings."
        return [Error(str(error), hint=hint, id="jobledger.E001")]
    return []


def check_routers(**_: Any) -> list[Any]:
    elsewhere = [
        f"{model.__module__}.{model.__name__}"
        for model in apps.get_models()
        if _is_written_elsewhere(model)
    ]
    if not elsewhere:
        return []
    return [
        Warning(
            f"A router writes {', '.join(elsewhere[:5])}{', ...' if elsewhere[5:] else ''} to "
            "another database than the ledger's, where a job that runs again writes again.",
            hint="Make those writes safe to repeat, and then silence this check.",
            id="jobledger.W001",
        )
    ]


def _is_written_elsewhere(model: Any) -> bool:
    try:
        return bool(router.db_for_write(model) != DEFAULT_DB_ALIAS)
    except Exception:
        return True  # It chooses by a request or an instance.
