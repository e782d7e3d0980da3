"""The fields of `WorkflowState`."""

from datetime import UTC, datetime, timedelta

import pytest

from queuety_celery import current_step, step

CLIENTS = []


@step(max_attempts=2, backoff=60)
def flaky(state):
    raise OSError("no route")


@step
def report_progress(state):
    current_step().progress(done=3, of=10)
    return {"seen": CLIENTS[0].workflow_status(current_step().workflow_id).progress}


@pytest.fixture
def flow(queuety):
    return queuety.workflow("watched")


def wait_of(status):
    return status.wait_type, status.wait_mode, status.waiting_for, status.wait_details


def assert_in(moment, seconds):
    assert abs(moment - datetime.now(UTC) - timedelta(seconds=seconds)) < timedelta(seconds=20)


def test_a_wait_for_signals(queuety, flow, run):
    wait = flow.wait_for_signals(
        ["a", "b", "c"], "quorum", "got", quorum=2, correlation_key="id", timeout=600
    )
    workflow_id = run(wait, {"id": 7}).workflow_id
    queuety.signal(workflow_id, "b", {"id": 7})

    status = queuety.workflow_status(workflow_id)

    assert_in(status.wait_details.pop("until"), 600)
    details = {"matched": ["b"], "remaining": ["a", "c"], "result_key": "got", "quorum": 2}
    details |= {"correlation_key": "id", "correlation_value": 7}
    assert wait_of(status) == ("signal", "quorum", ["a", "b", "c"], details)
    assert (status.current_step, status.current_step_name, status.finished_at) == (
        0,
        "wait_for_signals",
        None,
    )


def test_a_wait_for_workflows(queuety, flow, run):
    ids = [str(flow.wait_for_approval().dispatch()) for _ in range(3)]
    waiting = run(flow.wait_for_workflows(ids, "quorum", "got", quorum=2))
    queuety.approve_workflow(ids[0])
    queuety.reject_workflow(ids[1])
    queuety.run_until_idle()

    details = {"matched": ids[:1], "failed": ids[1:2], "remaining": ids[2:], "result_key": "got", "quorum": 2}
    assert wait_of(queuety.workflow_status(waiting.workflow_id)) == ("workflow", "quorum", ids, details)


def test_a_parent_and_its_child(queuety, flow, run):
    parent = run(flow.run_workflow(flow.wait_for_input()))

    (child_id,) = parent.waiting_for
    assert (parent.wait_type, parent.parent_workflow_id) == ("workflow", None)
    assert queuety.workflow_status(child_id).parent_workflow_id == parent.workflow_id


def test_a_delay(flow, run):
    status = run(flow.delay(hours=1))

    assert (status.status, status.wait_type) == ("running", "delay")
    assert_in(status.wait_details["until"], 3600)


def test_a_step_between_attempts_and_then_out_of_them(queuety, flow, run, advance):
    status = run(flow.then(flaky))
    assert (status.status, status.wait_type, status.error) == ("running", "retry", None)
    assert_in(status.wait_details["until"], 60)

    advance(seconds=61)

    status = queuety.workflow_status(status.workflow_id)
    error = status.error
    assert (error.step, error.type, error.message, error.attempts) == ("flaky", "OSError", "no route", 2)
    assert 'raise OSError("no route")' in error.traceback
    assert (status.wait_type, status.cleanup) == (None, None)
    assert_in(status.created_at, 0)
    assert_in(status.finished_at, 61)

    queuety.retry_workflow(status.workflow_id)
    status = queuety.workflow_status(status.workflow_id)
    assert (status.error, status.finished_at) == (None, None)


def test_a_handler_that_nobody_knows(flow, run):
    status = run(flow.then("elsewhere.translate"))

    assert (status.status, status.wait_type, status.waiting_for) == (
        "running",
        "handler",
        ["elsewhere.translate"],
    )


def test_progress_is_shown_while_its_step_runs(queuety, flow, run):
    CLIENTS[:] = [queuety]

    status = run(flow.then(report_progress).then(flaky))

    assert (status.state, status.progress) == ({"seen": {"done": 3, "of": 10}}, None)


def test_a_paused_workflow_still_shows_its_wait_and_an_ended_one_does_not(queuety, flow, run):
    waiting = run(flow.wait_for_input())
    queuety.pause_workflow(waiting.workflow_id)
    assert wait_of(queuety.workflow_status(waiting.workflow_id)) == wait_of(waiting)

    queuety.cancel_workflow(waiting.workflow_id)

    status = queuety.workflow_status(waiting.workflow_id)
    assert wait_of(status) == (None, None, [], {})
    assert status.finished_at >= status.created_at


def test_a_completed_workflow_stands_past_its_last_step(flow, run):
    status = run(flow.delay(0).delay(0))

    assert (status.name, status.current_step, status.total_steps) == ("watched", 2, 2)
    assert (status.current_step_name, status.definition_version, status.idempotency_key) == (None, None, None)


def test_the_budget_shows_each_limit_and_its_use(flow, run):
    parent = flow.start_workflows("items", flow.delay(0)).wait_for_input()
    limits = {
        "max_transitions": 9,
        "max_started_workflows": 5,
        "max_state_bytes": 900,
        "max_for_each_items": 4,
    }
    for name, limit in limits.items():
        parent = getattr(parent, name)(limit)

    budget = run(parent.must_complete_within(600), {"items": [1, 2]}).budget

    assert_in(budget.pop("deadline"), 600)
    assert 0 < budget.pop("state_bytes") < 900
    assert budget == limits | {"must_complete_within": 600, "transitions": 1, "started_workflows": 2}
