"""A chain of steps, and the rules for its state."""

import pytest

from queuety_celery import WorkflowStatus, step
from tests.support import ledger


@step
def fetch(state):
    ledger.record()
    return {"name": f"user-{state['user_id']}"}


@step
def greet(state):
    ledger.record()
    return {"greeting": f"Hello, {state['name']}"}


@step
def count(state):
    return {"count": state.get("count", 0) + 1}


@step
def answer(state):
    return state["answer"]


@step
def meddle(state):
    state["order"]["lines"].append("free gift")
    state["discount"] = 100


def test_steps_run_in_order_and_their_outputs_accumulate(queuety, run):
    status = run(queuety.workflow("report").then(fetch).then(greet), {"user_id": 42})

    assert status.status == WorkflowStatus.COMPLETED
    assert status.state == {"user_id": 42, "name": "user-42", "greeting": "Hello, user-42"}
    assert ledger.labels() == ["fetch", "greet"]


def test_dispatch_only_records_the_workflow(queuety):
    workflow_id = queuety.workflow("report").then(fetch).dispatch({"user_id": 42})

    assert type(workflow_id) is int
    assert queuety.workflow_status(workflow_id).state == {"user_id": 42}
    assert ledger.labels() == []


def test_the_payload_is_optional(queuety, run):
    assert run(queuety.workflow("counter").then(count)).state == {"count": 1}


def test_a_finished_workflow_does_not_run_again(queuety, run):
    run(queuety.workflow("report").then(fetch), {"user_id": 42})
    queuety.run_until_idle()

    assert ledger.count("fetch") == 1


def test_workflows_do_not_share_state(queuety):
    counter = queuety.workflow("counter").then(count).then(count)
    workflow_ids = [counter.dispatch({"count": start}) for start in (0, 10, 20)]
    queuety.run_until_idle()

    assert [queuety.result(workflow_id)["count"] for workflow_id in workflow_ids] == [2, 12, 22]


def test_another_client_carries_on_from_the_database_alone(queuety, make_queuety):
    workflow_id = queuety.workflow("report").then(fetch).then(greet).dispatch({"user_id": 1})
    make_queuety().run_until_idle()

    assert queuety.result(workflow_id, timeout=0)["greeting"] == "Hello, user-1"


def test_a_long_chain_does_not_recurse(queuety, run):
    chain = queuety.workflow("long")
    for _ in range(400):
        chain = chain.then(count)

    assert run(chain).state == {"count": 400}


def test_returning_none_leaves_the_state_alone(queuety, run):
    status = run(queuety.workflow("w").then(answer), {"answer": None})

    assert (status.status, status.state) == ("completed", {"answer": None})


def test_outputs_merge_at_the_top_level_only(queuety, run):
    status = run(queuety.workflow("w").then(answer), {"user": {"id": 1}, "answer": {"user": {"plan": "pro"}}})

    assert status.state["user"] == {"plan": "pro"}


def test_changing_the_state_in_place_changes_nothing(queuety, run):
    status = run(queuety.workflow("w").then(meddle).then(count), {"order": {"lines": ["book"]}})

    assert status.state == {"order": {"lines": ["book"]}, "count": 1}


def test_control_keys_in_an_output_are_not_merged(queuety, run):
    output = {"_note": "dropped", "kept": {"_id": 7}}
    status = run(queuety.workflow("w").then(answer), {"answer": output})

    assert status.state == {"answer": output, "kept": {"_id": 7}}


@pytest.mark.parametrize("value", [[1, 2], "text", 0, None, {"_id": 7}])
def test_result_key_stores_any_value_whole(queuety, run, value):
    status = run(queuety.workflow("w").then(answer, result_key="out"), {"answer": value})

    assert status.state == {"answer": value, "out": value}


def test_returning_something_other_than_a_dict_fails_at_once_and_suggests_result_key(queuety, run):
    status = run(queuety.workflow("w").then(answer), {"answer": [1, 2]})

    assert (status.status, status.error.attempts) == ("failed", 1)
    assert "list" in status.error.message
    assert "result_key" in status.error.message
