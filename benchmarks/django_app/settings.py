import os

import django
from psycopg.conninfo import conninfo_to_dict

IS_PEER = bool(os.environ["PEER"])
_options = conninfo_to_dict(os.environ["JOBLEDGER_URL"], options="-c search_path=bench_django")

DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = [
    *(["django_tasks"] if django.VERSION < (6,) else []),
    "procrastinate.contrib.django" if IS_PEER else "jobledger.django",
    "benchmarks.django_app",
]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _options.pop("dbname"),
        "OPTIONS": _options,
        # So that Procrastinate's threads need not connect for each job.
        "CONN_MAX_AGE": None,
    }
}
JOBLEDGER = {"schema": "bench"}
if not IS_PEER:
    TASKS = {"default": {"BACKEND": "jobledger.django.LedgerBackend"}}
