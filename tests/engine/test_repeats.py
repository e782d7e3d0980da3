"""`repeat_until` and `repeat_while`."""

import pytest

from queuety_celery import END, step
from tests.engine.flow_steps import broken, count, mark, mend, retry
from tests.support import ledger


@step
def review(state):
    return {"done": state["count"] >= 3, "decision": {"outcome": "yes" if state["count"] >= 3 else "no"}}


@step
def enough(state):
    return state["count"] >= 3


@step
async def too_few(state):
    return state["count"] < 3


@step
def leave_on_the_second_pass(state):
    return {"_next_step": "outside"} if state["count"] == 2 else None


@pytest.fixture
def body(queuety):
    return queuety.workflow("w").then(mark, "before").then(count).then(review)


@pytest.mark.parametrize(
    ("call", "test"),
    [
        ("repeat_until", {"state_key": "done"}),
        ("repeat_until", {"state_key": "count", "expected": 3}),
        ("repeat_until", {"state_key": "decision.outcome", "expected": "yes"}),
        ("repeat_until", {"condition": enough}),
        ("repeat_until", {"condition": too_few, "expected": False}),
        ("repeat_while", {"state_key": "done", "expected": False}),
        ("repeat_while", {"state_key": "decision", "expected": {"outcome": "no"}}),
        ("repeat_while", {"condition": too_few}),
    ],
)
def test_a_repeat_goes_back_until_its_test_lets_it_on(body, run, call, test):
    run(getattr(body, call)("count", **test).then(mark, "after"))

    assert ledger.labels() == ["before", "count", "count", "count", "after"]
    assert len({entry.key for entry in ledger.entries()}) == 5


@pytest.mark.parametrize("call", ["repeat_until", "repeat_while"])
@pytest.mark.parametrize("key", ["absent", "decision.absent", "count.deeper"])
def test_a_missing_key_fails_the_workflow_by_name(body, run, call, key):
    status = run(getattr(body, call)("count", key))

    assert (status.status, status.error.step, ledger.count("count")) == ("failed", call, 1)
    assert key in status.error.message


@pytest.mark.parametrize("test", [{"state_key": "done"}, {"condition": enough}], ids=["key", "condition"])
@pytest.mark.parametrize(("allowed", "ends"), [(1, "failed"), (2, "failed"), (3, "completed")])
def test_max_iterations_lets_the_body_run_that_many_times(body, run, test, allowed, ends):
    status = run(body.repeat_until("count", **test, max_iterations=allowed))

    assert (status.status, status.state["count"]) == (ends, allowed)
    assert ends == "completed" or f"max_iterations allows {allowed}" in status.error.message


@pytest.mark.parametrize(("target", "then"), [("give_up", ["give_up"]), (END, [])])
def test_wanting_more_jumps_to_on_exhausted(body, run, target, then):
    loop = body.repeat_until("count", "done", max_iterations=2, on_exhausted=target)
    status = run(loop.then(mark, "publish").then(mark, "give_up"))

    assert (status.status, ledger.labels()) == ("completed", ["before", "count", "count", *then])


@pytest.mark.parametrize("outer_target", ["before", "count"])
def test_the_count_starts_again_when_an_outer_loop_comes_round(body, run, outer_target):
    inner = body.repeat_until("count", "count", -1, max_iterations=2, on_exhausted="outer")
    status = run(inner.repeat_until(outer_target, "count", -1, max_iterations=3, name="outer"))

    assert (status.error.step, status.state["count"]) == ("outer", 6)


def test_the_count_starts_again_after_a_jump_out_of_the_loop(queuety, run):
    loop = queuety.workflow("w").then(count).then(leave_on_the_second_pass)
    loop = loop.repeat_until("count", "count", -1, max_iterations=3, on_exhausted=END)

    assert run(loop.goto("count", name="outside")).state == {"count": 5}


def test_the_count_lasts_through_a_retry(queuety, run):
    loop = queuety.workflow("w").then(count).repeat_until("count", "count", -1, max_iterations=2)
    status = retry(queuety, run(loop))

    assert (status.status, status.state) == ("failed", {"count": 2})


def test_a_condition_that_fails_is_retried_without_the_body(queuety, run):
    failed = run(queuety.workflow("w").then(count).repeat_until("count", condition=broken))
    assert failed.error.step == "repeat_until"
    mend()
    status = retry(queuety, failed)

    assert (status.status, status.state) == ("completed", {"count": 1})
