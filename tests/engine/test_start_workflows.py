"""`start_workflows` and `start_agents`: handing items to independent workflows."""

from datetime import date

import pytest

from tests.engine.flow_steps import broken, children, count, mark, retry, settle


@pytest.fixture
def child(queuety):
    """Stays as it was started."""
    return queuety.workflow("child").delay(hours=1)


def test_a_workflow_starts_for_each_item_and_the_parent_goes_on(queuety, run, child):
    day = date(2030, 1, 1)
    flow = queuety.workflow("w").start_workflows("items", child)
    status = run(flow, {"items": [{"url": "a", "id": 2}, "b", [3], None, day], "id": 1})
    started = [queuety.workflow_status(each) for each in status.state["started_workflow_ids"]]

    assert status.status == "completed"
    assert [each.state for each in started] == [
        {"id": 2, "url": "a"},
        *({"id": 1, "item": item} for item in ("b", [3], None, day)),
    ]
    assert {(each.status, each.parent_workflow_id) for each in started} == {("running", status.workflow_id)}


@pytest.mark.parametrize(
    ("inherit", "inherited"), [(True, {"a": 1, "b": 2}), (False, {}), (["b", "absent"], {"b": 2}), ([], {})]
)
def test_children_inherit_the_state_less_the_items_and_the_result(queuety, run, child, inherit, inherited):
    flow = queuety.workflow("w").start_workflows(
        "items", child, "ids", payload_key="n", inherit_state=inherit
    )
    status = run(flow, {"items": [7], "ids": [99], "a": 1, "b": 2})

    assert [each.state for each in children(queuety, status)] == [inherited | {"n": 7}]


def test_an_empty_list_starts_nothing(queuety, run, child):
    flow = queuety.workflow("w").start_workflows("items", child, "ids")

    assert run(flow, {"items": []}).state == {"items": [], "ids": []}


@pytest.mark.parametrize("payload", [{}, {"items": "ab"}, {"items": [1, {"_private": 1}]}], ids=repr)
def test_bad_items_fail_the_workflow_by_name_and_start_nothing(queuety, run, child, payload):
    status = run(queuety.workflow("w").start_workflows("items", child), payload)

    assert (status.status, children(queuety, status)) == ("failed", [])
    assert "'items'" in status.error.message


@pytest.mark.parametrize(("limit", "n"), [("max_started_workflows", 2), ("max_state_bytes", 30)])
def test_a_step_that_fails_starts_none_however_often_it_is_retried(queuety, run, child, limit, n):
    flow = getattr(queuety.workflow("w"), limit)(n).start_workflows("items", child)
    status = retry(queuety, run(flow, {"items": [1, 2, 3]}))

    assert (status.status, children(queuety, status)) == ("failed", [])
    assert limit in status.error.message


def test_a_later_failure_and_retry_start_nothing_again(queuety, run, child):
    failed = run(queuety.workflow("w").start_workflows("items", child).then(broken), {"items": [1, 2]})

    assert len(children(queuety, retry(queuety, failed))) == 2


def test_a_child_that_fails_leaves_its_parent_alone(queuety, run):
    flow = queuety.workflow("w").start_workflows("items", queuety.workflow("child").then(broken)).delay(60)
    status = run(flow, {"items": [1]})

    assert (status.status, children(queuety, status)[0].status) == ("running", "failed")


@pytest.mark.parametrize(("cascade", "left"), [(False, "running"), (True, "cancelled")])
def test_a_cancel_reaches_the_children_only_with_cascade(queuety, run, child, cascade, left):
    status = run(queuety.workflow("w").start_workflows("items", child).delay(60), {"items": [1]})
    queuety.cancel_workflow(status.workflow_id, cascade=cascade)

    assert [each.status for each in children(queuety, settle(queuety, status))] == [left]


def test_the_group_is_kept_whatever_is_pruned(queuety, run):
    flow = queuety.workflow("w").prune_state_after(1)
    flow = flow.start_workflows("items", queuety.workflow("child").then(count), "ids", group_key="team")
    status = run(flow.then(mark).wait_for_workflow_group("team", result_key="out"), {"items": ["a", "b"]})

    assert status.state.keys() == {"items", "out"}
    assert [state["item"] for state in status.state["out"].values()] == ["a", "b"]


@pytest.mark.parametrize("wait", ["wait_for_agents", "wait_for_agent_group"])
def test_start_agents_has_the_defaults_that_the_waits_for_agents_expect(queuety, run, wait):
    flow = queuety.workflow("w").start_agents("tasks", queuety.workflow("agent").then(count))
    state = run(getattr(flow, wait)(), {"tasks": ["a", "b"]}).state

    assert [state["agent_results"][str(each)] for each in state["agent_workflow_ids"]] == [
        {"agent_task": "a", "count": 1},
        {"agent_task": "b", "count": 1},
    ]
