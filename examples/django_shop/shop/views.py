from django import forms
from django.db import connection, transaction
from django.http import JsonResponse
from django.views.decorators.http import require_POST

from .models import Order, Product
from .workflows import fulfil


class OutOfStock(Exception):
    pass


class OrderForm(forms.Form):
    product = forms.ModelChoiceField(Product.objects.all())
    quantity = forms.IntegerField(min_value=1, max_value=100)


@require_POST
def place_order(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    try:
        with transaction.atomic():
            product = Product.objects.select_for_update().get(pk=form.cleaned_data["product"].pk)
            order = Order.objects.create(product=product, quantity=form.cleaned_data["quantity"])
            workflow_id = fulfil.dispatch({"order_id": order.pk}, connection=connection)
            take_stock(product, order.quantity)  # If this raises, the order and its workflow are both gone.
    except OutOfStock:
        return JsonResponse({"quantity": ["There are not that many in stock."]}, status=409)
    return JsonResponse({"order_id": order.pk, "workflow_id": workflow_id}, status=201)


def take_stock(product, quantity):
    if product.stock < quantity:
        raise OutOfStock
    product.stock -= quantity
    product.save()
