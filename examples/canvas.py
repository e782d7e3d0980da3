"""One canvas, run by Celery alone and then as a durable workflow. The tasks are the same for both.

celery -A queuety_celery worker --include examples.canvas     # "before" needs a result_backend
python -m examples.canvas
"""

from celery import chain, group, shared_task


@shared_task(name="invoices.price_line")
def price_line(quantity, unit_price):
    return quantity * unit_price


@shared_task(name="invoices.add_up")
def add_up(amounts, tax_percent):
    return sum(amounts) * (100 + tax_percent) / 100


@shared_task(name="invoices.render")
def render(total):
    return f"Invoice for {total:.2f} EUR"


@shared_task(name="invoices.alert")
def alert(request, exc, traceback):
    print(f"No invoice: {exc!r}")


def invoice(lines):
    prices = group([price_line.s(quantity, unit_price) for quantity, unit_price in lines])
    return chain(prices, add_up.s(tax_percent=20), render.s().on_error(alert.s()))


def before(canvas):
    """Progress lives in Redis. If a message or the chord's counter is lost, no invoice ever comes."""
    return canvas.delay().get(timeout=30)


def after(canvas, queuety):
    """Progress lives in the database. It outlasts dead workers and an emptied broker."""
    workflow_id = queuety.from_canvas(canvas, "invoice").dispatch()
    return queuety.result(workflow_id, timeout=30)["result"]


if __name__ == "__main__":
    from queuety_celery import queuety

    queuety.app.set_current()
    lines = [(2, 10), (1, 25)]
    print("Before:", before(invoice(lines)))
    print("After: ", after(invoice(lines), queuety))
