"""A started workflow inherits its parent's state, and does not hand back what would harm the parent."""

import pytest

from queuety_celery import step

TASKS = {"topic": "heat pumps", "tasks": ["a", "b", "c", "d"]}


@step
def answer(state):
    return {"answer": "x" * 200, "saw": len(state.get("agent_results", ()))}


@step
def count_round(state):
    return {"round": state.get("round", 0) + 1}


@step
def keep_history(state):
    return count_round(state) | {"history": [*state.get("history", ()), state["agent_results"]]}


@step
def keep_transcript(state):
    return count_round(state) | {"transcript": state.get("transcript", "") + repr(state["agent_results"])}


@step
def keep_each_round(state):
    return count_round(state) | {f"round_{state.get('round', 0)}": state["agent_results"]}


def rounds(queuety, count, review=count_round, *, nested=False):
    agent = queuety.workflow("agent").then(answer)
    planner = queuety.workflow("planner").start_agents("tasks", agent, name="ask").wait_for_agents()
    if nested:
        planner = queuety.workflow("rounds").run_workflow(planner, name="ask")
    return planner.then(review).repeat_until("ask", "round", count)


def test_rounds_of_agents_keep_the_state_small_and_each_sees_the_last_results(queuety, run):
    second, eighth = (run(rounds(queuety, count), TASKS) for count in (2, 8))

    assert eighth.status == "completed"
    assert eighth.budget["state_bytes"] < 1.05 * second.budget["state_bytes"] < 2_000
    assert list(eighth.state["agent_results"].values()) == [
        {"topic": "heat pumps", "round": 7, "agent_task": task, "answer": "x" * 200, "saw": 4}
        for task in "abcd"
    ]


@pytest.mark.parametrize("nested", [False, True], ids=["in place", "a child for each round"])
@pytest.mark.parametrize("review", [keep_history, keep_transcript, keep_each_round])
def test_results_that_are_kept_grow_by_the_same_amount_each_round(queuety, run, review, nested):
    third, fourth, fifth = (
        run(rounds(queuety, count, review, nested=nested), TASKS).budget["state_bytes"] for count in (3, 4, 5)
    )

    assert fifth - fourth == pytest.approx(fourth - third, rel=0.05)


def test_an_agent_hands_back_the_results_of_agents_of_its_own(queuety, run):
    leader = queuety.workflow("leader").start_agents("helpers", queuety.workflow("agent").then(answer))
    planner = queuety.workflow("planner").start_agents("tasks", leader.wait_for_agents(), name="ask")
    planner = planner.wait_for_agents().then(count_round).repeat_until("ask", "round", 2)

    state = run(planner, {"tasks": ["a"], "helpers": [1, 2]}).state

    [led] = state["agent_results"].values()
    assert [each["agent_task"] for each in led["agent_results"].values()] == [1, 2]


@step
def raise_price(state):
    return {"price": state["price"] + state["item"]} if state["item"] else None


def test_merging_children_undoes_neither_the_parent_nor_a_sibling(queuety, run):
    child = queuety.workflow("child").then(raise_price)
    parent = queuety.workflow("parent").start_workflows("items", child).then(count_round)

    state = run(
        parent.wait_for_workflows("started_workflow_ids"), {"items": [5, 0], "price": 1, "round": 0}
    ).state

    assert (state["round"], state["price"], state["item"]) == (1, 6, 0)
