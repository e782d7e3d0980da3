"""`then` with a `result_key`, `_next_step` and `goto`."""

import pytest

from queuety_celery import END, step
from tests.engine.flow_steps import count, mark
from tests.support import ledger


@step
def route(state):
    ledger.record()
    return {"_next_step": state["to"], "routed": True}


@step
def echo(state):
    return state["value"]


@step
def again_until_three(state):
    return {"_next_step": "count"} if state["count"] < 3 else None


@pytest.fixture
def fork(queuety):
    routed = queuety.workflow("w").then(route)
    return routed.then(mark, "left").goto("join").then(mark, "right").then(mark, "join")


@pytest.mark.parametrize("value", [None, 0, "text", [1, 2], {"a": {"b": 1}, "_id": 7}], ids=repr)
def test_result_key_stores_any_value_whole(queuety, run, value):
    status = run(queuety.workflow("w").then(echo, result_key="got"), {"value": value})

    assert status.state == {"value": value, "got": value}


@pytest.mark.parametrize(
    ("to", "path"), [("left", ["left", "join"]), ("right", ["right", "join"]), (None, ["left", "join"])]
)
def test_next_step_picks_a_branch_and_goto_keeps_it_out_of_the_other(fork, run, to, path):
    status = run(fork, {"to": to})

    assert ledger.labels() == ["route", *path]
    assert status.state == {"to": to, "routed": True} | dict.fromkeys(path, True)


def test_end_completes_the_workflow_with_the_output_merged(fork, run):
    status = run(fork, {"to": END})

    assert (status.status, status.current_step, status.state["routed"]) == ("completed", 5, True)
    assert ledger.labels() == ["route"]


def test_goto_end_completes_the_workflow(queuety, run):
    status = run(queuety.workflow("w").then(mark, "first").goto(END).then(mark, "never"))

    assert (status.status, status.state) == ("completed", {"first": True})


def test_a_step_may_jump_back(queuety, run):
    assert run(queuety.workflow("w").then(count).then(again_until_three)).state == {"count": 3}


def test_an_unknown_name_fails_without_retries_and_lists_the_known_ones(fork, run):
    status = run(fork, {"to": "middle"})

    assert (status.status, status.error.step, status.state) == ("failed", "route", {"to": "middle"})
    assert all(name in status.error.message for name in ("middle", "left", "right", "join"))
    assert ledger.labels() == ["route"]


def test_a_jump_that_is_not_a_name_fails_without_retries(fork, run):
    status = run(fork, {"to": 2})

    assert (status.status, ledger.labels()) == ("failed", ["route"])
    assert "_next_step" in status.error.message
