"""Cleanup where it meets children, failed beginnings and stubborn database errors."""

import pytest
from sqlalchemy import text

from queuety_celery import PermanentError, StreamingStep, current_step, step
from tests.support import ledger


def recorded(name):
    return step(name=f"corners.{name}")(lambda state: ledger.record(name))


book, unbook, charge, refund = map(recorded, ["book", "unbook", "charge", "refund"])


@step
def fail(state, item=None):
    raise PermanentError("no")


@step
def refund_on_the_second_try(state):
    ledger.record("refund")
    if ledger.count("refund") == 1:
        raise PermanentError("the bank is closed")


@step(max_attempts=2, backoff=0)
def write_without_a_grant(state):
    ledger.record("charge")
    current_step().connection.execute(text("USE no_such_database"))


@step
class Draft(StreamingStep):
    def stream(self, state, existing_chunks):
        ledger.record("draft")
        yield from (f"{ledger.count('draft')}{letter}" for letter in "abc")


@pytest.fixture
def booked(queuety):
    return queuety.workflow("trip").then(book).compensate_with(unbook)


def test_a_fan_out_that_fails_on_entry_still_lets_earlier_steps_be_undone(booked, run):
    status = run(booked.for_each("items", fail, mode="first_success").compensate_on_failure(), {"items": []})
    assert (status.status, status.cleanup, ledger.labels()) == ("failed", "done", ["book", "unbook"])


def test_a_parent_cleans_up_after_its_failed_child_was_cancelled_by_hand(queuety, booked, run):
    parent = run(booked.run_workflow(queuety.workflow("child").then(fail))).workflow_id
    queuety.cancel_workflow(queuety.list_workflows(parent=parent)[0].workflow_id)
    queuety.run_until_idle()
    queuety.cancel_workflow(parent)
    queuety.run_until_idle()
    assert (queuety.workflow_status(parent).cleanup, ledger.labels()) == ("done", ["book", "unbook"])


def test_a_parent_that_compensates_undoes_the_child_that_failed_first(queuety, booked, run):
    child = queuety.workflow("child").then(charge).compensate_with(refund).then(fail)
    status = run(booked.run_workflow(child).compensate_on_failure())
    assert (status.cleanup, ledger.labels()) == ("done", ["book", "charge", "refund", "unbook"])


@pytest.fixture
def stubborn_child(queuety):
    return (
        queuety.workflow("child").then(charge).compensate_with(refund_on_the_second_try).wait_for_signal("x")
    )


def test_a_childs_failed_compensation_stops_its_parents(queuety, booked, stubborn_child, run):
    parent = run(booked.run_workflow(stubborn_child)).workflow_id
    queuety.cancel_workflow(parent)
    queuety.run_until_idle()
    status = queuety.workflow_status(parent)
    assert (status.cleanup, ledger.labels()) == ("failed", ["book", "charge", "refund"])
    assert "the bank is closed" in status.cleanup_error.message

    queuety.retry_workflow(parent)
    queuety.run_until_idle()
    assert queuety.workflow_status(parent).cleanup == "done"
    assert ledger.labels() == ["book", "charge", "refund", "refund", "unbook"]


def test_a_child_is_not_replaced_before_it_is_undone(queuety, stubborn_child, run):
    parent = run(queuety.workflow("trip").run_workflow(stubborn_child)).workflow_id
    queuety.cancel_workflow(queuety.list_workflows(parent=parent)[0].workflow_id)
    for _ in range(2):
        queuety.run_until_idle()
        queuety.retry_workflow(parent)
    queuety.run_until_idle()
    assert ledger.labels() == ["charge", "refund", "refund", "charge"]


@pytest.mark.parametrize("backend", ["mysql"], indirect=True)
def test_a_lasting_error_on_the_steps_connection_spends_attempts(queuety, run):
    status = run(queuety.workflow("pay").then(write_without_a_grant))
    assert (status.status, ledger.count("charge")) == ("failed", 2)


def test_a_reader_that_reconnects_stays_with_its_pass(queuety, run):
    review = queuety.workflow("review").then(Draft).wait_for_decision()
    workflow_id = run(review.repeat_until("Draft", "decision.outcome", "approved")).workflow_id
    second = list(queuety.stream(workflow_id))[1]
    queuety.reject_workflow(workflow_id)
    queuety.run_until_idle()
    assert [chunk.text for chunk in queuety.stream(workflow_id, after=second.seq)] == ["1c"]
    assert [chunk.text for chunk in queuety.stream(workflow_id)] == ["2a", "2b", "2c"]


def test_a_retry_that_fails_at_once_has_a_new_finishing_time(queuety, run, advance):
    first = run(queuety.workflow("w").for_each("missing", fail))
    advance(hours=1)
    queuety.retry_workflow(first.workflow_id)
    again = queuety.workflow_status(first.workflow_id)
    assert again.status == "failed"
    assert (again.finished_at - first.finished_at).total_seconds() >= 3600
