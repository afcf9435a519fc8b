from django.db import transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from shop.models import Item, Order
from shop.tasks import ship


@csrf_exempt
@require_POST
@transaction.atomic
def order(request, name):
    """The order and its job commit together."""
    order = Order.objects.create(
        item=get_object_or_404(Item, name=name), email=request.POST["email"]
    )
    return JsonResponse({"order": order.id, "job": ship.submit(order.id).id}, status=201)
