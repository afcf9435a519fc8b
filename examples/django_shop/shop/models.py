from django.db import models


class Item(models.Model):
    name = models.SlugField(primary_key=True)
    stock = models.PositiveIntegerField()


class Order(models.Model):
    item = models.ForeignKey(Item, models.PROTECT)
    email = models.EmailField()
    shipped = models.BooleanField(default=False)
