from queuety_celery import current_step, step

from .celery import queuety
from .models import Order


@step(max_attempts=5)
def charge(state):
    order = Order.objects.get(pk=state["order_id"])
    # In place of a payment API, which would take the step's key as its idempotency key.
    return {"charged": order.product.price * order.quantity, "payment_id": current_step().key}


@step
def ship(state):
    # A write through Django's ORM happens at least once, so it must be safe to repeat.
    Order.objects.filter(pk=state["order_id"]).update(status="shipped")


fulfil = queuety.workflow("fulfil").then(charge).then(ship)
