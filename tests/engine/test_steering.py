"""Pause, resume, retry, cancel and signal, from every status."""

import pytest

from queuety_celery import (
    InvalidTransition,
    PermanentError,
    WorkflowCancelled,
    WorkflowNotFound,
    WorkflowStatus,
    current_step,
    step,
)
from tests.support import ledger

CLIENTS = []


@step
def work(state):
    ledger.record()


@step
def steer_midway(state):
    ledger.record()
    for call in state["calls"]:
        getattr(CLIENTS[0], call)(current_step().workflow_id)
        CLIENTS[0].run_until_idle()
    return {"kept": True}


@step
def fail_until_repaired(state):
    if not ledger.count("repaired"):
        raise PermanentError("broken")


@pytest.fixture(autouse=True)
def _client_for_handlers(make_queuety):
    CLIENTS[:] = [make_queuety()]


@pytest.fixture
def flow(queuety):
    return queuety.workflow("steered")


@pytest.fixture
def settled(queuety):
    def settled(workflow_id):
        queuety.run_until_idle()
        return queuety.workflow_status(workflow_id).status

    return settled


@pytest.fixture
def in_status(queuety, flow, run):
    def in_status(status):
        builders = {
            "waiting_for_signal": flow.wait_for_input(),
            "waiting_for_workflows": flow.run_workflow(flow.wait_for_input()),
            "completed": flow.then(work),
            "failed": flow.then(fail_until_repaired),
        }
        workflow_id = run(builders.get(status, flow.delay(60))).workflow_id
        if call := {"paused": queuety.pause_workflow, "cancelled": queuety.cancel_workflow}.get(status):
            call(workflow_id)
        assert queuety.workflow_status(workflow_id).status == status
        return workflow_id

    return in_status


ACTIVE = {"running", "waiting_for_signal", "waiting_for_workflows"}
CALLS = {
    "pause_workflow": (ACTIVE, "paused"),
    "resume_workflow": ({"paused"}, "running"),
    "retry_workflow": ({"failed"}, "running"),
    "cancel_workflow": (ACTIVE | {"paused", "failed"}, "cancelled"),
}


@pytest.mark.parametrize("status", WorkflowStatus)
def test_every_call_from_every_status(queuety, in_status, status):
    for name, (allowed_from, leads_to) in CALLS.items():
        call, workflow_id = getattr(queuety, name), in_status(status)
        before = queuety.workflow_status(workflow_id)
        if status in allowed_from:
            call(workflow_id)
            assert queuety.workflow_status(workflow_id).status == leads_to
            continue
        if status == leads_to:
            call(workflow_id)
        else:
            with pytest.raises(InvalidTransition, match=f"is {status}"):
                call(workflow_id)
        assert queuety.workflow_status(workflow_id) == before


@pytest.mark.parametrize("status", WorkflowStatus)
def test_a_signal_from_every_status(queuety, in_status, settled, status):
    workflow_id = in_status(status)
    if status in ("completed", "cancelled"):
        with pytest.raises(InvalidTransition, match=f"is {status}"):
            queuety.signal(workflow_id, "news")
    else:
        queuety.signal(workflow_id, "news")

    assert settled(workflow_id) == status


@pytest.mark.parametrize("call", [*CALLS, "approve_workflow", "reject_workflow", "submit_workflow_input"])
def test_an_unknown_id_is_not_found(queuety, call):
    with pytest.raises(WorkflowNotFound, match="987654321"):
        getattr(queuety, call)("987654321")


def test_nothing_starts_while_paused(queuety, flow, settled):
    workflow_id = flow.then(work).dispatch()
    queuety.pause_workflow(workflow_id)
    assert (settled(workflow_id), ledger.count()) == ("paused", 0)

    queuety.resume_workflow(workflow_id)

    assert (settled(workflow_id), [entry.attempt for entry in ledger.entries()]) == ("completed", [1])


def test_a_running_step_finishes_under_a_pause_and_does_not_run_again(queuety, flow, run, settled):
    status = run(flow.then(steer_midway).then(work), {"calls": ["pause_workflow"]})
    assert (status.status, status.state["kept"], ledger.labels()) == ("paused", True, ["steer_midway"])

    queuety.resume_workflow(status.workflow_id)

    assert (settled(status.workflow_id), ledger.labels()) == ("completed", ["steer_midway", "work"])


def test_a_pause_and_a_resume_within_one_step_repeat_nothing(flow, run):
    status = run(flow.then(steer_midway).then(work), {"calls": ["pause_workflow", "resume_workflow"]})

    assert (status.status, ledger.labels()) == ("completed", ["steer_midway", "work"])


def test_a_pause_holds_back_branches_that_have_not_started(queuety, flow, run, settled):
    status = run(flow.parallel([steer_midway, work]), {"calls": ["pause_workflow"]})
    assert (status.status, ledger.count()) == ("paused", 1)

    queuety.resume_workflow(status.workflow_id)

    assert (settled(status.workflow_id), ledger.count()) == ("completed", 2)


@pytest.mark.parametrize("wait", [lambda flow: flow.wait_for_signal("go"), lambda flow: flow.delay(60)])
def test_signals_and_timers_take_effect_on_resume(queuety, flow, run, advance, settled, wait):
    workflow_id = run(wait(flow)).workflow_id
    queuety.pause_workflow(workflow_id)
    queuety.signal(workflow_id, "go")
    advance(seconds=61)
    assert settled(workflow_id) == "paused"

    queuety.resume_workflow(workflow_id)

    assert settled(workflow_id) == "completed"


def test_a_resume_does_not_cut_a_delay_short(queuety, flow, run, advance, settled):
    workflow_id = run(flow.delay(60)).workflow_id
    queuety.pause_workflow(workflow_id)
    queuety.resume_workflow(workflow_id)
    assert settled(workflow_id) == "running"

    advance(seconds=61)

    assert settled(workflow_id) == "completed"


def test_a_retry_keeps_finished_branches_and_signals_sent_meanwhile(queuety, flow, run, settled):
    workflow_id = run(flow.parallel([work, fail_until_repaired]).wait_for_signal("go")).workflow_id
    queuety.signal(workflow_id, "go")
    ledger.note("repaired")
    queuety.retry_workflow(workflow_id)

    assert (settled(workflow_id), ledger.count("parallel")) == ("completed", 1)


def test_nothing_starts_after_a_cancel(queuety, flow, run):
    status = run(flow.then(steer_midway).then(work), {"calls": ["cancel_workflow"]})

    assert (status.status, status.cleanup, ledger.labels()) == ("cancelled", None, ["steer_midway"])
    with pytest.raises(WorkflowCancelled):
        queuety.result(status.workflow_id, timeout=0)


def test_a_cancel_during_the_last_step_stands(flow, run):
    assert run(flow.then(steer_midway), {"calls": ["cancel_workflow"]}).status == "cancelled"


@pytest.mark.parametrize(("cascade", "expected"), [(False, "waiting_for_signal"), (True, "cancelled")])
def test_cascade_reaches_all_descendants_even_through_completed_ones(queuety, flow, run, cascade, expected):
    middle = queuety.workflow("middle").start_workflows("inner", queuety.workflow("leaf").wait_for_input())
    parent = run(flow.start_workflows("outer", middle).wait_for_input(), {"outer": [1, 2], "inner": [1]})

    queuety.cancel_workflow(parent.workflow_id, cascade=cascade)
    queuety.run_until_idle()

    assert [each.status for each in queuety.list_workflows(name="middle")] == ["completed"] * 2
    assert [each.status for each in queuety.list_workflows(name="leaf")] == [expected] * 2
