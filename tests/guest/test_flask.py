"""Each attempt has a Flask application context, and so a Flask-SQLAlchemy session, of its own."""

from collections import Counter

import pytest

from tests.guest import shop
from tests.guest.support import backlog, settle, start_worker
from tests.support import ledger
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def flask_shop(make_shop):
    cluster = make_shop()
    cluster.sql(shop.CREATE_ORDERS)
    start_worker(cluster, "flask_shop")
    return cluster


@pytest.fixture
def orders(flask_shop):
    flask_shop.sql("DELETE FROM orders")
    return lambda: {number for (number,) in flask_shop.sql("SELECT number FROM orders")}


def test_an_ordinary_tasks_uncommitted_row_goes_with_its_context(flask_shop, orders):
    for number in 5, 6:
        flask_shop.app.send_task("shop.save_order", [number])

    assert wait_until(orders, "the second order") == {6}


@pytest.mark.parametrize("handler", ["flask_shop.save_order", "shop.save_order"], ids=["step", "task"])
def test_no_workflow_commits_the_row_that_another_left_in_the_session(flask_shop, orders, handler):
    flow = flask_shop.queuety.workflow("order").then(handler).max_attempts(3)
    with backlog(flask_shop):
        ids = flow.dispatch_many([{"number": number} for number in range(200)])

    assert Counter(status.status for status in settle(flask_shop, ids)) == {"completed": 180, "failed": 20}
    assert orders() == {number for number in range(200) if number % 10 != 5}
    assert [entry.inherited for entry in ledger.entries("order")] == 200 * [None]
