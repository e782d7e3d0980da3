"""Dispatching with an idempotency key."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import time
from decimal import Decimal
from enum import IntEnum
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import text

from queuety_celery import DefinitionError, IdempotencyConflict, UnstorableValue, step
from tests.support import ledger
from tests.support.values import NEW_YORK, TWICE, Card, Money, Size, Token

Currency = IntEnum("Currency", {"EUR": Size.LARGE.value})


@step
def charge(state):
    ledger.record()
    return {"charged": True}


@pytest.fixture
def order(queuety):
    return queuety.workflow("order").then(charge)


def test_the_same_key_and_payload_give_the_first_workflow(queuety, order, run):
    first = run(order.idempotency_key("k"), {"a": 1, "b": {"c": 2, "d": 3}})

    assert order.dispatch({"b": {"d": 3, "c": 2}, "a": 1}, idempotency_key="k") == first.workflow_id
    queuety.run_until_idle()
    assert ledger.count() == 1
    assert first.idempotency_key == "k"
    assert [each.workflow_id for each in queuety.list_workflows(idempotency_key="k")] == [first.workflow_id]


def test_another_payload_is_a_conflict_that_carries_the_id(queuety, order):
    first = order.dispatch({"total": 1}, idempotency_key="k")

    with pytest.raises(IdempotencyConflict) as conflict:
        order.dispatch({"total": 2}, idempotency_key="k")

    assert conflict.value.workflow_id == first
    assert len(queuety.list_workflows()) == 1


SAME = {
    "encrypted": (Card("4111"), Card("4111")),
    "encrypted, with no __eq__": (Token("4111"), Token("4111")),
    "encrypted in a set and a key": ([{Card("1"), Card("2")}, {Card("3"): 1}],) * 2,
    "NaN beside an encrypted value": ([Decimal("sNaN"), Card("4111")],) * 2,
    "a set's order": ({0, 8}, {8, 0}),
    "the order of number keys": ({1: "a", 2: "b"}, {2: "b", 1: "a"}),
    "trailing zeros": (Decimal("19.9"), Decimal("19.90")),
}
DIFFERENT = {
    "encrypted": (Card("4111"), Card("4112")),
    "encrypted, with no __eq__": (Token("4111"), Token("4112")),
    "a key's type": ({"7": 30}, {7: 30}),
    "a bool": ([1], [True]),
    "the fold": (TWICE, TWICE.replace(fold=1)),
    "a time's zone": (time(9, tzinfo=NEW_YORK), time(9, tzinfo=ZoneInfo("Asia/Tokyo"))),
    "two enums with one value": (Size.LARGE, Currency.EUR),
    "values that refuse to be compared": (Money(5, "EUR"), Money(5, "USD")),
}


@pytest.mark.parametrize("kind", SAME)
def test_equal_values_are_a_repeat_however_they_are_encoded(queuety, order, kind):
    first, again = (order.dispatch({"value": value}, idempotency_key="k") for value in SAME[kind])
    queuety.signal(first, "paid", "another")
    for value in SAME[kind]:
        queuety.signal(first, "paid", value, idempotency_key="k")

    assert again == first
    assert [each.event for each in queuety.workflow_timeline(first)].count("signal") == 2


@pytest.mark.parametrize("kind", DIFFERENT)
def test_different_values_are_a_conflict(queuety, order, kind):
    one, other = DIFFERENT[kind]
    first = order.dispatch({"value": one}, idempotency_key="k")
    queuety.signal(first, "paid", other)  # It is no repeat of a signal that came without the key.
    queuety.signal(first, "paid", one, idempotency_key="k")

    with pytest.raises(IdempotencyConflict):
        order.dispatch({"value": other}, idempotency_key="k")
    with pytest.raises(IdempotencyConflict):
        queuety.signal(first, "paid", other, idempotency_key="k")
    with pytest.raises(IdempotencyConflict):
        queuety.signal(first, "refunded", one, idempotency_key="k")


@pytest.mark.parametrize("backend", ["mysql"], indirect=True)
def test_values_are_compared_whatever_the_callers_transaction_can_see(order, sql_engine):
    payload = {"card": Card("4111")}
    with sql_engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        connection.execute(text("SELECT COUNT(*) FROM queuety_workflows"))
        newer = order.dispatch(payload, idempotency_key="newer")
        own = order.dispatch(payload, idempotency_key="own", connection=connection)

        assert order.dispatch(payload, idempotency_key="newer", connection=connection) == newer
        assert order.dispatch(payload, idempotency_key="own", connection=connection) == own


def test_a_key_is_scoped_to_the_name_and_not_the_definition(queuety, order):
    first = order.dispatch(idempotency_key="k")

    assert order.then(charge).dispatch(idempotency_key="k") == first
    assert queuety.workflow("Order").then(charge).dispatch(idempotency_key="k") != first


def test_keys_are_compared_byte_for_byte(queuety, order):
    keys = ["e", "E", "e ", "\u00e9", "e\u0301", "🙂", "🙃"]

    ids = [order.dispatch(idempotency_key=key) for key in keys]

    assert len(set(ids)) == len(keys)
    for key, workflow_id in zip(keys, ids, strict=True):
        assert [each.workflow_id for each in queuety.list_workflows(idempotency_key=key)] == [workflow_id]


def test_racing_callers_get_one_workflow(queuety, order):
    barrier = threading.Barrier(4)

    def dispatch(key):
        barrier.wait(30)
        return order.dispatch(idempotency_key=key)

    with ThreadPoolExecutor(4) as pool:
        for key in "abcde":
            assert len(set(pool.map(dispatch, [key] * 4))) == 1
    assert len(queuety.list_workflows()) == 5


def test_a_refused_dispatch_leaves_its_key_free(make_queuety):
    small = make_queuety(max_state_bytes=2000)
    order = small.workflow("order").then(charge).idempotency_key("k")
    with pytest.raises(UnstorableValue):
        order.dispatch({"text": "x" * 2000})

    assert small.workflow_status(order.dispatch({"text": "x"})).state == {"text": "x"}


@pytest.mark.parametrize(
    "nest",
    [
        lambda parent, child: parent.run_workflow(child),
        lambda parent, child: parent.parallel([child]),
        lambda parent, child: parent.for_each("items", child),
        lambda parent, child: parent.start_workflows("items", child),
    ],
)
def test_a_builder_with_a_key_is_refused_as_a_child(order, nest):
    with pytest.raises(DefinitionError, match="idempotency key"):
        nest(order, order.idempotency_key("k"))


@step(concurrency_limit=1, limit_by="card")
def charge_card(state):
    pass


def test_a_limit_by_an_encrypted_value_is_refused_since_it_would_limit_nothing(queuety, run):
    charge = queuety.workflow("charge").then(charge_card)

    assert "encoded differently each time" in run(charge, {"card": Card("4111")}).error.message
    assert run(charge, {"card": Decimal("4111")}).status == "completed"
