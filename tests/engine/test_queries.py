"""`workflow_status`, `list_workflows`, `result` and `retry_workflow`."""

import datetime as dt
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from queuety_celery import (
    InvalidTransition,
    QueuetyError,
    WorkflowFailed,
    WorkflowNotFound,
    WorkflowStatus,
    current_step,
    step,
)
from tests.support import ledger


@step
def reserve(state):
    ledger.record()
    return {"reserved": True}


@step(max_attempts=2, backoff=0)
def charge(state):
    ledger.record()
    if ledger.count("charge", current_step().workflow_id) <= state.get("failures", 0):
        raise ConnectionError("gateway down")
    return {"charged": True}


@pytest.fixture
def order(queuety):
    return queuety.workflow("order").then(reserve).then(charge)


def ids(summaries):
    return [summary.workflow_id for summary in summaries]


def test_the_status_of_a_new_workflow(queuety, order):
    workflow_id = order.dispatch({"sku": 7})
    status = queuety.workflow_status(workflow_id)

    assert (status.workflow_id, status.name, status.state) == (workflow_id, "order", {"sku": 7})
    assert status.status is WorkflowStatus.RUNNING
    assert (status.current_step, status.current_step_name, status.total_steps) == (0, "reserve", 2)
    assert [status.wait_type, status.error, status.cleanup, status.parent_workflow_id] == [None] * 4
    assert status.finished_at is None
    assert abs(status.created_at - dt.datetime.now(dt.UTC)) < dt.timedelta(seconds=10)


def test_the_status_of_a_completed_workflow(order, run):
    status = run(order)

    assert (status.status, status.current_step, status.total_steps) == ("completed", 2, 2)
    assert status.finished_at >= status.created_at


def test_a_step_is_committed_before_the_next_one_starts(queuety, make_queuety, run):
    observer = make_queuety()

    @step
    def look(state):
        status = observer.workflow_status(current_step().workflow_id)
        return {"seen": [status.current_step_name, status.state]}

    assert run(queuety.workflow("w").then(reserve).then(look)).state["seen"] == ["look", {"reserved": True}]


def test_a_status_is_frozen(order, run):
    with pytest.raises(AttributeError):
        run(order).status = "failed"


def test_the_definition_hash_follows_the_definition_and_not_the_run(order, run):
    first, second, longer = run(order, {"sku": 1}), run(order, {"sku": 2}), run(order.then(reserve))

    assert first.definition_hash == second.definition_hash != longer.definition_hash
    assert len(bytes.fromhex(first.definition_hash)) == 32


def test_a_string_of_digits_is_an_id(queuety, order, run):
    status = run(order)

    assert queuety.workflow_status(str(status.workflow_id)) == status
    assert queuety.result(str(status.workflow_id)) == status.state


@pytest.mark.parametrize("call", ["workflow_status", "result", "retry_workflow"])
@pytest.mark.parametrize("workflow_id", [987654321, 10**30, "order"])
def test_an_unknown_id_is_not_found(queuety, call, workflow_id):
    with pytest.raises(WorkflowNotFound, match=str(workflow_id)):
        getattr(queuety, call)(workflow_id)


def test_workflows_are_listed_newest_first_and_in_pages(queuety, order):
    newest_first = [order.dispatch() for _ in range(53)][::-1]

    assert ids(queuety.list_workflows()) == newest_first[:50]
    assert ids(queuety.list_workflows(limit=2, before=newest_first[49])) == newest_first[50:52]


def test_a_listing_is_filtered_by_status_and_name(queuety, order, run):
    completed, failed = run(order).workflow_id, run(order, {"failures": 2}).workflow_id
    running = order.dispatch()
    other = queuety.workflow("Order").then(reserve).dispatch()

    assert ids(queuety.list_workflows(status="completed")) == [completed]
    assert ids(queuety.list_workflows(status=WorkflowStatus.FAILED)) == [failed]
    assert ids(queuety.list_workflows(status="running", name="order")) == [running]
    assert ids(queuety.list_workflows(name="Order")) == [other]
    assert queuety.list_workflows(name="order ") == queuety.list_workflows(name="' OR 1 -- ") == []


def test_a_listing_holds_summaries_without_state(queuety, run):
    run(queuety.workflow("注文 🎉").then(reserve))
    [summary] = queuety.list_workflows()

    assert (summary.name, summary.status) == ("注文 🎉", "completed")
    assert not hasattr(summary, "state")


def test_listing_by_an_unknown_status_names_the_known_ones(queuety):
    with pytest.raises(QueuetyError, match="completed"):
        queuety.list_workflows(status="done")


def test_result_waits_for_the_workflow(queuety, order):
    workflow_id = order.dispatch()
    with ThreadPoolExecutor() as pool:
        result = pool.submit(queuety.result, workflow_id, timeout=30)
        queuety.run_until_idle()

    assert result.result() == {"reserved": True, "charged": True}


@pytest.mark.parametrize("timeout", [0.1, dt.timedelta(seconds=0.1)], ids=["seconds", "timedelta"])
def test_result_times_out(queuety, timeout):
    workflow_id = queuety.workflow("w").then("not.deployed_yet").dispatch()
    started = time.monotonic()

    with pytest.raises(TimeoutError, match=str(workflow_id)):
        queuety.result(workflow_id, timeout=timeout)
    assert time.monotonic() - started >= 0.1


def test_result_raises_the_failure_in_a_form_that_crosses_processes(queuety, order, run):
    with pytest.raises(WorkflowFailed, match=r"charge.*gateway down") as raised:
        queuety.result(run(order, {"failures": 2}).workflow_id)

    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_retry_goes_on_from_the_failed_step_with_fresh_attempts_and_the_same_key(queuety, order, run):
    workflow_id = run(order, {"failures": 3}).workflow_id

    queuety.retry_workflow(workflow_id)
    status = queuety.workflow_status(workflow_id)
    assert (status.status, status.error, status.finished_at) == ("running", None, None)

    queuety.run_until_idle()
    assert queuety.result(workflow_id, timeout=0) == {"failures": 3, "reserved": True, "charged": True}
    assert ledger.count("reserve") == 1
    assert [entry.attempt for entry in ledger.entries("charge")] == [1, 2, 1, 2]
    assert len({entry.key for entry in ledger.entries("charge")}) == 1


def test_retrying_twice_retries_once(queuety, order, run):
    workflow_id = run(order, {"failures": 2}).workflow_id
    with ThreadPoolExecutor() as pool:
        list(pool.map(queuety.retry_workflow, [workflow_id] * 4))
    queuety.run_until_idle()

    assert (queuety.workflow_status(workflow_id).status, ledger.count("charge")) == ("completed", 3)


def test_a_completed_workflow_cannot_be_retried(queuety, order, run):
    with pytest.raises(InvalidTransition, match="completed"):
        queuety.retry_workflow(run(order).workflow_id)


def test_threads_that_share_the_work_run_every_step_once(queuety, order):
    with ThreadPoolExecutor(4) as pool:
        workflow_ids = list(pool.map(order.dispatch, [{}] * 20))
        list(pool.map(lambda _: queuety.run_until_idle(), range(4)))

    assert [ledger.labels(workflow_id) for workflow_id in workflow_ids] == [["reserve", "charge"]] * 20
