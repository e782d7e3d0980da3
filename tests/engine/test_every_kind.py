"""Every kind of step works inside a loop, inside a child, and after `retry_workflow`.

Each case adds steps that turn `state["count"]` into `state["out"]`, so a result left over from an
earlier pass would show.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from queuety_celery import StreamingStep, step
from tests.engine.flow_steps import broken, mark, mend
from tests.support import ledger


@step
def begin(state):
    n = state.get("count", 0) + 1
    return {"count": n, "items": [n, n], "out": None, "inner": 0}


@step
def work(state):
    if state.get("fragile"):
        broken(state)
    ledger.record("work")
    return {"out": state["count"]}


@step
def work_on(state, item):
    work(state)
    return item


@step
def skip(state):
    return {"_next_step": "chosen"}


@step
def inner(state):
    return {"inner": state["inner"] + 1}


@step
class Talk(StreamingStep):
    def stream(self, state, existing_chunks):
        if not existing_chunks:
            yield "pass "
        yield str(work(state)["out"])

    def on_complete(self, chunks, state):
        return {"out": "".join(chunks)}


@step
def report(state):
    ledger.record("report", out=state["out"])


class Case(NamedTuple):
    add: Callable  # (builder, a child that runs `work`) -> builder
    read: Callable = lambda out: out
    expected: Callable = lambda n: n
    works: int = 1


def outputs(outcome):
    return [result["output"] for result in outcome["results"]]


def outs(states):
    return [state["out"] for state in states.values()]


CASES = {
    "then": Case(lambda flow, child: flow.then(work)),
    "parallel": Case(lambda flow, child: flow.parallel([work, child]), works=2),
    "for_each": Case(
        lambda flow, child: flow.for_each("items", work_on, "out"), outputs, lambda n: [n, n], 2
    ),
    "for_each_child": Case(
        lambda flow, child: flow.for_each("items", child, "out"), outputs, lambda n: [{"out": n}] * 2, 2
    ),
    "for_each_settling_early": Case(
        lambda flow, child: flow.for_each("items", work_on, "out", mode="first_success"),
        outputs,
        lambda n: [n],
    ),
    "start_workflows": Case(
        lambda flow, child: flow.start_workflows("items", child, "out"), len, lambda n: 2, 2
    ),
    "branching": Case(
        lambda flow, child: (
            flow.then(skip).then(work).then(work, "chosen").goto("joined").then(work).then(mark, "joined")
        )
    ),
    "repeat": Case(
        lambda flow, child: flow.then(inner).then(work).repeat_until("inner", "inner", 2, max_iterations=2),
        works=2,
    ),
    "run_workflow": Case(lambda flow, child: flow.run_workflow(child)),
    "delay": Case(lambda flow, child: flow.delay(minutes=30).then(work)),
    "signal": Case(lambda flow, child: flow.wait_for_signal("go", "out"), lambda out: out["n"], works=0),
    "decision": Case(
        lambda flow, child: flow.wait_for_decision("out"), lambda out: out["data"]["n"], works=0
    ),
    "wait_for_workflows": Case(
        lambda flow, child: flow.start_agents("items", child).wait_for_agents(result_key="out"),
        outs,
        lambda n: [n, n],
        2,
    ),
    "wait_for_group": Case(
        lambda flow, child: flow.start_agents("items", child).wait_for_agent_group(result_key="out"),
        outs,
        lambda n: [n, n],
        2,
    ),
    "streaming": Case(lambda flow, child: flow.then(Talk), expected=lambda n: f"pass {n}"),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def around(queuety, case):
    """Add the case's steps, and then one that reports what they left."""
    return lambda flow: case.add(flow, queuety.workflow("child").then(work)).then(report)


@pytest.fixture
def finish(queuety, advance):
    """Answer every wait and let time pass, until the workflow ends."""

    def finish(workflow_id):
        for _ in range(10):
            advance(hours=1)
            if (status := queuety.workflow_status(workflow_id)).status in ("completed", "failed"):
                return status
            for summary in queuety.list_workflows(status="waiting_for_signal"):
                waiting = queuety.workflow_status(summary.workflow_id)
                if waiting.waiting_for == ["go"]:
                    queuety.signal(waiting.workflow_id, "go", {"n": waiting.state["count"]})
                else:
                    queuety.approve_workflow(
                        waiting.workflow_id, {"n": waiting.state["count"]}, question=waiting.question
                    )
        pytest.fail(f"Stuck: {status}")

    return finish


def check(case, status, passes):
    assert (status.status, status.error) == ("completed", None)
    assert [case.read(entry.out) for entry in ledger.entries("report")] == [case.expected(n) for n in passes]
    keys = [entry.key for entry in ledger.entries("work")]
    assert len(keys) == len(set(keys)) == case.works * len(passes)


def test_inside_a_loop(queuety, case, around, finish):
    flow = around(queuety.workflow("w").then(begin)).repeat_until("begin", "count", 3)

    check(case, finish(flow.dispatch()), [1, 2, 3])


def test_inside_a_child(queuety, case, around, finish):
    child = around(queuety.workflow("middle"))
    status = finish(queuety.workflow("w").then(begin).run_workflow(child).dispatch())

    check(case, status, [1])
    assert case.read(status.state["out"]) == case.expected(1)


def test_after_a_retry(queuety, case, around, finish):
    workflow_id = around(queuety.workflow("w").then(begin).then(broken)).dispatch()
    assert finish(workflow_id).error.step == "broken"
    mend()
    queuety.retry_workflow(workflow_id)

    check(case, finish(workflow_id), [1])


def test_after_a_retry_of_the_step_itself(queuety, case, around, advance, finish):
    """Pausing lets the deadline strike with the step open, whatever its kind."""
    flow = around(queuety.workflow("w").must_complete_within(days=1))
    workflow_id = flow.dispatch(begin({}))
    queuety.pause_workflow(workflow_id)
    advance(days=1)
    assert finish(workflow_id).status == "failed"
    queuety.retry_workflow(workflow_id)

    check(case, finish(workflow_id), [1])


@pytest.mark.parametrize("case", [name for name in CASES if CASES[name].works], indirect=True)
def test_after_its_own_work_failed_in_a_loop_in_a_child(queuety, case, around, finish):
    loop = around(queuety.workflow("middle").then(begin)).repeat_until("begin", "count", 2)
    workflow_id = queuety.workflow("w").run_workflow(loop).dispatch({"fragile": True})
    finish(workflow_id)
    failed = queuety.list_workflows(status="failed")
    assert failed
    mend()
    for each in failed:
        queuety.retry_workflow(each.workflow_id)

    check(case, finish(workflow_id), [1, 2])
