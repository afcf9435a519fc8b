import django
from django.core.mail import send_mail

from jobledger import Retry
from jobledger.django import ledger
from shop.models import Item, Order

if django.VERSION < (6,):
    from django_tasks import task
else:
    from django.tasks import task


@ledger.task
def ship(order_id: int) -> int:
    """Both rows and the next job commit with the result, so a crash never takes stock twice."""
    order = Order.objects.get(id=order_id)
    item = Item.objects.select_for_update().get(name=order.item_id)
    if item.stock == 0:
        raise Retry(after=3600)
    item.stock -= 1
    item.save()
    order.shipped = True
    order.save()
    send_notice.enqueue(order.email, item.name)
    return item.stock


@task
def send_notice(email, name):
    """A task of Django's own framework. Mail is outside the database, so a crash may repeat it."""
    return send_mail(f"Your {name} is on its way", "", "shop@example.com", [email])
