"""`dispatch_many` starts all of its workflows, or none."""

import pytest

from queuety_celery import DefinitionError, QueuetyError, step


@step
def double(state):
    return {"n": state["n"] * 2}


def test_ids_come_back_in_the_order_of_the_payloads(queuety):
    workflow_ids = queuety.workflow("w").then(double).dispatch_many({"n": n} for n in range(210))
    queuety.run_until_idle()

    assert [queuety.result(each, timeout=0)["n"] for each in workflow_ids] == list(range(0, 420, 2))


def test_no_payloads_start_nothing(queuety):
    assert queuety.workflow("w").then(double).dispatch_many([]) == []


@pytest.mark.parametrize(
    ("payloads", "message"),
    [
        ([{}, {"n": object()}], r"payloads\[1\]"),
        ([{}] * 250 + [{"n": "x" * 200}], "100"),
        ({"n": 1}, "list of payloads"),
    ],
)
def test_one_bad_payload_starts_none(make_queuety, payloads, message):
    queuety = make_queuety(max_state_bytes=100)
    with pytest.raises(QueuetyError, match=message):
        queuety.workflow("w").then(double).dispatch_many(payloads)
    assert queuety.list_workflows() == []


def test_a_builder_with_a_key_is_refused(queuety):
    with pytest.raises(DefinitionError, match="idempotency key"):
        queuety.workflow("w").then(double).idempotency_key("k").dispatch_many([{}])
