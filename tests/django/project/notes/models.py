from importlib import import_module

from django.conf import settings
from django.db import models

# Django checks TASKS only once this is imported, as it is wherever a task is used.
import_module(settings.PACKAGE)


class Note(models.Model):
    text = models.TextField()
    slug = models.TextField(null=True, unique=True)
    data = models.JSONField(null=True)
    made_at = models.DateTimeField(auto_now_add=True)
    parent = models.ForeignKey("self", models.CASCADE, null=True)
