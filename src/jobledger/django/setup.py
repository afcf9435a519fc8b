"""A relay's child process imports this before any task."""

import django
from django.apps import apps

if not apps.loading:
    django.setup()
