"""Cancelling 200 children on real workers, where each child's cancel queues behind its payment."""

from queuety_celery import current_step, step
from tests.support import ledger
from tests.support.waiting import wait_until


@step(max_attempts=1)
def pay(state):
    ledger.record("pay")
    if state["item"] >= 3:
        ledger.record("held")
        ledger.gate()
        ledger.record("let go", cancelled=current_step().cancelled)


@step
def refund(state):
    ledger.record("refund")


def workflows(label):
    return sorted(entry.workflow_id for entry in ledger.entries(label))


def test_no_payment_starts_after_the_cancel_and_those_under_way_are_refunded(cluster):
    queuety = cluster.queuety
    payment = queuety.workflow("payment").then(pay).compensate_with(refund)
    payments = queuety.workflow("payments").for_each("orders", payment)
    cluster.start_worker(concurrency=2)
    workflow_id = queuety.workflow("top").run_workflow(payments).dispatch({"orders": list(range(200))})
    ledger.wait_for("held", 2)
    started = workflows("pay")

    queuety.cancel_workflow(workflow_id)
    ledger.open_gate()

    wait_until(lambda: queuety.workflow_status(workflow_id).cleanup == "done", "the cleanup")
    assert workflows("pay") == started
    assert [entry.cancelled for entry in ledger.entries("let go")] == [True, True]
    assert set(workflows("held")) <= set(workflows("refund"))
    assert queuety.count_workflows(name="payment")["completed"] + ledger.count("refund") == len(started)
