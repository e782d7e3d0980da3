"""An order that cannot be shipped is refunded, and its stock released.

python -m examples.order_saga
"""

from sqlalchemy import Column, Integer, MetaData, String, Table, create_engine, select

from examples.local import local_queuety, status_when
from queuety_celery import PermanentError, current_step, step

books = Table(
    "books",
    MetaData(),
    Column("id", Integer, primary_key=True),
    Column("order_id", Integer),
    Column("entry", String(200)),
)


def book(state, entry):
    # This row commits with the step's result, so it is written exactly once.
    current_step().connection.execute(books.insert().values(order_id=state["order_id"], entry=entry))


@step
def reserve_stock(state):
    book(state, f"reserved a {state['product']}")


@step
def release_stock(state):
    book(state, f"released a {state['product']}")


@step(max_attempts=5)
def charge(state):
    # Give a real payment API this key: it is the same on every attempt, so the card is charged once.
    charge_id = current_step().key
    book(state, f"charged {state['euros']} EUR")
    return {"charge": {"id": charge_id, "euros": state["euros"]}}


@step(max_attempts=10)
def refund(state):
    book(state, f"refunded {state['charge']['euros']} EUR")


@step
def ship(state):
    if state["country"] == "AQ":
        raise PermanentError("No carrier delivers to AQ")
    book(state, f"shipped to {state['country']}")


@step
def apologize(state):
    book(state, f"told the customer: {current_step().error.message}")


def main(queuety, shop):
    """`shop` is a SQLAlchemy engine on the database that `queuety` uses."""
    books.create(shop)
    order = (
        queuety.workflow("order")
        .then(reserve_stock)
        .compensate_with(release_stock)
        .then(charge)
        .compensate_with(refund)
        .then(ship)
        .compensate_on_failure()
        .on_failure(apologize)
    )

    for order_id, country in [(1, "NL"), (2, "AQ")]:
        payload = {"order_id": order_id, "product": "kettle", "euros": 45, "country": country}
        workflow_id = order.dispatch(payload, idempotency_key=f"order-{order_id}")
        status = status_when(queuety, workflow_id, lambda s: s.finished_at and s.cleanup != "running")

        print(f"Order {order_id}: {status.status}")
        with shop.connect() as connection:
            entries = select(books.c.entry).where(books.c.order_id == order_id).order_by(books.c.id)
            for entry in connection.scalars(entries):
                print(f"  {entry}")


if __name__ == "__main__":
    with local_queuety() as queuety:
        main(queuety, create_engine(queuety.settings.database_url))
