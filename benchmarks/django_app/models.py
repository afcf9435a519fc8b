from django.db import models


class Row(models.Model):
    n = models.IntegerField()
    text = models.TextField()
    at = models.DateTimeField(auto_now_add=True)
