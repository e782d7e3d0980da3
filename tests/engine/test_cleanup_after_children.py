"""A cleanup waits for the children that are on their way to an end, and for no others."""

from queuety_celery import RetryLater, step
from tests.support import ledger


@step
def book(state):
    return None


@step
def unbook(state):
    ledger.record("unbook")


@step
def only_the_first_answers(state):
    if state["item"]:
        raise RetryLater(600)


@step
def choose_later(state, outcome):
    raise RetryLater(600)


def test_a_cancel_during_the_reducer_does_not_wait_for_children_that_were_dropped(queuety, run):
    quote = queuety.workflow("quote").then(only_the_first_answers)
    trip = queuety.workflow("trip").then(book).compensate_with(unbook)
    trip = trip.for_each("shops", quote, mode="first_success", reducer=choose_later)
    workflow_id = run(trip, {"shops": [0, 1]}).workflow_id

    queuety.cancel_workflow(workflow_id)
    queuety.run_until_idle()

    assert queuety.workflow_status(workflow_id).cleanup == "done"
    assert ledger.labels() == ["unbook"]


def test_a_child_retried_just_as_its_parent_begins_to_compensate_is_cancelled(queuety, run, monkeypatch):
    review = queuety.workflow("review").wait_for_approval()
    trip = queuety.workflow("trip").then(book).compensate_with(unbook).run_workflow(review)
    workflow_id = run(trip.compensate_on_failure()).workflow_id
    [child] = queuety.list_workflows(parent=workflow_id)
    hints = []
    monkeypatch.setattr(queuety._engine.database, "send_hints", hints.extend)
    queuety.reject_workflow(child.workflow_id)
    while queuety.workflow_status(workflow_id).status != "failed":
        queuety._runtime.executor.run(hints.pop(0), backlog_aware=False)

    queuety.retry_workflow(child.workflow_id)
    queuety.run_until_idle()

    assert queuety.workflow_status(child.workflow_id).status == "cancelled"
    assert queuety.workflow_status(workflow_id).cleanup == "done"
    assert ledger.labels() == ["unbook"]
