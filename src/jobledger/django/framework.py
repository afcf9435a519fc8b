"""Django's tasks framework: its own since 6.0, or else the package django-tasks."""

from importlib import import_module
from typing import Any

import django
from django.conf import settings

_is_backport = django.VERSION < (6,) or any(
    app.partition(".")[0] == "django_tasks" for app in settings.INSTALLED_APPS
)
_package = "django_tasks" if _is_backport else "django.tasks"

base: Any = import_module(f"{_package}.base")
signals: Any = import_module(f"{_package}.signals")
exceptions: Any = import_module(f"{_package}.exceptions")
BaseTaskBackend: Any = import_module(f"{_package}.backends.base").BaseTaskBackend
InvalidTask: Any = exceptions.InvalidTaskError if _is_backport else exceptions.InvalidTask
normalize_json: Any = import_module(
    "django_tasks.utils" if _is_backport else "django.utils.json"
).normalize_json
