"""The database comes from libpq's variables. MORE_SETTINGS is code that changes the rest."""

import os

import django

SECRET_KEY = "for tests"
TIME_ZONE = "Europe/Oslo"
ROOT_URLCONF = "tests.django.project.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PACKAGE = "django_tasks" if django.VERSION < (6,) else "django.tasks"
INSTALLED_APPS = [
    *(["django_tasks"] if django.VERSION < (6,) else []),
    "jobledger.django",
    "tests.django.project.notes",
]
_DATABASE = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
DATABASES = {
    "default": {**_DATABASE, "OPTIONS": {}, "TIME_ZONE": "Asia/Tokyo"},
    "other": {**_DATABASE, "CONN_MAX_AGE": None, "TEST": {"MIRROR": "default"}},
}
TASKS = {
    "default": {"BACKEND": "jobledger.django.LedgerBackend", "QUEUES": ["default", "mail"]},
    "patient": {
        "BACKEND": "jobledger.django.LedgerBackend",
        "OPTIONS": {"max_attempts": 3, "backoff": 0},
    },
    "immediate": {"BACKEND": f"{PACKAGE}.backends.immediate.ImmediateBackend"},
}

exec(os.environ.get("MORE_SETTINGS", ""))
