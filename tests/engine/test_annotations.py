"""From Python 3.14 an annotation is evaluated only when it is read, so it may name what is not imported."""

import sys
from typing import TYPE_CHECKING

import pytest
from celery import Celery, chain

from queuety_celery import DefinitionError, StreamingStep, step

if TYPE_CHECKING:
    from decimal import Decimal

pytestmark = [
    pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are evaluated at once"),
    pytest.mark.parametrize("backend", ["sqlite"], indirect=True),
]


@pytest.fixture
def app():
    with Celery("shop", broker="memory://", set_as_current=False) as app:
        yield app


@pytest.fixture
def queuety(make_queuety, app):
    return make_queuety(app)


def test_a_handlers_annotations_are_not_evaluated(queuety, run):
    @step
    def price(state: dict[str, Decimal]) -> dict[str, Decimal]:
        return {"prices": [1, 2]}

    @step
    async def tax(state, item: Decimal) -> Decimal:
        return item * 2

    @step
    class Total:
        def handle(self, state: dict[str, Decimal]):
            return {"total": sum(state["prices"])}

    @step
    class Narrate(StreamingStep):
        def stream(self, state: dict[str, Decimal], existing_chunks):
            yield "done"

    status = run(queuety.workflow("w").then(price).for_each("prices", tax).then(Total).then(Narrate))

    assert (status.status, status.state["total"]) == ("completed", 3)
    with pytest.raises(DefinitionError, match="is going to be called with"):
        queuety.workflow("w").then(tax)


@pytest.mark.parametrize("options", [{}, {"autoretry_for": (OSError,)}], ids=["plain", "autoretry"])
def test_a_tasks_annotations_are_not_evaluated(app, queuety, run, options):
    @app.task(name="shop.double", shared=False, lazy=False, bind=True, **options)
    def double(self, amount: Decimal) -> Decimal:
        return amount * 2

    flow = queuety.workflow("w")

    assert run(flow.then(double), {"amount": 1}).state["double"] == 2
    assert run(flow.then(double, kwargs_from={"amount": "net"}), {"net": 2}).state["double"] == 4
    assert run(flow.then(double.s(amount=3))).state["double"] == 6


def test_an_errbacks_annotations_are_not_evaluated(app, queuety, run):
    seen = []

    @app.task(name="shop.divide", shared=False, lazy=False)
    def divide(amount: Decimal):
        return amount / 0

    @app.task(name="shop.alert", shared=False, lazy=False)
    def alert(request: Decimal, error, traceback):
        seen.append(type(error))

    run(queuety.from_canvas(chain(divide.s(1)).on_error(alert.s()), name="w"))

    assert seen == [ZeroDivisionError]
