"""`run_workflow`: a child that its parent waits for."""

import pytest

from queuety_celery import step
from tests.engine.flow_steps import broken, children, count, mark, mend, retry, settle
from tests.support import ledger


@step(backoff=0)
def always_raises(state):
    ledger.record()
    raise ConnectionError("down")


@pytest.fixture
def waiting(queuety, run):
    child = queuety.workflow("child").wait_for_signal("go")
    return run(queuety.workflow("w").run_workflow(child).then(mark))


def test_the_child_gets_the_state_and_what_it_wrote_is_merged(queuety, run):
    child = queuety.workflow("child").then(count).then(mark, "inner")
    status = run(queuety.workflow("w").then(count).run_workflow(child).then(count), {"id": 1})

    assert ledger.entries("inner")[0].state == {"id": 1, "count": 2}
    assert (status.status, status.state) == ("completed", {"id": 1, "count": 3, "inner": True})


def test_result_key_holds_only_what_the_child_wrote(queuety, run):
    flow = queuety.workflow("w").run_workflow(queuety.workflow("child").then(count), "out")

    assert run(flow, {"id": 1, "count": 1}).state == {"id": 1, "count": 1, "out": {"count": 2}}


def test_what_a_grandchild_wrote_reaches_the_top(queuety, run):
    middle = queuety.workflow("middle").run_workflow(queuety.workflow("bottom").then(count))

    assert run(queuety.workflow("top").run_workflow(middle)).state == {"count": 1}


def test_the_parent_waits_for_its_child(queuety, waiting):
    [child] = children(queuety, waiting)
    assert (waiting.status, waiting.wait_type) == ("waiting_for_workflows", "workflow")
    assert (waiting.waiting_for, child.parent_workflow_id) == ([str(child.workflow_id)], waiting.workflow_id)
    queuety.signal(child.workflow_id, "go", {"n": 1})

    assert settle(queuety, waiting).state == {"go": {"n": 1}, "mark": True}


@pytest.mark.parametrize(("own", "attempts"), [(2, 2), (None, 3)])
def test_the_child_has_its_own_options(queuety, run, own, attempts):
    child = queuety.workflow("child").then(always_raises)
    run(queuety.workflow("w").max_attempts(5).run_workflow(child.max_attempts(own) if own else child))

    assert ledger.count() == attempts


def test_a_child_that_fails_fails_the_parent_with_that_cause(queuety, run):
    status = run(queuety.workflow("w").run_workflow(queuety.workflow("child").then(broken)).then(mark))

    assert (status.status, status.error.step) == ("failed", "run_workflow")
    assert "out of order" in status.error.message


def test_a_child_that_is_cancelled_fails_the_parent_and_a_retry_starts_another(queuety, waiting):
    queuety.cancel_workflow(waiting.waiting_for[0])
    failed = settle(queuety, waiting)
    assert failed.status == "failed"
    assert f"{waiting.waiting_for[0]} was cancelled" in failed.error.message

    assert retry(queuety, failed).status == "waiting_for_workflows"
    assert [child.status for child in children(queuety, failed)] == ["cancelled", "waiting_for_signal"]


def test_retrying_the_top_retries_the_child_where_it_failed(queuety, run):
    middle = queuety.workflow("middle").run_workflow(queuety.workflow("bottom").then(count).then(broken))
    failed = run(queuety.workflow("top").run_workflow(middle))
    assert retry(queuety, failed).status == "failed"
    mend()

    assert retry(queuety, failed).state == {"count": 1, "repaired": True}
    assert (ledger.count("count"), ledger.count("broken"), len(queuety.list_workflows())) == (1, 3, 3)


def test_a_child_that_was_retried_by_hand_does_not_run_again(queuety, run):
    failed = run(queuety.workflow("w").run_workflow(queuety.workflow("child").then(broken)))
    mend()
    retry(queuety, children(queuety, failed)[0])

    assert retry(queuety, failed).state == {"repaired": True}
    assert ledger.count("broken") == 2


def test_cancelling_the_parent_cancels_the_child(queuety, waiting):
    queuety.cancel_workflow(waiting.workflow_id)

    assert settle(queuety, waiting).status == "cancelled"
    assert [child.status for child in children(queuety, waiting)] == ["cancelled"]


def test_cancelling_a_failed_parent_cancels_the_child_that_failed_it(queuety, run):
    failed = run(queuety.workflow("w").run_workflow(queuety.workflow("child").then(broken)))
    queuety.cancel_workflow(failed.workflow_id)

    assert settle(queuety, failed).status == "cancelled"
    assert [child.status for child in children(queuety, failed)] == ["cancelled"]


def test_a_paused_parent_hears_of_its_child_on_resume(queuety, waiting):
    queuety.pause_workflow(waiting.workflow_id)
    queuety.signal(waiting.waiting_for[0], "go")
    assert (settle(queuety, waiting).status, ledger.count()) == ("paused", 0)
    queuety.resume_workflow(waiting.workflow_id)

    assert (settle(queuety, waiting).status, ledger.count()) == ("completed", 1)
